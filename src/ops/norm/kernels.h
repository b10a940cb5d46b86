#pragma once

#include "core/kernel.h"
#include "hotops/norm.h"
#include "ops/norm/policy.h"

namespace hotops {

struct NormFactor {
  View<1> weight;  // dense; of the input's dtype or float32
  float eps = 0;
  float offset = 0;

  NormFactor() = default;
  NormFactor(const Norm& norm)  // NOLINT: implicit
      : weight(norm.weight), eps(norm.eps), offset(norm.weight_offset) {}
};

struct NormProblem : NormShape {
  Rows out;  // may be x
  Rows x;
  Rows residual;  // if present, x is first added to it, and the rounded sum is what is normalised
  Rows gate;      // optional
  NormFactor factor;
  bool keeps_zero_rows = false;  // even where the gate is NaN, as it may be in padding
};

extern Kernel<NormProblem, NormPolicy> norm_kernel;

// For arguments that are checked already.
NormProblem norm_problem(const Tensor& out, const Tensor& x, const Norm& norm,
                         const Tensor& gate = {}, const Tensor& residual = {});

}  // namespace hotops
