// The grid of a RowPolicy: each thread gets one pack of one row.
#pragma once

#include "core/row_policy.h"
#include "gpu/intrinsics.h"

namespace hotops::gpu {

class RowGrid {
 public:
  struct Place {
    int64_t row;
    int64_t column;
    bool inside;
  };

  RowGrid(const RowShape& shape, const RowPolicy& policy)
      : rows_(shape.rows),
        width_(shape.width),
        pack_(policy.pack),
        lane_bits_(__builtin_ctz(policy.lanes)),
        block_rows_(policy.threads / policy.lanes),
        row_blocks_(ceil_div(shape.width, policy.pack * policy.lanes)) {}

  int64_t blocks() const { return ceil_div(rows_, block_rows_) * row_blocks_; }

  HOTOPS_DEVICE Place place() const {
    const int64_t row =
        int64_t{blockIdx.x / row_blocks_} * block_rows_ + (threadIdx.x >> lane_bits_);
    const int64_t pack = (int64_t{blockIdx.x % row_blocks_} << lane_bits_) +
                         (threadIdx.x & ((1U << lane_bits_) - 1));
    return {row, pack * pack_, row < rows_ && pack * pack_ < width_};
  }

 private:
  int64_t rows_;
  int64_t width_;
  int pack_;
  int lane_bits_;
  int block_rows_;
  unsigned row_blocks_;
};

}  // namespace hotops::gpu
