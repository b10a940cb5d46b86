// Cuts a grouped product into tiles on the device, the only place that knows the experts' sizes.
#pragma once

#include "gpu/reduce.h"
#include "ops/moe/kernels.h"

namespace hotops::gpu {

// An expert's rows. Strips are runs of a tile's height, numbered through all the experts.
struct ExpertRows {
  int expert = 0;
  int first_row = 0;
  int rows = 0;
  int first_strip = 0;
};

// Calls visit(ExpertRows) for each expert, in one lane or another. The whole group must call it.
// Returns the number of strips.
template <class Visit>
HOTOPS_DEVICE int for_each_expert(const GroupGemmProblem& p, int tile_rows, Visit visit) {
  const int share = ceil_div(p.experts, kGroupLanes);
  const int first = lane_index() * share;
  const int end = lesser(first + share, p.experts);
  const auto walk = [&](int row, int strip, auto body) {
    for (int expert = first; expert < end; ++expert) {
      const int rows =
          static_cast<int>(lesser(greater(p.expert_sizes.integer(expert), 0), p.rows - row));
      body(ExpertRows{expert, row, rows, strip});
      row += rows;
      if (rows > 0) strip += (rows - 1) / tile_rows + 1;
    }
    return ExpertRows{end, row, 0, strip};
  };
  const auto skip = [](const ExpertRows&) {};

  // A running sum that stops at p.rows, and so cannot overflow.
  int end_row = walk(0, 0, skip).first_row;
#pragma unroll
  for (int step = 1; step < kGroupLanes; step *= 2) {
    const int below = shuffle(end_row, greater(lane_index() - step, 0));
    if (lane_index() >= step) end_row += lesser(below, static_cast<int>(p.rows) - end_row);
  }
  const int rows_below = shuffle(end_row, greater(lane_index() - 1, 0));
  const int first_row = lane_index() == 0 ? 0 : rows_below;
  const int strips = walk(first_row, 0, skip).first_strip;
  const int end_strip = running_sum(strips);
  walk(first_row, end_strip - strips, visit);
  return shuffle(end_strip, kGroupLanes - 1);
}

struct TilePlace {
  int strip;  // within its expert
  int column_tile;
};

// An expert's tiles go down bands of strips, so that blocks which run together share both operands
// in L2.
template <class Index>
HOTOPS_DEVICE TilePlace place_in_expert(Index tile, int strips, int column_tiles) {
  constexpr int kBandStrips = 16;
  const int first = static_cast<int>(tile / column_tiles) / kBandStrips * kBandStrips;
  const int height = lesser(kBandStrips, strips - first);
  const Index in_band = tile - Index{first} * column_tiles;
  return {first + static_cast<int>(in_band % height), static_cast<int>(in_band / height)};
}

struct GroupTile {
  int expert;
  int first_row;
  int rows;  // that are live; 0 in a block that has no work
  int64_t first_column;
};

// One block a tile, and enough of them for any sizes.
struct TileGrid {
  int tile_rows;
  int tile_columns;  // of the result
  int64_t column_tiles;

  TileGrid(const GroupGemmShape& shape, const GroupGemmPolicy& policy)
      : tile_rows(policy.tile_rows),
        tile_columns(kGroupTileWeightRows / (shape.gated ? 2 : 1)),
        column_tiles(ceil_div(shape.columns, tile_columns)) {}

  int64_t blocks(const GroupGemmShape& shape) const {
    return lesser(shape.rows, shape.rows / tile_rows + shape.experts) * column_tiles;
  }

  HOTOPS_DEVICE GroupTile find(const GroupGemmProblem& p) const {
    const int block = static_cast<int>(blockIdx.x);
    const int across = static_cast<int>(column_tiles);
    const int strip = block / across;
    ExpertRows own;
    for_each_expert(p, tile_rows, [&](const ExpertRows& e) {
      if (strip >= e.first_strip && int64_t{strip - e.first_strip} * tile_rows < e.rows) own = e;
    });
    // At most one lane has found it.
    own = {lane_sum(own.expert), lane_sum(own.first_row), lane_sum(own.rows),
           lane_sum(own.first_strip)};
    if (own.rows == 0) return {};
    const TilePlace place =
        place_in_expert(block - own.first_strip * across, (own.rows - 1) / tile_rows + 1, across);
    const int skipped = place.strip * tile_rows;
    return {own.expert, own.first_row + skipped, lesser(own.rows - skipped, tile_rows),
            int64_t{place.column_tile} * tile_columns};
  }
};

// A live row of the input.
template <class T>
HOTOPS_DEVICE const T* input_row(const GroupGemmProblem& p, int row) {
  return p.x.at<T>(p.gather != nullptr ? p.gather[row] / p.topk : row);
}

// The weights of a column of the result, or null past the last. `up` picks a gated column's second.
template <class T>
HOTOPS_DEVICE const T* weight_row(const GroupGemmProblem& p, int expert, int64_t column, bool up) {
  return column < p.columns ? p.weights.at<T>(expert, up ? column + p.columns : column) : nullptr;
}

}  // namespace hotops::gpu
