// The steps of latent attention (MLA) on both sides of the attention ops.
#pragma once

#include "hotops/norm.h"
#include "hotops/rope.h"

namespace hotops {

// Rotates query, [T, heads, R], into out, which may be query. Each of the T rows is a latent and
// then R columns of a key: it is normalised, rotated and stored in cache, [blocks, block_size, 1,
// rank + R]. Of neighbours that rotate together, the even ones come first in both results.
void latent_rope_and_cache(Context& context, const Tensor& out, const Tensor& query,
                           const Tensor& rows, const Norm& norm, const Rope& rope,
                           const Tensor& cache, const Tensor& slot_mapping);

// out[t, h] = weight[h] x[t, h], for x of [T, heads, K] and weight of [heads, N, K], or of
// [heads, K, N] if it is transposed.
void head_linear(Context& context, const Tensor& out, const Tensor& x, const Tensor& weight,
                 bool transposed = false);

}  // namespace hotops
