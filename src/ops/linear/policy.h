// Products of few rows are bound by reading the weights once. Both kernels take weight rows in
// pairs, so that a gate and its partner meet in one thread.
#pragma once

#include "core/policy.h"

namespace hotops {

struct LinearShape {
  DType dtype = DType::float32;
  int64_t rows = 0;
  int64_t weight_rows = 0;
  int64_t depth = 0;
  bool normed = false;  // the kernel itself normalises x
  bool aligned = false;

  HOTOPS_INLINE int64_t pairs() const { return ceil_div(weight_rows, 2); }

  std::string describe() const {
    return fields("dtype", name_of(dtype), "rows", bucket(rows), "weight_rows", weight_rows,
                  "depth", depth, "normed", normed, "aligned", aligned);
  }
};

// How a block's lane groups divide a tile of the weights.
struct ProductPolicy : Policy {
  static constexpr int kMaxThreads = 512;
  static constexpr int kMaxScalarThreads = 256;
  static constexpr int kMaxPairTileThreads = 384;  // with two tiles of pairs a group

  int pack = 1;
  int tokens = 1;        // rows of x that share one read of the weights
  int group_pairs = 1;   // pairs a group takes at once
  int depth_groups = 1;  // groups that split the depth between them
  int blocks = 0;        // 0: one a tile; else blocks loop over tiles
  int prefetch_kib = 0;  // of weights, asked into L2 while the kernel before still runs

  HOTOPS_INLINE int tile_pairs() const {
    return threads / kGroupLanes / depth_groups * group_pairs;
  }

  std::string describe() const {
    return fields("pack", pack, "tokens", tokens, "group_pairs", group_pairs, "depth_groups",
                  depth_groups, "blocks", blocks, "prefetch_kib", prefetch_kib);
  }
};

constexpr int kPacksInFlight = 4;  // of each row of a pair, in each lane

constexpr int kSumPadding = 2;  // spreads the tokens' partial sums over the banks
constexpr int64_t kMaxDepth = 1 << 30;

// Enough to bridge the gap between two kernels. More would delay the one that is running.
inline int prefetch_kib(const Hardware& hardware) {
  return hardware.tier == GpuTier::sm90 ? hardware.bandwidth_gbps : 0;
}

inline bool has_tensor_cores(const Hardware& hardware, DType dtype, bool aligned) {
  return hardware.tier >= GpuTier::sm80 && dtype != DType::float32 && aligned;
}

// Past this, a product is bound by arithmetic and goes to the host's BLAS.
inline bool wants_blas(const Hardware& hardware, const LinearShape& shape) {
  return shape.rows > (has_tensor_cores(hardware, shape.dtype, shape.aligned) ? 64 : 8);
}

// Whether repeating the norm in every block is cheaper than one more kernel.
bool fuses_norm(const Hardware& hardware, const LinearShape& shape);

// A tensor-core tile of `tokens` rows of x, for the linear and the expert kernels.
ProductPolicy tensor_core_tile(int tokens, int group_pairs, int pair_groups, int depth_groups,
                               const char* why);

std::vector<ProductPolicy> candidates(const Hardware& hardware, const LinearShape& shape);

}  // namespace hotops
