#pragma once

#include "hotops/context.h"

namespace hotops {

enum class Activation : uint8_t { none, silu, gelu, gelu_tanh };

// out = f(x[..., :d]) * x[..., d:], where f's result is first rounded to x's dtype.
void silu_and_mul(Context& context, const Tensor& out, const Tensor& x);
void gelu_and_mul(Context& context, const Tensor& out, const Tensor& x,
                  bool tanh_approximation = false);

}  // namespace hotops
