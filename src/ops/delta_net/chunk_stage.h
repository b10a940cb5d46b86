// A chunk of one value head in Hopper's shared memory, and how a warpgroup finds its terms there.
// Each of the four warps has a row of blocks of every matrix.
#pragma once

#include "gpu/hopper_mma.h"
#include "ops/delta_net/chunk_terms.h"

namespace hotops::gpu {

constexpr int kTokens = Chunks::kTokens;
constexpr int kBlocks = Chunks::kBlocks;
constexpr int kWidth = HopperScan::kWidth;
constexpr int kTileColumns = kTileRowBytes / 2;
constexpr int kQuarterBytes = 128;

using Tile = char[kTokens * kTileRowBytes];

struct ProbeMaps {
  CUtensorMap q, k;
};

HOTOPS_DEVICE void prefetch_probes(const ProbeMaps& maps, int key_head, int first) {
  for (int column = 0; column < kWidth; column += kTileColumns) {
    prefetch_box(maps.k, column, key_head, first);
    prefetch_box(maps.q, column, key_head, first);
  }
}

template <int N>
HOTOPS_DEVICE auto& flat(Block (&blocks)[N]) {
  return reinterpret_cast<float(&)[N * sizeof(Block) / sizeof(float)]>(blocks);
}

// Waits for a product, since which `Later` others were started.
template <int Later, int N>
HOTOPS_DEVICE void finish_product(Block (&sum)[N]) {
  await_products<Later>();
  pin(flat(sum));
}

template <class T>
class alignas(1024) ChunkStage {
 public:
  using Terms = ChunkTerms<T, kWidth>;

  struct {
    Tile keys, queries;  // one operand, as the state meets both at once
  } probes[kWidth / kTileColumns];
  typename Terms::Scales scales;
  union {
    decltype(Terms::writes) writes;
    char scores[kBlocks][2][2][kTokens / 8][kQuarterBytes];  // by eight rows: high, then low
  };
  union {
    typename Terms::Stored reads[kBlocks][kBlocks];  // [j][i]; those with i < j are zero
    uint4 lower[Chunks::kTriangle - 1][2][kGroupLanes];
  };
  ChunkGates gates;

  // From the first 16 columns of the keys or the queries to the nth.
  HOTOPS_DEVICE static constexpr int probe_offset(int n) {
    constexpr int kSteps = kTileColumns / kSide;
    return n / kSteps * 2 * sizeof(Tile) + n % kSteps * kSide * 2;
  }

  // One thread. It must also have `full` expect the bytes.
  HOTOPS_DEVICE void fetch_probes(const ProbeMaps& maps, int key_head, int first, Barrier& full) {
    for (int i = 0; i < kWidth / kTileColumns; ++i) {
      load_box(probes[i].keys, maps.k, full, i * kTileColumns, key_head, first);
      load_box(probes[i].queries, maps.q, full, i * kTileColumns, key_head, first);
    }
  }

  // Calls move(here, there, bytes) for each run of the terms.
  template <class Stored, class Move>
  HOTOPS_DEVICE void for_each_run(Stored& terms, Move move) {
    move(&scales, &terms.scales, sizeof(scales) + sizeof(writes));
    for (int j = 0; j < kBlocks; ++j)
      move(reads[j][j], terms.reads[Terms::read_index(j, j)], (kBlocks - j) * sizeof(reads[0][0]));
  }

  // From the probes and the gates. A whole warpgroup calls it, and meets at the barrier `team`.
  // The terms are ready for the tensor cores and the copy engine once it has met again.
  HOTOPS_DEVICE void find_terms(const DeltaRuleProblem& p, int tokens, int team) {
    const int warp = shuffle(group_index() % kBlocks, 0);
    if (tokens < kTokens) clear_probes_from(tokens, team);
    const Block own_effect = prepare_rows(p, warp);
    publish_shared_writes();
    team_barrier(team, kWarpgroupThreads);

    Wide effect[kBlocks];
    Split<T> lasting[kBlocks];
    substitute(effect, lasting, own_effect, warp);

    Block read_sums[kBlocks], write_sums[kWidth / kSide];  // with a row for each j
    start_reads(read_sums, effect);
    finish_product<0>(read_sums);
    Factor<T> rounded_reads[kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) rounded_reads[i] = Factor<T>::round(read_sums[i]);
    start_writes(write_sums, lasting);
    team_barrier(team, kWarpgroupThreads);  // The terms take the place of what led to them.
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
      store_matrices_transposed(reads[warp][i] + 8 * lane_index(), rounded_reads[i].quarters);
    finish_product<0>(write_sums);
#pragma unroll
    for (int n = 0; n < kWidth / kSide; ++n) {
      store_matrices_transposed(writes[warp][n] + 8 * lane_index(),
                                Factor<T>::round(write_sums[n]).quarters);
    }
    publish_shared_writes();
  }

 private:
  // Those tokens are another sequence's, and may hold NaN.
  HOTOPS_DEVICE void clear_probes_from(int token, int team) {
    constexpr int kTilePacks = sizeof(Tile) / kPackBytes;
    auto* packs = reinterpret_cast<uint4*>(probes);
#pragma unroll 1
    for (int i = token * kTileRowBytes / kPackBytes + thread_index() % kWarpgroupThreads;
         i < kTilePacks; i += kWarpgroupThreads) {
#pragma unroll
      for (int tile = 0; tile < sizeof(probes) / sizeof(Tile); ++tile)
        packs[tile * kTilePacks + i] = {};
    }
    publish_shared_writes();
    team_barrier(team, kWarpgroupThreads);
  }

  // Block (i, j) of the overlap for j < i, and for j = i of its negated inverse. Row 0 has none.
  HOTOPS_DEVICE void put_lower(int i, int j, const Wide& block) {
    auto& place = lower[i * (i + 1) / 2 + j - 1];
    place[0][lane_index()] = bit_cast<uint4>(block.high);
    place[1][lane_index()] = bit_cast<uint4>(block.low);
  }
  HOTOPS_DEVICE Wide lower_block(int i, int j) const {
    const auto& place = lower[i * (i + 1) / 2 + j - 1];
    const uint4 high = place[0][lane_index()], low = place[1][lane_index()];
    return {{{high.x, high.y, high.z, high.w}}, {{low.x, low.y, low.z, low.w}}};
  }

  HOTOPS_DEVICE static Block pick(const Block* blocks, int i) {
    return make_block([&](int q, int e) {
      const float first = i == 0 ? blocks[0].at(q, e) : blocks[1].at(q, e);
      const float second = i == 2 ? blocks[2].at(q, e) : blocks[3].at(q, e);
      return i < 2 ? first : second;
    });
  }

  // Leaves the scales, the scores and the lower blocks of row i. Returns effect(i, i).
  HOTOPS_DEVICE Block prepare_rows(const DeltaRuleProblem& p, int i) {
    Block of_keys[kBlocks], of_queries[2 * kBlocks];  // with the keys, and then with the queries
    const Operand keys = Operand::at(probes[0].keys), queries = Operand::at(probes[0].queries);
    const auto start = [&](auto& sums, const Operand& left) {
#pragma unroll
      for (int n = 0; n < kWidth / kSide; ++n)
        wgmma<T>(flat(sums), left + probe_offset(n), keys + probe_offset(n), n > 0);
    };
    begin_products();
    start(of_keys, keys);
    start(of_queries, queries);
    commit_products();
    Block decays[kBlocks];
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) decays[j] = gates.decays(i, j);
    if (i == 0) scales.state[lane_index()] = fast_exp2(gates.log_total());

    pin(flat(decays));
    finish_product<0>(of_keys);
    pin(flat(of_queries));
    const Floats<2> norms = norm_factors(pick(of_keys, i), p.l2norm);
    Floats<2> query_factors = norm_factors(pick(of_queries + kBlocks, i), p.l2norm);
    Floats<2> rates, factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rates[half] = gates.rate[i * kSide + row_of(half)] * norms[half];
      factors[half] = rates[half] * norms[half];
      query_factors[half] *= p.scale;
    }
    store_scales(scales.keys, gates, i, norms);
    store_scales(scales.queries, gates, i, query_factors);

    // Until the scores are stored, their place holds the block on the diagonal. Without branches,
    // the other blocks fill the waits of its inversion.
    auto& diagonal = reinterpret_cast<DiagonalBlock&>(scores[i]);
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      of_keys[j] = decayed(of_keys[j], factors, decays[j]);
      if (j == i) store_block(diagonal, of_keys[j]);
    }
    warp_barrier();
    Wide own_scores[kBlocks], overlaps[kBlocks - 1];
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      own_scores[j] = Wide::round(decayed(of_queries[j], query_factors, decays[j]));
      if (j < kBlocks - 1) overlaps[j] = Wide::round(of_keys[j]);
    }
    invert(diagonal);
#pragma unroll
    for (int j = 0; j < kBlocks - 1; ++j) {
      if (j < i) put_lower(i, j, overlaps[j]);
    }
    const Block effect = make_block(
        [&](int q, int e) { return rates[q % 2] * for_column(diagonal[row_of(q)], q, e); });
    if (i > 0) put_lower(i, i, negated_transpose(diagonal));
    warp_barrier();
#pragma unroll
    for (int n = 0; n < 4 * kBlocks; ++n) {
      const int j = n / 4, q = n % 4;
      const auto word = [&](int part) -> auto& {
        return reinterpret_cast<uint32_t*>(scores[i][q % 2][part][2 * j + q / 2])[lane_index()];
      };
      word(0) = own_scores[j].high.quarters[q];
      word(1) = own_scores[j].low.quarters[q];
    }
    return effect;
  }

  // Replaces x by the transpose of (1 + x)⁻¹, reading only below x's diagonal. A lane substitutes
  // forward through a column.
  HOTOPS_DEVICE static void invert(DiagonalBlock& x) {
    using Quad = Pack<float>;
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
    for (int i = 0; i < 4; ++i) {
      if (lane_index() < kSide) Quad::round(own[i]).store(&x[column][4 * i]);
    }
    warp_barrier();
  }

  // Row j of the effect: each block follows from those on its left. `lasting` is the same, times
  // the decay until the chunk's end.
  HOTOPS_DEVICE void substitute(Wide (&effect)[kBlocks], Split<T> (&lasting)[kBlocks],
                                const Block& own, int j) const {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      Block block = make_block([&](int q, int e) { return i == j ? own.at(q, e) : 0; });
      if (i > 0) {
        Block sum{};
#pragma unroll
        for (int m = 0; m < i; ++m) add_product(sum, effect[m], lower_block(i, m));
        add_product(block, Wide::round(sum), lower_block(i, i));
      }
      effect[i] = Wide::round(block);
      lasting[i] = Split<T>::round(
          make_block([&](int q, int e) { return block.at(q, e) * gates.to_end(i, q, e); }));
    }
  }

  template <class U>
  HOTOPS_DEVICE static void pin_factors(Split<U> (&x)[kBlocks]) {
#pragma unroll
    for (Split<U>& block : x) {
      pin(block.high.quarters);
      pin(block.low.quarters);
    }
  }

  HOTOPS_DEVICE void start_reads(Block (&sums)[kBlocks], Wide (&effect)[kBlocks]) const {
    const Operand high = Operand::unswizzled(scores, kQuarterBytes, sizeof(scores[0][0]));
    const Operand low = high + sizeof(scores[0][0][0]);
    pin_factors(effect);
    begin_products();
#pragma unroll
    for (int m = 0; m < kBlocks; ++m) {
      const int offset = 2 * m * kQuarterBytes;
      wgmma<BFloat16>(flat(sums), effect[m].low.quarters, high + offset, m > 0);
      wgmma<BFloat16>(flat(sums), effect[m].high.quarters, low + offset);
      wgmma<BFloat16>(flat(sums), effect[m].high.quarters, high + offset);
    }
    commit_products();
  }

  HOTOPS_DEVICE void start_writes(Block (&sums)[kWidth / kSide],
                                  Split<T> (&lasting)[kBlocks]) const {
    const Operand keys = Operand::at(probes[0].keys, sizeof(probes[0]));
    pin_factors(lasting);
    begin_products();
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const Operand rows = keys + i * kSide * kTileRowBytes;
      wgmma<T, Major::MN>(flat(sums), lasting[i].low.quarters, rows, i > 0);
      wgmma<T, Major::MN>(flat(sums), lasting[i].high.quarters, rows);
    }
    commit_products();
  }
};
static_assert(sizeof(ChunkStage<BFloat16>) == HopperScan::kTermsStageBytes);

// What the kernel of chunk_terms_sm90.cu leaves to a scan, which runs beside it. Each array is for
// [ragged tiles of a chunk each, value heads].
struct PendingTerms {
  void* terms = nullptr;  // null if there is no such kernel
  int32_t* are_ready = nullptr;
  int64_t most_own_tokens = INT64_MAX;  // the scan finds the terms of sequences up to this length
};

PendingTerms start_chunk_terms(Call& call, const DeltaRuleProblem& problem,
                               const DeltaRulePolicy& policy, const ProbeMaps& maps);

}  // namespace hotops::gpu
