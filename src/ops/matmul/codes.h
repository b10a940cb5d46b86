// The decoders of each encoding. A `Word` is 32 bits of one row, or a vector with a row per lane.
#pragma once

#include <type_traits>
#include <utility>

#include "core/numerics.h"

namespace hotops {

constexpr int kSegmentColumns = 32;
constexpr int kSegmentQuads = kSegmentColumns / 4;

// This is also how many words a row has in a segment.
HOTOPS_INLINE constexpr int code_bits(Encoding encoding) {
  switch (encoding) {
    case Encoding::int5: return 5;
    case Encoding::int6: return 6;
    case Encoding::int8:
    case Encoding::e4m3: return 8;
    default: return 4;
  }
}

HOTOPS_INLINE constexpr bool is_integer(Encoding encoding) { return encoding <= Encoding::int8; }

// Calls body(constant) with the encoding known to the compiler.
template <class Body>
HOTOPS_INLINE void with_encoding(Encoding encoding, Body&& body) {
  switch (encoding) {
    case Encoding::int4: return body(std::integral_constant<Encoding, Encoding::int4>{});
    case Encoding::int5: return body(std::integral_constant<Encoding, Encoding::int5>{});
    case Encoding::int6: return body(std::integral_constant<Encoding, Encoding::int6>{});
    case Encoding::int8: return body(std::integral_constant<Encoding, Encoding::int8>{});
    case Encoding::e4m3: return body(std::integral_constant<Encoding, Encoding::e4m3>{});
    case Encoding::e2m1: return body(std::integral_constant<Encoding, Encoding::e2m1>{});
  }
}

// A quad is the four codes of a row that one lane holds in a tensor-core product of 16 columns.
// This is the column, within the segment, of the code in one of its bytes.
HOTOPS_INLINE constexpr int column_of(int quad, int byte) {
  return quad / 4 * 16 + quad % 4 * 2 + byte % 2 * 8 + byte / 2;
}

// Puts a segment's worth of values into the order of its quads.
template <class T, int... Place>
HOTOPS_INLINE void order_by_quads(T* segment, std::integer_sequence<int, Place...> /*places*/) {
  const T ordered[] = {segment[column_of(Place / 4, Place % 4)]...};
  memcpy(segment, ordered, sizeof(ordered));
}
template <class T>
HOTOPS_INLINE void order_by_quads(T* segment) {
  order_by_quads(segment, std::make_integer_sequence<int, kSegmentColumns>{});
}

// Where the bits of a quad lie among a segment's words. Each code keeps to its own byte. Low
// nibbles fill the first four words, and higher bits the others.
template <int Bits>
struct QuadPlace {
  static constexpr int kHighBits = Bits - 4;
  static constexpr uint32_t kLowMask = 0x0f0f0f0f;
  static constexpr uint32_t kHighMask = ((1U << kHighBits) - 1) * 0x10101010;

  int low_word, low_shift, high_word, high_shift;

  HOTOPS_INLINE constexpr explicit QuadPlace(int quad)
      : low_word(quad % 4),
        low_shift(quad / 4 * 4),
        high_word(4 + quad * kHighBits / 8),
        high_shift(quad * kHighBits % 8) {}
};

// A code in each byte. word(i) loads word i of the segment.
template <int Bits, class Load>
HOTOPS_INLINE auto read_quad(Load word, int quad) {
  using Place = QuadPlace<Bits>;
  const Place place(quad);
  if constexpr (Bits == 8) {
    return word(quad);
  } else if constexpr (Bits == 4) {
    return word(place.low_word) >> place.low_shift & Place::kLowMask;
  } else {
    const auto high = word(place.high_word);
    const int shift = place.high_shift - 4;
    return read_quad<4>(word, quad) |
           ((shift < 0 ? high << -shift : high >> shift) & Place::kHighMask);
  }
}

// The reverse, into words that start as zeros.
template <int Bits>
HOTOPS_INLINE void write_quad(uint32_t* words, int quad, uint32_t codes) {
  using Place = QuadPlace<Bits>;
  const Place place(quad);
  if constexpr (Bits == 8) {
    words[quad] = codes;
  } else {
    words[place.low_word] |= (codes & Place::kLowMask) << place.low_shift;
    if (Bits > 4) words[place.high_word] |= (codes & Place::kHighMask) >> 4 << place.high_shift;
  }
}

// A float of a sign, `Exponent` and `Mantissa` bits, from the low bits of `code`. No step has a
// subnormal operand, which some CPUs are slow at and others are set to flush.
template <int Exponent, int Mantissa, class Float, class Word>
HOTOPS_INLINE Float small_float(Word code) {
  constexpr int kBias = (1 << (Exponent - 1)) - 1;
  constexpr uint32_t kSign = 1U << (Exponent + Mantissa);
  constexpr float kLeastNormal = 2.F / (1 << kBias);
  const Word size = code & (kSign - 1);
  const auto normal = bit_cast<Float>((size << (23 - Mantissa)) + ((127U - kBias) << 23));
  const Float subnormal = 2 * normal - kLeastNormal;
  Word bits = bit_cast<Word>(subnormal < normal ? subnormal : normal);
  if constexpr (Exponent == 4) bits = size == kSign - 1 ? Word{} + 0x7fc00000U : bits;
  return bit_cast<Float>(bits | (code & kSign) << (31 - Exponent - Mantissa));
}

// What the code in the lowest byte stands for, before its zero point and scale.
template <Encoding Kind, class Float, class Word>
HOTOPS_INLINE Float value_of(Word code) {
  if constexpr (Kind == Encoding::e4m3) {
    return small_float<4, 3, Float>(code);
  } else if constexpr (Kind == Encoding::e2m1) {
    return small_float<2, 1, Float>(code);
  } else {
    constexpr float kWholeUnits = 0x1p23F;
    return bit_cast<Float>((code & 0xffU) | bit_cast<uint32_t>(kWholeUnits)) - kWholeUnits;
  }
}

// An e8m0 scale: two to the power of `exponent` - 127.
template <class Float, class Word>
HOTOPS_INLINE Float power_of_two(Word exponent) {
  return bit_cast<Float>(exponent == 0 ? Word{} + 0x00400000U : exponent << 23);
}

// The scale with which a segment of activations, whose largest magnitude is given, becomes int8.
// A NaN stays one, so it reaches the product.
HOTOPS_INLINE float int8_scale(float largest) { return greater(largest / 127, __FLT_MIN__); }

}  // namespace hotops
