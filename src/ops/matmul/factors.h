// Reads a slab's planes, of whatever dtypes, into the one form of factors that fragments.h takes.
// A thread does eight rows of one group.
#pragma once

#include "ops/matmul/fragments.h"

namespace hotops::gpu {

constexpr int kFactorRows = 8;
using RowNumbers = Floats<kFactorRows>;

template <class Convert>
HOTOPS_DEVICE RowNumbers convert_bytes(const char* from, Convert convert) {
  const uint2 words = *reinterpret_cast<const uint2*>(from);
  RowNumbers numbers;
#pragma unroll
  for (int i = 0; i < kFactorRows; ++i) {
    numbers[i] = convert((i < 4 ? words.x : words.y) >> i % 4 * 8 & 0xff);
  }
  return numbers;
}

HOTOPS_DEVICE RowNumbers read_e4m3(const char* from) {
#if __CUDA_ARCH__ >= 890
  const ushort4 pairs = *reinterpret_cast<const ushort4*>(from);
  const auto widen = [](uint16_t pair) {
    uint32_t halves = 0;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
    return halves;
  };
  return Pack<Float16>{{widen(pairs.x), widen(pairs.y), widen(pairs.z), widen(pairs.w)}}.values();
#else
  return convert_bytes(from, [](uint32_t byte) { return value_of<Encoding::e4m3, float>(byte); });
#endif
}

// `index` counts numbers from the start of the plane.
HOTOPS_DEVICE RowNumbers read_plane(const char* slab, const Plane& plane, int index) {
  const char* start = slab + plane.start;
  const auto read = [&](auto type) {
    using Stored = decltype(type);
    return Pack<Stored>::load(reinterpret_cast<const Stored*>(start) + index).values();
  };
  if (plane.dtype == DType::float8_e4m3) return read_e4m3(start + index);
  if (plane.dtype == DType::float32) {
    const Floats<4> low = read(float{});
    index += 4;
    const Floats<4> high = read(float{});
    return {{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]}};
  }
  if (plane.dtype == DType::float16) return read(Float16{});
  if (plane.dtype == DType::bfloat16) return read(BFloat16{});
  return convert_bytes(start + index, [&](uint32_t byte) -> float {
    return plane.dtype == DType::int8 ? static_cast<int8_t>(byte) : power_of_two<float>(byte);
  });
}

// The eight rows from `first_row` on. A group past the last counts as the last.
class GroupFactors {
 public:
  HOTOPS_DEVICE GroupFactors(const char* slab, const SlabLayout& layout, int group, int first_row)
      : slab_(slab),
        layout_(layout),
        index_(lesser(group, layout.groups - 1) * kSlabRows + first_row),
        super_index_((index_ / kSlabRows >> layout.super_shift) * kSlabRows + first_row) {}

  HOTOPS_DEVICE RowNumbers scales() const { return read(layout_.scales, layout_.super_scales); }

  // Half of a slab's factor_bytes(). Floats fill only the first pack.
  template <class T>
  HOTOPS_DEVICE void round_to(uint4 (&packs)[2]) const {
    const Encoding encoding = layout_.encoding;
    RowNumbers scale = scales();
    uint4 addend{};
    if (layout_.zero_points || layout_.mins) addend = Pack<T>::round(addends(scale)).bits;
    const float made_up = two_to_the(shortfall<T>(encoding) - sum_shortfall<T>(encoding));
#pragma unroll
    for (float& number : scale.values) number *= made_up;
    const uint4 words = Pack<T>::round(scale).bits;
    packs[0] = is_integer(encoding) ? uint4{words.x, addend.x, words.y, addend.y} : words;
    packs[1] = {words.z, addend.z, words.w, addend.w};
  }

 private:
  HOTOPS_DEVICE RowNumbers read(const Plane& plane, const Plane& super) const {
    RowNumbers numbers = read_plane(slab_, plane, index_);
    if (super) {
      // Telling the compiler of the only two dtypes keeps the code short.
      const DType dtype = super.dtype == DType::float32 ? DType::float32 : DType::float16;
      const RowNumbers factors = read_plane(slab_, {super.start, dtype}, super_index_);
#pragma unroll
      for (int i = 0; i < kFactorRows; ++i) numbers[i] *= factors[i];
    }
    return numbers;
  }

  HOTOPS_DEVICE RowNumbers addends(const RowNumbers& scale) const {
    const auto centre = static_cast<float>(1 << (code_bits(layout_.encoding) - 1));
    RowNumbers offsets;
    if (layout_.mins) {
      offsets = read(layout_.mins, layout_.super_mins);
#pragma unroll
      for (int i = 0; i < kFactorRows; ++i) offsets[i] = centre * scale[i] - offsets[i];
    } else {
      offsets = convert_bytes(slab_ + layout_.zero_points.start + index_,
                              [](uint32_t byte) { return value_of<Encoding::int8, float>(byte); });
#pragma unroll
      for (int i = 0; i < kFactorRows; ++i) offsets[i] = (centre - offsets[i]) * scale[i];
    }
    return offsets;
  }

  const char* slab_;
  const SlabLayout& layout_;
  int index_;
  int super_index_;
};

// `slab_factors` is the place of one slab's factors for one group.
HOTOPS_DEVICE void store_factors(char* slab_factors, Encoding encoding, int first_row,
                                 const uint4 (&packs)[2]) {
  auto* to =
      reinterpret_cast<uint4*>(slab_factors + first_row * factor_bytes(encoding) / kSlabRows);
  to[0] = packs[0];
  if (is_integer(encoding)) to[1] = packs[1];
}

}  // namespace hotops::gpu
