#pragma once

#include "core/kernel.h"
#include "core/row_policy.h"
#include "hotops/cache.h"

namespace hotops {

// One end of a copy: [blocks, block_size, heads, width], seen as numbered slots.
struct SlotSide {
  View<4> slots;
  int64_t block_size = 1;
  int64_t count = 0;
  View<1> indices;        // if absent, item i is in slot i
  bool in_order = false;  // item i is in slot i all the same, but is skipped as its index says

  // Item i's slot, or -1 to skip it. An index stands for `run` slots in a row.
  HOTOPS_INLINE int64_t slot(int64_t item, int64_t run) const {
    if (!indices) return item;
    const int64_t index = indices.integer(item / run);
    if (index < 0 || index >= count / run) return -1;
    return in_order ? item : index * run + item % run;
  }

  template <class T>
  HOTOPS_INLINE T* at(int64_t slot, int64_t head) const {
    return slots.at<T>(slot / block_size, slot % block_size, head);
  }
};

// Copies items between slots, bit for bit unless it has a scale. `rows` is items times heads.
struct CopyProblem : RowShape {
  int64_t heads = 1;
  int64_t run = 1;
  SlotSide from;
  SlotSide to;
  float fp8_scale = 0;  // if positive, `to` is an FP8 cache and gets x / fp8_scale
};

extern Kernel<CopyProblem, RowPolicy> copy_kernel;

// out[i] = x[indices[i] / repeats], for arguments that are checked already. It skips an index that
// lies outside x.
void gather_rows(Call& call, const Tensor& out, const Tensor& x, const Tensor& indices,
                 int64_t repeats = 1);

// Checks the scales, and both caches against each other and against `heads`, [T, *, D].
void check_cache(const Call& call, const KvCache& cache, const Tensor& heads);

// Checks the arguments of a write of key and value to the cache.
void check_cache_write(Call& call, const Tensor& key, const Tensor& value, const KvCache& cache,
                       const Tensor& slot_mapping);

}  // namespace hotops
