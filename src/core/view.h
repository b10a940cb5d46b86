// Checked tensors as kernels see them: small enough to pass by value, with 64-bit offsets.
#pragma once

#include "core/numerics.h"
#include "hotops/tensor.h"

namespace hotops {

// Indices that are left out are zero. A view of an absent tensor is false.
template <int Rank>
struct View {
  void* data = nullptr;
  int64_t stride[Rank] = {};
  DType dtype = DType::float32;

  View() = default;
  View(const Tensor& tensor) : data(tensor.data), dtype(tensor.dtype) {  // NOLINT: implicit
    for (int axis = 0; axis < Rank; ++axis) stride[axis] = tensor.strides[axis];
  }

  HOTOPS_INLINE explicit operator bool() const { return data != nullptr; }

  template <class T, class... Index>
  HOTOPS_INLINE T* at(Index... index) const {
    return static_cast<T*>(data) + offset(index...);
  }

  // For side tensors, whose dtype is not worth a template parameter. Reading by halves needs no
  // branch, so a GPU thread can have many of these in flight.
  template <class... Index>
  HOTOPS_INLINE float load(Index... index) const {
    const int wide = dtype == DType::float32 ? 1 : 0;
    const auto [low, high] = halves<uint16_t>(offset(index...), wide);
    const float exact = bit_cast<float>(uint32_t{high} << 16 | (wide != 0 ? low : 0));
    return dtype == DType::float16 ? to_float(Float16{high}) : exact;
  }

  template <class... Index>
  HOTOPS_INLINE int64_t integer(Index... index) const {
    const int wide = dtype == DType::int64 ? 1 : 0;
    const auto [low, high] = halves<int32_t>(offset(index...), wide);
    return wide != 0 ? high * (int64_t{1} << 32) + static_cast<uint32_t>(low) : low;
  }

 private:
  template <class Half>
  struct Halves {
    Half low, high;
  };

  template <class Half>
  HOTOPS_INLINE Halves<Half> halves(int64_t element, int wide) const {
    struct __attribute__((may_alias)) Aliased {
      Half value;
    };
    const Aliased* first = static_cast<const Aliased*>(data) + element * (1 + wide);
    return {first[0].value, first[wide].value};
  }

  template <class... Index>
  HOTOPS_INLINE int64_t offset(Index... index) const {
    static_assert(sizeof...(Index) <= Rank);
    int64_t sum = 0;
    [[maybe_unused]] int axis = 0;
    ((sum += index * stride[axis++]), ...);
    return sum;
  }
};

// [..., width] seen as numbered dense rows, its leading axes merged into at most three.
struct Rows {
  static constexpr int kMaxAxes = 3;

  void* data = nullptr;
  int axes = 1;
  int64_t size[kMaxAxes] = {1, 1, 1};  // innermost first
  int64_t stride[kMaxAxes] = {};

  Rows() = default;
  Rows(const Tensor& tensor);  // NOLINT: implicit. `axes` exceeds kMaxAxes if they do not merge.

  HOTOPS_INLINE explicit operator bool() const { return data != nullptr; }

  template <class T>
  HOTOPS_INLINE T* at(int64_t row) const {
    if (axes == 1) return static_cast<T*>(data) + row * stride[0];
    const int64_t middle = row / size[0];
    const int64_t outer = middle / size[1];
    return static_cast<T*>(data) + (row - middle * size[0]) * stride[0] +
           (middle - outer * size[1]) * stride[1] + outer * stride[2];
  }
};

int64_t row_count(const Tensor& tensor);

inline bool is_packed(const Tensor& tensor) { return tensor.dtype == DType::packed; }
inline bool is_fp8(const Tensor& tensor) { return tensor.dtype == DType::float8_e4m3; }

// The widest load of any kernel.
constexpr int kPackBytes = 16;

// Whether every row of each tensor that is present is a whole number of aligned packs.
bool in_whole_packs(const Tensor& tensor);
template <class... Tensors>
bool in_whole_packs(const Tensor& first, const Tensors&... rest) {
  return in_whole_packs(first) && in_whole_packs(rest...);
}

}  // namespace hotops
