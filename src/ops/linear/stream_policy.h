// The tiles of the tensor-core products of few tokens, which linear and the experts share.
#pragma once

#include "core/policy.h"

namespace hotops {

constexpr int kLineBytes = 128;

struct StreamShape {
  static constexpr int kSumPadding = 2;  // spreads the tokens' sums over the banks

  int weight_rows;
  int tokens;
  int columns;       // of a stage
  int depth_groups;  // lane groups that share a stage's columns

  // Many tokens are worth reading from shared memory half as often.
  constexpr int group_pairs() const { return tokens == 64 ? 16 : 8; }
  constexpr int groups() const { return weight_rows / 2 / group_pairs() * depth_groups; }
  constexpr int threads() const { return groups() * kGroupLanes; }
  constexpr int registers() const { return threads() == 384 && tokens <= 16 ? 80 : 128; }
  constexpr int rows() const { return weight_rows + tokens; }
  constexpr int stage_bytes() const { return rows() * columns * 2; }
  constexpr int address_bytes() const { return round_up(rows() * 8, kLineBytes); }

  constexpr int shared_bytes(int stages) const {
    const int sum_bytes = groups() * tokens * (group_pairs() + kSumPadding) * 8;
    return address_bytes() + greater(stages * stage_bytes(), sum_bytes);
  }
};

// Each is compiled, since only constant sizes keep the copies' loop short enough: with sizes
// known only at run time, it took 0.5 us per stage on an H200.
// {weight_rows, tokens, columns, depth_groups}
constexpr StreamShape kStreamTiles[] = {
    {32, 8, 256, 2},  {64, 16, 128, 1}, {128, 16, 64, 1}, {64, 32, 128, 1}, {32, 8, 256, 1},
    {16, 16, 512, 8}, {48, 16, 256, 4}, {32, 32, 256, 4}, {64, 64, 128, 4}, {96, 64, 128, 4},
};
constexpr int kStreamTileCount = sizeof(kStreamTiles) / sizeof(StreamShape);
constexpr int kExpertTileCount = 5;   // the first ones; of two for as many tokens, the wider first
constexpr int kUnsplitEightTile = 4;  // takes the first one's place in invariant policies

}  // namespace hotops
