// The terms with mma.sync. A block takes one chunk of one key head, and each of its groups one
// value head, which it solves in registers.
#include "ops/delta_net/chunk_terms.h"

namespace hotops::gpu {
namespace {

constexpr int kBlocks = Chunks::kBlocks;
constexpr int kHeads = 2;  // a block
constexpr int kThreads = kHeads * kGroupLanes;

using Diagonal = DiagonalBlock[kBlocks];

template <class T, int Width>
struct Shared {
  static constexpr int kPitch = Chunks::pitch(Width);

  T keys[Chunks::kTokens][kPitch];
  union {
    Diagonal diagonals[kHeads];
    T queries[Chunks::kTokens][kPitch];
  };
  ChunkGates gates[kHeads];
};

// Replaces each block x by the transpose of (1 + x)⁻¹, reading only below x's diagonal. A lane
// substitutes forward through two columns. The whole block of threads calls it.
HOTOPS_DEVICE void invert(Diagonal& diagonal) {
  using Quad = Pack<float>;
  auto& x = diagonal[lane_index() / 8];
  const int column = lane_index() % 8;
  Quad::Values left[4] = {};
  Quad::Values right[4] = {};  // eight columns further, so zero in its upper half
  block_barrier();
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
    float a = i == column ? 1 : 0;
    float b = i == column + 8 ? 1 : 0;
#pragma unroll
    for (int j = 0; j < i; ++j) {
      const float entry = Quad::load(&x[i][j / 4 * 4]).values()[j % 4];
      a -= entry * left[j / 4][j % 4];
      if (j >= 8) b -= entry * right[j / 4][j % 4];
    }
    left[i / 4][i % 4] = a;
    if (i >= 8) right[i / 4][i % 4] = b;
  }
  block_barrier();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    Quad::round(left[i]).store(&x[column][4 * i]);
    Quad::round(right[i]).store(&x[column + 8][4 * i]);
  }
  block_barrier();
}

// Fills the blocks of `effect` on and above the diagonal, and the keys' scales unless null. The
// whole block of threads calls it, and it calls released() once it has done with the diagonals.
template <class T, int Width, class Released>
HOTOPS_DEVICE void solve(Wide (&effect)[kBlocks][kBlocks], float* scales, Shared<T, Width>& shared,
                         bool l2norm, Released released) {
  const ChunkGates& gates = shared.gates[group_index()];
  Diagonal& diagonal = shared.diagonals[group_index()];

  Block overlap[kBlocks][kBlocks] = {};
#pragma unroll 2
  for (int column = 0; column < Width; column += kSide) {
    Factor<T> keys[kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const T* corner = &shared.keys[i * kSide][column];
      const auto left = Factor<T>::load_left(corner, shared.kPitch);
      keys[i] = Factor<T>::load_right(corner, shared.kPitch);
#pragma unroll
      for (int j = 0; j <= i; ++j) add_product(overlap[i][j], left, keys[j]);
    }
  }

  Floats<2> rates[kBlocks];  // beta n
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    const Floats<2> norms = norm_factors(overlap[i][i], l2norm);
    store_scales(scales, gates, i, norms);
    Floats<2> factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rates[i][half] = gates.rate[i * kSide + row_of(half)] * norms[half];
      factors[half] = rates[i][half] * norms[half];
    }
#pragma unroll
    for (int j = 0; j <= i; ++j)
      overlap[i][j] = decayed(overlap[i][j], factors, gates.decays(i, j));
    store_block(diagonal[i], overlap[i][i]);
  }
  invert(diagonal);

  Wide inverses[kBlocks];  // negated
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    effect[i][i] = Wide::round(make_block(
        [&](int q, int e) { return rates[i][q % 2] * for_column(diagonal[i][row_of(q)], q, e); }));
    inverses[i] = negated_transpose(diagonal[i]);
  }
  block_barrier();
  released();

  // Substitution by blocks: each column of the effect follows from those on its left.
#pragma unroll
  for (int i = 1; i < kBlocks; ++i) {
    Block sums[kBlocks] = {};
#pragma unroll
    for (int m = 0; m < i; ++m) {
      const Wide right = Wide::round(overlap[i][m]);
#pragma unroll
      for (int j = 0; j <= m; ++j) add_product(sums[j], effect[j][m], right);
    }
#pragma unroll
    for (int j = 0; j < i; ++j) {
      Block product{};
      add_product(product, Wide::round(sums[j]), inverses[i]);
      effect[j][i] = Wide::round(product);
    }
  }
}

template <class T, int Width>
HOTOPS_DEVICE void store_writes(ChunkTerms<T, Width>& terms, const Wide (&effect)[kBlocks][kBlocks],
                                const Shared<T, Width>& shared) {
  const ChunkGates& gates = shared.gates[group_index()];
  Split<T> lasting[kBlocks][kBlocks];
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    const Block decays = make_block([&](int q, int e) { return gates.to_end(i, q, e); });
#pragma unroll
    for (int j = 0; j <= i; ++j) {
      lasting[j][i] = Split<T>::round(make_block(
          [&](int q, int e) { return effect[j][i].at(q, e) * decays.at(q / 2 * 2, e); }));
    }
  }
#pragma unroll 2
  for (int n = 0; n < Width / kSide; ++n) {
    Factor<T> keys[kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
      keys[i] = Factor<T>::load_transposed(&shared.keys[i * kSide][n * kSide], shared.kPitch);
    Block sums[kBlocks] = {};
#pragma unroll
    for (int i = kBlocks - 1; i >= 0; --i) {
#pragma unroll
      for (int j = 0; j <= i; ++j) add_product(sums[j], keys[i], lasting[j][i]);
      Factor<T>::round(sums[i]).store(terms.writes[i][n]);
    }
  }
}

template <class T, int Width>
HOTOPS_DEVICE void store_reads(ChunkTerms<T, Width>& terms, const Wide (&effect)[kBlocks][kBlocks],
                               const Shared<T, Width>& shared, float scale, bool l2norm) {
  const ChunkGates& gates = shared.gates[group_index()];
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    Block squares{};
    Block scores[kBlocks] = {};
#pragma unroll 2
    for (int column = 0; column < Width; column += kSide) {
      const auto queries = Factor<T>::load_left(&shared.queries[i * kSide][column], shared.kPitch);
      add_product(squares, queries, queries);
#pragma unroll
      for (int m = 0; m <= i; ++m) {
        const T* corner = &shared.keys[m * kSide][column];
        add_product(scores[m], queries, Factor<T>::load_right(corner, shared.kPitch));
      }
    }
    const Floats<2> norms = norm_factors(squares, l2norm);
    const Floats<2> factors{{scale * norms[0], scale * norms[1]}};
    store_scales(terms.scales.queries, gates, i, factors);

    Block sums[kBlocks] = {};
#pragma unroll
    for (int m = 0; m <= i; ++m) {
      const Wide left = Wide::round(decayed(scores[m], factors, gates.decays(i, m)));
#pragma unroll
      for (int j = 0; j <= m; ++j) add_product(sums[j], left, effect[j][m]);
    }
#pragma unroll
    for (int j = 0; j <= i; ++j)
      Factor<T>::round(sums[j]).store(terms.reads[terms.read_index(i, j)]);
  }
}

template <class T, int Width>
__global__ void __launch_bounds__(kThreads, 6)
    find_terms(DeltaRuleProblem p, ChunkTerms<T, Width>* all_terms) {
  auto& shared = *shared_memory<Shared<T, Width>>();
  const unsigned blocks_per_key = ceil_div(p.heads_per_key(), kHeads);
  const int key_head = static_cast<int>(blockIdx.x / blocks_per_key % p.key_heads);
  const int member = static_cast<int>(blockIdx.x % blocks_per_key) * kHeads + group_index();
  const bool spare = member >= p.heads_per_key();  // a group that only helps to load
  const int head = key_head * p.heads_per_key() + (spare ? 0 : member);
  // Last chunks first, so that the scan finds those that it starts with in L2.
  const int64_t tile = (gridDim.x - 1 - blockIdx.x) / blocks_per_key / p.key_heads;
  ChunkTerms<T, Width>& terms = all_terms[tile * p.value_heads + head];
  await_previous_kernel();

  const ChunkSpan chunk(p.sequences, tile, Chunks::kTokens);
  if (chunk.tokens == 0) return;
  const auto fetch = [&](T* to, const View<2>& from) {
    copy_tile<kThreads, Width>(to, from.at<T>(chunk.first, key_head), from.stride[0], chunk.tokens,
                               p.key_size);
    commit_copies();
  };

  fetch(shared.keys[0], p.k);
  ChunkGates& gates = shared.gates[group_index()];
  gates.set(load_gates(p.gates, chunk.first, chunk.tokens, head));
  await_copies<0>();
  block_barrier();

  Wide effect[kBlocks][kBlocks];
  solve(effect, spare ? nullptr : terms.scales.keys, shared, p.l2norm,
        [&] { fetch(shared.queries[0], p.q); });
  await_copies<0>();
  block_barrier();
  if (spare) return;

  store_reads(terms, effect, shared, p.scale, p.l2norm);
  store_writes(terms, effect, shared);
  terms.scales.state[lane_index()] = fast_exp2(gates.log_total());
}

}  // namespace

const void* compute_chunk_terms(Call& call, const DeltaRuleProblem& problem) {
  const int64_t tiles = ragged_tile_count(problem.tokens, problem.sequence_count, Chunks::kTokens);
  const int64_t blocks = tiles * problem.key_heads * ceil_div(problem.heads_per_key(), kHeads);
  const void* result = nullptr;
  with_chunk_types(problem, [&](auto element, auto width) {
    using T = decltype(element);
    constexpr int kWidth = decltype(width)::value;
    auto* terms = call.scratch<ChunkTerms<T, kWidth>>(tiles * problem.value_heads);
    // Less than any scan takes, so it fits wherever that does.
    const Policy policy = block_of(kThreads, sizeof(Shared<T, kWidth>));
    launch(call, find_terms<T, kWidth>, blocks, policy, problem, terms);
    result = terms;
  });
  return result;
}

}  // namespace hotops::gpu
