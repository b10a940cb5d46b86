// The portable kernel, for decode and prefill.
//
// A block takes a few (token, query head) rows of one KV head. A team of lanes spans a key's
// columns; the teams take turns through the keys, each with a softmax of its own, and join at the
// end.
#include "gpu/ragged_tiles.h"
#include "gpu/reduce.h"
#include "ops/attention/pieces.h"
#include "ops/cache/fp8.h"

namespace hotops::gpu {
namespace {

// A lane's columns of one head: its packs lie a team's width apart.
template <class P, int Columns>
struct HeadPart {
  using T = typename P::Element;
  static constexpr int kPacks = Columns / P::kLength;

  P packs[kPacks];

  HOTOPS_DEVICE static int column(int pack, int lanes) {
    return (pack * lanes + (thread_index() & (lanes - 1))) * P::kLength;
  }

  template <class Stored>
  HOTOPS_DEVICE static HeadPart load(const Stored* head, int head_size, int lanes) {
    HeadPart part;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (column(i, lanes) >= head_size) continue;
      if constexpr (std::is_same_v<Stored, Float8>) {
        part.packs[i] = load_codes<P>(head + column(i, lanes));
      } else {
        part.packs[i] = P::load(head + column(i, lanes));
      }
    }
    return part;
  }

  HOTOPS_DEVICE Floats<Columns> values() const {
    Floats<Columns> all;
#pragma unroll
    for (int i = 0; i < Columns; ++i) all[i] = packs[i / P::kLength].values()[i % P::kLength];
    return all;
  }

  HOTOPS_DEVICE Floats<Columns> fp8_values() const {
    Floats<Columns> all;
#pragma unroll
    for (int i = 0; i < Columns; ++i) all[i] = code_value(packs[i / P::kLength], i % P::kLength);
    return all;
  }
};

template <class P, int Columns>
__global__ void __launch_bounds__(AttentionPolicy::kMaxThreads)
    attend(AnyAttention p, Pieces pieces, int lanes) {
  using T = typename P::Element;
  using Part = HeadPart<P, Columns>;
  constexpr int kRows = 64 / Columns;
  const int kv_head = static_cast<int>(blockIdx.x % p.kv_heads);
  const int piece = static_cast<int>(blockIdx.x / p.kv_heads % pieces.launched);
  const int64_t tile_index = blockIdx.x / p.kv_heads / pieces.launched;
  const int group = p.group();
  await_previous_kernel();

  // Find the rows, and the keys that any of them sees.
  const int decode_tiles = ceil_div(group, kRows);
  const RaggedTile tile =
      p.cu_seqlens ? find_ragged_tile(tile_index, p.sequences, kRows,
                                      [&](int64_t s) { return first_query(p, s) * group; })
                   : RaggedTile{tile_index / decode_tiles, tile_index % decode_tiles * kRows};
  const int64_t first_token = first_query(p, tile.sequence);
  const int queries = static_cast<int>(first_query(p, tile.sequence + 1) - first_token);
  const int rows = static_cast<int>(lesser(int64_t{queries} * group - tile.first, kRows));
  if (rows <= 0) return;
  const int keys = key_count(p, tile.sequence);
  const auto query_of = [&](int r) {
    return static_cast<int>((tile.first + lesser(r, rows - 1)) / group);
  };
  const auto head_of = [&](int r) {
    return kv_head * group + static_cast<int>((tile.first + lesser(r, rows - 1)) % group);
  };
  int positions[kRows];
  float slopes[kRows];
  Floats<Columns> q[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    positions[r] = query_of(r) + keys - queries;
    slopes[r] = slope_of(p, head_of(r));
    q[r] = Part::load(p.query.at<T>(first_token + query_of(r), head_of(r)), p.head_size, lanes)
               .values();
  }
  const KeyRange range = pieces.piece(
      {visible_keys(p, positions[0], keys).begin, visible_keys(p, positions[kRows - 1], keys).end},
      piece);
  if (pieces.values != nullptr && range.begin >= range.end) return;

  // Walk through the keys, one load ahead.
  const int team = thread_index() / lanes;
  const int teams = thread_count() / lanes;
  struct Entry {
    Part key, value;
    bool live = false;
  };
  const auto fetch = [&](int key) -> Entry {
    const KeyPlace place = key < range.end ? find_key(p, tile.sequence, key) : KeyPlace{};
    if (!place) return {};
    const auto load = [&](auto stored) -> Entry {
      using Stored = decltype(stored);
      return {Part::load(p.key_cache.at<Stored>(place.block, place.offset, kv_head), p.head_size,
                         lanes),
              Part::load(p.value_cache.at<Stored>(place.block, place.offset, kv_head), p.head_size,
                         lanes),
              true};
    };
    return p.fp8_cache ? load(Float8{}) : load(T{});
  };
  Mass masses[kRows];
  Floats<Columns> weighted[kRows]{};
  Entry next = fetch(range.begin + team);
  for (int first = range.begin; first < range.end; first += teams) {
    const int key = first + team;
    const bool live = next.live;
    Floats<Columns> k = next.key.values();
    Floats<Columns> v = next.value.values();
    if (__builtin_expect(p.fp8_cache, 0)) {
      k = next.key.fp8_values();
      v = next.value.fp8_values();
    }
    next = fetch(key + teams);
    float products[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) products[r] = dot(q[r], k);
    for (int mask = lanes / 2; mask > 0; mask /= 2) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) products[r] += shuffle_xor(products[r], mask);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (!live || !visible_keys(p, positions[r], keys).holds(key)) continue;
      const float score = score_of(p, products[r], slopes[r], positions[r] - key);
      if (score > masses[r].max) {
        const float shrink = exp2f(masses[r].max - score);
        masses[r] = {score, masses[r].sum * shrink};
#pragma unroll
        for (int i = 0; i < Columns; ++i) weighted[r][i] *= shrink;
      }
      const float share = exp2f(score - finite_or_zero(masses[r].max));
      masses[r].sum += share;
#pragma unroll
      for (int i = 0; i < Columns; ++i) weighted[r][i] += share * v[i];
    }
  }

  // Join the teams, a row at a time.
  const int width = lanes * Columns;
  auto* values = shared_memory<float>();  // [teams][width]
  auto* team_masses = reinterpret_cast<Mass*>(values + teams * width);
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (r >= rows) break;
    if (r > 0) block_barrier();
#pragma unroll
    for (int i = 0; i < Columns; ++i) {
      values[team * width + Part::column(i / P::kLength, lanes) + i % P::kLength] = weighted[r][i];
    }
    if (thread_index() % lanes == 0) team_masses[team] = masses[r];
    block_barrier();
#pragma unroll 1
    for (int column = 4 * thread_index(); column < p.head_size; column += 4 * thread_count()) {
      Mass mass;
      Floats<4> sum{};
#pragma unroll 1
      for (int other = 0; other < teams; ++other)
        mass.max = fmaxf(mass.max, team_masses[other].max);
#pragma unroll 1
      for (int other = 0; other < teams; ++other) {
        const float share = exp2f(team_masses[other].max - finite_or_zero(mass.max));
        mass.sum += share * team_masses[other].sum;
#pragma unroll
        for (int i = 0; i < 4; ++i) sum[i] += share * values[other * width + column + i];
      }
      pieces.store<T>(p, first_token + query_of(r), head_of(r), piece, column, sum, mass);
    }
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
    with_constant<8, 16>(64 / policy.rows, [&](auto columns) {
      launch(call, attend<decltype(pack), decltype(columns)::value>,
             tiles * pieces.launched * problem.kv_heads, policy, problem, pieces, policy.lanes);
    });
  });
  merge_pieces(call, problem, pieces);
}

HOTOPS_PROVIDE(decode_attention_kernel, GpuTier::portable, run);
HOTOPS_PROVIDE(prefill_attention_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
