// Joins the pieces of decode rows. A few lanes share the pieces of four columns.
#include "gpu/reduce.h"
#include "ops/attention/pieces.h"

namespace hotops::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kBatch = 8;  // pieces in flight a lane

template <class T>
__global__ void __launch_bounds__(kThreads) merge(AnyAttention p, Pieces pieces, int lanes) {
  const int lane = thread_index() & (lanes - 1);
  const int64_t item = int64_t{blockIdx.x} * (kThreads / lanes) + thread_index() / lanes;
  const int64_t row = item / (pieces.columns / 4);
  const int column = static_cast<int>(item - row * (pieces.columns / 4)) * 4;
  const int64_t token = lesser(row / p.query_heads, p.tokens - 1);
  const bool inside = row < p.tokens * p.query_heads;
  await_previous_kernel();
  const int keys = key_count(p, token);
  const int count = inside ? pieces.count(visible_keys(p, keys - 1, keys)) : 0;

  Mass mass;
  Floats<4> weighted{};
  const auto rescale = [&](float max) {
    const float shrink = mass.max == max ? 1 : exp2f(mass.max - max);
    mass = {max, mass.sum * shrink};
#pragma unroll
    for (int j = 0; j < 4; ++j) weighted[j] *= shrink;
  };
  for (int first = lane; first < count; first += kBatch * lanes) {
    Mass masses[kBatch];
    Pack<float> values[kBatch];
    float max = mass.max;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * lanes >= count) continue;
      const int64_t piece = row * pieces.launched + first + i * lanes;
      masses[i] = pieces.masses[piece];
      values[i] = Pack<float>::load(pieces.values + piece * pieces.columns + column);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) max = fmaxf(max, masses[i].max);
    rescale(max);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float share = masses[i].max == max ? 1 : exp2f(masses[i].max - max);
      mass.sum += share * masses[i].sum;
#pragma unroll
      for (int j = 0; j < 4; ++j) weighted[j] += share * values[i].values()[j];
    }
  }

  rescale(lane_max(mass.max, lanes));
  mass.sum = lane_sum(mass.sum, lanes);
#pragma unroll
  for (int j = 0; j < 4; ++j) weighted[j] = lane_sum(weighted[j], lanes);
  if (inside && lane == 0)
    store_result<T>(p, token, static_cast<int>(row % p.query_heads), column, weighted, mass);
}

}  // namespace

Pieces plan_pieces(Call& call, const AttentionShape& shape, const AttentionPolicy& policy) {
  const int needed = greater(ceil_div(shape.most_keys, policy.piece_keys), 1);
  Pieces pieces{policy.splits, policy.piece_keys, lesser(policy.splits, needed),
                round_up(shape.head_size, 4)};
  if (pieces.launched > 1) {
    const int64_t rows = shape.tokens * shape.query_heads * pieces.launched;
    pieces.values = call.scratch<float>(rows * pieces.columns);
    pieces.masses = call.scratch<Mass>(rows);
  }
  return pieces;
}

void merge_pieces(Call& call, const AnyAttention& problem, const Pieces& pieces) {
  if (pieces.values == nullptr) return;
  const int lanes = lesser(next_power_of_two(ceil_div(pieces.most, kBatch)), 16);
  const int64_t items = problem.tokens * problem.query_heads * (pieces.columns / 4);
  with_float_type(problem.dtype, [&](auto element) {
    launch(call, merge<decltype(element)>, ceil_div(items, kThreads / lanes),
           {GpuTier::portable, kThreads}, problem, pieces, lanes);
  });
}

}  // namespace hotops::gpu
