// The tile that the sm90 decode kernel for latents is built for.
#pragma once

#include "ops/attention/shape.h"

namespace hotops {

struct LatentDecodeTile {
  static constexpr int kRows = 64;
  // Of a step. The scores of 64 keys do not fit in the registers beside the queries. With six
  // stages of 32, an H200 took 46.2 us against 42.2 for 128 heads on 16 x 4,096 keys.
  static constexpr int kKeys = 48;
  static constexpr int kStages = 4;

  // One warpgroup scores, and two sum.
  static constexpr int kThreads = 3 * 128;
  static constexpr int kScorerRegisters = 184;
  static constexpr int kSummerRegisters = 160;
  static constexpr int kMeanRegisters = (kScorerRegisters + 2 * kSummerRegisters) / 3;

  static constexpr int kOtherBytes = 10 * 1024;  // a panel of the queries, and bookkeeping
  static constexpr int kSharedBytes = kStages * kKeys * kMaxKeySize * 2 + kOtherBytes;
};

}  // namespace hotops
