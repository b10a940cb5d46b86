// The product with packed weights on tensor cores, dense or grouped, for up to 64 rows a block.
// With an activation, the first half of a block's bands are gates.
#include "ops/matmul/slab_tile.h"
#include "ops/matmul/tiles.h"
#include "ops/norm/normalise.h"

namespace hotops::gpu {
namespace {

// In place, while the row still arrives. Each thread has copied the packs that it takes here.
template <class T>
HOTOPS_DEVICE void normalise_row(const PackedProblem& p, T* row, float* exchange) {
  using P = Pack<T>;
  const int depth = static_cast<int>(p.depth);
  const int first = thread_index() * P::kLength;
  const int step = thread_count() * P::kLength;
  const auto weight_at = [&](int column) {
    return P::load_either(p.norm.weight, column < depth ? column : 0);
  };
  commit_copies();
  const typename P::Values weights[2] = {weight_at(first), weight_at(first + step)};
  await_copies<0>();

  float squares = 0;
  for (int column = first; column < depth; column += step) {
    const auto x = P::load(row + column).values();
    squares = dot(x, x, squares);
  }
  squares = lane_sum(squares);
  if (lane_index() == 0) exchange[group_index()] = squares;
  block_barrier();
  squares = lane_sum(lane_index() < group_count() ? exchange[lane_index()] : 0);
  const float scale = inverse_rms(squares, depth, p.norm.eps);

  const auto put = [&](int column, const typename P::Values& weight) {
    if (column >= depth) return;
    const P normed = P::round(normalised(P::load(row + column).values(), scale, weight, p.norm.offset));
    normed.store(row + column);
    if (p.norm_out && blockIdx.x == 0) normed.store(p.norm_out.at<T>() + column);
  };
  put(first, weights[0]);
  put(first + step, weights[1]);
#pragma unroll 1
  for (int column = first + 2 * step; column < depth; column += step) put(column, weight_at(column));
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kMostThreads, 1)
    multiply_slabs(const __grid_constant__ PackedProblem p, GroupGemmProblem groups, Tiling tiling,
                   Divisor tile_columns, const __grid_constant__ SlabLaunch plan) {
  using T = typename Tile::Element;
  MARK(0); // DEV
  const bool is_dense = p.experts == 0;
  if (!is_dense) await_previous_kernel();
  const GroupTile own = own_tile(groups, tiling);
  if (!own) return;

  Tile tile(shared_memory<char>() + kNormExchangeBytes, plan);
  const int64_t first_column = int64_t{own.column_tile} * tiling.tile_columns;
  const auto [half, offset] = tile_columns.split(tile.band() * Tile::kBandRows);
  const int64_t row = first_column + offset + half * groups.columns;
  const int part = p.part_of(row);
  tile.aim_at_weights(p.views[part], own.expert, row - p.weights.parts[part].first_row,
                      groups.columns - first_column - offset);
  tile.aim_at_tokens(own.rows, [&](int token) { return input_row<T>(groups, own.first_row + token); });
  if (is_dense) {
    if (p.normed && blockIdx.x == 0 && thread_index() == 0) {
      prefetch(p.norm.weight.data, plan.depth * size_of(p.norm.weight.dtype));
    }
    tile.fetch_weights_early();
    MARK(1); // DEV
    await_previous_kernel();
    MARK(2); // DEV
  } else {
    block_barrier();
  }
  tile.fetch_tokens();

  // What is added to a thread's first result is on its way during the product.
  struct Result {
    int token, offset;
    bool exists;
    float addend, up_bias;
  };
  const auto result_at = [&](int index) {
    const Divisor::Parts place = tile_columns.split(index);
    const int64_t column = first_column + place.remainder;
    Result result{place.quotient, place.remainder,
                  place.quotient < own.rows && column < groups.columns};
    if (result.exists && p.biased) {
      result.addend = p.weights.bias<T>(column);
      if (p.gated) result.up_bias = p.weights.bias<T>(column + groups.columns);
    }
    return result;
  };
  const auto residual_of = [&](const Result& result) {
    const bool has = result.exists && p.residual;
    return has ? p.residual.at<T>(own.first_row + result.token)[first_column + result.offset] : T{};
  };
  T residual = residual_of(result_at(thread_index()));

  if (Tile::kTokens == 8 && p.normed) normalise_row(p, tile.staged_row(), shared_memory<float>());
  tile.multiply();

#pragma unroll 1
  for (int index = thread_index(); index < own.rows * tiling.tile_columns; index += thread_count()) {
    const Result result = result_at(index);
    const T next_residual = residual_of(result_at(index + thread_count()));
    if (result.exists) {
      float y = tile.sum(result.offset, result.token) + result.addend + to_float(residual);
      if (p.gated) {
        const float up = tile.sum(result.offset + tiling.tile_columns, result.token);
        y = activate(p.activation, y) * (up + result.up_bias);
      }
      p.out.at<T>(own.first_row + result.token)[first_column + result.offset] = from_float<T>(y);
    }
    residual = next_residual;
  }
  FLUSH(); // DEV
}

void run(Call& call, const PackedProblem& p, const PackedPolicy& policy) {
  const GroupGemmProblem groups = as_groups(call, p);
  const SlabTileShape& shape = kSlabTiles[policy.tile];
  const Tiling tiling(groups, shape.tokens, 1, policy.bands * shape.band_rows());
  const int64_t blocks = tile_count(groups, tiling);
  const SlabLaunch plan(call.hardware(), p.needs, policy, blocks);
  with_slab_tile<kSlabTileCount>(p.dtype, policy.tile, [&](auto* tile) {
    launch(call, multiply_slabs<std::remove_pointer_t<decltype(tile)>>, blocks, policy, p, groups,
           tiling, Divisor(tiling.tile_columns), plan);
  });
}

READER(trace_dense) // DEV
HOTOPS_PROVIDE(packed_product_kernel, GpuTier::sm80, run);

}  // namespace
}  // namespace hotops::gpu
