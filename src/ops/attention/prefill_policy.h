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
  static constexpr int kConsumerRows = 64;
  static constexpr int kBoxKeys = 16;  // what one copy moves, if they lie in one page

  int columns;
  int consumers;  // warpgroups
  int keys;       // a step
  int stages;

  // The smallest heads have so few products that it takes two warpgroups' to cover one's softmax:
  // on an H100, 8,192 tokens at head size 64 took 603 us with three consumers and 720 with two.
  // At head size 128, a third consumer or a third stage gained nothing.
  // A step has as many keys as the registers and shared memory allow.
  static constexpr Sm90Attention of(int columns) {
    if (columns == 64) return {columns, /*consumers=*/3, /*keys=*/128, /*stages=*/3};
    return {columns, /*consumers=*/2, /*keys=*/columns == 128 ? 128 : 80, /*stages=*/2};
  }

  constexpr int threads() const { return (1 + consumers) * 128; }
  constexpr int rows() const { return consumers * kConsumerRows; }
  constexpr int producer_registers() const { return consumers == 2 ? 40 : 32; }
  constexpr int consumer_registers() const { return consumers == 2 ? 232 : 160; }
  constexpr int mean_registers() const {
    return (producer_registers() + consumers * consumer_registers()) / (1 + consumers);
  }
  constexpr int shared_bytes() const {
    constexpr int kBookkeepingBytes = 1024;
    return (rows() + 2 * stages * keys) * columns * 2 + kBookkeepingBytes;
  }
};

// Hopper's steps for a tile of one warp's rows, which the blocks of a cluster share.
struct SpreadAttention {
  static constexpr int kRows = 16;
  static constexpr int kBlockColumns = 32;  // of the values
  static constexpr int kWarpKeys = 16;
  static constexpr int kRegisters = 128;

  int columns;

  constexpr int keys() const { return Sm90Attention::of(columns).keys; }
  constexpr int cluster() const { return columns / kBlockColumns; }
  constexpr int threads() const { return (1 + keys() / kWarpKeys + cluster()) * kGroupLanes; }
  constexpr int shared_bytes() const {
    const int softmax_bytes = 2 * kRows * keys() * 4 + cluster() * (kRows * keys() * 2 + 512);
    return (kRows + 3 * keys()) * columns * 2 + softmax_bytes;
  }

  static int64_t sequence_tiles(const AttentionShape& shape) {
    return ceil_div(int64_t{shape.max_queries} * shape.group(), kRows);
  }
};

}  // namespace hotops
