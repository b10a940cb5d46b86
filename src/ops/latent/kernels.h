#pragma once

#include "hotops/latent.h"
#include "ops/latent/policy.h"
#include "ops/norm/kernels.h"

namespace hotops {

struct LatentRopeProblem : LatentRopeShape {
  int64_t tokens = 0;
  int heads = 0;  // of the query
  int64_t rank = 0;
  bool is_neox = true;
  View<2> out, query;  // [T, heads], then dense; they may be one
  View<1> latents;     // [T], then dense: the latent, and the key's rotated part
  NormFactor norm;
  View<1> positions;
  View<1> cos_sin;  // [position_count], then dense; of the query's dtype or float32
  int64_t position_count = 0;
  View<2> cache;  // [blocks, block_size], then dense
  View<1> slots;
  int64_t block_size = 1;
  int64_t slot_count = 0;

  // Null for a token that is not stored.
  template <class T>
  HOTOPS_INLINE T* cached_row(int64_t token) const {
    const int64_t slot = slots.integer(token);
    if (slot < 0 || slot >= slot_count) return nullptr;
    return cache.at<T>(slot / block_size, slot % block_size);
  }
};

struct HeadLinearProblem : HeadLinearShape {
  View<2> out, x;        // [tokens, heads], then dense
  View<2> weights;       // [heads, columns] or, if `transposed`, [heads, depth]; then dense
  bool settled = false;  // the weights may be read before the wait
};

extern Kernel<LatentRopeProblem, LatentRopePolicy> latent_rope_kernel;
extern Kernel<HeadLinearProblem, HeadLinearPolicy> head_linear_kernel;

}  // namespace hotops
