// How Hopper's kernels get a packed weight's codes: a box has one step of some slabs.
#pragma once

#include "gpu/hopper.h"
#include "gpu/hopper_tensor_map.h"
#include "ops/matmul/fragments.h"
#include "ops/matmul/kernels.h"

namespace hotops::gpu {

// To the copy engine, the codes are [slabs][rows of 128 bytes].
inline CUtensorMap code_map(const Call& call, const PackedProblem& p, const WeightView& view,
                            int step_columns, int box_slabs) {
  constexpr int kRowElements = kTileRowBytes / 2;
  const SlabLayout& layout = view.layout;
  const int step_rows = step_columns / kSegmentColumns * layout.segment_bytes / kTileRowBytes;
  return tensor_map(
      call, p.dtype, view.data + layout.codes_start,
      {{kRowElements, 1, kRowElements},
       {(layout.bytes - layout.codes_start) / kTileRowBytes, kRowElements, step_rows},
       {greater(p.experts, 1) * ceil_div(view.rows, kSlabRows), layout.bytes / 2, box_slabs}});
}

// The lane's two words of a line, in a box whose slabs have so many `Segments`.
template <int Bits, int Segments>
HOTOPS_DEVICE uint2 load_line(const char* box, int slab, int segment, int line) {
  constexpr int kSegmentBytes = Bits * kSlabLineBytes;
  const auto swizzled = [](int offset) { return offset ^ (offset >> 3 & 0x70); };
  const int own = slab * Segments * kSegmentBytes + line % 4 * kSlabLineBytes + own_row_pair() * 8;
  const int start = segment * kSegmentBytes + line / 4 * 4 * kSlabLineBytes;
  // With 4 or 8 bits the two share no bit, which leaves less to compute.
  const int offset = Bits % 4 == 0 ? (swizzled(own) ^ swizzled(start % 1024)) + start / 1024 * 1024
                                   : swizzled(own + start);
  return *reinterpret_cast<const uint2*>(box + offset);
}

}  // namespace hotops::gpu
