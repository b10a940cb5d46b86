// How the terms of chunk.h are found, and the parts of that which both tiers share.
//
// Keys enter products as they are stored, so exactly, and n(i) is the factor that would normalise
// one. With d(i, j) the decay after token j through token i, and all matrices triangular:
//
//   overlap(i, j) = beta(i) n(i)² d(i, j) k(i)·k(j), for j < i
//   effect(j, i)  = beta(j) n(j) (1 + overlap)⁻¹(i, j)
//   writes(j)     = Σ effect(j, i) d(63, i) k(i)
//   reads(i, j)   = Σ effect(j, m) d(i, m) q(i)·k(m), times the op's scale and q's factor
//
// Where keys repeat these sums cancel, so their factors are split for twice the digits.
#pragma once

#include "gpu/ragged_tiles.h"
#include "ops/delta_net/chunk.h"

namespace hotops::gpu {

using Wide = Split<BFloat16>;  // has float32's range, whatever the inputs' type
using DiagonalBlock = float[kSide][kSide + 4];

// The tokens of one of the ragged tiles. There are none if it is spare, or padding.
struct ChunkSpan {
  int64_t first;
  int tokens;

  HOTOPS_DEVICE ChunkSpan(const Sequences& sequences, int64_t tile, int chunk_tokens) {
    const auto start = [&](int64_t s) { return sequences.start(s); };
    const RaggedTile chunk = find_ragged_tile(tile, sequences.count, chunk_tokens, start);
    first = start(chunk.sequence) + chunk.first;
    const int64_t sequence_tokens = start(chunk.sequence + 1) - start(chunk.sequence);
    const int64_t left = sequences.slot(chunk.sequence) < 0 ? 0 : sequence_tokens - chunk.first;
    tokens = static_cast<int>(lesser(greater(left, 0), chunk_tokens));
  }
};

// Of a lane's two tokens.
struct LaneGates {
  float2 log_decay, rate;
};

struct alignas(kPackBytes) ChunkGates {
  float log_decay[Chunks::kTokens];  // from the chunk's start, to base 2
  float rate[Chunks::kTokens];

  HOTOPS_DEVICE void set(const LaneGates& own) {
    reinterpret_cast<float2*>(log_decay)[lane_index()] = own.log_decay;
    reinterpret_cast<float2*>(rate)[lane_index()] = own.rate;
  }

  HOTOPS_DEVICE float log_total() const { return log_decay[Chunks::kTokens - 1]; }

  // d(63, j), for the column of an element in a block of the ith column.
  HOTOPS_DEVICE float to_end(int i, int quarter, int e) const {
    return fast_exp2(log_total() - for_column(log_decay + i * kSide, quarter, e));
  }

  // Block (i, j) of d, which is zero above the diagonal.
  HOTOPS_DEVICE Block decays(int i, int j) const {
    return make_block([&](int q, int e) {
      const float exponent =
          log_decay[i * kSide + row_of(q)] - for_column(log_decay + j * kSide, q, e);
      return fast_exp2(j * kSide + column_of(q) + e > i * kSide + row_of(q) ? -kInfinity
                                                                            : exponent);
    });
  }
};

// x times a factor for each row, and times its decays.
HOTOPS_DEVICE Block decayed(const Block& x, const Floats<2>& factors, const Block& decays) {
  return make_block([&](int q, int e) { return x.at(q, e) * factors[q % 2] * decays.at(q, e); });
}

// Tokens past the end neither decay nor write.
HOTOPS_DEVICE LaneGates load_gates(const Gates& from, int64_t first, int tokens, int head) {
  // Less leaves nothing of a state either, and would cost the sums their low digits.
  constexpr float kTotalDecay = -64;
  const int token = 2 * lane_index();
  Floats<2> g, beta, steps, rates;
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    g[e] = from.g.load(first + lesser(token + e, tokens - 1), head);
    beta[e] = from.beta.load(first + lesser(token + e, tokens - 1), head);
  }
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const float step = greater(from.log_decay_from(g[e], head) * kLog2E, kTotalDecay);
    steps[e] = token + e < tokens ? step : 0;
    rates[e] = token + e < tokens ? from.rate_from(beta[e]) : 0;
  }
  const float sum = running_sum(steps[0] + steps[1]);
  return {{sum - steps[1], sum}, {rates[0], rates[1]}};
}

// The L2 norm's factors for a lane's two rows, from the diagonal of x xᵀ.
HOTOPS_DEVICE Floats<2> norm_factors(const Block& squares, bool l2norm) {
  const int row = row_of(0);
  Floats<2> factors;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float held = row % 2 == 0 ? squares.at(3 * half, 0) : squares.at(3 * half, 1);
    const float square = shuffle(held, row * 4 + row / 2);
    factors[half] = l2norm ? rsqrtf(square + kL2NormEps) : 1;
  }
  return factors;
}

HOTOPS_DEVICE void store_scales(float* scales, const ChunkGates& gates, int i,
                                const Floats<2>& factors) {
  const int half = lane_index() % 4;
  const int token = i * kSide + row_of(half);
  if (half < 2 && scales != nullptr)
    scales[token] = fast_exp2(gates.log_decay[token]) * (half == 0 ? factors[0] : factors[1]);
}

HOTOPS_DEVICE void store_block(DiagonalBlock& to, const Block& x) {
#pragma unroll
  for (int q = 0; q < 4; ++q)
    *reinterpret_cast<float2*>(&to[row_of(q)][column_of(q)]) = {x.at(q, 0), x.at(q, 1)};
}

HOTOPS_DEVICE Wide negated_transpose(const DiagonalBlock& x) {
  return Wide::round(make_block([&](int q, int e) { return -x[column_of(q) + e][row_of(q)]; }));
}

}  // namespace hotops::gpu
