#pragma once

#include "core/policy.h"

namespace hotops {

struct LoraShape {
  DType dtype = DType::float32;
  DType weight_dtype = DType::float32;
  int64_t tokens = 0;
  int64_t depth = 0;
  int64_t width = 0;       // of out
  int ranks = 0;           // of all slices, each padded to a multiple of kRankStep
  bool is_mixed = false;   // neighbouring tokens may have different adapters
  bool aligned_a = false;  // and x
  bool aligned_b = false;

  static constexpr int kRankStep = 8;

  std::string describe() const {
    return fields("dtype", name_of(dtype), "weights", name_of(weight_dtype), "tokens",
                  bucket(tokens), "depth", depth, "width", width, "ranks", ranks, "mixed", is_mixed,
                  "aligned", aligned_a && aligned_b);
  }
};

// Of both launches: the product with A, and then that with B.
struct LoraPolicy : Policy {
  static constexpr int kMaxThreads = 256;
  static constexpr int kMaxPieces = 8;
  static constexpr int kRows = 4;  // of A, that a block multiplies together
  static constexpr int kWideTile = 8;
  static constexpr int kThreadDepth = 8;  // the columns of A that a thread takes at a time

  int tile = 1;    // tokens that share a block, and the weights too if their adapter is the same
  int pieces = 1;  // blocks that share the depth
  int spans = 1;   // of as many columns as it has threads, that a block finishes
  bool packs = false;

  std::string describe() const {
    return fields("tile", tile, "pieces", pieces, "packs", packs) +
           (spans > 1 ? " " + fields("spans", spans) : "");
  }
};

std::vector<LoraPolicy> candidates(const Hardware& hardware, const LoraShape& shape);

}  // namespace hotops
