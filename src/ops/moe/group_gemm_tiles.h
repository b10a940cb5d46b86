// Cuts a grouped product into tiles on the device, the only place that knows the experts' sizes.
#pragma once

#include "gpu/reduce.h"
#include "ops/moe/kernels.h"

namespace hotops::gpu {

// Some rows of one expert, times one run of its columns.
struct GroupTile {
  int expert = -1;  // past the last tile
  int first_row = 0;
  int rows = 0;
  int column_tile = 0;

  HOTOPS_DEVICE explicit operator bool() const { return expert >= 0; }
};

// An expert's rows are cut into as few strips as fit a tile, as evenly as whole granules allow.
struct Tiling {
  int tile_rows;
  int granule;
  int tile_columns;  // of the result
  int64_t column_tiles;

  Tiling(const GroupGemmShape& shape, int tile_rows, int granule, int weight_rows)
      : tile_rows(tile_rows),
        granule(granule),
        tile_columns(shape.gated ? weight_rows / 2 : weight_rows),
        column_tiles(ceil_div(shape.columns, tile_columns)) {}

  // Whatever the experts' sizes are.
  int64_t most_tiles(const GroupGemmShape& shape) const {
    return lesser(shape.rows, shape.rows / tile_rows + shape.experts) * column_tiles;
  }
};

// Finds tiles by number, which may only rise. A whole group works on it, a lane on each expert.
class TileFinder {
 public:
  HOTOPS_DEVICE TileFinder(const GroupGemmProblem& problem, const Tiling& tiling)
      : p_(problem), tiling_(tiling) {}

  HOTOPS_DEVICE GroupTile find(uint32_t number) {
    const auto across = static_cast<uint32_t>(tiling_.column_tiles);
    const auto strip = static_cast<int>(number / across);
    while (strip >= shuffle(end_strip_, kLastLane)) {
      if (next_expert_ >= p_.experts) return {};
      read_experts();
    }
    const auto lane = static_cast<int>(group_max(strip >= end_strip_ ? lane_index() + 1U : 0U));
    const int rows = shuffle(rows_, lane);
    const int strips = parts(rows, tiling_.tile_rows);
    const uint32_t place = number - (shuffle(end_strip_, lane) - strips) * across;

    // Tiles go down bands of strips, so that blocks which run together share both operands in L2.
    const int band = round_up(parts(strips, parts(strips, kMostBandStrips)), 2);
    const int top = static_cast<int>(place / across) / band * band;
    const uint32_t height = lesser(band, strips - top);
    const uint32_t in_band = place - top * across;
    const int own = top + static_cast<int>(in_band % height);

    const int granules = parts(rows, tiling_.granule);
    const int share = granules / strips;
    const int spare = granules % strips;
    const int skipped = (own * share + lesser(own, spare)) * tiling_.granule;
    return {next_expert_ - kGroupLanes + lane, shuffle(end_row_, lane) - rows + skipped,
            lesser((share + (own < spare)) * tiling_.granule, rows - skipped),
            static_cast<int>(in_band / height)};
  }

 private:
  static constexpr int kLastLane = kGroupLanes - 1;
  static constexpr int kMostBandStrips = 16;

  HOTOPS_DEVICE static int parts(uint32_t whole, uint32_t part) {
    return static_cast<int>(ceil_div(whole, part));
  }

  HOTOPS_DEVICE void read_experts() {
    const int expert = next_expert_ + lane_index();
    const int first_row = shuffle(end_row_, kLastLane);
    const int room = static_cast<int>(p_.rows) - first_row;
    const int64_t size = expert >= p_.experts ? 0
                         : p_.expert_sizes    ? p_.expert_sizes.integer(expert)
                                              : room;
    // A running sum that stops at the last row, and so cannot overflow.
    auto sum = static_cast<int>(lesser(greater(size, 0), room));
#pragma unroll
    for (int step = 1; step < kGroupLanes; step *= 2) {
      const int below = shuffle(sum, greater(lane_index() - step, 0));
      if (lane_index() >= step) sum += lesser(below, room - sum);
    }
    const int below = shuffle(sum, greater(lane_index() - 1, 0));
    rows_ = lane_index() == 0 ? sum : sum - below;
    end_row_ = first_row + sum;
    end_strip_ = shuffle(end_strip_, kLastLane) + running_sum(parts(rows_, tiling_.tile_rows));
    next_expert_ += kGroupLanes;
  }

  const GroupGemmProblem& p_;
  const Tiling& tiling_;
  int next_expert_ = 0;
  int rows_ = 0;
  int end_row_ = 0;
  int end_strip_ = 0;
};

// Where a live row of the input lies in x.
HOTOPS_DEVICE int input_index(const GroupGemmProblem& p, int row) {
  return p.gather != nullptr ? p.gather[row] / p.topk : row;
}

template <class T>
HOTOPS_DEVICE const T* input_row(const GroupGemmProblem& p, int row) {
  return p.x.at<T>(input_index(p, row));
}

// The weights of a column of the result, or null past the last. `up` picks a gated column's second.
template <class T>
HOTOPS_DEVICE const T* weight_row(const GroupGemmProblem& p, int expert, int64_t column, bool up) {
  return column < p.columns ? p.weights.at<T>(expert, up ? column + p.columns : column) : nullptr;
}

}  // namespace hotops::gpu
