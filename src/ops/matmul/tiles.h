// Cuts a product with packed weights into tiles. A dense product counts as one of a single expert.
#pragma once

#include "ops/matmul/kernels.h"
#include "ops/moe/group_gemm_tiles.h"

namespace hotops::gpu {

inline GroupGemmProblem as_groups(const Call& call, const PackedProblem& p) {
  call.require(p.rows <= INT32_MAX, "x has ", p.rows, " rows, needs under 2^31");
  const GroupGemmShape shape{p.dtype, p.rows, greater(p.experts, 1), p.columns(), p.depth, p.gated};
  return {shape, p.out, p.x, {}, p.expert_sizes, p.gather, p.topk};
}

inline int64_t tile_count(const GroupGemmProblem& groups, const Tiling& tiling) {
  if (groups.expert_sizes) return tiling.most_tiles(groups);
  return ceil_div(groups.rows, tiling.tile_rows) * tiling.column_tiles;
}

// Of a kernel with a block for each. Neighbouring blocks share their weights.
HOTOPS_DEVICE GroupTile own_tile(const GroupGemmProblem& groups, const Tiling& tiling) {
  if (groups.expert_sizes) return TileFinder(groups, tiling).find(blockIdx.x);
  const auto rows = static_cast<uint32_t>(groups.rows);
  const uint32_t strips = ceil_div(rows, tiling.tile_rows);
  const auto first_row = static_cast<int>(blockIdx.x % strips * tiling.tile_rows);
  return {0, first_row, lesser(static_cast<int>(rows) - first_row, tiling.tile_rows),
          static_cast<int>(blockIdx.x / strips)};
}

}  // namespace hotops::gpu
