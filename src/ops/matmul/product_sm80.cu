// The product with packed weights on tensor cores, dense or grouped, for up to 32 rows a block.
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
    const P normed =
        P::round(normalised(P::load(row + column).values(), scale, weight, p.norm.offset));
    normed.store(row + column);
    if (p.norm_out && blockIdx.x == 0) normed.store(p.norm_out.at<T>() + column);
  };
  put(first, weights[0]);
  put(first + step, weights[1]);
#pragma unroll 1
  for (int column = first + 2 * step; column < depth; column += step)
    put(column, weight_at(column));
}

// The first blocks to start ask for the beginning of every slab, since the others may have to wait
// for room.
class SlabPrefetch {
 public:
  SlabPrefetch(const Hardware& hardware, const PackedShape& shape, const SlabPolicy& policy,
               int64_t blocks)
      : blocks_(static_cast<int>(lesser(blocks, hardware.sms))),
        bytes_(static_cast<int>(int64_t{policy.prefetch_kib} * 1024 /
                                ceil_div(shape.weight_rows, kSlabRows)) &
               -kLineBytes) {}

  HOTOPS_DEVICE void start(const PackedProblem& p) const {
    const int64_t row = (int64_t{thread_index()} * blocks_ + blockIdx.x) * kSlabRows;
    if (bytes_ == 0 || blockIdx.x >= blocks_ || row >= p.weight_rows) return;
    const int part = p.part_of(row);
    const WeightView& view = p.views[part];
    const auto bytes = static_cast<int>(lesser(view.layout.bytes, bytes_));
    if (bytes > 0) prefetch(view.slab(0, row - p.weights.parts[part].first_row), bytes);
  }

 private:
  int blocks_;
  int bytes_;  // of each slab
};

template <class Tile>
__global__ void __launch_bounds__(Tile::kMostThreads, 1)
    multiply_slabs(const __grid_constant__ PackedProblem p, GroupGemmProblem groups, Tiling tiling,
                   Divisor tile_columns, SlabPrefetch ahead,
                   const __grid_constant__ SlabLaunch plan) {
  using T = typename Tile::Element;
  const bool is_dense = p.experts == 0;
  is_dense ? ahead.start(p) : await_previous_kernel();
  const GroupTile own = own_tile(groups, tiling);
  if (!own) return;

  Tile tile(shared_memory<char>() + kNormExchangeBytes, plan);
  const auto columns = static_cast<int>(groups.columns);
  const int first_column = own.column_tile * tiling.tile_columns;
  const auto [half, offset] = tile_columns.split(tile.band() * Tile::kBandRows);
  const int row = first_column + offset + half * columns;
  const int part = p.part_of(row);
  tile.aim_at_weights(p.views[part], own.expert,
                      row - static_cast<int>(p.weights.parts[part].first_row),
                      columns - first_column - offset);
  tile.aim_at_tokens(own.rows,
                     [&](int token) { return input_row<T>(groups, own.first_row + token); });
  if (p.normed && blockIdx.x == 0 && thread_index() == 0) {
    prefetch(p.norm.weight.data, plan.depth * size_of(p.norm.weight.dtype));
  }
  tile.fetch_weights();
  if (is_dense) await_previous_kernel();
  tile.fetch_tokens();

  // A thread finishes one column for some tokens. What it adds is on its way during the product.
  const auto [first_token, place] = tile_columns.split(thread_index());
  const int token_step = tile_columns.split(thread_count()).quotient;
  const int column = first_column + place;
  const int tokens = first_token < token_step && column < columns ? own.rows : 0;
  const auto residual_of = [&](int token) {
    return p.residual && token < tokens ? p.residual.at<T>(own.first_row + token)[column] : T{};
  };
  T residual = residual_of(first_token);
  float bias = 0, up_bias = 0;
  if (p.biased && tokens > 0) {
    bias = p.weights.bias<T>(column);
    if (p.gated) up_bias = p.weights.bias<T>(column + groups.columns);
  }
  T* out = p.out.at<T>(own.first_row + first_token) + column;

  commit_copies();
  if (Tile::kTokens == 8 && p.normed) normalise_row(p, tile.staged_row(), shared_memory<float>());
  await_copies<0>();
  tile.multiply();

#pragma unroll 1
  for (int token = first_token; token < tokens; token += token_step) {
    const T next_residual = residual_of(token + token_step);
    float y = tile.sum(place, token) + bias + to_float(residual);
    if (p.gated)
      y = activate(p.activation, y) * (tile.sum(place + tiling.tile_columns, token) + up_bias);
    *out = from_float<T>(y);
    out += token_step * p.out.stride[0];
    residual = next_residual;
  }
}

void run(Call& call, const PackedProblem& p, const PackedPolicy& policy) {
  if (policy.lone_row) return run_lone_row(call, p, policy);
  const GroupGemmProblem groups = as_groups(call, p);
  const SlabTileShape& shape = kSlabTiles[policy.tile];
  const Tiling tiling(groups, shape.tokens, 1, policy.bands * shape.band_rows());
  const int64_t blocks = tile_count(groups, tiling);
  const SlabLaunch plan(p.needs, policy);
  with_slab_tile<kOneSlabTile, kSlabTileCount>(p.dtype, policy.tile, [&](auto* tile) {
    launch(call, multiply_slabs<std::remove_pointer_t<decltype(tile)>>, blocks, policy, p, groups,
           tiling, Divisor(tiling.tile_columns), SlabPrefetch(call.hardware(), p, policy, blocks),
           plan);
  });
}

HOTOPS_PROVIDE(packed_product_kernel, GpuTier::sm80, run);

}  // namespace
}  // namespace hotops::gpu
