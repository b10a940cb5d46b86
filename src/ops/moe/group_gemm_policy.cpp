#include "ops/moe/group_gemm_policy.h"

#include <algorithm>

#include "ops/linear/policy.h"

namespace hotops {
namespace {

// The lowest tile that holds a busier expert than most comes first, or else the highest.
std::vector<int> best_first(const GroupGemmShape& shape, std::vector<int> rising_heights) {
  const int64_t busy_rows = ceil_div(shape.rows * 5, greater(shape.experts, 1) * 4);
  const auto best = std::lower_bound(rising_heights.begin(), rising_heights.end() - 1, busy_rows);
  std::reverse(rising_heights.begin(), best + 1);
  return rising_heights;
}

GroupGemmPolicy portable(int tile_rows) { return {FloatTileShape::policy(tile_rows), tile_rows}; }

GroupGemmPolicy sm80(int tile_rows) {
  using Tile = Sm80GroupTile;
  GroupGemmPolicy policy;
  policy.tier = GpuTier::sm80;
  policy.threads = Tile::kThreads;
  policy.registers = 255;
  policy.shared_bytes = Tile::kStages * (tile_rows + kGroupTileWeightRows) * Tile::kDepth * 2;
  policy.why = "tensor cores, on tiles as high as a busy expert";
  policy.tile_rows = tile_rows;
  return policy;
}

GroupGemmPolicy sm90(int cluster) {
  using Tile = Sm90GroupTile;
  GroupGemmPolicy policy;
  policy.tier = GpuTier::sm90;
  policy.threads = Tile::kThreads;
  policy.registers = 128;
  policy.shared_bytes = Tile::kSharedBytes;
  policy.why = "persistent blocks, on tiles as high as each expert needs";
  policy.tile_rows = Tile::kRows;
  policy.cluster = cluster;
  return policy;
}

}  // namespace

std::vector<GroupGemmPolicy> candidates(const Hardware& hardware, const GroupGemmShape& shape) {
  std::vector<GroupGemmPolicy> policies;
  if (shape.aligned && size_of(shape.dtype) == 2) {
    // Blocks have weights to share only where an expert takes more than one tile. There,
    // multicast gained 7 to 9% on an H200.
    const int cluster = shape.rows > int64_t{shape.experts} * Sm90GroupTile::kRows / 2 ? 2 : 1;
    if (shape.mappable) policies = {sm90(cluster), sm90(3 - cluster)};
    for (const int rows : best_first(shape, {32, 64, 128})) policies.push_back(sm80(rows));
  }
  for (const int rows : best_first(shape, {16, 64})) policies.push_back(portable(rows));
  // Every kernel's sums run along the depth, but tensor cores round theirs in another way.
  const bool tensor_cores = has_tensor_cores(hardware, shape.dtype, shape.aligned);
  for (GroupGemmPolicy& policy : policies)
    policy.invariant = (policy.tier > GpuTier::portable) == tensor_cores;
  return policies;
}

}  // namespace hotops
