#pragma once

#include "hotops/rope.h"
#include "ops/norm/kernels.h"
#include "ops/rope/policy.h"

namespace hotops {

// Serves rotary_embedding, which rotates key in place, and rope_and_cache, which has `slots`.
struct RopeProblem : RopeShape {
  int64_t tokens = 0;
  int query_heads = 0;
  int key_heads = 0;  // 0 without a key
  int head_size = 0;
  int rotated = 0;  // columns; even
  bool is_neox = true;
  View<2> query, key;  // [T, heads], then dense
  View<1> positions;
  View<1> cos_sin;  // [position_count], then dense; of the query's dtype or float32
  int64_t position_count = 0;

  NormFactor query_norm, key_norm;  // each optional; the normalised head is rounded, then rotated
  NormFactor value_norm;            // optional
  View<2> value;
  View<1> slots;                   // a negative one skips key and value, not the query
  View<3> key_cache, value_cache;  // [blocks, block_size, heads], then dense
  int64_t block_size = 1;
  int64_t slot_count = 0;
  bool fp8_cache = false;
  float key_scale = 1, value_scale = 1;
  bool settled = false;  // all but query, key and value may be read before the wait

  // Query heads, then key heads, then value heads if those are cached.
  HOTOPS_INLINE int heads() const { return query_heads + (slots ? 2 : 1) * key_heads; }
};

extern Kernel<RopeProblem, RopePolicy> rope_kernel;

}  // namespace hotops
