// The portable products. With few tokens, a lane group streams a pair of weight rows, or its share
// of their depth, and always issues the next loads before a reduction starts. Many tokens take
// tiles.
#include "ops/linear/float_tile.h"
#include "ops/linear/pair_slice.h"
#include "ops/linear/pairs.h"
#include "ops/norm/normalise.h"

namespace hotops::gpu {
namespace {

// Writes the normalised row to `staged`, and to `copy` if that is given. `meanwhile` runs once the
// row's first loads are on their way.
template <class P, class T, class Meanwhile>
HOTOPS_DEVICE void stage_normalised(const LinearProblem& p, const T* x, T* staged, T* copy,
                                    float* exchange, Meanwhile meanwhile) {
  const int depth = static_cast<int>(p.depth);
  const int first = thread_index() * P::kLength;
  const int step = thread_count() * P::kLength;
  const P input = first < depth ? P::load(x + first) : P{};
  const auto weight = P::load_either(p.norm.weight, first < depth ? first : 0);
  meanwhile();

  float squares = dot(input.values(), input.values());
#pragma unroll 1
  for (int column = first + step; column < depth; column += step) {
    const auto more = P::load(x + column).values();
    squares = dot(more, more, squares);
  }
  const float scale = inverse_rms(thread_sum(squares, thread_count(), exchange), depth, p.norm.eps);
  const auto put = [&](int column, const P& raw, const typename P::Values& factor) {
    const P normed = P::round(normalised(raw.values(), scale, factor, p.norm.offset));
    normed.store(staged + column);
    if (copy != nullptr) normed.store(copy + column);
  };
  if (first < depth) put(first, input, weight);
#pragma unroll 1
  for (int column = first + step; column < depth; column += step) {
    put(column, P::load(x + column), P::load_either(p.norm.weight, column));
  }
}

template <class P, int Tokens, int Packs>
__global__ void __launch_bounds__(ProductPolicy::kMaxScalarThreads,
                                  Tokens == 1 && Packs == 4 ? 3 : 2)
    multiply_pairs(LinearProblem p, int depth_groups, unsigned pair_blocks, WeightPrefetch ahead) {
  using T = typename P::Element;
  const int depth = static_cast<int>(p.depth);
  const int tile_pairs = group_count() / depth_groups;
  const int depth_group = group_index() & (depth_groups - 1);
  const int start = depth_group * PairSlice<P, Packs>::kColumns + lane_index() * P::kLength;
  const int64_t first_token = int64_t{blockIdx.x / pair_blocks} * Tokens;
  int64_t tile_start = int64_t{blockIdx.x % pair_blocks} * tile_pairs;
  const int tile_pair = group_index() / depth_groups;

  PairRows<T> rows(p, tile_start + tile_pair);
  const T* x[Tokens];
#pragma unroll
  for (int t = 0; t < Tokens; ++t) x[t] = p.x.at<T>(lesser(first_token + t, p.rows - 1));
  PairSlice<P, Packs> slice;
  const bool is_early = p.settled && ahead.is_in_first_wave();
  if (is_early) slice.load(rows.first, rows.second, start, depth);
  ahead.start<T>(p, is_early);
  if (p.normed && blockIdx.x == 0 && P::kLength > 1 && thread_index() == 0) {
    prefetch(p.norm.weight.data, depth * size_of(p.norm.weight.dtype));
  }
  await_previous_kernel();

  // Normalise the tokens into shared memory, under the first loads of weights.
  auto* partial_sums = shared_memory<Floats<2>>();  // [2][groups][Tokens]
  if (p.normed) {
    T* staged = reinterpret_cast<T*>(partial_sums + 2 * group_count() * Tokens);
    auto* exchange = reinterpret_cast<float*>(staged + round_up(Tokens * depth, 8));
#pragma unroll
    for (int t = 0; t < Tokens; ++t) {
      const bool copies = p.norm_out && tile_start == 0 && first_token + t < p.rows;
      T* copy = copies ? p.norm_out.at<T>(first_token + t) : nullptr;
      stage_normalised<P>(p, x[t], staged + t * depth, copy, exchange + t * group_count(), [&] {
        if (t == 0 && !is_early) slice.load(rows.first, rows.second, start, depth);
      });
      x[t] = staged + t * depth;
    }
    block_barrier();
  } else if (!is_early) {
    slice.load(rows.first, rows.second, start, depth);
  }

  const int64_t token = first_token + lane_index();  // of a lane that stores
  for (int buffer = 0; tile_start < p.pairs(); buffer ^= 1) {
    const int64_t pair = tile_start + tile_pair;
    const bool stores =
        depth_group == 0 && lane_index() < Tokens && token < p.rows && pair < p.pairs();
    const PairAddends addends =
        stores ? add_residual<T>(p, token, pair, load_biases<T>(p, pair)) : PairAddends{};

    // Stream the pair's depth, then start on the next pair.
    Floats<2> sums[Tokens]{};
    for (int column = start; column < depth;) {
#pragma unroll
      for (int t = 0; t < Tokens; ++t) slice.accumulate(sums[t], x[t], column, depth);
      column += depth_groups * PairSlice<P, Packs>::kColumns;
      if (column < depth) slice.load(rows.first, rows.second, column, depth);
    }
    tile_start += int64_t{pair_blocks} * tile_pairs;
    if (tile_start + tile_pair < p.pairs()) {
      rows.move_to(p, tile_start + tile_pair, static_cast<int>(pair_blocks) * tile_pairs);
      slice.load(rows.first, rows.second, start, depth);
    }

    // Add up across the lanes, then across the groups that shared the depth.
    Floats<2> total{};
#pragma unroll
    for (int t = 0; t < Tokens; ++t) {
      const Floats<2> sum{{lane_sum(sums[t][0]), lane_sum(sums[t][1])}};
      if (lane_index() == t) total = sum;
    }
    if (depth_groups > 1) {
      Floats<2>* mine =
          partial_sums + (buffer * group_count() + group_index()) * Tokens + lane_index();
      if (lane_index() < Tokens) *mine = total;
      block_barrier();
      for (int other = 1; stores && other < depth_groups; ++other) {
        total[0] += mine[other * Tokens][0];
        total[1] += mine[other * Tokens][1];
      }
    }
    if (stores) store_pair<T>(p, token, pair, total[0] + addends.first, total[1] + addends.second);
  }
}

// Neighbouring blocks share their weights.
template <class T>
__global__ void __launch_bounds__(FloatTileShape::kThreads, 2)
    multiply_tiles(LinearProblem p, unsigned token_tiles, bool whole_packs) {
  constexpr int kRows = FloatTileShape::kDenseRows;
  using Product = FloatTile<T, kRows>;
  const int64_t first_token = int64_t{blockIdx.x % token_tiles} * kRows;
  const int64_t first_pair = int64_t{blockIdx.x / token_tiles} * FloatTileShape::kPairs;
  const auto rows = static_cast<int>(lesser(p.rows - first_token, kRows));
  const int own = Product::own_row();
  await_previous_kernel();
  const Product product(own < rows ? p.x.at<T>(first_token + own) : nullptr,
                        p.weights.row<T>(row_of_pair(p, first_pair + own, 0)),
                        p.weights.row<T>(row_of_pair(p, first_pair + own, 1)), rows, p.depth,
                        whole_packs);
  product.for_each_pair([&](int row, int place, float first, float second) {
    const int64_t token = first_token + row;
    const int64_t pair = first_pair + place;
    if (pair >= p.pairs()) return;
    const PairAddends addends = add_residual<T>(p, token, pair, load_biases<T>(p, pair));
    store_pair<T>(p, token, pair, first + addends.first, second + addends.second);
  });
}

void run_tiles(Call& call, const LinearProblem& problem, const ProductPolicy& policy) {
  const int64_t token_tiles = ceil_div(problem.rows, policy.tokens);
  with_float_type(problem.dtype, [&](auto element) {
    launch(call, multiply_tiles<decltype(element)>,
           token_tiles * ceil_div(problem.pairs(), FloatTileShape::kPairs), policy, problem,
           static_cast<unsigned>(token_tiles), policy.pack > 1);
  });
}

void run(Call& call, const LinearProblem& problem, const ProductPolicy& policy) {
  if (policy.float_tiles) return run_tiles(call, problem, policy);
  if (policy.by_columns) return run_by_columns(call, problem, policy);
  const int64_t pair_blocks =
      policy.blocks > 0 ? policy.blocks : ceil_div(problem.pairs(), policy.tile_pairs());
  const int64_t blocks = pair_blocks * ceil_div(problem.rows, policy.tokens);
  const WeightPrefetch ahead(call.hardware(), problem, policy, pair_blocks);
  with_pack(problem.dtype, policy.pack, [&](auto pack) {
    using P = decltype(pack);
    auto* kernel = policy.tokens == 1 ? multiply_pairs<P, 1, 4> : multiply_pairs<P, 4, 4>;
    if constexpr (P::kLength > 1) {
      if (policy.packs == 8) kernel = multiply_pairs<P, 1, 8>;
    }
    launch(call, kernel, blocks, policy, problem, policy.depth_groups,
           static_cast<unsigned>(pair_blocks), ahead);
  });
}

HOTOPS_PROVIDE(linear_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
