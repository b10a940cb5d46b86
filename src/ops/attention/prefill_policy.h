// The tiles that the tensor-core prefill kernels are built for. `columns` is the padded head size.
#pragma once

#include "ops/attention/policy.h"

namespace hotops {

struct Sm80Attention {
  static constexpr int kKeys = 64;     // a step
  static constexpr int kFewKeys = 16;  // a step, where shared memory is scarce

  // Twice the rows halve the reads of shared memory, where the registers allow it.
  static constexpr int warp_rows(int columns, int keys) {
    return columns <= 128 && keys == kKeys ? 32 : 16;
  }
};

struct Sm90Attention {
  static constexpr int kConsumers = 2;  // warpgroups
  static constexpr int kThreads = (1 + kConsumers) * 128;
  static constexpr int kConsumerRows = 64;
  static constexpr int kRows = kConsumers * kConsumerRows;
  static constexpr int kStages = 2;
  static constexpr int kBoxKeys = 16;  // what one copy moves, if they lie in one page

  // A step takes as many as fit the registers and shared memory.
  static constexpr int keys(int columns) { return columns == 256 ? 80 : 128; }

  static constexpr int shared_bytes(int columns) {
    constexpr int kBookkeepingBytes = 1024;
    return (kRows + 2 * kStages * keys(columns)) * columns * 2 + kBookkeepingBytes;
  }
};

}  // namespace hotops
