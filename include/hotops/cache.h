#pragma once

#include "hotops/context.h"

namespace hotops {

// Each is [blocks, block_size, kv_heads, D]. Slot s is offset s % block_size of block s /
// block_size. Both have the op's dtype, or both float8_e4m3.
struct KvCache {
  Tensor keys;
  Tensor values;
  // An FP8 cache holds x / scale, rounded and limited to +-448. Other caches need scales of 1.
  float key_scale = 1;
  float value_scale = 1;
};

// Stores token t of key and value, [T, kv_heads, D], in slot_mapping[t], unless that is negative.
void reshape_and_cache(Context& context, const Tensor& key, const Tensor& value,
                       const KvCache& cache, const Tensor& slot_mapping);

// Copies blocks for each (from, to) row of pairs. All are read before any is written.
void copy_blocks(Context& context, const Tensor& cache, const Tensor& pairs);

}  // namespace hotops
