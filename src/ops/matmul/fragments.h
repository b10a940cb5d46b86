// Turns packed weights into the A fragments of mma.h, in the activations' 16-bit type T.
//
// A fragment covers a slab's 16 rows. A lane's two rows are neighbours in the slab, so one load of
// eight bytes has a quad of each.
#pragma once

#include "gpu/reduce.h"
#include "gpu/word_math.h"
#include "ops/matmul/slab.h"

namespace hotops::gpu {

// The lane has rows 2 * pair and 2 * pair + 1. With this order, a swizzle of 16-byte packs keeps
// each half of a warp free of bank conflicts.
HOTOPS_DEVICE int own_row_pair() {
  const int g = lane_index() / 4;
  return (g & 1) | (g & 4) >> 1 | (g & 2) << 1;
}

// A code is decoded short by two to this power, which its scale makes up for. Small floats only
// have their bits moved. In float16, integers shrink, so that their scales do not underflow.
template <class T>
HOTOPS_INLINE constexpr int shortfall(Encoding encoding) {
  if (is_integer(encoding)) return kIsBFloat16<T> ? 0 : code_bits(encoding) - 1;
  return encoding == Encoding::e4m3 ? kE4m3Shortfall<T> : kIsBFloat16<T> ? 126 : 0;
}

// A scale that made up for all of it could overflow, so the sums make up for this much.
template <class T>
HOTOPS_INLINE constexpr int sum_shortfall(Encoding encoding) {
  return kIsBFloat16<T> && !is_integer(encoding) ? 40 : 0;
}

HOTOPS_DEVICE float two_to_the(int exponent) { return bit_cast<float>((exponent + 127) << 23); }

// For a lane's two rows, weight = (code - half its range) * scale + addend. Only integers have one.
struct alignas(8) Factor {
  uint32_t scales;
  uint32_t addends;
};

// Among a slab's factors for one group.
HOTOPS_DEVICE int own_factor_offset(Encoding encoding) {
  return own_row_pair() * (2 * factor_bytes(encoding) / kSlabRows);
}

template <Encoding Kind>
HOTOPS_DEVICE Factor load_factor(const char* from) {
  if constexpr (is_integer(Kind)) return *reinterpret_cast<const Factor*>(from);
  return {*reinterpret_cast<const uint32_t*>(from)};
}

// Bytes `Half` and `Half + 2` of a quad. Those of 4 bits are still `shift` bits up in their word.
template <class T, Encoding Kind, int Half>
HOTOPS_DEVICE uint32_t decode_two(uint32_t quad, int shift) {
  constexpr int kBits = code_bits(Kind);
  const uint32_t bytes = quad >> 8 * Half;
  if constexpr (Kind == Encoding::e4m3) {
    return place_e4m3<T, Half, Half + 2>(quad);
  } else if constexpr (Kind == Encoding::e2m1 && kIsBFloat16<T>) {
    // One product puts a copy of the code under the sign, and one at the end of the exponent.
    return (bytes & in_both_halves(0xf << shift)) * (0x1040 >> shift) & in_both_halves(0x81c0);
  } else if constexpr (Kind == Encoding::e2m1) {
    const uint32_t placed = mask_and_flip(bytes << (9 - shift), in_both_halves(0x0e00),
                                          bytes << (12 - shift) & in_both_halves(0x8000));
    return multiply_words<T>(placed, power_of_two_word<T>(14));
  } else if constexpr (kBits > kMantissaBits<T>) {
    // 128 plus the low seven bits, less 128 or 256 by the eighth.
    constexpr uint32_t kBase = power_of_two_word<T>(7);
    return subtract_words<T>(
        mask_and_flip(bytes, in_both_halves(0x7f), kBase),
        mask_and_flip(bytes, in_both_halves(0x80), kBase | in_both_halves(0x80)));
  } else {
    // The code becomes the end of a mantissa.
    constexpr uint32_t kBase = power_of_two_word<T>(kMantissaBits<T> - shortfall<T>(Kind));
    return subtract_words<T>(mask_and_flip(bytes >> shift, in_both_halves((1 << kBits) - 1), kBase),
                             kBase | in_both_halves(1 << (kBits - 1)));
  }
}

// The two fragments of one segment. line(i) loads the lane's two words of the segment's line i.
// factor_of(column) gives the lane's factor for a column of the segment.
template <class T, Encoding Kind, bool Scaled = true, class Line, class FactorOf>
HOTOPS_DEVICE void decode_segment(uint32_t (*fragments)[4], Line line, FactorOf factor_of) {
  constexpr int kBits = code_bits(Kind);
  uint2 quads{};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const Factor factor = factor_of(16 * i);
    const int quad = 4 * i + lane_index() % 4;
    if constexpr (kBits == 5 || kBits == 6) {
      quads = {read_quad<kBits>([&](int word) { return line(word).x; }, quad),
               read_quad<kBits>([&](int word) { return line(word).y; }, quad)};
    } else if (kBits == 8 || i == 0) {
      quads = line(quad);
    }
    const int shift = kBits == 4 ? 4 * i : 0;
    const uint32_t codes[4] = {
        decode_two<T, Kind, 0>(quads.x, shift), decode_two<T, Kind, 0>(quads.y, shift),
        decode_two<T, Kind, 1>(quads.x, shift), decode_two<T, Kind, 1>(quads.y, shift)};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t scale = repeat_half<T>(factor.scales, j % 2);
      fragments[i][j] =
          !Scaled ? codes[j]
          : is_integer(Kind)
              ? multiply_add_words<T>(codes[j], scale, repeat_half<T>(factor.addends, j % 2))
              : multiply_words<T>(codes[j], scale);
    }
  }
}

}  // namespace hotops::gpu
