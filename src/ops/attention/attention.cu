// The portable kernel, for decode and prefill.
//
// A block takes a few (token, query head) rows of one KV head. Its lane groups take rounds of keys
// in turns, each with a softmax of its own, and join at the end.
#include "gpu/ragged_tiles.h"
#include "ops/attention/key_round.h"
#include "ops/attention/pieces.h"

namespace hotops::gpu {
namespace {

constexpr int kGroups = kPortableAttentionThreads / kGroupLanes;
static_assert(4 * kPortableAttentionThreads >= kMaxHeadSize);

// One row's softmax over a group's keys. One lane of each quad keeps it, for the quad's keys.
struct RowSoftmax {
  int position = 0;
  float slope = 0;
  Mass mass;  // The maximum is the group's, and the sum this lane's.

  // Turns products into shares, and returns by how much the earlier shares shrink.
  HOTOPS_DEVICE float weigh(const AnyAttention& p, float* x, int first_key,
                            const bool (&exist)[kQuadLanes], int keys) {
    float max = mass.max;
#pragma unroll
    for (int j = 0; j < kQuadLanes; ++j) {
      const float score = score_of(p, x[j], slope, position - first_key - j);
      x[j] = exist[j] && visible_keys(p, position, keys).holds(first_key + j) ? score : -kInfinity;
      max = fmaxf(max, x[j]);
    }
#pragma unroll
    for (int mask = kQuadLanes; mask < kGroupLanes; mask *= 2)
      max = fmaxf(max, shuffle_xor(max, mask));
    const float shrink = exp2f(mass.max - finite_or_zero(max));
    mass = {max, mass.sum * shrink};
#pragma unroll
    for (int j = 0; j < kQuadLanes; ++j) {
      x[j] = exp2f(x[j] - finite_or_zero(max));
      mass.sum += x[j];
    }
    return shrink;
  }

  HOTOPS_DEVICE Mass of_group() const {
    float sum = mass.sum;
#pragma unroll
    for (int mask = kQuadLanes; mask < kGroupLanes; mask *= 2) sum += shuffle_xor(sum, mask);
    return {mass.max, sum};
  }
};

template <class P, int Rows, int Columns, bool IsFp8>
__global__ void __launch_bounds__(kPortableAttentionThreads, 2)
    attend(AnyAttention p, Pieces pieces, int lanes, int round_alignment) {
  using T = typename P::Element;
  using Stored = std::conditional_t<IsFp8, Float8, T>;
  using Rounds = KeyRounds<P, Rows, Columns, IsFp8>;
  const int kv_head = static_cast<int>(blockIdx.x % p.kv_heads);
  const int piece = static_cast<int>(blockIdx.x / p.kv_heads % pieces.launched);
  const int64_t tile_index = blockIdx.x / p.kv_heads / pieces.launched;
  const int group = p.group();
  await_previous_kernel();

  // Find the rows, and the keys that any of them sees.
  const int decode_tiles = ceil_div(group, Rows);
  const RaggedTile tile =
      p.cu_seqlens ? find_ragged_tile(tile_index, p.sequences, Rows,
                                      [&](int64_t s) { return first_query(p, s) * group; })
                   : RaggedTile{tile_index / decode_tiles, tile_index % decode_tiles * Rows};
  const int64_t first_token = first_query(p, tile.sequence);
  const int queries = static_cast<int>(first_query(p, tile.sequence + 1) - first_token);
  const int rows = static_cast<int>(lesser(int64_t{queries} * group - tile.first, Rows));
  if (rows <= 0) return;
  const int keys = key_count(p, tile.sequence);
  const auto query_of = [&](int r) {
    return static_cast<int>((tile.first + lesser(r, rows - 1)) / group);
  };
  const auto head_of = [&](int r) {
    return kv_head * group + static_cast<int>((tile.first + lesser(r, rows - 1)) % group);
  };
  const auto position_of = [&](int r) { return query_of(r) + keys - queries; };
  const KeyRange range = pieces.piece({visible_keys(p, position_of(0), keys).begin,
                                       visible_keys(p, position_of(Rows - 1), keys).end},
                                      piece);
  if (pieces.values != nullptr && range.begin >= range.end) return;

  struct Entry {
    const void *key, *value;
  };
  const auto own_entry = [&](int first) -> Entry {
    const int key = first + thread_index();
    const KeyPlace place = range.holds(key) ? find_key(p, tile.sequence, key) : KeyPlace{};
    if (!place) return {};
    return {p.key_cache.at<Stored>(place.block, place.offset, kv_head),
            p.value_cache.at<Stored>(place.block, place.offset, kv_head)};
  };
  const Rounds rounds(p.head_size, p.value_size, lanes);
  auto* staged_queries = shared_memory<float>();  // [Rows][query_columns]
  const int query_columns = staged_query_columns(p.head_size);
  for (int r = group_index(); r < Rows; r += group_count()) {
    Rounds::stage_query(staged_queries + r * query_columns,
                        p.query.at<T>(first_token + query_of(r), head_of(r)), p.head_size);
  }
  RowSoftmax softmaxes[Rounds::kOwnRows];
#pragma unroll
  for (int i = 0; i < Rounds::kOwnRows; ++i) {
    const int r = Rounds::first_own_row() + i;
    softmaxes[i] = {position_of(r), slope_of(p, head_of(r))};
  }
  block_barrier();

  Floats<Columns> weighted[Rows]{};
  for (int first = range.begin & -round_alignment; first < range.end; first += thread_count()) {
    const Entry entry = own_entry(first);
    auto shares = rounds.multiply_keys(staged_queries, entry.key);
    bool exist[kQuadLanes];
#pragma unroll
    for (int j = 0; j < kQuadLanes; ++j)
      exist[j] = shuffle(entry.key != nullptr ? 1 : 0, Rounds::quad_start() + j) != 0;
    const int first_key = first + thread_index() / kQuadLanes * kQuadLanes;
#pragma unroll
    for (int i = 0; i < Rounds::kOwnRows; ++i) {
      const float own = softmaxes[i].weigh(p, &shares[i * kQuadLanes], first_key, exist, keys);
#pragma unroll
      for (int r = i; r < Rows; r += Rounds::kOwnRows) {
        const float shrink = shuffle(own, r / Rounds::kOwnRows);
#pragma unroll
        for (float& x : weighted[r].values) x *= shrink;
      }
    }
    rounds.add_values(weighted, shares, entry.value);
  }

  // Join the teams, a row at a time. The rows move up, so that this code is there only once.
  const int width = lanes * Columns;
  float* values = staged_queries + Rows * query_columns;                      // [teams][width]
  auto* masses = reinterpret_cast<Mass*>(values + thread_count() * Columns);  // [groups][Rows]
#pragma unroll
  for (int i = 0; i < Rounds::kOwnRows; ++i) {
    const Mass mass = softmaxes[i].of_group();
    if (lane_index() < kQuadLanes)
      masses[group_index() * Rows + Rounds::first_own_row() + i] = mass;
  }
#pragma unroll 1
  for (int r = 0; r < rows; ++r) {
    if (r > 0) block_barrier();
#pragma unroll
    for (int i = 0; i < Columns; ++i)
      values[thread_index() / lanes * width + rounds.column(i)] = weighted[0][i];
#pragma unroll
    for (int i = 1; i < Rows; ++i) weighted[i - 1] = weighted[i];
    block_barrier();
    const int column = 4 * thread_index();
    if (column >= p.value_size) continue;
    Mass mass;
    Floats<4> sum{};
#pragma unroll
    for (int other = 0; other < kGroups; ++other)
      mass.max = fmaxf(mass.max, masses[other * Rows + r].max);
#pragma unroll
    for (int other = 0; other < kGroups; ++other) {
      const float share = exp2f(masses[other * Rows + r].max - finite_or_zero(mass.max));
      mass.sum += share * masses[other * Rows + r].sum;
#pragma unroll 1
      for (int start = column; start < kGroupLanes * Columns; start += width) {
        const Floats<4> x = load_floats<4>(values + other * kGroupLanes * Columns + start);
#pragma unroll
        for (int i = 0; i < 4; ++i) sum[i] += share * x[i];
      }
    }
    pieces.store<T>(p, first_token + query_of(r), head_of(r), piece, column, sum, mass);
  }
}

template <class Shape, class LaunchPolicy>
void run(Call& call, const AttentionProblem<Shape>& specific, const LaunchPolicy& policy) {
  const AnyAttention problem = any_attention(specific);
  const Pieces pieces = plan_pieces(call, problem, policy);
  const int64_t tiles =
      problem.cu_seqlens
          ? ragged_tile_count(problem.tokens * problem.group(), problem.sequences, policy.rows)
          : problem.sequences * ceil_div(problem.group(), policy.rows);
  with_pack(problem.dtype, policy.pack, [&](auto pack) {
    with_constant<0, 1>(problem.fp8_cache, [&](auto is_fp8) {
      using P = decltype(pack);
      constexpr bool kIsFp8 = decltype(is_fp8)::value == 1;
      auto* kernel = policy.rows == 8 ? attend<P, 8, 8, kIsFp8> : attend<P, 4, 16, kIsFp8>;
      if constexpr (P::kLength == kSliceLength) {
        if (policy.rows == 4 && problem.value_size <= 256) kernel = attend<P, 4, 8, kIsFp8>;
      }
      launch(call, kernel, tiles * pieces.launched * problem.kv_heads, policy, problem, pieces,
             policy.lanes, policy.invariant ? policy.threads : 1);
    });
  });
  merge_pieces(call, problem, pieces);
}

HOTOPS_PROVIDE(decode_attention_kernel, GpuTier::portable, run);
HOTOPS_PROVIDE(prefill_attention_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
