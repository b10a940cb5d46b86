// The product of packed weights with a lone row of x: which formats it takes, and its launches.
#pragma once

#include "core/policy.h"
#include "ops/matmul/slab.h"

namespace hotops {

// The one layout that all of a launch's packed weights have. Places are in bytes into a slab.
struct LoneRowFormat {
  Encoding encoding = Encoding::int4;
  DType scale_dtype = DType::float32;
  int scale_bytes = 0;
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
  static constexpr int kMostGroups = 32;
  static constexpr int kMostThreads = kMostGroups * kGroupLanes;
  static constexpr int kRegisters = 64;
  static constexpr int kLeanThreads = 576;  // at most, of blocks with fewer registers
  static constexpr int kLeanRegisters = 56;
  static constexpr int kChunkColumns = 16;
  static constexpr int kStepColumns = 8 * kChunkColumns;
  static constexpr int kZeroPointBytes = 64;  // of a step
  // Each group's sums, each band's addends, and the squares of a norm.
  static constexpr int sum_bytes(int groups) {
    return round_up((2 * kSlabRows + 1) * groups * 4, 128);
  }

  // A stage holds a step's codes, scales and zero points.
  static constexpr int stages(int bits) { return bits == 8 ? 2 : 4; }
  static constexpr int stage_bytes(int bits) {
    return kSlabRows * kStepColumns * bits / 8 + 32 * bits + kZeroPointBytes;
  }
  static constexpr int ring_bytes(int bits, int group_steps) {
    return lesser(stages(bits), group_steps) * stage_bytes(bits);
  }

  // Of a row of x in shared memory.
  HOTOPS_INLINE static constexpr int staged_bytes(int steps) {
    return steps * (2 * kStepColumns + 8 * 8);
  }
};

}  // namespace hotops
