// A chunk of one value head in Hopper's shared memory, and how one warp finds its terms there.
//
// These chunks have two blocks of tokens. All their matrices then fit a warp's registers, and the
// terms of a token take a quarter of the instructions that they do in a chunk of four blocks.
#pragma once

#include "gpu/hopper_mma.h"
#include "ops/delta_net/chunk_terms.h"

namespace hotops::gpu {

constexpr int kTokens = HopperScan::kTokens;
constexpr int kBlocks = kTokens / kSide;
constexpr int kWidth = HopperScan::kWidth;
constexpr int kColumnBlocks = kWidth / kSide;
constexpr int kTileColumns = kTileRowBytes / 2;
static_assert(kBlocks == 2 && kCheckpointAlignment % kTokens == 0);

using Tile = char[kTokens * kTileRowBytes];

struct ProbeMaps {
  CUtensorMap q, k;
};

struct alignas(1024) Probes {
  struct {
    Tile keys, queries;  // one operand, as the state meets both at once
  } halves[kWidth / kTileColumns];

  // From the first 16 columns of the keys or the queries to the nth, before the swizzle.
  HOTOPS_DEVICE static constexpr int offset(int n) {
    constexpr int kSteps = kTileColumns / kSide;
    return n / kSteps * 2 * sizeof(Tile) + n % kSteps * kSide * 2;
  }

  // One thread. It must also have `full` expect the bytes.
  HOTOPS_DEVICE void fetch(const ProbeMaps& maps, int key_head, int first, Barrier& full) {
    for (int i = 0; i < kWidth / kTileColumns; ++i) {
      load_box(halves[i].keys, maps.k, full, i * kTileColumns, key_head, first);
      load_box(halves[i].queries, maps.q, full, i * kTileColumns, key_head, first);
    }
  }

  // A warp. Those tokens are another sequence's, and may hold NaN.
  HOTOPS_DEVICE void clear_from(int token) {
    constexpr int kTilePacks = sizeof(Tile) / kPackBytes;
    auto* packs = reinterpret_cast<uint4*>(halves);
#pragma unroll 1
    for (int i = token * kTileRowBytes / kPackBytes + lane_index(); i < kTilePacks;
         i += kGroupLanes) {
#pragma unroll
      for (int tile = 0; tile < sizeof(halves) / sizeof(Tile); ++tile)
        packs[tile * kTilePacks + i] = {};
    }
    warp_barrier();
  }
};

// Gives a warp the nth 16 columns of 16 rows, which count the keys and then the queries. Each kind
// of factor has its own order of registers, or the compiler would move them for every product.
template <class T>
class ProbeReader {
 public:
  HOTOPS_DEVICE explicit ProbeReader(const Probes& probes) : first_(probes.halves[0].keys) {
    // Without the shuffle, the compiler keeps every address in a register between chunks.
    const int lane = shuffle(lane_index(), lane_index());
    down_ = swizzled_offset(lane % 16, lane / 16 % 2);
    across_ = swizzled_offset(lane / 16 % 2 * 8 + lane % 8, lane / 8 % 2);
  }

  HOTOPS_DEVICE Factor<T> left(int row_block, int n) const {
    Factor<T> x;
    load_matrices(x.quarters, at(row_block, n, down_));
    return x;
  }
  HOTOPS_DEVICE Factor<T> right(int row_block, int n) const {
    uint32_t m[4];
    load_matrices(m, at(row_block, n, across_));
    return {{m[0], m[2], m[1], m[3]}};
  }
  HOTOPS_DEVICE Factor<T> right_transposed(int row_block, int n) const {
    uint32_t m[4];
    load_matrices_transposed(m, at(row_block, n, down_));
    return {{m[0], m[2], m[1], m[3]}};
  }

 private:
  HOTOPS_DEVICE const char* at(int row_block, int n, int own) const {
    const int columns = Probes::offset(n) % kTileRowBytes;
    return first_ + (Probes::offset(n) - columns + row_block * kSide * kTileRowBytes) +
           (own ^ columns);
  }

  const char* first_;
  int down_, across_;
};

// As ChunkTerms.
template <class T>
struct alignas(128) Terms {
  using Stored = T[kSide * kSide];

  Stored writes[kBlocks][kColumnBlocks];
  Stored reads[kBlocks][kBlocks];  // [j][i]
  float key_scales[kTokens], query_scales[kTokens];
  float decay[kGroupLanes];
};
static_assert(sizeof(Terms<BFloat16>) == HopperScan::kTermsBytes);

// A warp's shared memory for finding terms.
class TermsFinder {
 public:
  // It writes no terms until await_room() has returned. A barrier of the warp publishes them.
  template <class T, class AwaitRoom>
  HOTOPS_DEVICE void find(const DeltaRuleProblem& p, Probes& probes, const ChunkGates& gates,
                          int tokens, Terms<T>& terms, AwaitRoom await_room) {
    if (tokens < kTokens) probes.clear_from(tokens);
    const ProbeReader<T> reader(probes);
    Rows rows[kBlocks];
    Wide scores[kTriangle], effect[kTriangle];
    Split<T> lasting[kTriangle];
    const Wide overlap = compare(p, reader, gates, rows, scores);
    invert_diagonal();
    find_effect(gates, rows, overlap, effect, lasting);

    Block reads[kTriangle] = {};  // with a row for each j
    add_product(reads[0], effect[0], scores[0]);
    add_product(reads[1], effect[0], scores[1]);
    add_product(reads[2], effect[2], scores[2]);
    add_product(reads[1], effect[1], scores[2]);

    await_room();
#pragma unroll
    for (int t = 0; t < kTriangle; ++t) store<T>(terms.reads[earlier(t)][later(t)], reads[t]);
    store<T>(terms.reads[1][0], Block{});
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      store_scales(terms.key_scales, gates, i, rows[i].key_factors);
      store_scales(terms.query_scales, gates, i, rows[i].query_factors);
    }
    terms.decay[lane_index()] = fast_exp2(gates.log_total());
    store_writes(reader, lasting, terms);
    publish_shared_writes();
  }

 private:
  // A triangle's blocks pair the first tokens with themselves, the last with the first, and the
  // last with themselves.
  static constexpr int kTriangle = 3;
  HOTOPS_DEVICE static constexpr int later(int t) { return t > 0 ? 1 : 0; }
  HOTOPS_DEVICE static constexpr int earlier(int t) { return t > 1 ? 1 : 0; }

  // For a lane's two rows of a block.
  struct Rows {
    Floats<2> key_factors, query_factors;
    Floats<2> rates;  // times the key's factor
  };

  template <class T>
  HOTOPS_DEVICE static void store(T* stored, const Block& transposed) {
    store_matrices_transposed(stored + 8 * lane_index(), Factor<T>::round(transposed).quarters);
  }

  // Leaves the overlap's two blocks on the diagonal in shared memory, and returns the third.
  template <class T>
  HOTOPS_DEVICE Wide compare(const DeltaRuleProblem& p, const ProbeReader<T>& probes,
                             const ChunkGates& gates, Rows (&rows)[kBlocks],
                             Wide (&scores)[kTriangle]) {
    Block of_keys[kTriangle] = {}, of_queries[kTriangle] = {}, squares[kBlocks] = {};
#pragma unroll
    for (int n = 0; n < kColumnBlocks; ++n) {
      const Factor<T> keys[] = {probes.left(0, n), probes.left(1, n)};
      const Factor<T> others[] = {probes.right(0, n), probes.right(1, n)};
      const Factor<T> queries[] = {probes.left(2, n), probes.left(3, n)};
#pragma unroll
      for (int t = 0; t < kTriangle; ++t) {
        add_product(of_keys[t], keys[later(t)], others[earlier(t)]);
        add_product(of_queries[t], queries[later(t)], others[earlier(t)]);
      }
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) add_product(squares[i], queries[i], queries[i]);
    }
    Floats<2> overlap_factors[kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      rows[i] = {norm_factors(of_keys[2 * i], p.l2norm), norm_factors(squares[i], p.l2norm), {}};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        rows[i].query_factors[half] *= p.scale;
        rows[i].rates[half] = gates.rate[i * kSide + row_of(half)] * rows[i].key_factors[half];
        overlap_factors[i][half] = rows[i].rates[half] * rows[i].key_factors[half];
      }
    }
#pragma unroll
    for (int t = 0; t < kTriangle; ++t) {
      const Block decays = gates.decays(later(t), earlier(t));
      of_keys[t] = decayed(of_keys[t], overlap_factors[later(t)], decays);
      scores[t] = Wide::round(decayed(of_queries[t], rows[later(t)].query_factors, decays));
    }
    warp_barrier();
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) store_block(diagonal_[i].block, of_keys[2 * i]);
    warp_barrier();
    return Wide::round(of_keys[1]);
  }

  // Replaces each x by the transpose of (1 + x)⁻¹, reading only below x's diagonal. Half of the
  // lanes take each, and a lane substitutes forward through a column.
  HOTOPS_DEVICE void invert_diagonal() {
    using Quad = Pack<float>;
    DiagonalBlock& x = diagonal_[lane_index() / kSide].block;
    // Without the shuffle, the compiler keeps the identity's column in registers between chunks.
    const int column = shuffle(lane_index(), lane_index() % kSide);
    Quad::Values own[4] = {};
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      float sum = i == column ? 1 : 0;
#pragma unroll
      for (int j = 0; j < i; ++j)
        sum -= Quad::load(&x[i][j / 4 * 4]).values()[j % 4] * own[j / 4][j % 4];
      own[i / 4][i % 4] = sum;
    }
    warp_barrier();
#pragma unroll
    for (int i = 0; i < 4; ++i) Quad::round(own[i]).store(&x[column][4 * i]);
    warp_barrier();
  }

  // `lasting` is the effect times the decay until the chunk's end.
  template <class T>
  HOTOPS_DEVICE void find_effect(const ChunkGates& gates, const Rows (&rows)[kBlocks],
                                 const Wide& overlap, Wide (&effect)[kTriangle],
                                 Split<T> (&lasting)[kTriangle]) const {
    const auto keep = [&](int t, const Block& block) {
      effect[t] = Wide::round(block);
      lasting[t] = Split<T>::round(
          make_block([&](int q, int e) { return block.at(q, e) * gates.to_end(later(t), q, e); }));
    };
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      keep(2 * j, make_block([&](int q, int e) {
             return rows[j].rates[q % 2] * for_column(diagonal_[j].block[row_of(q)], q, e);
           }));
    }
    Block carried{}, across{};
    add_product(carried, effect[0], overlap);
    add_product(across, Wide::round(carried), negated_transpose(diagonal_[1].block));
    keep(1, across);
  }

  template <class T>
  HOTOPS_DEVICE static void store_writes(const ProbeReader<T>& probes,
                                         const Split<T> (&lasting)[kTriangle], Terms<T>& terms) {
    constexpr int kBatch = 4;  // blocks of columns, whose products fill each other's waits
#pragma unroll
    for (int first = 0; first < kColumnBlocks; first += kBatch) {
      Factor<T> keys[kBatch][kBlocks];
#pragma unroll
      for (int i = 0; i < kBatch * kBlocks; ++i)
        keys[i / kBlocks][i % kBlocks] = probes.right_transposed(i % kBlocks, first + i / kBlocks);
      Block sums[kBatch][kBlocks] = {};
#pragma unroll
      for (int i = 0; i < kTriangle * kBatch; ++i) {
        const int t = i / kBatch, n = i % kBatch;
        add_product(sums[n][earlier(t)], lasting[t].low, keys[n][later(t)]);
        add_product(sums[n][earlier(t)], lasting[t].high, keys[n][later(t)]);
      }
#pragma unroll
      for (int i = 0; i < kBatch * kBlocks; ++i)
        store<T>(terms.writes[i % kBlocks][first + i / kBlocks], sums[i / kBlocks][i % kBlocks]);
    }
  }

  struct alignas(kPackBytes) {
    DiagonalBlock block;
    float padding[4];  // puts the two in different banks
  } diagonal_[kBlocks];
};

// What the kernel of chunk_terms_sm90.cu leaves to a scan, which runs beside it. Each array is for
// [ragged tiles of a chunk each, value heads].
struct PendingTerms {
  void* terms = nullptr;
  int32_t* are_ready = nullptr;
};

PendingTerms start_chunk_terms(Call& call, const DeltaRuleProblem& problem,
                               const DeltaRulePolicy& policy, const ProbeMaps& maps);

}  // namespace hotops::gpu
