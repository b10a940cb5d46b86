#pragma once

#include "hotops/context.h"

namespace hotops {

// Each is [blocks, block_size, kv_heads, D]. Slot s is offset s % block_size of block s /
// block_size.
struct KvCache {
  Tensor keys;
  Tensor values;
};

// Stores token t of key and value, [T, kv_heads, D], in slot_mapping[t], unless that is negative.
void reshape_and_cache(Context& context, const Tensor& key, const Tensor& value,
                       const KvCache& cache, const Tensor& slot_mapping);

// Copies blocks for each (from, to) row of pairs. All are read before any is written.
void copy_blocks(Context& context, const Tensor& cache, const Tensor& pairs);

}  // namespace hotops
