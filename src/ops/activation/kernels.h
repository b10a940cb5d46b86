#pragma once

#include "core/kernel.h"
#include "core/row_policy.h"
#include "hotops/activation.h"

namespace hotops {

// `width` is that of out; x is twice as wide.
struct ActivationProblem : RowShape {
  Rows out;
  Rows x;
  Activation activation = Activation::silu;
};

extern Kernel<ActivationProblem, RowPolicy> activation_kernel;

// For arguments that are checked already.
ActivationProblem activation_problem(const Tensor& out, const Tensor& x, Activation activation);

}  // namespace hotops
