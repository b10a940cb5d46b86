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
  Rows gate;      // optional, and never beside a residual
  NormFactor factor;
  bool keeps_zero_rows = false;  // even where the gate is NaN, as it may be in padding
  View<1> live_tokens;  // optional, beside a gate: one integer. Later tokens are left alone
  int64_t token_rows = 1;
  Rows addend;        // optional, and beside neither gate nor residual: added to the rounded result
  View<1> sum_scale;  // optional, beside an addend: one factor of the rounded sum
  View<1> probe;      // optional, on the GPU and beside none of the above: one dense row
  View<1> probed;     // beside a probe: its product with each rounded result

  HOTOPS_INLINE int64_t live_rows() const {
    if (!live_tokens) return rows;
    return lesser(lesser(greater(live_tokens.integer(0), 0), rows) * token_rows, rows);
  }
};

extern Kernel<NormProblem, NormPolicy> norm_kernel;

// For arguments that are checked already.
NormProblem norm_problem(const Tensor& out, const Tensor& x, const Norm& norm,
                         const Tensor& gate = {}, const Tensor& residual = {});

}  // namespace hotops
