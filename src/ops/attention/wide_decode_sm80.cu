// Decode for heads of over 256 columns, and for latent attention, whose values lie in its keys.
//
// One lane group could not hold such rows and still keep loads in flight. So all eight work on
// every row, in three phases a step: they share the keys and the depth for the scores, the rows for
// the softmax, and the columns for the values. Both products are transposed, as in decode_sm80.cu.
#include "gpu/lookahead.h"
#include "ops/attention/decode_block.h"

namespace hotops::gpu {
namespace {

using Layout = WideDecodeTile;
constexpr int kGroups = Layout::kThreads / kGroupLanes;
constexpr int kPassKeys = 4 * kGroups;
constexpr int kPasses = Layout::kMostKeys / kPassKeys;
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

template <class T, int D, int Tiles>
HOTOPS_DEVICE void multiply_keys(Exchange<T, Tiles * kTileRows>& shared, const DecodeGrid& grid,
                                 const T* queries, const T* keys) {
  const auto [share, key_tile] = grid.key_tiles.split(group_index());
  const int shares = grid.key_tiles.split(kGroups).quotient;
  keys += key_tile * kTileKeys * D;
  float sums[Tiles][2][4] = {};
#pragma unroll 3
  for (int part = share; part < D / 32; part += shares) {
    uint32_t k[2][4], q[Tiles][4];
    load_matrices(k[0], keys + key_offset<D>(2 * part));
    load_matrices(k[1], keys + key_offset<D>(2 * part + 1));
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile)
      load_matrices(q[tile], queries + tile * kTileRows * D + query_offset<D>(part));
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

// One row's softmax, which a group keeps. A lane has the sum of its own keys.
struct RowSoftmax {
  KeyRange seen;
  int position;
  float slope;
  Mass mass;

  template <class T, int Rows>
  HOTOPS_DEVICE void weigh(const AnyAttention& p, Exchange<T, Rows>& shared, int row, int first_key,
                           int step_keys) {
    constexpr int kOwnKeys = Layout::kMostKeys / kGroupLanes;
    float scores[kOwnKeys];
    float max = mass.max;
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) {
      const int own = lane_index() + i * kGroupLanes;
      float product = 0;
#pragma unroll
      for (int share = 0; share < kGroups; ++share) {
        const int at = own + share * step_keys;
        if (at < kGroups * kTileKeys) product += shared.scores[row][at];
      }
      const float score = score_of(p, product, slope, position - first_key - own);
      scores[i] = own < step_keys && seen.holds(first_key + own) ? score : -kInfinity;
      max = fmaxf(max, scores[i]);
    }
    max = lane_max(max);
    const float shrink = fast_exp2(mass.max - finite_or_zero(max));
    mass = {max, mass.sum * shrink};
    if (lane_index() == 0) shared.shrinks[row] = shrink;
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) {
      const float weight = fast_exp2(scores[i] - finite_or_zero(max));
      mass.sum += weight;
      shared.weights[row][lane_index() + i * kGroupLanes] = from_float<T>(weight);
    }
  }
};

// `weighted` has columns g and g + 8 in each 16 of the group's, of rows 2t and 2t + 1 in each tile.
template <class T, int D, int Tiles>
HOTOPS_DEVICE void add_values(float (&weighted)[Tiles][kOwnColumns / 16][4],
                              const Exchange<T, Tiles * kTileRows>& shared, const T* values,
                              int step_keys) {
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
#pragma unroll 2
  for (int key = 0; key < step_keys; key += kTileKeys) {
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

template <class T, int D, int Tiles>
__global__ void __launch_bounds__(Layout::kThreads, 1)
    decode_wide(AnyAttention p, Pieces pieces, DecodeGrid grid, Lookahead ahead) {
  constexpr int kRows = Tiles * kTileRows;
  constexpr bool kIsLatent = D > kMaxHeadSize;
  static_assert(sizeof(Exchange<T, kRows>) <= Layout::exchange_bytes(kRows));
  auto& shared = *shared_memory<Exchange<T, kRows>>();
  T* const queries = reinterpret_cast<T*>(&shared + 1);
  const int step_keys = grid.key_tiles.value() * kTileKeys;
  const int values_at = kIsLatent ? 0 : step_keys * D;  // in a stage
  const auto stage_at = [&](int stage) {
    return queries + kRows * D + stage * (step_keys * D + values_at);
  };
  const DecodePlace place(grid);
  prefetch_ahead(ahead);
  if (!p.settled) await_previous_kernel();

  const DecodeBlock block(p, pieces, grid, place);
  if (!block.has_work(pieces)) return await_previous_kernel();

  // Eight lanes copy a key. Each step's pages are looked up one step before its copies start.
  const auto own_key = [&](int step, int pass) {
    return block.keys.begin + step * step_keys + pass * kPassKeys + thread_index() / 8;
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
      if (first >= step_keys) break;
      copy_four_rows<T, D>(stage_at(stage), first, row_in(p.key_cache, step, pass), p);
      if (!kIsLatent)
        copy_four_rows<T, D>(stage_at(stage) + values_at, first, row_in(p.value_cache, step, pass),
                             p);
    }
    look_up(step + 1);
  };

  RowSoftmax softmaxes[Tiles];
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    const DecodeRow row = block.row(grid, tile * kTileRows + group_index());
    softmaxes[tile] = {block.seen_from(p, row.position), row.position, slope_of(p, row.head)};
  }
  float weighted[Tiles][kOwnColumns / 16][4] = {};
  const auto use = [&](int step, int stage) {
    multiply_keys<T, D, Tiles>(shared, grid, queries, stage_at(stage));
    block_barrier();
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      softmaxes[tile].weigh(p, shared, tile * kTileRows + group_index(),
                            block.keys.begin + step * step_keys, step_keys);
    }
    block_barrier();
    add_values<T, D>(weighted, shared, stage_at(stage) + values_at, step_keys);
  };
  run_staged(ceil_div(greater(block.keys.end - block.keys.begin, 0), step_keys), grid.stages, fetch,
             use);

  // Shared memory turns the sums' columns back into rows.
  auto* const sums = reinterpret_cast<float*>(queries);
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    const Mass mass{softmaxes[tile].mass.max, lane_sum(softmaxes[tile].mass.sum)};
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
#pragma unroll 1
    for (int column = 4 * lane_index(); column < p.value_size; column += 4 * kGroupLanes) {
      const auto sum = Pack<float>::load(sums + index * Layout::kSumPitch + column).values();
      pieces.store<T>(p, row.token, row.head, block.piece, column, sum, shared.masses[index]);
    }
  }
}

}  // namespace

void run_wide_decode(Call& call, const AnyAttention& problem, const Pieces& pieces,
                     const AttentionPolicy& policy) {
  const DecodeGrid grid(problem, policy, pieces);
  with_half_type(problem.dtype, [&](auto element) {
    with_constant<1, 2, 3, 4>(policy.rows / kTileRows, [&](auto tiles) {
      using T = decltype(element);
      constexpr int kTiles = decltype(tiles)::value;
      auto* kernel = decode_wide<T, kMaxKeySize, kTiles>;
      if constexpr (kTiles <= Layout::kMostPlainTiles) {
        if (!problem.has_narrow_values()) kernel = decode_wide<T, kMaxHeadSize, kTiles>;
      }
      launch_looking_ahead(call, kernel, grid.blocks(problem.sequences), policy, problem, pieces,
                           grid);
    });
  });
}

}  // namespace hotops::gpu
