#pragma once

#include "core/row_policy.h"

namespace hotops {

// A row is the rotated part of one query head or of a key, and `width` its columns.
struct LatentRopeShape : RowShape {};

struct LatentRopePolicy : RowPolicy {
  static constexpr int kMaxThreads = 256;
  static constexpr int kMaxRotated = 2 * kMaxThreads;  // a block holds whole rows in registers
};

inline std::vector<LatentRopePolicy> candidates(const Hardware& hardware,
                                                const LatentRopeShape& shape) {
  const int pack = pack_length(hardware, shape.dtype, shape.aligned);
  const auto lanes = static_cast<int>(next_power_of_two(shape.width / (2 * pack)));
  std::vector<LatentRopePolicy> policies;
  for (const int threads : {128, LatentRopePolicy::kMaxThreads}) {
    LatentRopePolicy policy;
    policy.threads = greater(threads, lanes);
    policy.registers = 128;
    policy.why = "a thread owns both packs that rotate together";
    policy.invariant = true;
    policy.pack = pack;
    policy.lanes = lanes;
    policies.push_back(policy);
  }
  return policies;
}

struct HeadLinearShape {
  DType dtype = DType::float32;
  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  bool transposed = false;  // the weights are dense along the columns, not along the depth
  bool aligned = false;     // x and the weights

  std::string describe() const {
    return fields("dtype", name_of(dtype), "tokens", bucket(tokens), "heads", heads, "columns",
                  columns, "depth", depth, "transposed", transposed, "aligned", aligned);
  }
};

// What a block of the sm80 kernel keeps in shared memory: some columns' weights and some tokens,
// both over the whole depth.
struct HeadTile {
  static constexpr int kThreads = 128;
  static constexpr int kColumns = 32;
  static constexpr int kDepthStep = 32;
  static constexpr int kPadding = 8;  // of a row, against bank conflicts
  static constexpr int kMaxDepth = 4096;

  int depth;  // whole steps
  int token_pitch;
  int weight_pitch;
  int weight_elements;

  HOTOPS_INLINE HeadTile(int64_t live_depth, bool transposed)
      : depth(round_up(static_cast<int>(live_depth), kDepthStep)),
        token_pitch(depth + kPadding),
        weight_pitch(transposed ? kColumns + kPadding : token_pitch),
        weight_elements(weight_pitch * (transposed ? depth : kColumns)) {}

  int shared_bytes(int tokens) const { return 2 * (weight_elements + tokens * token_pitch); }
};

struct HeadLinearPolicy : Policy {
  static constexpr int kPortableThreads = 256;
  static constexpr int kPortableTokens = 4;

  int tokens = kPortableTokens;  // that share one read of the weights
  int pack = 1;

  std::string describe() const { return fields("tokens", tokens, "pack", pack); }
};

std::vector<HeadLinearPolicy> candidates(const Hardware& hardware, const HeadLinearShape& shape);

}  // namespace hotops
