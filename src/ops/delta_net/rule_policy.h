// The delta rule over sequences of any length.
#pragma once

#include "ops/delta_net/policy.h"

namespace hotops {

struct DeltaRuleShape : DeltaShape {
  int64_t sequence_count = 0;
  bool aligned = false;  // q, k, v and out

  std::string describe() const {
    return DeltaShape::describe() + " " +
           fields("sequences", bucket(sequence_count), "aligned", aligned);
  }
};

// How the token-by-token kernel lays a state over a block.
struct TokenRule {
  static constexpr int kThreads = 128;
  static constexpr int kResidentBlocks = 4;
  static constexpr int kHeldRows = 2;  // by a thread
  static constexpr int kHeldColumns = 16;

  int lanes;  // a row

  explicit TokenRule(int key_size)
      : lanes(static_cast<int>(next_power_of_two(ceil_div(key_size, kHeldColumns)))) {}

  HOTOPS_INLINE int width() const { return lanes * kHeldColumns; }
  HOTOPS_INLINE int rows() const { return kThreads / lanes * kHeldRows; }
  int shared_bytes(int tokens) const { return tokens * (2 * width() + rows() + 2) * 4; }
};

struct DeltaRulePolicy : Policy {
  int chunk = 0;  // tokens staged in shared memory at a time

  std::string describe() const { return fields("chunk", chunk); }
};

inline std::vector<DeltaRulePolicy> candidates(const Hardware& /*hardware*/,
                                               const DeltaRuleShape& shape) {
  std::vector<DeltaRulePolicy> policies;
  for (const int chunk : {16, 8}) {
    const int bytes = TokenRule(shape.key_size).shared_bytes(chunk);
    const char* why = "token by token, with the state in registers";
    policies.push_back({{GpuTier::portable, TokenRule::kThreads, 128, bytes, why}, chunk});
  }
  return policies;
}

}  // namespace hotops
