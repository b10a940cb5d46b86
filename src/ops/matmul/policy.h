#pragma once

#include <optional>

#include "core/selection.h"
#include "ops/linear/method.h"
#include "ops/matmul/slab_policies.h"

namespace hotops {

struct PackedShape {
  DType dtype = DType::float32;
  int64_t rows = 0;
  int experts = 0;  // 0 for a dense product
  int64_t weight_rows = 0;
  int64_t depth = 0;
  bool gated = false;
  bool normed = false;  // the kernel itself normalises x
  bool int8_activations = false;
  bool fp8_activations = false;  // and groups so wide that Hopper's kernel can use them
  bool mappable = false;         // Hopper's kernel can take the weights, and write the result
  SlabNeeds needs;
  bool suits_splits = false;  // so can Hopper's kernel for fewer rows
  uint8_t parts = 1;          // tensors that hold the weights

  HOTOPS_INLINE int64_t columns() const { return gated ? weight_rows / 2 : weight_rows; }

  LinearShape dense_shape() const {
    LinearShape shape{dtype, rows, weight_rows, depth};
    shape.gated = gated;
    shape.parts = parts;
    return shape;
  }

  std::string describe() const {
    return fields("dtype", name_of(dtype), "rows", bucket(rows), "experts", experts, "weight_rows",
                  weight_rows, "depth", depth, "gated", gated, "normed", normed, "bits", needs.bits,
                  "table_bytes", needs.table_bytes, "rounds", int8_activations || fp8_activations);
  }
};

// The streaming kernel's blocks add up a norm's squares in this much shared memory.
constexpr int kNormExchangeBytes = 128;

struct PortablePackedTile {
  static constexpr int kThreads = 256;
  static constexpr int kThreadRows = 4;    // which share each read of x
  static constexpr int kRunSegments = 4;   // that a thread takes in one piece
  static constexpr int kMostBands = 32;    // of a block; a band is 16 columns of the result
  static constexpr int kColumnUnit = 256;  // of a panel of x
  static constexpr int kOtherBytes = (kMostBands * 2 * kSlabRows + kThreads / kGroupLanes) * 4;

  HOTOPS_INLINE static constexpr int segment_bytes(bool as_integers) {
    return kPackBytes + kSegmentColumns * (as_integers ? 2 : 4);
  }
  static constexpr int unit_bytes(bool as_integers) {
    return kColumnUnit / kSegmentColumns * segment_bytes(as_integers);
  }
};

struct Sm90PackedTile {
  static constexpr int kThreads = 512;
  static constexpr int kWeightRows = 256;
  static constexpr int kRows = 128;  // at most
  static constexpr int kDepth = 64;  // of a step; twice that with FP8 activations
  static constexpr int kSharedBytes = 227 * 1024;
};

// The sm80 tier has all of a SlabPolicy's fields, and the portable one only its bands.
struct PackedPolicy : SlabPolicy {
  int cluster = 1;                     // sm90: blocks that may load the weights together
  bool fp8_inputs = false;             // sm90
  std::optional<ProductPolicy> split;  // sm90: the kernel of split_product.h

  std::string describe() const {
    if (split) return split->describe();
    if (tier == GpuTier::sm90) return fields("cluster", cluster, "fp8_inputs", fp8_inputs);
    if (tier == GpuTier::sm80) return SlabPolicy::describe();
    return fields("bands", bands);
  }
};

std::vector<PackedPolicy> candidates(const Hardware& hardware, const PackedShape& shape);

// Here `normed` says that the op has a norm. The BLAS gets weights that are expanded for it.
struct PackedMethodShape : PackedShape {
  bool has_blas = false;
};

std::vector<Method<LinearMethod>> candidates(const Hardware& hardware,
                                             const PackedMethodShape& shape);

}  // namespace hotops
