// The ring through which Hopper's product of a few rows streams plain weights.
#pragma once

#include <optional>

#include "ops/linear/policy.h"

namespace hotops {

struct RingLayout {
  static constexpr int kRows = 16;  // of a tile of weights
  static constexpr int kPairs = kRows / 2;
  static constexpr int kMostTokens = 8;
  static constexpr int kMultipliers = 8;    // warps
  static constexpr int kLoaders = 4;        // likewise
  static constexpr int kChunkColumns = 64;  // a multiplier's share of a stage
  static constexpr int kColumns = kMultipliers * kChunkColumns;
  static constexpr int kStageBytes = kRows * kColumns * 2;
  static constexpr int kMostStages = 8;
  // On an H200, two left the memory waiting, and more than four delayed other kernels' loads.
  static constexpr int kStagesInFlight = 3;
  static constexpr int kThreads = (kMultipliers + kLoaders) * kGroupLanes;
  static constexpr int kHeaderBytes = 256;

  static constexpr int registers(bool invariant) { return invariant ? 96 : 64; }
  static constexpr bool has_whole_stages(int64_t depth, int splits) {
    return kMultipliers % splits == 0 && depth % (splits * kColumns) == 0;
  }

  // Of the staged rows of x, which the norm's weight follows. Padding spreads them over the banks.
  int64_t pitch;
  // In bytes, after the header and the stages.
  int64_t sums_at, inputs_at, end;

  RingLayout(const LinearShape& shape, int stages)
      : pitch(shape.depth + 8),
        sums_at(kHeaderBytes + stages * kStageBytes),
        inputs_at(sums_at + 2 * kMultipliers * shape.rows * kRows * 4),
        end(inputs_at + (shape.rows + (shape.normed ? 1 : 0)) * pitch * 2) {}
};

// None, if the card or the shape does not suit the kernel.
std::optional<ProductPolicy> ring_policy(const Hardware& hardware, const LinearShape& shape);

}  // namespace hotops
