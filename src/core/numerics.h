// Storage types and scalar functions, the same on the CPU and the GPU.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "hotops/activation.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define HOTOPS_INLINE __host__ __device__ __forceinline__
#else
#define HOTOPS_INLINE inline __attribute__((always_inline))
#endif

namespace hotops {

constexpr float kInfinity = __builtin_huge_valf();
constexpr float kLog2E = 1.4426950408889634F;

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};
struct Float8 {  // e4m3: it reaches 448, and has NaN but no infinity
  uint8_t bits;
};

template <class To, class From>
HOTOPS_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class A, class B>
HOTOPS_INLINE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}
template <class A, class B>
HOTOPS_INLINE constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}
template <class A, class B>
HOTOPS_INLINE constexpr auto lesser(A a, B b) {
  return b < a ? b : a;
}
template <class A, class B>
HOTOPS_INLINE constexpr auto greater(A a, B b) {
  return a < b ? b : a;
}
HOTOPS_INLINE constexpr int64_t next_power_of_two(int64_t n) {
  int64_t power = 1;
  while (power < n) power *= 2;
  return power;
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

// The nearest e4m3 code, ties to even. All beyond the largest value, infinity too, becomes that.
template <class Word, class Float>
HOTOPS_INLINE Word e4m3_code(Float x) {
  constexpr uint32_t kLargest = 0x43e00000;
  constexpr uint32_t kLeastNormal = 0x3c800000;
  const Word size = bit_cast<Word>(x) & 0x7fffffffU;
  const Word kept = size < kLargest ? size : Word{} + kLargest;
  const Word normal = (kept - (120U << 23) + 0x7ffffU + (kept >> 20 & 1U)) >> 20;
  // Adding 2^14 leaves a subnormal's rounded mantissa in the low bits.
  const Word subnormal = bit_cast<Word>(bit_cast<Float>(kept) + 0x1p14F) & 0xfU;
  const Word code = kept < kLeastNormal ? subnormal : normal;
  return (size > 0x7f800000U ? Word{} + 0x7fU : code) | (bit_cast<Word>(x) >> 24 & 0x80U);
}

HOTOPS_INLINE float to_float(float x) { return x; }
HOTOPS_INLINE float to_float(Float8 x) { return small_float<4, 3, float>(uint32_t{x.bits}); }
HOTOPS_INLINE float to_float(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
HOTOPS_INLINE float to_float(Float16 x) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(x.bits));
#else
  const uint32_t sign = (x.bits & 0x8000U) << 16;
  const uint32_t rest = (x.bits & 0x7fffU) << 13;
  if (rest >= 0x0f800000U) return bit_cast<float>(sign | rest | 0x7f800000U);
  // Multiplying moves the exponent's bias, and normalises subnormals on the way.
  return bit_cast<float>(sign | bit_cast<uint32_t>(bit_cast<float>(rest) * 0x1p112F));
#endif
}

// Rounds to nearest, ties to even.
template <class T>
HOTOPS_INLINE T from_float(float x) {
  return x;
}
template <>
HOTOPS_INLINE BFloat16 from_float(float x) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
#else
  const auto bits = bit_cast<uint32_t>(x);
  if (x != x) return {0x7fc0};
  return {static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
}
template <>
HOTOPS_INLINE Float16 from_float(float x) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(x))};
#else
  const uint32_t sign = bit_cast<uint32_t>(x) >> 16 & 0x8000;
  const auto size = bit_cast<uint32_t>(fabsf(x));
  uint32_t rest = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
  // Adding a half leaves a subnormal's rounded mantissa in the low bits.
  if (size < 0x38800000) rest = bit_cast<uint32_t>(fabsf(x) + 0.5F) - 0x3f000000;
  if (size >= 0x47800000) rest = x != x ? 0x7e00 : 0x7c00;
  return {static_cast<uint16_t>(sign | rest)};
#endif
}

template <class T>
HOTOPS_INLINE float rounded(float x) {
  return to_float(from_float<T>(x));
}

// Calls body(T{}) with the storage type of a floating dtype.
template <class Body>
void with_float_type(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::bfloat16: return body(BFloat16{});
    case DType::float16: return body(Float16{});
    default: return body(float{});
  }
}

HOTOPS_INLINE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, 1 + __expf(-x));
#else
  return 1 / (1 + expf(-x));
#endif
}
HOTOPS_INLINE float silu(float x) { return x * sigmoid(x); }
HOTOPS_INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

HOTOPS_INLINE float activate(Activation activation, float x) {
  switch (activation) {
    case Activation::silu: return silu(x);
    case Activation::gelu: return 0.5F * x * erfcf(-0.7071067811865476F * x);
    // (1 + tanh(y)) / 2 is sigmoid(2y), which does not cancel for negative y.
    case Activation::gelu_tanh:
      return x * sigmoid(1.5957691216057308F * (x + 0.044715F * x * x * x));
    default: return x;
  }
}

}  // namespace hotops
