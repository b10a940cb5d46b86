// Choosing experts, and sorting tokens by them.
#pragma once

#include "core/policy.h"

namespace hotops {

constexpr int kMaxExperts = 2048;

struct TopkShape {
  int64_t tokens = 0;
  int experts = 0;
  int topk = 0;

  std::string describe() const {
    return fields("tokens", bucket(tokens), "experts", experts, "topk", topk);
  }
};

struct TopkPolicy : Policy {
  std::string describe() const { return fields("tokens", threads / kGroupLanes); }
};

// A group's keys, then its chosen ids and their weights.
HOTOPS_INLINE int topk_words(int experts, int topk) { return experts + 2 * topk; }

inline std::vector<TopkPolicy> candidates(const Hardware& /*hardware*/, const TopkShape& shape) {
  std::vector<TopkPolicy> policies;
  for (const int threads : {128, 64}) {
    const int shared_bytes = threads / kGroupLanes * topk_words(shape.experts, shape.topk) * 4;
    policies.push_back({{GpuTier::portable, threads, 255, shared_bytes, "a lane group a token"}});
  }
  return policies;
}

struct SortShape {
  int64_t pairs = 0;
  int experts = 0;

  std::string describe() const { return fields("pairs", bucket(pairs), "experts", experts); }
};

struct SortPolicy : Policy {
  static constexpr int kThreads = 256;

  int most_blocks = 1;  // each reads the counts of all the others

  std::string describe() const { return fields("most_blocks", most_blocks); }
};

inline std::vector<SortPolicy> candidates(const Hardware& hardware, const SortShape& shape) {
  const int shared_bytes = (2 * (shape.experts + 1) + SortPolicy::kThreads) * 4;
  const Policy launch{GpuTier::portable, SortPolicy::kThreads, 255, shared_bytes,
                      "a counting sort"};
  return {{launch, hardware.sms}, {launch, ceil_div(hardware.sms, 2)}};
}

}  // namespace hotops
