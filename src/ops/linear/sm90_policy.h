// The tiles of Hopper's product with plain weights.
#pragma once

#include "ops/linear/policy.h"

namespace hotops {

struct Sm90LinearTile {
  static constexpr int kDepth = 64;           // of a stage
  static constexpr int kWarpgroupRows = 64;   // of the weights
  static constexpr int kBarrierBytes = 1024;  // which keeps the stages aligned for their swizzle
  static constexpr int kMaxStages = 16;
  static constexpr int kMaxSplits = 4;
  static constexpr int kSumPadding = 4;  // spreads the tokens' sums over the banks

  // A thread holds half as many sums as the tile has tokens, so the registers limit the warpgroups.
  static constexpr int registers(int tokens) {
    return tokens <= 128 ? 96 : tokens <= 192 ? 128 : 168;
  }
  static constexpr int most_warpgroups(int tokens) {
    return tokens <= 128 ? 4 : tokens <= 192 ? 3 : 2;
  }
  // Two more warps load.
  static constexpr int threads(int warpgroups) { return 128 * warpgroups + 64; }
};

bool suits_sm90(const Hardware& hardware, const LinearShape& shape);

// Best first, and none for a shape that does not suit the kernel.
std::vector<ProductPolicy> sm90_policies(const Hardware& hardware, const LinearShape& shape);

}  // namespace hotops
