// Decode on tensor cores. A block's piece of the context streams through shared memory, and each of
// its lane groups attends with a tile of eight rows to 16 keys of every stage.
//
// Both products are transposed (K Q^T and V^T P^T), so that eight rows fill the instruction.
//
// An FP8 cache stays bytes until it is in registers. Its products are in float16 whatever the
// query's dtype, as one instruction widens two codes to that. All sums are float32.
#include "gpu/lookahead.h"
#include "ops/attention/decode_block.h"

namespace hotops::gpu {
namespace {

// Row g's dot products with keys 2t, 2t + 1, 2t + 8 and 2t + 9. load(k, i) gets the A fragment of
// the keys' i-th 16 columns.
template <class T, int D, class Load>
HOTOPS_DEVICE Floats<4> multiply_keys(const uint32_t (&query)[D / 32][4], Load load) {
  float sums[2][4] = {};
#pragma unroll
  for (int i = 0; i < D / 16; ++i) {
    uint32_t k[4];
    load(k, i);
    mma<T>(sums[i % 2], k, query[i / 2][i % 2 * 2], query[i / 2][i % 2 * 2 + 1]);
  }
  // So far a lane has keys g and g + 8, of rows 2t and 2t + 1.
  const int g = lane_index() / 4;
  Floats<4> products;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int from = (lane_index() % 4 * 2 + i % 2) * 4 + g / 2;
    const float even = shuffle(sums[0][i / 2 * 2] + sums[1][i / 2 * 2], from);
    const float odd = shuffle(sums[0][i / 2 * 2 + 1] + sums[1][i / 2 * 2 + 1], from);
    products[i] = g % 2 == 0 ? even : odd;
  }
  return products;
}

// weighted = weighted * shrinks + values^T weights^T. load(v, i) gets the A fragment of the values'
// i-th 16 columns.
template <class T, int Parts, class Load>
HOTOPS_DEVICE void add_values(float (&weighted)[Parts][4], const float (&shrinks)[2],
                              const Floats<4>& weights, Load load) {
  // After the first few steps a maximum seldom rises.
  if (Parts <= 8 || warp_any(shrinks[0] != 1 || shrinks[1] != 1)) {
#pragma unroll
    for (int i = 0; i < 4 * Parts; ++i) weighted[i / 4][i % 4] *= shrinks[i % 2];
  }
#pragma unroll
  for (int i = 0; i < Parts; ++i) {
    uint32_t v[4];
    load(v, i);
    mma<T>(weighted[i], v, round_to_word<T>(weights[0], weights[1]),
           round_to_word<T>(weights[2], weights[3]));
  }
}

// How a group copies and reads its tile of a 16-bit cache: 16 rows of keys, and then 16 of values.
template <class T, int D>
class HalfTiles {
  static constexpr int kRows = 2 * kTileKeys;

 public:
  using Stored = T;
  static constexpr int kLength = kRows * D;  // in 16-bit elements
  static constexpr float kWeightUnit = 1;

  // Lane i names the tile's i-th row.
  HOTOPS_DEVICE static void copy(T* tile, const T* row, const AnyAttention& p) {
    // Many caches would push the step's code and activations out of L2. At 128 sequences, that
    // cost Llama-3.1-8B 1% on an H200.
    const Retention retention(p.sequences >= 8);
    const T* rows[kRows / 4];
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) rows[i] = shuffle_address(row, 4 * i + lane_index() / 8);
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) copy_four_rows<T, D>(tile, 4 * i, rows[i], p, retention);
  }

  // Which of 16 columns is in row g + 8 * half of the result.
  HOTOPS_DEVICE static int column(int g, int half) { return g + 8 * half; }

  HOTOPS_DEVICE void load_query(const T* queries) {
#pragma unroll
    for (int i = 0; i < D / 32; ++i) load_matrices(query_[i], queries + query_offset<D>(i));
  }

  HOTOPS_DEVICE Floats<4> products(const T* tile) const {
    return multiply_keys<T, D>(
        query_, [&](uint32_t(&k)[4], int i) { load_matrices(k, tile + key_offset<D>(i)); });
  }

  HOTOPS_DEVICE static void add(float (&weighted)[D / 16][4], const float (&shrinks)[2],
                                const Floats<4>& weights, const T* tile) {
    add_values<T>(weighted, shrinks, weights, [&](uint32_t(&v)[4], int i) {
      load_matrices_transposed(v, tile + kTileKeys * D + value_offset<D>(i));
    });
  }

 private:
  uint32_t query_[D / 32][4] = {};
};

// The same for an FP8 cache. Each of the tile's 16 rows is a key and then its value, which keeps a
// row to whole lines of 128 bytes. One load of matrices covers 32 columns.
template <class T, int D>
class Fp8Tiles {
 public:
  using Stored = Float8;
  static constexpr int kLength = kTileKeys * D;
  // Weights are at most 1. Lifted to the top of float16's range, those down to 2^-29 keep all
  // their bits, so the many faint keys of a long context still count.
  static constexpr float kWeightUnit = 0x1p15F;

  HOTOPS_DEVICE static void copy(T* tile, const Float8* row, const AnyAttention& p) {
    constexpr int kRowLanes = lesser(D / kPackBytes, 8);
    constexpr int kTurns = kRowLanes / 4;  // to cover both a key and its value
    const int lane = lane_index();
    const int first = lane % kRowLanes * kPackBytes;
    const auto side = [&](int i) { return kTurns == 1 ? lane / 4 % 2 : i % 2; };
    const Float8* rows[4 * kTurns];
#pragma unroll
    for (int i = 0; i < 4 * kTurns; ++i) {
      rows[i] = shuffle_address(row, side(i) * kTileKeys + i / kTurns * 4 + lane / 8);
    }
#pragma unroll
    for (int i = 0; i < 4 * kTurns; ++i) {
      const int width = rows[i] != nullptr ? p.head_size - first : 0;
      const Float8* source = rows[i] != nullptr ? rows[i] + first : p.query.at<Float8>();
      T* to = tile + tile_offset<D>(i / kTurns * 4 + lane / 8, lane % 8) + i % kTurns * D / 2;
#pragma unroll
      for (int column = 0; column < D; column += 128) {
        copy_async(to + column / 2, source + column, column < width);
      }
    }
  }

  // Transposing moves pairs of bytes, so a lane gets two neighbouring columns of the values.
  HOTOPS_DEVICE static int column(int g, int half) { return 2 * g + half; }

  // A lane gets four neighbouring columns in each 16 of a key, so it takes those of the query.
  HOTOPS_DEVICE void load_query(const T* queries) {
    const int t = lane_index() % 4;
#pragma unroll
    for (int i = 0; i < D / 16; ++i) {
      const T* pack = queries + tile_offset<D>(lane_index() / 4, 2 * i + t / 2);
      const uint64_t words = reinterpret_cast<const uint64_t*>(pack)[t % 2];
      query_[i / 2][i % 2 * 2] = static_cast<uint32_t>(words);
      query_[i / 2][i % 2 * 2 + 1] = static_cast<uint32_t>(words >> 32);
    }
    if constexpr (std::is_same_v<T, BFloat16>) convert_query();
  }

  HOTOPS_DEVICE Floats<4> products(const T* tile) const {
    uint32_t codes[4];
    Floats<4> products = multiply_keys<Float16, D>(query_, [&](uint32_t(&k)[4], int i) {
      if (i % 2 == 0) load_matrices(codes, tile + value_offset<D>(i / 2));
      halves_of_codes(k[0], k[2], codes[i % 2]);
      halves_of_codes(k[1], k[3], codes[i % 2 + 2]);
    });
#pragma unroll
    for (float& product : products.values) product *= query_unit_;
    return products;
  }

  HOTOPS_DEVICE static void add(float (&weighted)[D / 16][4], const float (&shrinks)[2],
                                Floats<4> weights, const T* tile) {
#pragma unroll
    for (float& weight : weights.values) weight *= kWeightUnit;
    uint32_t codes[4];
    add_values<Float16>(weighted, shrinks, weights, [&](uint32_t(&v)[4], int i) {
      if (i % 2 == 0) load_matrices_transposed(codes, tile + value_offset<D>(D / 32 + i / 2));
      halves_of_codes</*EvenThenOdd=*/true>(v[0], v[1], codes[i % 2]);
      halves_of_codes</*EvenThenOdd=*/true>(v[2], v[3], codes[i % 2 + 2]);
    });
  }

 private:
  // A power of two brings the row's largest element to the top of float16's range. All that are
  // at least 2^-31 of it stay exact.
  HOTOPS_DEVICE void convert_query() {
    float peaks[4] = {};
#pragma unroll
    for (int i = 0; i < D / 8; ++i) {
      const Floats<2> x = floats_of_word<T>(query_[i / 4][i % 4]);
      peaks[i % 4] = fmaxf(peaks[i % 4], fmaxf(fabsf(x[0]), fabsf(x[1])));
    }
    const float peak = lane_max(fmaxf(fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3])), 4);
    const uint32_t exponent = greater(bit_cast<uint32_t>(peak) >> 23, 15U) - 14;
    query_unit_ = bit_cast<float>(exponent << 23);
    const auto inverse = bit_cast<float>((254 - exponent) << 23);
#pragma unroll
    for (int i = 0; i < D / 8; ++i) {
      const Floats<2> x = floats_of_word<T>(query_[i / 4][i % 4]);
      query_[i / 4][i % 4] = round_to_word<Float16>(x[0] * inverse, x[1] * inverse);
    }
  }

  uint32_t query_[D / 32][4] = {};
  float query_unit_ = 1;
};

template <class T, int D, class Tiles>
__global__ void __launch_bounds__(AttentionPolicy::kMaxThreads, D >= 256 ? 1 : 2)
    decode(AnyAttention p, Pieces pieces, DecodeGrid grid, Lookahead ahead) {
  using Stored = typename Tiles::Stored;
  constexpr int kTile = Tiles::kLength;
  const int lane = lane_index();
  const int g = lane / 4;
  const int t = lane % 4;
  const DecodePlace place(grid);
  const int key_groups = grid.key_tiles.value();
  const int row_tile = grid.key_tiles.split(group_index()).quotient;
  const int key_group = group_index() - row_tile * key_groups;
  const int own_row = row_tile * kTileRows + g;
  T* queries = shared_memory<T>() + row_tile * kTileRows * D;
  // A stage has keys and values for each key group.
  T* ring = shared_memory<T>() + grid.rows * D + key_group * kTile;

  // The lower lanes find the rows of the group's keys, and the upper ones those of its values.
  const bool finds_keys = lane < kTileKeys;
  const Stored* cache = finds_keys ? p.key_cache.at<Stored>(0, 0, place.kv_head)
                                   : p.value_cache.at<Stored>(0, 0, place.kv_head);
  const int64_t block_stride = finds_keys ? p.key_cache.stride[0] : p.value_cache.stride[0];
  const int64_t key_stride = finds_keys ? p.key_cache.stride[1] : p.value_cache.stride[1];
  prefetch_ahead(ahead);
  if (!p.settled) await_previous_kernel();

  const DecodeBlock block(p, pieces, grid, place);
  if (!block.has_work(pieces)) return await_previous_kernel();
  const int step_keys = key_groups * kTileKeys;
  const int own_first = block.keys.begin + key_group * kTileKeys;
  const auto own_key = [&](int step) { return own_first + step * step_keys + lane % kTileKeys; };

  // Each step's pages are looked up one step before its copies start.
  const auto look_up = [&](int step) {
    return p.block_tables.integer(block.sequence, block.page_of(grid, own_key(step)).quotient);
  };
  int64_t page = block.has_keys() ? look_up(0) : 0;
  const auto cached_row = [&](int step) -> const Stored* {
    const bool live = own_key(step) < block.keys.end && page >= 0 && page < p.blocks;
    return live ? cache + page * block_stride +
                      block.page_of(grid, own_key(step)).remainder * key_stride
                : nullptr;
  };
  if (const Stored* row = blockIdx.x < ahead.blocks && row_tile == 0 ? cached_row(0) : nullptr) {
    // Later these rows would queue behind the weights.
#pragma unroll 1
    for (int at = 0; at < p.head_size; at += kCacheLineBytes / sizeof(Stored))
      prefetch_line(row + at);
  }
  await_previous_kernel();
  const float slope = slope_of(p, block.row(grid, own_row).head);
  const int position = block.row(grid, own_row).position;
  const KeyRange visible = block.seen_from(p, position);
#pragma unroll 1
  for (int first = 4 * key_group; first < kTileRows && block.has_keys(); first += 4 * key_groups) {
    const DecodeRow row = block.row(grid, row_tile * kTileRows + first + lane / 8);
    copy_four_rows<T, D>(queries, first, p.query.at<T>(row.token, row.head), p);
  }
  const auto fetch = [&](int step, int stage) {
    if (row_tile > 0) return;
    const Stored* row = cached_row(step);
    page = look_up(step + 1);
    Tiles::copy(ring + stage * key_groups * kTile, row, p);
  };

  Tiles tiles;
  Mass mass;                       // of row g; the sum covers this lane's keys
  float weighted[D / 16][4] = {};  // two columns in each 16, of rows 2t and 2t + 1
  const auto use = [&](int step, int stage) {
    if (step == 0) tiles.load_query(queries);
    const T* tile = ring + stage * key_groups * kTile;
    Floats<4> scores = tiles.products(tile);
    const auto key_of = [&](int i) {
      return own_first + step * step_keys + i / 2 * 8 + 2 * t + i % 2;
    };
    float factor = p.scale * kLog2E;
    if (p.softcap > 0 || p.alibi_slopes) {
      factor = 1;
#pragma unroll
      for (int i = 0; i < 4; ++i) scores[i] = score_of(p, scores[i], slope, position - key_of(i));
    }
    float max = mass.max;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scores[i] = visible.holds(key_of(i)) ? scores[i] * factor : -kInfinity;
      max = fmaxf(max, scores[i]);
    }
    max = lane_max(max, 4);
    const float shrink = fast_exp2(mass.max - finite_or_zero(max));
    mass = {max, mass.sum * shrink};
#pragma unroll
    for (int i = 0; i < 4; ++i) mass.sum += scores[i] = fast_exp2(scores[i] - finite_or_zero(max));

    const float shrinks[2] = {shuffle(shrink, 8 * t), shuffle(shrink, 8 * t + 4)};
    Tiles::add(weighted, shrinks, scores, tile);
  };
  run_staged(ceil_div(greater(block.keys.end - block.keys.begin, 0), step_keys), grid.stages, fetch,
             use);

  // Join each tile's key groups. Every lane goes on serving row g.
  constexpr int kRow = D + 4;
  const int first_of_tile = row_tile * key_groups * kTileRows;
  auto* all_sums = shared_memory<float>();  // [groups][kTileRows][kRow]
  float* sums = all_sums + first_of_tile * kRow;
  Mass* masses =
      reinterpret_cast<Mass*>(all_sums + group_count() * kTileRows * kRow) + first_of_tile;
  mass.sum = lane_sum(mass.sum, 4);
  if (t == 0) masses[key_group * kTileRows + g] = mass;
#pragma unroll
  for (int i = 0; i < D / 4; ++i) {
    const int column = i / 4 * 16 + Tiles::column(g, i / 2 % 2);
    sums[(key_group * kTileRows + 2 * t + i % 2) * kRow + column] = weighted[i / 4][i % 4];
  }
  block_barrier();
  if (own_row >= block.rows) return;

  constexpr int kMaxGroups = AttentionPolicy::kMaxThreads / kGroupLanes;
  float shares[kMaxGroups];
  mass = {};
#pragma unroll
  for (int group = 0; group < kMaxGroups; ++group) {
    shares[group] = group < key_groups ? masses[group * kTileRows + g].max : -kInfinity;
    mass.max = fmaxf(mass.max, shares[group]);
  }
#pragma unroll
  for (int group = 0; group < kMaxGroups; ++group) {
    shares[group] = fast_exp2(shares[group] - finite_or_zero(mass.max));
    if (group < key_groups) mass.sum += shares[group] * masses[group * kTileRows + g].sum;
    shares[group] *= 1 / Tiles::kWeightUnit;
  }
  const DecodeRow row = block.row(grid, own_row);
  const auto joined = [&](int column) {
    Floats<4> total{};
#pragma unroll
    for (int group = 0; group < kMaxGroups; ++group) {
      const float* from = sums + (group * kTileRows + g) * kRow + column;
      const auto part = (group < key_groups ? Pack<float>::load(from) : Pack<float>{}).values();
#pragma unroll
      for (int i = 0; i < 4; ++i) total[i] += shares[group] * part[i];
    }
    return total;
  };
  pieces.store_row<T>(p, row.token, row.head, block.piece, mass, 16 * key_group + 4 * t,
                      16 * key_groups, joined);
}

void run_decode(Call& call, const AnyAttention& problem, const Pieces& pieces,
                const AttentionPolicy& policy) {
  const DecodeGrid grid(problem, policy, pieces);
  with_half_type(problem.dtype, [&](auto element) {
    with_constant<64, 128, 256>(padded_head_size(problem.head_size), [&](auto columns) {
      using T = decltype(element);
      constexpr int D = decltype(columns)::value;
      auto* kernel =
          problem.fp8_cache ? decode<T, D, Fp8Tiles<T, D>> : decode<T, D, HalfTiles<T, D>>;
      launch_looking_ahead(call, kernel, grid.blocks(problem.sequences), policy, problem, pieces,
                           grid);
    });
  });
}

void run(Call& call, const DecodeProblem& specific, const AttentionPolicy& policy) {
  const AnyAttention problem = any_attention(specific);
  const Pieces pieces = plan_pieces(call, problem, policy);
  (suits_wide_decode(problem) ? run_wide_decode : run_decode)(call, problem, pieces, policy);
  merge_pieces(call, problem, pieces, policy.starts_next_early);
}

HOTOPS_PROVIDE(decode_attention_kernel, GpuTier::sm80, run);

}  // namespace
}  // namespace hotops::gpu
