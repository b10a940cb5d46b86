// Products of few rows are bound by reading the weights once. The portable and sm80 kernels take
// weight rows in pairs, so that a gate and its partner meet in one thread.
#pragma once

#include "ops/linear/stream_policy.h"

namespace hotops {

struct LinearShape {
  DType dtype = DType::float32;
  int64_t rows = 0;
  int64_t weight_rows = 0;
  int64_t depth = 0;
  bool normed = false;            // the kernel itself normalises x
  bool wide_norm = false;         // the norm's weight is float32 and x is not
  bool needs_whole_norm = false;  // the normalised x is a result, or the offset is not 0 or 1
  bool aligned = false;
  bool gated = false;
  bool mappable = false;  // Hopper's copy engine can load x and the weights
  uint8_t parts = 1;      // tensors that hold the weights
  bool unsplit = false;   // an invariant sum must run along the depth, as the experts' sums do

  HOTOPS_INLINE int64_t pairs() const { return ceil_div(weight_rows, 2); }
  int64_t weight_bytes() const { return weight_rows * depth * size_of(dtype); }

  std::string describe() const {
    return fields("dtype", name_of(dtype), "rows", bucket(rows), "weight_rows", weight_rows,
                  "depth", depth, "normed", normed, "aligned", aligned);
  }
};

struct FloatTileShape {
  static constexpr int kThreads = 256;
  static constexpr int kPairs = 64;
  static constexpr int kDepth = 32;
  static constexpr int kStride = kDepth + 4;  // floats a row, padded against bank conflicts
  static constexpr int kDenseRows = 64;

  static Policy policy(int rows) {
    return {GpuTier::portable, kThreads, /*registers=*/128, (rows + 2 * kPairs) * kStride * 4,
            "tiles of floats take any dtype and alignment"};
  }
};

// How a block's lane groups divide a tile of the weights.
struct ProductPolicy : Policy {
  static constexpr int kMaxThreads = 512;
  static constexpr int kMaxScalarThreads = 256;

  // The most that leave a block of by_columns.h the registers for so many pairs.
  static constexpr int max_column_threads(int pairs = 2) { return pairs == 8 ? 640 : 1024; }

  int pack = 1;
  int tokens = 1;        // rows of x that share one read of the weights
  int group_pairs = 1;   // pairs a group takes at once
  int depth_groups = 1;  // groups that split the depth between them
  int blocks = 0;        // portable: 0 for one a tile; else blocks loop over tiles
  int packs = 0;         // portable: of each row of a pair, that a lane has in flight
  int tile = 0;          // tensor cores: an index into kStreamTiles
  int stages = 0;
  int prefetch_kib = 0;  // of weights, asked into L2 while the kernel before still runs
  int pause_ns = 0;      // by columns: between the loads of weights that start before the wait
  int tile_rows = 0;     // sm90: weight rows of a block
  int splits = 1;        // sm90: parts of the depth, each for a block of a cluster or a ring's warp

  bool float_tiles = false;  // portable
  bool by_columns = false;   // portable: a block spans the depth, for one row
  bool ring = false;         // sm90: the kernel for up to eight rows, whose blocks loop over tiles
  bool turned = false;       // sm90: the tokens are the products' M side

  HOTOPS_INLINE int tile_pairs() const {
    return threads / kGroupLanes / depth_groups * group_pairs;
  }

  std::string describe() const;
};

constexpr int64_t kMaxDepth = 1 << 30;

// Enough to bridge the gap between two kernels. More would delay the one that is running.
inline int prefetch_kib(const Hardware& hardware) {
  return hardware.dependent_launch ? hardware.bandwidth_gbps / 2 : 0;
}

// A profile may leave the bandwidth at 0, and then reading takes no time.
inline int64_t nanoseconds_to_read(const Hardware& hardware, int64_t bytes) {
  return hardware.bandwidth_gbps > 0 ? bytes / hardware.bandwidth_gbps : 0;
}

inline bool has_tensor_cores(const Hardware& hardware, DType dtype, bool aligned) {
  return hardware.tier >= GpuTier::sm80 && dtype != DType::float32 && aligned;
}

// The portable kernel takes one row of x, or else this many, for each read of the weights.
constexpr int kScalarTokens = 4;

inline int scalar_tokens(const LinearShape& shape) { return shape.rows == 1 ? 1 : kScalarTokens; }

// Of the normalised rows, which a block that applies the norm itself keeps in shared memory.
inline int64_t staged_bytes(const LinearShape& shape) {
  return scalar_tokens(shape) * shape.depth * size_of(shape.dtype);
}

// For by_columns.h. The weights must fit half of the card's registers, and can wait there only with
// dependent launch.
bool suits_columns(const Hardware& hardware, const LinearShape& shape);

ProductPolicy stream_policy(int tile, int stages, int64_t depth, const char* why);

std::vector<ProductPolicy> candidates(const Hardware& hardware, const LinearShape& shape);

}  // namespace hotops
