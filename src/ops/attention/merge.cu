// Joins the pieces of decode rows. A few lanes share the pieces of four columns.
#include "gpu/reduce.h"
#include "ops/attention/pieces.h"

namespace hotops::gpu {
namespace {

constexpr int kThreads = 64;
constexpr int kBatch = 5;  // pieces in flight a lane; 16 lanes then cover two KV heads on 132 SMs

struct MergeGrid {
  Divisor row_blocks;
  Divisor heads;
  Divisor queries;  // the most of a sequence
};

template <class T, int Lanes>
__global__ void __launch_bounds__(kThreads)
    merge(AnyAttention p, Pieces pieces, MergeGrid grid, bool starts_next_early) {
  if (starts_next_early) let_next_kernel_start();
  const int lane = thread_index() % Lanes;
  const Divisor::Parts block = grid.row_blocks.split(blockIdx.x);
  const Divisor::Parts row = grid.heads.split(block.quotient);
  const int column = (block.remainder * (kThreads / Lanes) + thread_index() / Lanes) * 4;
  const Divisor::Parts query = grid.queries.split(row.quotient);
  const bool inside = column < p.value_size;
  const bool stores = inside && lane == 0;
  // Both are older than the kernel that made the pieces.
  const DecodedSequence sequence(p, query.quotient);
  if (query.remainder >= sequence.queries) return await_previous_kernel();
  const int64_t token = sequence.first_token + query.remainder;
  const Floats<4> gates = stores ? load_gates<T>(p, token, row.remainder, column) : Floats<4>{};
  const int64_t first_piece = (token * p.query_heads + row.remainder) * pieces.launched + lane;
  const Mass* own_masses = pieces.masses + first_piece;
  const float* own_values = pieces.values + first_piece * pieces.columns + column;
  const KeyRange keys = sequence.context(p);
  const int count =
      inside ? ceil_div(greater(keys.end - keys.begin, 0), pieces.length_for(keys)) - lane : 0;
  await_previous_kernel();

  Mass mass;
  Floats<4> weighted{};
  const auto rescale = [&](float max) {
    const float shrink = mass.max == max ? 1 : exp2f(mass.max - max);
    mass = {max, mass.sum * shrink};
#pragma unroll
    for (int j = 0; j < 4; ++j) weighted[j] *= shrink;
  };
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch * Lanes) {
    Mass masses[kBatch];
    Pack<float> values[kBatch];
    float max = mass.max;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int index = first + i * Lanes;
      masses[i] = index < count ? own_masses[index] : Mass{};
      values[i] =
          index < count ? Pack<float>::load(own_values + index * pieces.columns) : Pack<float>{};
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

  rescale(lane_max(mass.max, Lanes));
  mass.sum = lane_sum(mass.sum, Lanes);
#pragma unroll
  for (int j = 0; j < 4; ++j) weighted[j] = lane_sum(weighted[j], Lanes);
  if (stores) store_result<T>(p, token, row.remainder, column, weighted, mass, gates);
}

// More lanes wait for fewer loads in turn. But where results are many, their instructions cost
// more.
int lanes_for(int splits, int64_t results) {
  const int batches = ceil_div(splits, kBatch);
  if (batches <= 2) return batches;
  return batches <= 4 || results >= (1 << 16) ? 4 : 16;
}

}  // namespace

Pieces plan_pieces(Call& call, const AttentionShape& shape, const AttentionPolicy& policy) {
  const int needed = greater(ceil_div(shape.most_keys, policy.piece_keys), 1);
  Pieces pieces{Divisor(policy.splits), policy.piece_keys, lesser(policy.splits, needed),
                round_up(shape.value_size, 4)};
  if (pieces.launched > 1) {
    const int64_t rows = shape.tokens * shape.query_heads * pieces.launched;
    pieces.values = call.scratch<float>(rows * pieces.columns);
    pieces.masses = call.scratch<Mass>(rows);
  }
  return pieces;
}

void merge_pieces(Call& call, const AnyAttention& problem, const Pieces& pieces,
                  bool starts_next_early) {
  if (pieces.values == nullptr) return;
  const int64_t rows = problem.sequences * problem.max_queries * problem.query_heads;
  const int lanes = lanes_for(pieces.most.value(), rows * pieces.columns);
  const int row_blocks = ceil_div(pieces.columns / 4, kThreads / lanes);
  const MergeGrid grid{Divisor(row_blocks), Divisor(problem.query_heads),
                       Divisor(problem.max_queries)};
  with_float_type(problem.dtype, [&](auto element) {
    with_constant<1, 2, 4, 16>(lanes, [&](auto constant) {
      launch(call, merge<decltype(element), decltype(constant)::value>, rows * row_blocks,
             block_of(kThreads), problem, pieces, grid,
             starts_next_early && call.lets_next_start_early());
    });
  });
}

}  // namespace hotops::gpu
