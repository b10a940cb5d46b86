// A view of memory that the caller owns.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

namespace hotops {

// Ops compute with the first six. Of the rest, some make up quantised weights, and the others exist
// so that an error can say what it got.
enum class DType : uint8_t {
  float32,
  float16,
  bfloat16,
  int32,
  int64,
  boolean,
  float64,
  int8,
  uint8,
  int16,
  other,
  float8_e4m3,
  packed,  // a quantised weight; see weight.h
};

const char* name_of(DType dtype);

constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::int64:
    case DType::float64: return 8;
    case DType::float32:
    case DType::int32: return 4;
    case DType::float16:
    case DType::bfloat16:
    case DType::int16: return 2;
    default: return 1;
  }
}

struct Device {
  int gpu = -1;  // the CUDA ordinal; negative for the CPU

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int ordinal = 0) { return {ordinal}; }
  constexpr bool is_cpu() const { return gpu < 0; }
};

// What a quantised weight's code means. An integer code is unsigned, and its zero point is half its
// range unless the weight has zero points or mins.
enum class Encoding : uint8_t { int4, int5, int6, int8, e4m3, e2m1 };

enum class Offsets : uint8_t { none, zero_points, mins };

// weight = super_scale * scale * (code - zero_point) - super_min * min
struct WeightFormat {
  Encoding encoding = Encoding::int4;
  Offsets offsets = Offsets::none;
  DType scale_dtype = DType::float32;  // also of the mins; uint8 stands for e8m0
  DType super_dtype = DType::float32;  // of the super scales and super mins
  bool int8_activations = false;       // products round each 32 inputs to int8, with one scale
  int64_t group_size = 0;              // the columns of a row that share a scale
  int64_t super_group_size = 0;        // those that share a super scale; 0 if there are none
  bool fp8_activations = false;        // products of many rows may round each to e4m3, with a scale
};

// A default-constructed Tensor stands for an optional argument that is left out.
struct Tensor {
  static constexpr int kMaxRank = 8;

  void* data = nullptr;
  DType dtype = DType::float32;
  Device device;
  int rank = -1;
  std::array<int64_t, kMaxRank> sizes{};
  std::array<int64_t, kMaxRank> strides{};  // in elements
  WeightFormat format;                      // if the dtype is `packed`

  static Tensor dense(void* data, DType dtype, Device device, std::initializer_list<int64_t> sizes);

  explicit operator bool() const { return rank >= 0; }

  // Negative axes count from the end.
  int64_t size(int axis) const { return sizes[axis < 0 ? axis + rank : axis]; }
  int64_t stride(int axis) const { return strides[axis < 0 ? axis + rank : axis]; }
  int64_t elements() const;

  Tensor slice(int axis, int64_t first, int64_t count) const;
  Tensor select(int axis, int64_t index) const;
  Tensor split(int axis, int64_t outer, int64_t inner) const;
};

}  // namespace hotops
