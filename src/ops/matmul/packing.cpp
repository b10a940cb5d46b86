// Makes packed weights: checks their format, lays them out and fills them.
#include <algorithm>

#include "core/call.h"
#include "hotops/error.h"
#include "hotops/weight.h"
#include "ops/linear/policy.h"
#include "ops/matmul/slab.h"

namespace hotops {
namespace {

template <class... Parts>
void require(bool holds, const Parts&... message) {
  if (!holds) throw ArgumentError(text("pack_weight: ", message...));
}

bool is_among(DType dtype, std::initializer_list<DType> allowed) {
  return std::count(allowed.begin(), allowed.end(), dtype) > 0;
}

void check(const WeightFormat& format, int64_t depth) {
  constexpr int kLeastGroup = kSegmentColumns / 2;
  const int64_t group = format.group_size;
  const int64_t super_group = format.super_group_size;
  require(depth >= 1 && depth <= kMaxDepth, "codes has ", depth, " columns, needs 1 to 2^30");
  require(group >= depth || (group > 0 && group % kLeastGroup == 0), "group_size is ", group,
          ", needs a multiple of ", kLeastGroup, " or a whole row");
  require(super_group == 0 || super_group >= depth || (super_group > 0 && super_group % group == 0),
          "super_group_size is ", super_group, ", needs a multiple of group_size or a whole row");
  require(is_among(format.scale_dtype, {DType::float32, DType::float16, DType::bfloat16,
                                        DType::int8, DType::float8_e4m3, DType::uint8}),
          "scales has dtype ", name_of(format.scale_dtype),
          ", needs float32, float16, bfloat16, int8, float8_e4m3fn or uint8");
  require(is_among(format.super_dtype, {DType::float32, DType::float16}), "super_scales has dtype ",
          name_of(format.super_dtype), ", needs float32 or float16");
  require(is_integer(format.encoding) || format.offsets == Offsets::none,
          "zero_points and mins need an integer encoding");
  require(format.encoding != Encoding::e4m3 || !format.int8_activations,
          "int8_activations needs an encoding other than e4m3");
  require(format.encoding == Encoding::e4m3 || !format.fp8_activations,
          "fp8_activations needs the encoding e4m3");
}

// A part's rows for one slab, transposed. The slab is zeros so far.
void fill_plane(char* slab, const Plane& plane, const Tensor& part, int64_t first_row, int rows) {
  const auto copy = [&](auto bits) {
    using Bits = decltype(bits);
    const View<2> from = part;
    auto* to = reinterpret_cast<Bits*>(slab + plane.start);
    for (int row = 0; row < rows; ++row) {
      for (int64_t group = 0; group < part.size(1); ++group) {
        to[group * kSlabRows + row] = *from.at<Bits>(first_row + row, group);
      }
    }
  };
  if (!plane) return;
  const int bytes = size_of(plane.dtype);
  bytes == 1 ? copy(uint8_t{}) : bytes == 2 ? copy(uint16_t{}) : copy(uint32_t{});
}

template <int Bits>
void fill_codes(char* slab, const SlabLayout& layout, const uint8_t* codes, int64_t depth,
                int row) {
  auto* to = reinterpret_cast<uint32_t*>(slab + layout.codes_start) + row;
  for (int64_t column = 0; column < depth; column += kSegmentColumns) {
    uint8_t segment[kSegmentColumns] = {};
    column + kSegmentColumns <= depth ? memcpy(segment, codes + column, kSegmentColumns)
                                      : memcpy(segment, codes + column, depth - column);
    order_by_quads(segment);
    uint32_t quads[kSegmentQuads];
    memcpy(quads, segment, sizeof(quads));
    uint32_t words[Bits] = {};
    for (int quad = 0; quad < kSegmentQuads; ++quad) write_quad<Bits>(words, quad, quads[quad]);
    for (int word = 0; word < Bits; ++word, to += kSlabRows) *to = words[word];
  }
}

void fill_slab(char* slab, const SlabLayout& layout, const WeightParts& parts, int64_t first_row) {
  const auto rows = static_cast<int>(lesser(parts.codes.size(0) - first_row, kSlabRows));
  memset(slab, 0, layout.bytes);
  fill_plane(slab, layout.scales, parts.scales, first_row, rows);
  fill_plane(slab, layout.zero_points, parts.zero_points, first_row, rows);
  fill_plane(slab, layout.mins, parts.mins, first_row, rows);
  fill_plane(slab, layout.super_scales, parts.super_scales, first_row, rows);
  fill_plane(slab, layout.super_mins, parts.super_mins, first_row, rows);
  with_encoding(layout.encoding, [&](auto encoding) {
    for (int row = 0; row < rows; ++row) {
      const auto* codes = View<1>(parts.codes).at<uint8_t>(first_row + row);
      fill_codes<code_bits(encoding)>(slab, layout, codes, parts.codes.size(1), row);
    }
  });
}

void check_codes(Call& call, const Tensor& codes, Encoding encoding) {
  constexpr uint8_t kE4m3NaN = 0x7f;  // with either sign
  const uint8_t mask = encoding == Encoding::e4m3 ? kE4m3NaN : 0xff;
  uint8_t largest = 0;
  for (int64_t row = 0, depth = codes.size(1); row < codes.size(0); ++row) {
    const auto* values = View<1>(codes).at<uint8_t>(row);
    for (int64_t column = 0; column < depth; ++column) {
      largest = std::max<uint8_t>(largest, values[column] & mask);
    }
  }
  call.require(encoding != Encoding::e4m3 || largest != kE4m3NaN, "codes holds NaN");
  call.require(largest >> code_bits(encoding) == 0, "codes holds ", int{largest},
               ", needs less than ", 1 << code_bits(encoding));
}

}  // namespace

SlabLayout::SlabLayout(const WeightFormat& format, int64_t depth) : encoding(format.encoding) {
  check(format, depth);
  segments = static_cast<int>(ceil_div(depth, kSegmentColumns));
  const int columns = segments * kSegmentColumns;
  const auto span = [&](int64_t size) { return size > 0 && size < depth ? size : columns; };
  group_size = static_cast<int>(span(format.group_size));
  super_group_size = static_cast<int>(span(format.super_group_size));
  segment_bytes = code_bits(encoding) * kSlabLineBytes;
  groups = ceil_div(columns, group_size);
  const auto shift = [](int size, bool is_whole) {
    return is_whole ? 30 : (size & (size - 1)) == 0 ? __builtin_ctz(size) : -1;
  };
  group_shift = shift(group_size, group_size == columns);
  super_shift = shift(greater(super_group_size / group_size, 1), super_group_size == columns);

  const auto add = [&](Plane& plane, DType dtype, int64_t size) {
    plane = {codes_start, dtype};
    codes_start += ceil_div(columns, size) * kSlabRows * size_of(dtype);
  };
  add(scales, format.scale_dtype, group_size);
  if (format.offsets == Offsets::zero_points) add(zero_points, DType::uint8, group_size);
  if (format.offsets == Offsets::mins) add(mins, format.scale_dtype, group_size);
  if (format.super_group_size > 0) add(super_scales, format.super_dtype, super_group_size);
  if (super_scales && mins) add(super_mins, format.super_dtype, super_group_size);
  codes_start = round_up(codes_start, kLineBytes);
  bytes = offset_of(segments);
  streams_scales = encoding == Encoding::e2m1 && scales.dtype == DType::float8_e4m3 &&
                   group_size == 16 && super_scales && super_scales.dtype == DType::float32 &&
                   super_group_size == columns;
}

WeightView::WeightView(const Tensor& weight) : data(static_cast<const char*>(weight.data)) {
  if (!weight) return;
  rows = weight.size(-2);
  if (is_packed(weight)) {
    layout = SlabLayout(weight.format, weight.size(-1));
    slab_bytes = layout.bytes;
    expert_bytes = ceil_div(rows, kSlabRows) * slab_bytes;
  } else {
    slab_bytes = kSlabRows * weight.stride(-2) * size_of(weight.dtype);
    expert_bytes = weight.rank == 3 ? weight.stride(0) * size_of(weight.dtype) : 0;
  }
}

int64_t packed_bytes(const WeightFormat& format, int64_t rows, int64_t depth) {
  return ceil_div(rows, kSlabRows) * SlabLayout(format, depth).bytes;
}

Tensor packed_weight(void* data, const WeightFormat& format, Device device,
                     std::initializer_list<int64_t> sizes) {
  require(sizes.size() == 2 || sizes.size() == 3, "a weight has ", sizes.size(),
          " axes, needs 2 or 3");
  require(reinterpret_cast<uintptr_t>(data) % kPackBytes == 0,
          "a weight's memory needs to be aligned to ", kPackBytes, " bytes");
  Tensor weight = Tensor::dense(data, DType::packed, device, sizes);
  check(format, weight.size(-1));
  weight.format = format;
  return weight;
}

void pack_weight(Context& context, const Tensor& out, const WeightParts& parts) {
  Call call("pack_weight", context, Device::cpu());
  call.argument("out", out).dtype(DType::packed).shape({kAnySize, kAnySize}).writable();
  const int64_t rows = out.size(0);
  const int64_t depth = out.size(1);
  const SlabLayout layout(out.format, depth);
  call.argument("codes", parts.codes).dtype(DType::uint8).shape({rows, depth}).dense();
  const auto check_part = [&](const char* name, const Tensor& part, const Plane& plane, int span) {
    call.require(plane || !part, name, " is given, but the format has none");
    if (plane) call.argument(name, part).dtype(plane.dtype).shape({rows, ceil_div(depth, span)});
  };
  check_part("scales", parts.scales, layout.scales, layout.group_size);
  check_part("zero_points", parts.zero_points, layout.zero_points, layout.group_size);
  check_part("mins", parts.mins, layout.mins, layout.group_size);
  check_part("super_scales", parts.super_scales, layout.super_scales, layout.super_group_size);
  check_part("super_mins", parts.super_mins, layout.super_mins, layout.super_group_size);
  check_codes(call, parts.codes, layout.encoding);

  call.parallel_for(ceil_div(rows, kSlabRows), [&](int64_t begin, int64_t end) {
    for (int64_t slab = begin; slab < end; ++slab) {
      fill_slab(static_cast<char*>(out.data) + slab * layout.bytes, layout, parts,
                slab * kSlabRows);
    }
  });
}

}  // namespace hotops
