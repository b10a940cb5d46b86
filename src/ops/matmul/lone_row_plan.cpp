#include "ops/matmul/lone_row_plan.h"

#include <tuple>

namespace hotops {
namespace {

// Each dtype costs the kernel's loop a branch, so it knows those that checkpoints have.
bool has_usual_scales(Encoding encoding, DType dtype) {
  const bool is_half = dtype == DType::float16 || dtype == DType::bfloat16;
  switch (encoding) {
    case Encoding::int4: return is_half;
    case Encoding::e2m1: return dtype == DType::float8_e4m3 || dtype == DType::uint8;
    case Encoding::int8:
    case Encoding::e4m3: return is_half || dtype == DType::float32;
    default: return false;
  }
}

}  // namespace

bool LoneRowFormat::include(const SlabLayout& layout) {
  const bool has_row_scales = layout.super_scales.dtype == DType::float32 &&
                              layout.super_group_size >= layout.segments * kSegmentColumns;
  if (!has_usual_scales(layout.encoding, layout.scales.dtype) || layout.mins ||
      (layout.super_scales && !has_row_scales) || layout.scales.start != 0) {
    return false;
  }
  const LoneRowFormat own{layout.encoding,
                          layout.scales.dtype,
                          size_of(layout.scales.dtype),
                          layout.group_shift,
                          layout.groups - 1,
                          static_cast<int>(layout.zero_points.start),
                          static_cast<int>(layout.super_scales.start),
                          static_cast<int>(layout.codes_start),
                          layout.segments * layout.segment_bytes};
  const auto key = [](const LoneRowFormat& x) {
    return std::tie(x.encoding, x.scale_dtype, x.group_shift, x.zero_points, x.row_scales, x.codes);
  };
  if (code_bytes == 0) *this = own;
  return key(own) == key(*this);
}

}  // namespace hotops
