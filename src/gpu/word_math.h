// Arithmetic on words that hold two 16-bit floats, for the tensor-core tiers.
#pragma once

#include "gpu/pack.h"

namespace hotops::gpu {

template <class T>
constexpr bool kIsBFloat16 = std::is_same_v<T, BFloat16>;

template <class T>
constexpr int kMantissaBits = kIsBFloat16<T> ? 7 : 10;
template <class T>
constexpr int kExponentBias = kIsBFloat16<T> ? 127 : 15;

HOTOPS_INLINE constexpr uint32_t in_both_halves(uint32_t half) { return half * 0x10001U; }

template <class T>
HOTOPS_INLINE constexpr uint32_t power_of_two_word(int exponent) {
  return in_both_halves((exponent + kExponentBias<T>) << kMantissaBits<T>);
}

#ifdef __CUDA_ARCH__
template <class T>
HOTOPS_DEVICE auto native_word(uint32_t word) {
  return bit_cast<std::conditional_t<kIsBFloat16<T>, __nv_bfloat162, __half2>>(word);
}

// a * b + c, rounded once.
template <class T>
HOTOPS_DEVICE uint32_t multiply_add_words(uint32_t a, uint32_t b, uint32_t c) {
  return bit_cast<uint32_t>(__hfma2(native_word<T>(a), native_word<T>(b), native_word<T>(c)));
}
template <class T>
HOTOPS_DEVICE uint32_t multiply_words(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hmul2_rn(native_word<T>(a), native_word<T>(b)));
}
template <class T>
HOTOPS_DEVICE uint32_t subtract_words(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hsub2_rn(native_word<T>(a), native_word<T>(b)));
}

// It costs nothing as an operand of the three above.
template <class T>
HOTOPS_DEVICE uint32_t repeat_half(uint32_t word, int half) {
  const auto native = native_word<T>(word);
  if constexpr (kIsBFloat16<T>) {
    return bit_cast<uint32_t>(half == 0 ? __low2bfloat162(native) : __high2bfloat162(native));
  } else {
    return bit_cast<uint32_t>(half == 0 ? __low2half2(native) : __high2half2(native));
  }
}

// (word & mask) ^ flipped in one instruction. The compiler takes two if both are constants.
HOTOPS_DEVICE uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t flipped) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(flipped));
  return word;
}

// Bytes `First` and `Second` of a word, each extended by its sign to one half.
template <int First, int Second>
HOTOPS_DEVICE uint32_t extend_bytes(uint32_t word) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "n"(0x8080 + 0x11 * First + 0x1100 * Second));
  return word;
}
#else
template <class T>
HOTOPS_DEVICE uint32_t multiply_add_words(uint32_t a, uint32_t b, uint32_t c) {
  const Floats<2> x = floats_of_word<T>(a), y = floats_of_word<T>(b), z = floats_of_word<T>(c);
  return round_to_word<T>(fmaf(x[0], y[0], z[0]), fmaf(x[1], y[1], z[1]));
}
template <class T>
HOTOPS_DEVICE uint32_t multiply_words(uint32_t a, uint32_t b) {
  return multiply_add_words<T>(a, b, in_both_halves(0x8000));
}
template <class T>
HOTOPS_DEVICE uint32_t subtract_words(uint32_t a, uint32_t b) {
  return multiply_add_words<T>(a, power_of_two_word<T>(0), b ^ in_both_halves(0x8000));
}
template <class T>
HOTOPS_DEVICE uint32_t repeat_half(uint32_t word, int half) {
  return in_both_halves(word >> 16 * half & 0xffff);
}
HOTOPS_DEVICE uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t flipped) {
  return (word & mask) ^ flipped;
}
template <int First, int Second>
HOTOPS_DEVICE uint32_t extend_bytes(uint32_t word) {
  const auto half = [&](int byte) -> uint32_t {
    return static_cast<uint16_t>(static_cast<int8_t>(word >> 8 * byte));
  };
  return half(First) | half(Second) << 16;
}
#endif

// Moving an e4m3's bits into T's fields divides it by two to this power.
template <class T>
constexpr int kE4m3Shortfall = kExponentBias<T> - 7;

// Two e4m3 bytes of a word as T, short by kE4m3Shortfall. The code of NaN counts as 480.
template <class T, int First, int Second>
HOTOPS_DEVICE uint32_t place_e4m3(uint32_t word) {
  constexpr int kShift = kMantissaBits<T> - 3;
  return extend_bytes<First, Second>(word) << kShift & in_both_halves(0x8000 | 0x7f << kShift);
}

// Their exact values.
template <class T, int First, int Second>
HOTOPS_DEVICE uint32_t widen_e4m3(uint32_t word) {
  return multiply_words<T>(place_e4m3<T, First, Second>(word),
                           power_of_two_word<T>(kE4m3Shortfall<T>));
}

}  // namespace hotops::gpu
