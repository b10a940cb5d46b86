// Products that keep x as it is: a pass of weights is dequantised into L1, and meets every token.
#include "ops/matmul/cpu_factors.h"

namespace hotops::HOTOPS_ISA {
namespace {

constexpr int kRun = kSegmentColumns / 2;
constexpr int kStretchSegments = 4;  // of one slab, that are floats at a time

// One column of a slab.
struct SlabFloats {
  Floats vectors[kSlabVectors];
};

template <Encoding Kind>
void dequantise(SlabFloats* to, const Pass& pass, const Factors& factors, const BandPrefetch& ahead,
                int slab, int segment) {
  const SlabLayout& layout = pass.layout;
  const Floats usual_zero_point = broadcast(static_cast<float>(layout.usual_zero_point()));
  const int64_t offset = pass.offset_of(segment);
  for (int v = slab * kSlabVectors; v < (slab + 1) * kSlabVectors; ++v) {
    for (int quad = 0; quad < kSegmentQuads; ++quad) {
      if (v % kSlabVectors == 0) ahead.request<code_bits(Kind)>(slab, quad);
      const int run = (segment * kSegmentColumns + quad * 4) / kRun;
      const Floats scale = factors.scales[run].vectors[v];
      const Floats zero_point =
          layout.zero_points ? factors.offsets[run].vectors[v] : usual_zero_point;
      const Floats min = layout.mins ? factors.offsets[run].vectors[v] : Floats{};
      const Words four =
          read_quad<code_bits(Kind)>([&](int i) { return pass.word(offset, i, v); }, quad);
      HOTOPS_UNROLLED
      for (int i = 0; i < 4; ++i) {
        const Floats value = value_of<Kind, Floats>(four >> 8 * i);
        to[quad * 4 + i].vectors[v % kSlabVectors] =
            is_integer(Kind) ? (value - zero_point) * scale - min : value * scale;
      }
    }
  }
}

// A lone token takes several chains of sums, so that no addition waits for the last.
template <int Tokens, int Chains = 1>
void multiply_tile(BandFloats* sums, int slab, const SlabFloats* weights,
                   const FloatSegment* const* x, int first, int count) {
  Floats totals[Chains][Tokens][kSlabVectors] = {};
  for (int segment = first; segment < first + count; ++segment, weights += kSegmentColumns) {
    for (int column = 0; column < kSegmentColumns; column += Chains) {
      HOTOPS_UNROLLED
      for (int i = 0; i < Chains * Tokens; ++i) {
        const int chain = i / Tokens;
        const float input = x[i % Tokens][segment].values[column + chain];
        HOTOPS_UNROLLED
        for (int v = 0; v < kSlabVectors; ++v) {
          totals[chain][i % Tokens][v] += input * weights[column + chain].vectors[v];
        }
      }
    }
  }
  HOTOPS_UNROLLED
  for (int i = 0; i < Chains * Tokens; ++i) {
    HOTOPS_UNROLLED
    for (int v = 0; v < kSlabVectors; ++v) {
      sums[i % Tokens].vectors[slab * kSlabVectors + v] += totals[i / Tokens][i % Tokens][v];
    }
  }
}

}  // namespace

void prepare_row(FloatSegment* to, const float* row, int segments) {
  memcpy(to, row, segments * sizeof(FloatSegment));
}

void multiply_pass(BandFloats* sums, const Pass& pass, const FloatSegment* const* x, int tokens) {
  const Factors factors(pass, kRun);
  BandPrefetch ahead(pass);
  SlabFloats weights[kStretchSegments * kSegmentColumns];
  for (int segment = 0; segment < pass.segments; segment += kStretchSegments) {
    const int count = lesser(pass.segments - segment, kStretchSegments);
    const int first = pass.first_segment + segment;
    const BandPrefetch at_stretch = ahead;
    for (int slab = 0; slab < pass.slab_count; ++slab) {
      ahead = at_stretch;
      with_encoding(pass.layout.encoding, [&](auto encoding) {
        for (int i = 0; i < count; ++i) {
          dequantise<encoding>(weights + i * kSegmentColumns, pass, factors, ahead, slab,
                               segment + i);
          ahead.next_segment();
        }
      });
      int token = 0;
      for (; token + kTileTokens <= tokens; token += kTileTokens) {
        multiply_tile<kTileTokens>(sums + token, slab, weights, x + token, first, count);
      }
      auto* multiply_one = pass.invariant ? multiply_tile<1> : multiply_tile<1, kTileTokens>;
      for (; token < tokens; ++token)
        multiply_one(sums + token, slab, weights, x + token, first, count);
    }
  }
}

}  // namespace hotops::HOTOPS_ISA
