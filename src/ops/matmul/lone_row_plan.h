// The product of packed weights with a lone row of x: which formats it takes, and its launches.
#pragma once

#include "core/policy.h"
#include "ops/matmul/slab.h"

namespace hotops {

// The one layout that all of a launch's packed weights have. Places are in bytes into a slab.
struct LoneRowFormat {
  Encoding encoding = Encoding::int4;
  DType scale_dtype = DType::float32;
  int group_shift = 0;
  int last_group = 0;
  int zero_points = -1;  // -1 if there are none, as for row_scales
  int row_scales = -1;
  int codes = 0;
  int code_bytes = 0;  // 0 until a weight has been seen

  // Returns whether the kernel takes this layout, beside those that came before.
  bool include(const SlabLayout& layout);
};

struct LoneRowTile {
  static constexpr int kMostGroups = 24;
  static constexpr int kMostThreads = kMostGroups * kGroupLanes;
  static constexpr int kRegisters = 80;
  static constexpr int kChunkColumns = 16;
  static constexpr int kStepColumns = 8 * kChunkColumns;
  static constexpr int kHeldBytes = 4096;  // of codes, that a group has in flight
  // Each group's sums, each band's addends, and the squares of a norm.
  static constexpr int kSumBytes = (2 * kSlabRows + 1) * kMostGroups * 4;

  // Of a row of x in shared memory.
  HOTOPS_INLINE static constexpr int64_t staged_bytes(int64_t depth) {
    return ceil_div(depth, kStepColumns) * (2 * kStepColumns + 8 * 8);
  }
};

}  // namespace hotops
