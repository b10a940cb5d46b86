// Decode for heads of over 256 columns, and for latent attention, whose values lie in its keys.
//
// One lane group could not hold such rows and still keep loads in flight. So all eight work on
// every row, in three phases a step: they share the keys and the depth for the scores, the rows for
// the softmax, and the columns for the values. Both products are transposed, as in decode_sm80.cu.
//
// With two groups for each scheduler, a step lasts about four cycles for each of its instructions.
// So its sizes are constants.
#include "gpu/lookahead.h"
#include "ops/attention/decode_block.h"

namespace hotops::gpu {
namespace {

using Layout = WideDecodeTile;
constexpr int kGroups = Layout::kThreads / kGroupLanes;
constexpr int kPassKeys = 4 * kGroups;
constexpr int kOwnColumns = kMaxHeadSize / kGroups;

// What the phases hand on. The queries and the stages follow it.
template <class T, int Rows>
struct alignas(kCacheLineBytes) Exchange {
  float scores[Rows]
              [kGroups * kTileKeys + 4];  // a run of a step's keys for each share of the depth
  T weights[Rows][Layout::kMostKeys + 8];
  float shrinks[Rows];
  Mass masses[Rows];
};

template <class T, int D, int Tiles, int Keys>
HOTOPS_DEVICE void multiply_keys(Exchange<T, Tiles * kTileRows>& shared, const T* queries,
                                 const T* keys) {
  constexpr int kKeyTiles = Keys / kTileKeys;
  constexpr int kShares = kGroups / kKeyTiles;  // which take 32 columns in turns
  const int share = group_index() / kKeyTiles;
  keys += group_index() % kKeyTiles * kTileKeys * D;
  const T* const halves[] = {keys + key_offset<D>(2 * share), keys + key_offset<D>(2 * share + 1)};
  queries += query_offset<D>(share);
  float sums[Tiles][2][4] = {};
#pragma unroll
  for (int column = 0; column < D; column += 32 * kShares) {
    if (column + 32 * kShares > D && column + 32 * share >= D) break;
    uint32_t k[2][4], q[Tiles][4];
    load_matrices(k[0], halves[0] + column);
    load_matrices(k[1], halves[1] + column);
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile)
      load_matrices(q[tile], queries + tile * kTileRows * D + column);
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      mma<T>(sums[tile][0], k[0], q[tile][0], q[tile][1]);
      mma<T>(sums[tile][1], k[1], q[tile][2], q[tile][3]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * Tiles; ++i) {
    const int row = i / 4 * kTileRows + lane_index() % 4 * 2 + i % 2;
    const int key = group_index() * kTileKeys + lane_index() / 4 + i / 2 % 2 * 8;
    shared.scores[row][key] = sums[i / 4][0][i % 4] + sums[i / 4][1][i % 4];
  }
}

// The softmax of a group's rows, one from each tile. A lane takes two neighbouring keys of a step,
// and keeps the sum of its own.
template <int Tiles>
struct Softmaxes {
  KeyRange seen[Tiles];
  int positions[Tiles];
  float slopes[Tiles];
  Mass masses[Tiles];

  HOTOPS_DEVICE static int row_of(int tile) { return tile * kTileRows + group_index(); }

  template <int Keys, class T>
  HOTOPS_DEVICE void weigh(const AnyAttention& p, Exchange<T, Tiles * kTileRows>& shared,
                           int first_key) {
    const int own = 2 * lane_index();
    const int key = first_key + own;
    Floats<2> scores[Tiles] = {};
#pragma unroll
    for (int i = 0; i < Tiles * kGroups * kTileKeys / Keys; ++i) {
      const float* from = shared.scores[row_of(i % Tiles)] + i / Tiles * Keys + own % Keys;
      const auto part = bit_cast<Floats<2>>(*reinterpret_cast<const uint64_t*>(from));
      scores[i % Tiles] = {{scores[i % Tiles][0] + part[0], scores[i % Tiles][1] + part[1]}};
    }
    float factor = p.scale * kLog2E;
    if (__builtin_expect(p.softcap > 0 || p.alibi_slopes, 0)) {
      factor = 1;
#pragma unroll
      for (int i = 0; i < 2 * Tiles; ++i) {
        float& score = scores[i / 2][i % 2];
        score = score_of(p, score, slopes[i / 2], positions[i / 2] - key - i % 2);
      }
    }
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      Floats<2>& x = scores[tile];
#pragma unroll
      for (int i = 0; i < 2; ++i)
        x[i] = own < Keys && seen[tile].holds(key + i) ? x[i] * factor : -kInfinity;
      Mass& mass = masses[tile];
      const float max = lane_max(fmaxf(mass.max, fmaxf(x[0], x[1])));
      const float shrink = fast_exp2(mass.max - finite_or_zero(max));
      x = {{fast_exp2(x[0] - finite_or_zero(max)), fast_exp2(x[1] - finite_or_zero(max))}};
      mass = {max, mass.sum * shrink + (x[0] + x[1])};
      if (lane_index() == 0) shared.shrinks[row_of(tile)] = shrink;
      reinterpret_cast<uint32_t*>(shared.weights[row_of(tile)])[lane_index()] =
          round_to_word<T>(x[0], x[1]);
    }
  }
};

// `weighted` has columns g and g + 8 in each 16 of the group's, of rows 2t and 2t + 1 in each tile.
template <class T, int D, int Tiles, int Keys>
HOTOPS_DEVICE void add_values(float (&weighted)[Tiles][kOwnColumns / 16][4],
                              const Exchange<T, Tiles * kTileRows>& shared, const T* values) {
  const int t = lane_index() % 4;
#pragma unroll
  for (int i = 0; i < 2 * Tiles; ++i) {
    const float shrink = shared.shrinks[i / 2 * kTileRows + 2 * t + i % 2];
#pragma unroll
    for (auto& part : weighted[i / 2]) {
      part[i % 2] *= shrink;
      part[i % 2 + 2] *= shrink;
    }
  }
  values += group_index() * kOwnColumns;
#pragma unroll
  for (int key = 0; key < Keys; key += kTileKeys) {
    uint32_t v[kOwnColumns / 16][4];
#pragma unroll
    for (int i = 0; i < kOwnColumns / 16; ++i)
      load_matrices_transposed(v[i], values + key * D + value_offset<D>(i));
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      const T* row = shared.weights[tile * kTileRows + lane_index() / 4] + key;
      const auto* words = reinterpret_cast<const uint32_t*>(row) + t;
#pragma unroll
      for (int i = 0; i < kOwnColumns / 16; ++i)
        mma<T>(weighted[tile][i], v[i], words[0], words[4]);
    }
  }
}

template <class T, int D, int Tiles, int Keys>
__global__ void __launch_bounds__(Layout::kThreads, 1)
    decode_wide(AnyAttention p, Pieces pieces, DecodeGrid grid, Lookahead ahead) {
  constexpr int kRows = Tiles * kTileRows;
  constexpr bool kIsLatent = D > kMaxHeadSize;
  static_assert(sizeof(Exchange<T, kRows>) <= Layout::exchange_bytes(kRows));
  auto& shared = *shared_memory<Exchange<T, kRows>>();
  T* const queries = reinterpret_cast<T*>(&shared + 1);
  constexpr int kPasses = ceil_div(Keys, kPassKeys);
  constexpr int kValuesAt = kIsLatent ? 0 : Keys * D;  // in a stage
  const auto stage_at = [&](int stage) {
    return queries + kRows * D + stage * (Keys * D + kValuesAt);
  };
  const DecodePlace place(grid);
  prefetch_ahead(ahead);
  if (!p.settled) await_previous_kernel();

  const DecodeBlock block(p, pieces, grid, place);
  if (!block.has_work(pieces)) return await_previous_kernel();

  // Eight lanes copy a key. Each step's pages are looked up one step before its copies start.
  const auto own_key = [&](int step, int pass) {
    return block.keys.begin + step * Keys + pass * kPassKeys + thread_index() / 8;
  };
  int64_t pages[kPasses] = {};
  const auto look_up = [&](int step) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      pages[pass] =
          p.block_tables.integer(block.sequence, block.page_of(grid, own_key(step, pass)).quotient);
  };
  const auto row_in = [&](const View<3>& cache, int step, int pass) -> const T* {
    const int key = own_key(step, pass);
    if (key >= block.keys.end || pages[pass] < 0 || pages[pass] >= p.blocks) return nullptr;
    return cache.at<T>(pages[pass], block.page_of(grid, key).remainder, block.kv_head);
  };
  if (block.has_keys()) look_up(0);
  if (const T* row = row_in(p.key_cache, 0, 0)) {
    constexpr int kLine = kCacheLineBytes / sizeof(T);
    for (int at = lane_index() % 8 * kLine; at < p.head_size; at += 8 * kLine)
      prefetch_line(row + at);
  }
  await_previous_kernel();

  if (4 * group_index() < kRows && block.has_keys()) {
    const DecodeRow row = block.row(grid, thread_index() / 8);
    copy_four_rows<T, D>(queries, 4 * group_index(), p.query.at<T>(row.token, row.head), p);
  }
  const auto fetch = [&](int step, int stage) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int first = pass * kPassKeys + 4 * group_index();
      if (Keys < kPassKeys && first >= Keys) break;
      copy_four_rows<T, D>(stage_at(stage), first, row_in(p.key_cache, step, pass), p);
      if (!kIsLatent)
        copy_four_rows<T, D>(stage_at(stage) + kValuesAt, first, row_in(p.value_cache, step, pass),
                             p);
    }
    look_up(step + 1);
  };

  Softmaxes<Tiles> softmaxes;
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    const DecodeRow row = block.row(grid, softmaxes.row_of(tile));
    softmaxes.seen[tile] = block.seen_from(p, row.position);
    softmaxes.positions[tile] = row.position;
    softmaxes.slopes[tile] = slope_of(p, row.head);
  }
  float weighted[Tiles][kOwnColumns / 16][4] = {};
  const auto use = [&](int step, int stage) {
    multiply_keys<T, D, Tiles, Keys>(shared, queries, stage_at(stage));
    block_barrier();
    softmaxes.template weigh<Keys>(p, shared, block.keys.begin + step * Keys);
    block_barrier();
    add_values<T, D, Tiles, Keys>(weighted, shared, stage_at(stage) + kValuesAt);
  };
  run_staged(ceil_div(greater(block.keys.end - block.keys.begin, 0), Keys), grid.stages, fetch,
             use);

  // Shared memory turns the sums' columns back into rows.
  auto* const sums = reinterpret_cast<float*>(queries);
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    const Mass mass{softmaxes.masses[tile].max, lane_sum(softmaxes.masses[tile].sum)};
    if (lane_index() == 0) shared.masses[tile * kTileRows + group_index()] = mass;
    float* own = sums + (tile * kTileRows + lane_index() % 4 * 2) * Layout::kSumPitch +
                 group_index() * kOwnColumns + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < kOwnColumns / 4; ++i)
      own[i % 2 * Layout::kSumPitch + i / 2 * 8] = weighted[tile][i / 4][i % 4];
  }
  block_barrier();
#pragma unroll 1
  for (int index = group_index(); index < lesser(block.rows, kRows); index += kGroups) {
    const DecodeRow row = block.row(grid, index);
    pieces.store_row<T>(p, row.token, row.head, block.piece, shared.masses[index],
                        sums + index * Layout::kSumPitch);
  }
}

// With less shared memory, a block takes one tile of rows and half the keys.
template <class T, int D, int Keys, int... Tiles>
auto* kernel_for(const AttentionPolicy& policy) {
  auto* kernel = decode_wide<T, D, 1, Keys / 2>;
  if (policy.piece_keys < Keys) return kernel;
  with_constant<Tiles...>(policy.rows / kTileRows, [&](auto tiles) {
    kernel = decode_wide<T, D, decltype(tiles)::value, Keys>;
  });
  return kernel;
}

}  // namespace

void run_wide_decode(Call& call, const AnyAttention& problem, const Pieces& pieces,
                     const AttentionPolicy& policy) {
  const DecodeGrid grid(problem, policy, pieces);
  with_half_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    constexpr int kKeys = Layout::kMostKeys;
    auto* kernel = problem.has_narrow_values()
                       ? kernel_for<T, kMaxKeySize, kKeys, 1, 2, 3, 4>(policy)
                       : kernel_for<T, kMaxHeadSize, kKeys / 2, 1, 2>(policy);
    launch_looking_ahead(call, kernel, grid.blocks(problem.sequences), policy, problem, pieces,
                         grid);
  });
}

}  // namespace hotops::gpu
