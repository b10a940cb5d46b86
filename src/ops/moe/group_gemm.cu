// The grouped product for any dtype, alignment and card: tiles of floats in shared memory, with the
// next step's loads in flight while this one is multiplied.
#include "gpu/pack.h"
#include "ops/moe/group_gemm_tiles.h"

namespace hotops::gpu {
namespace {

using Layout = PortableGroupTile;
using Quad = Pack<float>;

constexpr int kThreadRows = 4;
constexpr int kSliceLength = 8;
constexpr int kRowSlices = Layout::kDepth / kSliceLength;
constexpr int kRowsAPass = Layout::kThreads / kRowSlices;

// What a thread moves of one row in a step. It is zeros past the depth, or without a row.
template <class T>
struct Slice {
  using P = Pack<T>;
  static constexpr int kPacks = kSliceLength / P::kLength;

  const T* row = nullptr;
  P packs[kPacks];

  HOTOPS_DEVICE void load(int64_t start, int64_t depth, bool whole_packs) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int64_t at = start + i * P::kLength;
      if (row == nullptr || at >= depth) {
        packs[i] = {};
      } else if (whole_packs) {
        packs[i] = P::load(row + at);
      } else {
        T elements[P::kLength];
#pragma unroll
        for (int j = 0; j < P::kLength; ++j) elements[j] = at + j < depth ? row[at + j] : T{};
        packs[i] = {bit_cast<typename P::Bits>(elements)};
      }
    }
  }

  HOTOPS_DEVICE void store(float* to) const {
#pragma unroll
    for (int i = 0; i < kSliceLength; i += Quad::kLength) {
      const auto x = packs[i / P::kLength].values();
      const int j = i % P::kLength;
      Quad::round({{x[j], x[j + 1], x[j + 2], x[j + 3]}}).store(to + i);
    }
  }
};

template <class T, int TileRows>
__global__ void __launch_bounds__(Layout::kThreads, 2)
    multiply_groups(GroupGemmProblem p, Tiling tiling, bool whole_packs) {
  constexpr int kAcross = Layout::kThreads / (TileRows / kThreadRows);
  constexpr int kThreadColumns = kGroupTileWeightRows / kAcross;
  static_assert(TileRows <= kRowsAPass && kGroupTileWeightRows == 2 * kRowsAPass);
  float* const weights = shared_memory<float>();
  float* const inputs = weights + kGroupTileWeightRows * Layout::kStride;

  await_previous_kernel();
  const GroupTile tile = TileFinder(p, tiling).find(blockIdx.x);
  if (!tile) return;
  const int64_t first_column = int64_t{tile.column_tile} * tiling.tile_columns;

  // The second half of a gated tile's weights are the first half's partners.
  const int own_row = thread_index() / kRowSlices;
  const int own_start = thread_index() % kRowSlices * kSliceLength;
  const int64_t own_column = first_column + own_row;
  Slice<T> input, first, second;
  if (own_row < tile.rows) input.row = input_row<T>(p, tile.first_row + own_row);
  first.row = weight_row<T>(p, tile.expert, own_column, false);
  second.row = weight_row<T>(p, tile.expert, own_column + (p.gated ? 0 : kRowsAPass), p.gated);
  const auto load = [&](int64_t start) {
    input.load(start + own_start, p.depth, whole_packs);
    first.load(start + own_start, p.depth, whole_packs);
    second.load(start + own_start, p.depth, whole_packs);
  };

  const int row = thread_index() / kAcross * kThreadRows;
  const int column = thread_index() % kAcross;
  float sums[kThreadRows][kThreadColumns] = {};
  load(0);
  for (int64_t start = 0; start < p.depth; start += Layout::kDepth) {
    const int place = own_row * Layout::kStride + own_start;
    if (own_row < TileRows) input.store(inputs + place);
    first.store(weights + place);
    second.store(weights + kRowsAPass * Layout::kStride + place);
    block_barrier();
    load(start + Layout::kDepth);
#pragma unroll 2
    for (int k = 0; k < Layout::kDepth && row < tile.rows; k += Quad::kLength) {
      Quad::Values x[kThreadRows];
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i)
        x[i] = Quad::load(inputs + (row + i) * Layout::kStride + k).values();
#pragma unroll
      for (int j = 0; j < kThreadColumns; ++j) {
        const auto w = Quad::load(weights + (column + j * kAcross) * Layout::kStride + k).values();
#pragma unroll
        for (int i = 0; i < kThreadRows; ++i) sums[i][j] = dot(x[i], w, sums[i][j]);
      }
    }
    block_barrier();
  }

#pragma unroll
  for (int i = 0; i < kThreadRows; ++i) {
    if (row + i >= tile.rows) return;
    T* out = p.out.at<T>(tile.first_row + row + i);
    const auto write = [&](int j, float value) {
      const int64_t at = first_column + column + j * kAcross;
      if (at < p.columns) out[at] = from_float<T>(value);
    };
#pragma unroll
    for (int j = 0; j < kThreadColumns / 2; ++j) {
      const float partner = sums[i][j + kThreadColumns / 2];
      write(j, p.gated ? silu(sums[i][j]) * partner : sums[i][j]);
      if (!p.gated) write(j + kThreadColumns / 2, partner);
    }
  }
}

void run(Call& call, const GroupGemmProblem& problem, const GroupGemmPolicy& policy) {
  const Tiling tiling(problem, policy.tile_rows, policy.tile_rows, kGroupTileWeightRows);
  const bool whole_packs = pack_length(call.hardware(), problem.dtype, problem.aligned) > 1;
  with_float_type(problem.dtype, [&](auto element) {
    with_constant<16, 64>(policy.tile_rows, [&](auto rows) {
      launch(call, multiply_groups<decltype(element), decltype(rows)::value>,
             tiling.most_tiles(problem), policy, problem, tiling, whole_packs);
    });
  });
}

HOTOPS_PROVIDE(group_gemm_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
