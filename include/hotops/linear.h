#pragma once

#include <vector>

#include "hotops/activation.h"
#include "hotops/norm.h"

namespace hotops {

// out = x weight^T + bias, for x of [..., K] and weight of [N, K].
void linear(Context& context, const Tensor& out, const Tensor& x, const Tensor& weight,
            const Tensor& bias = {});

struct LinearFusions {
  Norm norm;                                 // applied to x first, if it has a weight
  Tensor norm_out;                           // receives that normalised x
  Activation activation = Activation::none;  // gates the second half of the columns by the first
  Tensor residual;                           // added last; may be `out`; not with an activation
};

// linear() with one to four weights stacked by rows, and a bias for each or for none.
// With plain weights and neither activation nor residual, out may be float32 whatever x is.
void fused_linear(Context& context, const Tensor& out, const Tensor& x,
                  const std::vector<Tensor>& weights, const std::vector<Tensor>& biases,
                  const LinearFusions& fusions = {});

}  // namespace hotops
