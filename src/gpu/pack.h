// What a thread moves with one instruction: 16 bytes, or one element where alignment forbids that.
#pragma once

#include "gpu/launch.h"

namespace hotops::gpu {

template <int N>
struct Floats {
  float values[N];

  HOTOPS_DEVICE float& operator[](int i) { return values[i]; }
  HOTOPS_DEVICE float operator[](int i) const { return values[i]; }
};

// Two 16-bit values in a word, the first in the low half.
template <class T>
HOTOPS_DEVICE uint32_t round_to_word(float low, float high) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, BFloat16>)
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  else
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
#else
  return from_float<T>(low).bits | uint32_t{from_float<T>(high).bits} << 16;
#endif
}

template <class T>
HOTOPS_DEVICE Floats<2> floats_of_word(uint32_t word) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {{bit_cast<float>(word << 16), bit_cast<float>(word & 0xffff0000U)}};
  } else {
    return {
        {to_float(T{static_cast<uint16_t>(word)}), to_float(T{static_cast<uint16_t>(word >> 16)})}};
  }
}

template <class T, int N = kPackBytes / sizeof(T)>
struct Pack {
  using Element = T;
  using Values = Floats<N>;
  using Bits =
      std::conditional_t<(N > 1), uint4, std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>>;
  static constexpr int kLength = N;
  static_assert(sizeof(Bits) == N * sizeof(T));

  Bits bits{};

  HOTOPS_DEVICE static Pack load(const T* from) { return {*reinterpret_cast<const Bits*>(from)}; }
  HOTOPS_DEVICE static Pack stream(const T* from) {
    return {load_once(reinterpret_cast<const Bits*>(from))};
  }
  HOTOPS_DEVICE void store(T* to) const { *reinterpret_cast<Bits*>(to) = bits; }

  HOTOPS_DEVICE static Pack round(const Values& x) {
    if constexpr (sizeof(T) == 4) {
      return {bit_cast<Bits>(x)};
    } else if constexpr (N == 1) {
      return {from_float<T>(x[0]).bits};
    } else {
      return {{round_to_word<T>(x[0], x[1]), round_to_word<T>(x[2], x[3]),
               round_to_word<T>(x[4], x[5]), round_to_word<T>(x[6], x[7])}};
    }
  }

  HOTOPS_DEVICE Values values() const {
    if constexpr (sizeof(T) == 4) {
      return bit_cast<Values>(bits);
    } else if constexpr (N == 1) {
      return {{to_float(T{bits})}};
    } else {
      const Floats<2> a = floats_of_word<T>(bits.x), b = floats_of_word<T>(bits.y);
      const Floats<2> c = floats_of_word<T>(bits.z), d = floats_of_word<T>(bits.w);
      return {{a[0], a[1], b[0], b[1], c[0], c[1], d[0], d[1]}};
    }
  }

  // As many values as a pack has, from a side tensor of T or of float32.
  HOTOPS_DEVICE static Values load_either(const View<1>& side, int64_t offset) {
    if (side.dtype != DType::float32) return load(side.at<T>() + offset).values();
    using Wide = Pack<float, N == 1 ? 1 : 4>;
    Values x;
#pragma unroll
    for (int i = 0; i < N; i += Wide::kLength) {
      const auto part = Wide::load(side.at<float>() + offset + i).values();
#pragma unroll
      for (int j = 0; j < Wide::kLength; ++j) x[i + j] = part[j];
    }
    return x;
  }
};

template <int N>
HOTOPS_DEVICE float dot(const Floats<N>& a, const Floats<N>& b, float sum = 0) {
#pragma unroll
  for (int i = 0; i < N; ++i) sum += a[i] * b[i];
  return sum;
}

// Of a side tensor of T or of float32. size_of() would compile to several branches.
template <class T>
HOTOPS_DEVICE void prefetch_element(const View<1>& side, int64_t index) {
  const int bytes = side.dtype == DType::float32 ? sizeof(float) : sizeof(T);
  prefetch_line(side.at<char>() + index * bytes);
}

// Calls body(Pack{}) for a floating dtype and a policy's pack length.
template <class Body>
void with_pack(DType dtype, int length, Body&& body) {
  with_float_type(dtype, [&](auto element) {
    using T = decltype(element);
    length == 1 ? body(Pack<T, 1>{}) : body(Pack<T>{});
  });
}

}  // namespace hotops::gpu
