// Vectors of floats as wide as the instruction set that this file is compiled for.
#pragma once

#include <type_traits>
#include <utility>

#include "core/numerics.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

// Loops over an array of vectors must vanish, or the array leaves the registers.
#define HOTOPS_UNROLLED _Pragma("GCC unroll 16")

namespace hotops::HOTOPS_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

constexpr int kCacheLine = 64;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));  // a comparison gives 0 or -1
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

HOTOPS_INLINE Floats broadcast(float x) { return x - Floats{}; }

// Both give `a` if either is NaN.
HOTOPS_INLINE Floats max(Floats a, Floats b) { return b > a ? b : a; }
HOTOPS_INLINE Floats min(Floats a, Floats b) { return b < a ? b : a; }
HOTOPS_INLINE Floats abs(Floats x) { return bit_cast<Floats>(bit_cast<Words>(x) & 0x7fffffffU); }

// ---- Across lanes

using EachLane = std::make_integer_sequence<int, kLanes>;

template <int... Lane>
HOTOPS_INLINE Ints lane_numbers(std::integer_sequence<int, Lane...> /*lanes*/) {
  return Ints{Lane...};
}
HOTOPS_INLINE Ints lane_numbers() { return lane_numbers(EachLane{}); }

template <int (*Source)(int), int... Lane>
HOTOPS_INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, Lane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{Source(Lane)...});
#endif
}

// Lane i of the result is lane Source(i) of a followed by b.
template <int (*Source)(int)>
HOTOPS_INLINE Floats shuffle(Floats a, Floats b) {
  return shuffle<Source>(a, b, EachLane{});
}

template <int Distance>
constexpr int opposite(int lane) {
  return lane ^ Distance;
}

// Of each two runs of `Run` lanes, the first (or second) of a and then that of b.
template <int Run>
constexpr int first_runs(int lane) {
  return (lane & Run) == 0 ? lane : kLanes + lane - Run;
}
template <int Run>
constexpr int second_runs(int lane) {
  return first_runs<Run>(lane) + Run;
}

// Combines the lanes whose numbers are equal modulo `Distance`.
template <int Distance, class Combine>
HOTOPS_INLINE Floats fold(Floats x, Combine combine) {
  if constexpr (Distance < kLanes) {
    return fold<2 * Distance>(combine(x, shuffle<opposite<Distance>>(x, x)), combine);
  }
  return x;
}

template <int Distance>
HOTOPS_INLINE Floats fold_sums(Floats x) {
  return fold<Distance>(x, [](Floats a, Floats b) { return a + b; });
}

HOTOPS_INLINE float sum_of(Floats x) { return fold_sums<1>(x)[0]; }
HOTOPS_INLINE float max_of(Floats x) {
  return fold<1>(x, [](Floats a, Floats b) { return max(a, b); })[0];
}

// Lane i of the result is the sum of x[i % 4]: much less work than four sums.
HOTOPS_INLINE Floats sums_of(const Floats (&x)[4]) {
  const Floats even = shuffle<first_runs<2>>(x[0], x[2]) + shuffle<second_runs<2>>(x[0], x[2]);
  const Floats odd = shuffle<first_runs<2>>(x[1], x[3]) + shuffle<second_runs<2>>(x[1], x[3]);
  return fold_sums<4>(shuffle<first_runs<1>>(even, odd) + shuffle<second_runs<1>>(even, odd));
}

// Bit i is set if lane i of a comparison holds.
HOTOPS_INLINE uint32_t bits_of(Ints holds) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(bit_cast<__m512i>(holds));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(bit_cast<__m256>(holds));
#else
  const Ints bits = holds & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

// Moves bits only, so lanes may hold anything.
template <int Run = 1>
HOTOPS_INLINE void transpose(Floats (&rows)[kLanes]) {
  HOTOPS_UNROLLED
  for (int i = 0; i < kLanes; ++i) {
    if ((i & Run) != 0) continue;
    const Floats first = shuffle<first_runs<Run>>(rows[i], rows[i | Run]);
    rows[i | Run] = shuffle<second_runs<Run>>(rows[i], rows[i | Run]);
    rows[i] = first;
  }
  if constexpr (2 * Run < kLanes) transpose<2 * Run>(rows);
}

// ---- Loads and stores, at any alignment

// The count of a full vector, known to the compiler.
using Whole = std::integral_constant<int, kLanes>;

template <class Vector>
HOTOPS_INLINE Vector load_bits(const void* from) {
  Vector bits;
  memcpy(&bits, from, sizeof(bits));
  return bits;
}

HOTOPS_INLINE Floats load(const float* from, Whole /*count*/ = {}) {
  return load_bits<Floats>(from);
}

HOTOPS_INLINE Words load_halves(const void* from) {
  // GCC would convert each half of the vector by itself.
#if defined(__AVX512F__)
  return bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, load_bits<__m256i>(from)));
#elif defined(__AVX2__)
  return bit_cast<Words>(_mm256_cvtepu16_epi32(load_bits<__m128i>(from)));
#else
  return __builtin_convertvector(load_bits<Halves>(from), Words);
#endif
}

HOTOPS_INLINE Floats load(const BFloat16* from, Whole /*count*/ = {}) {
  return bit_cast<Floats>(load_halves(from) << 16);
}

HOTOPS_INLINE Floats load(const Float16* from, Whole /*count*/ = {}) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load_bits<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load_bits<__m128i>(from));
#else
  const Words bits = load_halves(from);
  const Words rest = (bits & 0x7fffU) << 13;
  const auto finite = bit_cast<Words>(bit_cast<Floats>(rest) * 0x1p112F);
  const auto special = bit_cast<Words>(bit_cast<Ints>(rest) >= 0x0f800000) & 0x7f800000U;
  return bit_cast<Floats>((bits & 0x8000U) << 16 | finite | special);
#endif
}

HOTOPS_INLINE Floats load(const Float8* from, Whole /*count*/ = {}) {
#ifdef __AVX2__
  // A code's fields, moved into those of a float16, stand for 1/256 of its value.
#ifdef __AVX512F__
  const auto extended = bit_cast<Halves>(_mm256_cvtepi8_epi16(load_bits<__m128i>(from)));
#else
  const auto extended =
      bit_cast<Halves>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load_bits<int64_t>(from))));
#endif
  const Halves moved = extended << 7 & 0xbf80;
  const Halves halves = moved | bit_cast<Halves>((moved & 0x3f80) == 0x3f80);
  return load(reinterpret_cast<const Float16*>(&halves)) * 256;
#else
  return small_float<4, 3, Floats>(Words{from[0].bits, from[1].bits, from[2].bits, from[3].bits});
#endif
}

// To nearest, ties to even, in the upper half of each word.
HOTOPS_INLINE Words bfloat16_bits(Floats x) {
  const auto bits = bit_cast<Words>(x);
  // NOLINTNEXTLINE(misc-redundant-expression): false for NaN.
  return x == x ? bits + 0x7fffU + (bits >> 16 & 1U) : Words{} + 0x7fc00000U;
}

HOTOPS_INLINE void store(float* to, Floats x, Whole /*count*/ = {}) { memcpy(to, &x, sizeof(x)); }

HOTOPS_INLINE void store(BFloat16* to, Floats x, Whole /*count*/ = {}) {
  const Halves bits = __builtin_convertvector(bfloat16_bits(x) >> 16, Halves);
  memcpy(to, &bits, sizeof(bits));
}

HOTOPS_INLINE void store(Float16* to, Floats x, Whole /*count*/ = {}) {
#if defined(__AVX512F__)
  const __m256i bits = _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  const __m128i bits = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
  Float16 bits[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = from_float<Float16>(x[lane]);
#endif
  memcpy(to, &bits, sizeof(bits));
}

HOTOPS_INLINE void store(Float8* to, Floats x, Whole /*count*/ = {}) {
  using Codes = uint8_t __attribute__((vector_size(kLanes)));
  const Codes codes = __builtin_convertvector(e4m3_code<Words>(x), Codes);
  memcpy(to, &codes, sizeof(codes));
}

// These two touch only `count` elements. The other lanes load as zeros.
template <class T>
__attribute__((noinline)) Floats load(const T* from, int count) {
  T part[kLanes] = {};
  memcpy(part, from, count * sizeof(T));
  return load(part);
}
template <class T>
__attribute__((noinline)) void store(T* to, Floats x, int count) {
  T part[kLanes];
  store(part, x);
  memcpy(to, part, count * sizeof(T));
}

// Element `index` on, of a side tensor whose dtype is T's or float32.
template <class T, class Count>
HOTOPS_INLINE Floats load_side(const void* data, DType dtype, int64_t index, Count count) {
  if (dtype == DType::float32) return load(static_cast<const float*>(data) + index, count);
  return load(static_cast<const T*>(data) + index, count);
}

// What x would be after a store as T.
template <class T>
HOTOPS_INLINE Floats rounded(Floats x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return bit_cast<Floats>(bfloat16_bits(x) & 0xffff0000U);
  } else {
    T stored[kLanes];
    store(stored, x);
    return load(stored);
  }
}

// Calls body(index, count) for each vector of `length` elements. Only the last may not be Whole.
template <class Body>
HOTOPS_INLINE void for_each_vector(int64_t length, Body body) {
  int64_t index = 0;
  for (; index + kLanes <= length; index += kLanes) body(index, Whole{});
  if (index < length) body(index, static_cast<int>(length - index));
}

// Writes whole vectors, with zeros past `length`.
template <class T>
HOTOPS_INLINE void widen(float* to, const T* from, int64_t length) {
  for_each_vector(length, [=](int64_t i, auto count) { store(to + i, load(from + i, count)); });
}

template <class T>
HOTOPS_INLINE void quantise(Float8* to, const T* from, int64_t length, float scale) {
  for_each_vector(
      length, [=](int64_t i, auto count) { store(to + i, load(from + i, count) / scale, count); });
}

template <class T>
HOTOPS_INLINE float sum_of_squares(const T* x, int64_t length) {
  Floats sums[2] = {};  // in turns, so that neither waits for its last addition
  for_each_vector(length, [&](int64_t i, auto count) {
    const Floats value = load(x + i, count);
    sums[0] = std::exchange(sums[1], sums[0] + value * value);
  });
  return sum_of(sums[0] + sums[1]);
}

// NaN counts as -inf.
template <class T>
HOTOPS_INLINE float max_in(const T* x, int64_t length) {
  Floats peaks = broadcast(-kInfinity);
  for_each_vector(length, [&](int64_t i, auto count) {
    peaks = lane_numbers() < static_cast<int>(count) ? max(peaks, load(x + i, count)) : peaks;
  });
  return max_of(peaks);
}

// The first place that holds `value`, or `length`.
template <class T>
HOTOPS_INLINE int64_t index_of(float value, const T* x, int64_t length) {
  int64_t i = 0;
  while (i + kLanes <= length && bits_of(load(x + i) == value) == 0) i += kLanes;
  while (i < length && to_float(x[i]) != value) ++i;
  return i;
}

// Into L2, which can wait for many more lines at once than L1.
template <class T>
HOTOPS_INLINE void prefetch(const T* from, int64_t length) {
  constexpr int kForReading = 0;
  constexpr int kIntoL2 = 2;
  for (int64_t i = 0; i < length; i += kCacheLine / sizeof(T)) {
    __builtin_prefetch(from + i, kForReading, kIntoL2);
  }
}

}  // namespace hotops::HOTOPS_ISA
