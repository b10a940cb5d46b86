// The tiles of Hopper's product of up to a few hundred rows.
#pragma once

#include "ops/linear/policy.h"

namespace hotops {

// What is on the products' M side: plain or packed weights, or else the tokens.
enum class TileForm : uint8_t { plain, packed, turned };

struct Sm90LinearTile {
  static constexpr int kDepth = 64;           // of a stage
  static constexpr int kWarpgroupRows = 64;   // of the weights
  static constexpr int kBarrierBytes = 1024;  // which keeps the stages aligned for their swizzle
  static constexpr int kMaxStages = 16;
  static constexpr int kMaxSplits = 4;
  static constexpr int kTurnedTokens = 2 * kWarpgroupRows;
  static constexpr int kLeastTurnedRows = 48;
  static constexpr int kMostTurnedRows = 256;
  static constexpr int kMostPackedTokens = 128;
  static constexpr int kWarpTableBytes = 1024;  // of packed weights' factors

  // A thread holds half as many sums as the tile has tokens, so the registers limit the warpgroups.
  // Packed weights take as many as 64 more tokens would.
  static constexpr int most_warpgroups(int tokens, TileForm form) {
    const int load = tokens + (form == TileForm::packed ? 64 : 0);
    return form == TileForm::turned ? 2 : load <= 128 ? 4 : load <= 192 ? 3 : 2;
  }
  static constexpr int warpgroups(int tile_rows, bool turned) {
    return ceil_div(turned ? kTurnedTokens : tile_rows, kWarpgroupRows);
  }
  // A higher turned tile has no registers for a norm. With 96 rows, it took longer on an H200 than
  // the norm's own kernel.
  static constexpr bool may_take_norm(int tile_rows) {
    return tile_rows >= 160 && tile_rows <= 240;
  }
  // From one token's sums to the next. The padding spreads them over the banks.
  static constexpr int sum_pitch(int tile_rows, bool turned) {
    return tile_rows + (turned ? 8 : 4);
  }
  static constexpr int registers(int most_warpgroups) {
    return most_warpgroups == 4 ? 96 : most_warpgroups == 3 ? 128 : 168;
  }
  // Two more warps load.
  static constexpr int threads(int warpgroups) { return 128 * warpgroups + 64; }

  // A stage has one box of weights or, with an activation, one of gates and one of the rest.
  static constexpr int box_rows(int tile_rows, bool gated) { return tile_rows / (gated ? 2 : 1); }
  static constexpr int box_bytes(int rows, int bits) { return rows * kDepth * bits / 8; }
  static constexpr int box_pitch(int rows, int bits) {
    return round_up(box_bytes(rows, bits), 1024);
  }
};

struct SplitShape : LinearShape {
  int bits = 16;  // of a weight's codes

  bool is_packed() const { return bits < 16; }
};

bool suits_sm90(const Hardware& hardware, const LinearShape& shape);

// Into how many parts the invariant policies cut the depth. It depends only on the weights.
int invariant_splits(const Hardware& hardware, LinearShape shape);

// Best first. With `only_splits`, they are invariant.
std::vector<ProductPolicy> split_policies(const Hardware& hardware, const SplitShape& shape,
                                          int only_splits = 0);

// Whether the best tile is a turned one, and can apply the norm too.
bool turned_tile_takes_norm(const Hardware& hardware, LinearShape shape);

// Those for plain weights, and none for a shape that does not suit the kernel.
std::vector<ProductPolicy> sm90_policies(const Hardware& hardware, const LinearShape& shape);

}  // namespace hotops
