#include "ops/linear/policy.h"

#include <algorithm>

#include "ops/linear/ring_policy.h"
#include "ops/linear/sm90_policy.h"

namespace hotops {
namespace {

// The most groups, up to `most`, that each get a slice of the depth and that the card has room for.
int depth_split(int64_t slices, int64_t tiles, int64_t room, int most) {
  int groups = 1;
  while (2 * groups <= lesser(slices, most) && 2 * groups * tiles <= room) groups *= 2;
  return groups;
}

void add_scalar(std::vector<ProductPolicy>& policies, const Hardware& hardware,
                const LinearShape& shape) {
  const int pack = pack_length(hardware, shape.dtype, shape.aligned);
  const int tokens = scalar_tokens(shape);
  const auto make = [&](int threads, int packs, bool loops, int prefetch) {
    const int groups = threads / kGroupLanes;
    const int sums = groups * tokens * (2 * 2 + 1) * 4;
    ProductPolicy policy;
    policy.threads = threads;
    policy.registers = tokens == 1 && packs == 4 ? 80 : 128;
    policy.shared_bytes = sums + (shape.normed ? round_up(staged_bytes(shape), kPackBytes) : 0);
    policy.why = "a lane group streams each pair of weight rows";
    policy.pack = pack;
    policy.tokens = tokens;
    const int64_t wave = int64_t{hardware.sms} * resident_blocks(policy, hardware);
    const int64_t slices = ceil_div(shape.depth, kGroupLanes * pack * packs);
    policy.packs = packs;
    policy.invariant = hardware.batch_invariant;
    if (!policy.invariant)
      policy.depth_groups = depth_split(slices, shape.pairs(), wave * groups, groups);
    const int64_t tiles = ceil_div(shape.pairs(), policy.tile_pairs());
    policy.blocks = loops && tiles > wave ? ceil_div(tiles, ceil_div(tiles, wave)) : 0;
    policy.prefetch_kib = prefetch;
    return policy;
  };
  const int prefetch = prefetch_kib(hardware);
  const int most_packs = tokens == 1 && pack > 1 ? 8 : 4;

  // A narrow matrix is best asked for all at once. Looping saves repeating the prologue, which
  // counts where no dependent launch hides it, or where two even rounds fill the card.
  const ProductPolicy looping = make(256, 4, true, prefetch);
  const int64_t wave = int64_t{hardware.sms} * resident_blocks(looping, hardware);
  const bool two_even_rounds =
      10 * looping.blocks >= 9 * wave && shape.pairs() <= 2 * wave * looping.tile_pairs();
  const bool is_deep = shape.depth > 2 * kGroupLanes * pack * most_packs;
  // But on all SMs of an H200 without it, large matrices of short rows gained 5% from not looping.
  const int64_t bytes = shape.weight_bytes();
  const bool has_short_rows = shape.depth <= kGroupLanes * pack * most_packs;
  if (prefetch == 0 && hardware.tier > GpuTier::portable && has_short_rows && bytes > 16 << 20)
    policies.push_back(make(256, 4, false, prefetch));
  if (prefetch == 0 || is_deep) policies.push_back(make(256, most_packs, prefetch == 0, prefetch));
  // On an H200, small blocks gained 0.3 us on matrices of 4 to 16 MB, and looping a tenth on a head
  // with short rows.
  if (bytes > 2 << 20 && bytes <= 16 << 20) policies.push_back(make(128, 4, false, prefetch));
  const bool has_many_short_rows = bytes > 64 << 20 && shape.depth <= kGroupLanes * pack * 4;
  if (has_many_short_rows || (two_even_rounds && !shape.normed)) policies.push_back(looping);
  for (const int packs : {4, most_packs}) {
    for (const int threads : {256, 128}) {
      for (const bool loops : {false, true})
        policies.push_back(make(threads, packs, loops, prefetch));
    }
  }
}

std::vector<ProductPolicy> by_columns(const Hardware& hardware, const LinearShape& shape) {
  std::vector<ProductPolicy> policies;
  const auto threads = static_cast<int>(round_up(shape.depth / 8, 64));
  // More pairs take longer, but leave fewer registers to anything but weights, so that several
  // products wait side by side. On an H200, blocks of over 96 KiB took too long to load.
  const int best = shape.weight_bytes() < 4 << 20 ? 2 : threads <= 384 ? 8 : 4;
  const int64_t reading_ns = nanoseconds_to_read(hardware, shape.weight_bytes());
  for (const int pairs : {2, 4, 8}) {
    if (threads > ProductPolicy::max_column_threads(pairs)) continue;
    ProductPolicy policy;
    policy.pack = 8;
    policy.threads = threads;
    policy.registers = pairs == 8 ? 96 : 64;
    policy.tokens = 1;
    policy.shared_bytes = threads / kGroupLanes * (2 * pairs + 1) * 4;
    policy.why = "a small matrix waits in registers for x";
    policy.by_columns = true;
    policy.group_pairs = pairs;
    // Asked for all at once, the weights would hold up the loads of the kernels that are running.
    policy.pause_ns = static_cast<int>(lesser(reading_ns / pairs, 1000));
    policies.insert(pairs == best ? policies.begin() : policies.end(), policy);
  }
  return policies;
}

// The best tile is the one that has the busiest SM load least. Every block reads its tokens afresh,
// but from L2, at about a quarter of the cost of weights. Tiles with as many depth groups add
// up in one order, so `only_groups` makes the policies invariant.
void add_tensor_core(std::vector<ProductPolicy>& policies, const Hardware& hardware,
                     const LinearShape& shape, int only_groups = 0) {
  const auto blocks_per_sm = [&](const StreamShape& tile) {
    return ceil_div(
        ceil_div(shape.weight_rows, tile.weight_rows) * ceil_div(shape.rows, tile.tokens),
        hardware.sms);
  };
  std::vector<std::pair<int64_t, int>> loads;
  for (int index = 0; index < kStreamTileCount; ++index) {
    const StreamShape& tile = kStreamTiles[index];
    if (only_groups > 0 ? tile.depth_groups != only_groups : index == kUnsplitEightTile) continue;
    // A block that is alone on its SM leaves it idle until the next has begun.
    const bool gaps = blocks_per_sm(tile) > 1 &&
                      resident_blocks(stream_policy(index, 3, shape.depth, ""), hardware) == 1;
    loads.emplace_back(blocks_per_sm(tile) * (tile.weight_rows + tile.tokens / 4 + (gaps ? 16 : 0)),
                       index);
  }
  std::sort(loads.begin(), loads.end());
  loads.resize(lesser(loads.size(), size_t{4}));
  // On an H200, small blocks of 8 tokens gained 20% at 9,216 rows, and 10% on a head.
  const StreamShape& small = kStreamTiles[0];
  if (shape.rows <= small.tokens && shape.weight_rows >= 2 * small.weight_rows * hardware.sms) {
    policies.push_back(stream_policy(0, 3, shape.depth, "small blocks share the rows evenly"));
    policies.back().prefetch_kib = prefetch_kib(hardware);
  }
  for (const auto& [load, tile] : loads) {
    const bool alone = blocks_per_sm(kStreamTiles[tile]) == 1;
    for (const int stages : {alone ? 4 : 3, alone ? 3 : 4, 2}) {
      policies.push_back(stream_policy(tile, stages, shape.depth,
                                       "the tile with which the busiest SM loads least"));
      policies.back().prefetch_kib = prefetch_kib(hardware);
      policies.back().invariant = only_groups > 0;
    }
  }
}

// Along an unsplit depth, mma.sync and wgmma give the same bits.
std::vector<ProductPolicy> invariant_on_tensor_cores(const Hardware& hardware,
                                                     const LinearShape& shape) {
  const std::optional<ProductPolicy> ring = ring_policy(hardware, shape);
  if (shape.normed && ring) return {*ring};
  std::vector<ProductPolicy> policies = sm90_policies(hardware, shape);
  if (ring) policies.insert(policies.begin(), *ring);
  if (policies.empty()) {
    const bool has_room = hardware.shared_bytes_per_block >= 96 << 10;
    add_tensor_core(policies, hardware, shape, has_room && !shape.unsplit ? 4 : 1);
  } else if (policies[0].splits == 1) {
    add_tensor_core(policies, hardware, shape, 1);
  }
  return policies;
}

}  // namespace

bool suits_columns(const Hardware& hardware, const LinearShape& shape) {
  // Each row reads the weights for itself. For Qwen3.6's router on an H200, eight rows still gained
  // 2 us, and sixteen nothing. Shorter rows were not timed above four.
  const int most_rows = shape.depth >= 1024 ? 8 : 4;
  const bool has_few_rows =
      shape.rows == 1 || (shape.rows <= most_rows && shape.weight_rows <= 4 * hardware.sms);
  return hardware.dependent_launch && has_few_rows && shape.dtype != DType::float32 &&
         pack_length(hardware, shape.dtype, shape.aligned) > 1 &&
         !(shape.normed && shape.wide_norm) && shape.depth > 0 &&
         shape.depth <= 8 * ProductPolicy::max_column_threads() &&
         shape.rows * shape.weight_bytes() <=
             int64_t{hardware.sms} * hardware.registers_per_sm * 4 / 2;
}

std::string ProductPolicy::describe() const {
  std::string own;
  if (ring) {
    own = fields("ring", stages, "blocks", blocks);
  } else if (by_columns) {
    own = fields("block_pairs", group_pairs);
  } else if (tier == GpuTier::sm90) {
    own = fields(turned ? "turned_rows" : "weight_rows", tile_rows, "splits", splits, "stages",
                 stages);
  } else if (float_tiles) {
    own = fields("weight_rows", 2 * FloatTileShape::kPairs);
  } else if (stages > 0) {
    const StreamShape& shape = kStreamTiles[tile];
    own = fields("weight_rows", shape.weight_rows, "columns", shape.columns, "stages", stages);
  } else {
    own = fields("pack", pack, "packs", packs, "group_pairs", group_pairs, "depth_groups",
                 depth_groups, "blocks", blocks);
  }
  return own + " " + fields("tokens", tokens, "prefetch_kib", prefetch_kib);
}

ProductPolicy stream_policy(int tile, int stages, int64_t depth, const char* why) {
  const StreamShape& shape = kStreamTiles[tile];
  ProductPolicy policy;
  policy.tier = GpuTier::sm80;
  policy.threads = shape.threads();
  policy.registers = shape.registers();
  policy.shared_bytes = shape.shared_bytes(lesser(stages, ceil_div(depth, shape.columns)));
  policy.why = why;
  policy.pack = 8;
  policy.tokens = shape.tokens;
  policy.group_pairs = shape.group_pairs();
  policy.depth_groups = shape.depth_groups;
  policy.tile = tile;
  policy.stages = stages;
  return policy;
}

std::vector<ProductPolicy> candidates(const Hardware& hardware, const LinearShape& shape) {
  const bool suits_tensor_cores = has_tensor_cores(hardware, shape.dtype, shape.aligned);
  if (suits_tensor_cores && hardware.batch_invariant)
    return invariant_on_tensor_cores(hardware, shape);
  if (shape.normed && turned_tile_takes_norm(hardware, shape))
    return sm90_policies(hardware, shape);
  const bool tensor_cores = suits_tensor_cores && !shape.normed;
  std::vector<ProductPolicy> policies;
  if (tensor_cores && shape.rows > 1) add_tensor_core(policies, hardware, shape);
  // On an H200, the smallest results took about 1 us less without Hopper's pipeline.
  const bool is_small = shape.rows <= 64 && shape.rows * shape.weight_rows <= 1 << 16;
  const std::vector<ProductPolicy> on_hopper = sm90_policies(hardware, shape);
  policies.insert(is_small ? policies.end() : policies.begin(), on_hopper.begin(), on_hopper.end());
  add_scalar(policies, hardware, shape);
  if (const std::optional<ProductPolicy> ring = ring_policy(hardware, shape)) {
    // On an H200, one row gained 3% in Llama-3.1-8B, and lost as much with a depth of 2,048.
    const bool wins = shape.rows > 1 || (shape.depth > 3072 && shape.weight_bytes() > 16 << 20);
    policies.insert(wins ? policies.begin() : policies.end(), *ring);
  }
  if (suits_columns(hardware, shape)) {
    const std::vector<ProductPolicy> in_registers = by_columns(hardware, shape);
    policies.insert(policies.begin(), in_registers.begin(), in_registers.end());
  }
  if (!tensor_cores && !shape.normed && shape.rows > FloatTileShape::kDenseRows / 4) {
    ProductPolicy tiles{FloatTileShape::policy(FloatTileShape::kDenseRows)};
    tiles.pack = pack_length(hardware, shape.dtype, shape.aligned);
    tiles.tokens = FloatTileShape::kDenseRows;
    tiles.float_tiles = true;
    policies.insert(shape.rows > tiles.tokens / 2 ? policies.begin() : policies.end(), tiles);
  }
  return policies;
}

}  // namespace hotops
