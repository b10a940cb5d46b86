#pragma once

#include "hotops/context.h"

namespace hotops {

struct Norm {
  Tensor weight;
  float eps = 1e-6F;
  float weight_offset = 0;
};

// out = x / rms(x) * (weight + weight_offset) over the last axis, times silu(gate) if given.
// In place of a gate, `residual` is added to the rounded result, and the rounded sum may then be
// multiplied by `scale`, [1].
void rms_norm(Context& context, const Tensor& out, const Tensor& x, const Norm& norm,
              const Tensor& gate = {}, const Tensor& residual = {}, const Tensor& scale = {});

// residual += x, then x = rms_norm(residual).
void fused_add_rms_norm(Context& context, const Tensor& x, const Tensor& residual,
                        const Norm& norm);

}  // namespace hotops
