#include "ops/linear/sm90_policy.h"

#include <algorithm>

#include "ops/linear/ring_policy.h"

namespace hotops {
namespace {

using Tile = Sm90LinearTile;

constexpr int kTileTokens[] = {16, 32, 64, 96, 128, 192, 256};

// Each tensor of weights begins a tile of its own, which may take this many more.
int spare_tiles(const LinearShape& shape) { return shape.gated ? 0 : shape.parts - 1; }

int64_t most_blocks(const LinearShape& shape, int tile_rows, int tokens, int splits) {
  const int64_t tiles = ceil_div(shape.weight_rows, tile_rows) + spare_tiles(shape);
  return tiles * ceil_div(shape.rows, tokens) * splits;
}

// A cluster lies within one of the card's groups of 16 to 18 SMs, and the rest of a group idles.
int usable_sms(const Hardware& hardware, int cluster) {
  return greater(cluster <= 2 ? hardware.sms : hardware.sms * 8 / 9, cluster);
}

// The lowest tile that takes no more waves of blocks than the highest.
int even_tile_rows(const Hardware& hardware, const SplitShape& shape, int tokens, int splits,
                   TileForm form) {
  const bool turned = form == TileForm::turned;
  const int most_rows =
      turned ? Tile::kMostTurnedRows : Tile::most_warpgroups(tokens, form) * Tile::kWarpgroupRows;
  const int64_t room =
      round_up(most_blocks(shape, most_rows, tokens, splits), usable_sms(hardware, splits));
  const int64_t tiles = room / (ceil_div(shape.rows, tokens) * splits) - spare_tiles(shape);
  const int granule = turned ? 16 : (shape.gated ? 2 : 1) * (shape.is_packed() ? 16 : 8);
  const int64_t rows = round_up(ceil_div(shape.weight_rows, tiles), granule);
  return static_cast<int>(greater(rows, turned ? Tile::kLeastTurnedRows : 16));
}

ProductPolicy tile_policy(const Hardware& hardware, const SplitShape& shape, int tokens, int splits,
                          bool turned = false) {
  const TileForm upright = shape.is_packed() ? TileForm::packed : TileForm::plain;
  const TileForm form = turned ? TileForm::turned : upright;
  const int tile_rows = even_tile_rows(hardware, shape, tokens, splits, form);
  const int warpgroups = Tile::warpgroups(tile_rows, turned);
  const int box_pitch = Tile::box_pitch(Tile::box_rows(tile_rows, shape.gated), shape.bits);
  // A norm's weight is like one more token.
  const int stage_bytes =
      (shape.gated ? 2 : 1) * box_pitch + (tokens + (turned && shape.normed ? 1 : 0)) * kLineBytes;
  // The last warpgroup reads 64 rows, however few of them are plain weights.
  const int overhang =
      shape.is_packed() ? 4 * warpgroups * Tile::kWarpTableBytes
                        : greater(warpgroups * Tile::kWarpgroupRows * kLineBytes - stage_bytes, 0);
  // So few rows leave room for the next kernel to begin.
  const int most_bytes =
      hardware.shared_bytes_per_block / (shape.rows <= kTileTokens[0] && tile_rows <= 128 ? 2 : 1);
  const int room = most_bytes - Tile::kBarrierBytes - overhang;
  const int64_t steps = ceil_div(shape.depth, Tile::kDepth * splits);
  ProductPolicy policy;
  policy.tier = GpuTier::sm90;
  policy.threads = Tile::threads(greater(warpgroups, 2));
  policy.registers = Tile::registers(Tile::most_warpgroups(tokens, form));
  policy.why = "the tile and the split of the depth with which the busiest SM ends first";
  policy.tokens = tokens;
  policy.tile_rows = tile_rows;
  policy.splits = splits;
  policy.turned = turned;
  policy.stages =
      static_cast<int>(greater(lesser(lesser(room / stage_bytes, Tile::kMaxStages), steps), 2));
  policy.shared_bytes =
      Tile::kBarrierBytes + greater(policy.stages * stage_bytes + overhang,
                                    tokens * Tile::sum_pitch(tile_rows, turned) * 4);
  policy.prefetch_kib = prefetch_kib(hardware);
  return policy;
}

// In clock cycles. The constants are fitted to 42 products in three models' steps on an H200, and
// to 17 packed ones.
int64_t duration(const Hardware& hardware, const SplitShape& shape, const ProductPolicy& policy) {
  const int64_t blocks = most_blocks(shape, policy.tile_rows, policy.tokens, policy.splits);
  const int64_t waves = ceil_div(blocks, usable_sms(hardware, policy.splits));
  const int64_t steps = ceil_div(shape.depth, Tile::kDepth * policy.splits);
  const int loading = greater(3 * policy.tile_rows * shape.bits / 16 + 8 * policy.tokens / 3, 240);
  const int warpgroups = ceil_div(policy.tile_rows, Tile::kWarpgroupRows);
  const int multiplying = shape.is_packed() ? 200 + warpgroups * (100 + policy.tokens * 6 / 5)
                          : policy.turned   ? 4 * policy.tile_rows + 300
                                            : 3 * policy.tokens * warpgroups;
  const int sums = policy.tile_rows * policy.tokens;
  const int adding = sums * (policy.splits - 1) / policy.splits / 3 + sums / 25;
  const int64_t reading =
      nanoseconds_to_read(hardware, shape.weight_rows * shape.depth * shape.bits / 8 * 7 / 4);
  const int64_t own = waves * steps * greater(loading, multiplying);
  return greater(own, reading) + own / 4 + waves * (1500 + adding);
}

// Each wave of blocks would repeat it, and a split would see only some of a token's squares.
bool takes_norm(const Hardware& hardware, const LinearShape& shape, const ProductPolicy& policy) {
  return policy.turned && policy.splits == 1 && Tile::may_take_norm(policy.tile_rows) &&
         most_blocks(shape, policy.tile_rows, policy.tokens, 1) <= hardware.sms;
}

}  // namespace

// It suits the fewest rows, where a split matters most, and lets the ring take them if any does.
int invariant_splits(const Hardware& hardware, LinearShape shape) {
  shape.rows = kTileTokens[0];
  std::pair<int64_t, int> best{INT64_MAX, 1};
  // On an H200, two splits gained 1 us over one on a token's projection in Qwen3.6. Four gained as
  // much again, but cost a long prompt 12%.
  const int fewest = RingLayout::has_whole_stages(shape.depth, 2) ? 2 : 1;
  for (int splits = fewest; splits <= Tile::kMaxSplits && !shape.unsplit; ++splits) {
    if (RingLayout::has_whole_stages(shape.depth, 1) &&
        !RingLayout::has_whole_stages(shape.depth, splits)) {
      continue;
    }
    const ProductPolicy policy = tile_policy(hardware, {shape}, kTileTokens[0], splits);
    best = std::min(best, {duration(hardware, {shape}, policy), splits});
  }
  return best.second;
}

bool suits_sm90(const Hardware& hardware, const LinearShape& shape) {
  return hardware.tier == GpuTier::sm90 && shape.mappable &&
         (shape.rows > kTileTokens[0] || hardware.batch_invariant) &&
         has_tensor_cores(hardware, shape.dtype, shape.aligned);
}

std::vector<ProductPolicy> split_policies(const Hardware& hardware, const SplitShape& shape,
                                          int only_splits) {
  std::vector<std::pair<int64_t, ProductPolicy>> ranked;
  for (const int tokens : kTileTokens) {
    // With 160 rows in two turned tiles, Llama-3.1-8B lost 3% on an H200.
    const bool may_turn = tokens == Tile::kTurnedTokens &&
                          4 * shape.rows > 3 * round_up(shape.rows, tokens) && !shape.is_packed() &&
                          only_splits == 0;
    for (int splits = 1; splits <= Tile::kMaxSplits; ++splits) {
      if (only_splits > 0 && splits != only_splits) continue;
      for (const bool turned : {true, false}) {
        if (turned && !may_turn) continue;
        ProductPolicy policy = tile_policy(hardware, shape, tokens, splits, turned);
        policy.invariant = only_splits > 0;
        if (!shape.normed || takes_norm(hardware, shape, policy))
          ranked.emplace_back(duration(hardware, shape, policy), policy);
      }
    }
    if (tokens >= shape.rows || (shape.is_packed() && tokens == Tile::kMostPackedTokens)) break;
  }
  std::stable_sort(ranked.begin(), ranked.end(),
                   [](const auto& a, const auto& b) { return a.first < b.first; });
  std::vector<ProductPolicy> policies;
  for (size_t i = 0; i < lesser(ranked.size(), size_t{8}); ++i)
    policies.push_back(ranked[i].second);
  return policies;
}

// Before its scale, a weighted x might lie outside float16's range.
bool turned_tile_takes_norm(const Hardware& hardware, LinearShape shape) {
  if (shape.dtype != DType::bfloat16 || shape.wide_norm || shape.needs_whole_norm ||
      shape.depth % Tile::kDepth != 0) {
    return false;
  }
  shape.normed = false;
  const std::vector<ProductPolicy> policies = sm90_policies(hardware, shape);
  return !policies.empty() && takes_norm(hardware, shape, policies[0]);
}

std::vector<ProductPolicy> sm90_policies(const Hardware& hardware, const LinearShape& shape) {
  if (!suits_sm90(hardware, shape)) return {};
  return split_policies(hardware, {shape},
                        hardware.batch_invariant ? invariant_splits(hardware, shape) : 0);
}

}  // namespace hotops
