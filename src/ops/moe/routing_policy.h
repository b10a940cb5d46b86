// Choosing experts, sorting tokens by them, and combining their results.
#pragma once

#include "core/row_policy.h"

namespace hotops {

constexpr int kMaxExperts = 2048;
constexpr int kMaxExpertGroups = 32;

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
    TopkPolicy policy;
    policy.threads = threads;
    policy.registers = 255;
    policy.shared_bytes = threads / kGroupLanes * topk_words(shape.experts, shape.topk) * 4;
    policy.why = "one lane group per token";
    policy.invariant = true;
    policies.push_back(policy);
  }
  return policies;
}

struct SortShape {
  int64_t choices = 0;
  int experts = 0;

  // Tuned tables know the choices as "pairs".
  std::string describe() const { return fields("pairs", bucket(choices), "experts", experts); }
};

struct SortPolicy : Policy {
  static constexpr int kThreads = 256;

  int most_blocks = 1;  // each reads the counts of all the others

  std::string describe() const { return fields("most_blocks", most_blocks); }
};

inline std::vector<SortPolicy> candidates(const Hardware& hardware, const SortShape& shape) {
  std::vector<SortPolicy> policies;
  for (const int most_blocks : {hardware.sms, ceil_div(hardware.sms, 2)}) {
    SortPolicy policy;
    policy.threads = SortPolicy::kThreads;
    policy.registers = 255;
    policy.shared_bytes = (2 * shape.experts + 1) * 4;
    policy.why = "a counting sort";
    policy.invariant = true;
    policy.most_blocks = most_blocks;
    policies.push_back(policy);
  }
  return policies;
}

// `rows` is the tokens.
struct CombineShape : RowShape {
  int topk = 0;

  std::string describe() const { return RowShape::describe() + " " + fields("topk", topk); }
};

struct CombinePolicy : Policy {
  static constexpr int kThreads = 128;
  static constexpr int kLoads = 8;  // in flight, a thread

  int pack = 1;
  int packs = 1;  // of each choice, a thread

  std::string describe() const { return fields("pack", pack, "packs", packs); }
};

inline std::vector<CombinePolicy> candidates(const Hardware& hardware, const CombineShape& shape) {
  const int usual_packs = shape.topk <= CombinePolicy::kLoads / 2 ? 2 : 1;
  std::vector<CombinePolicy> policies;
  for (const int packs : {usual_packs, 3 - usual_packs}) {
    CombinePolicy policy;
    policy.threads = CombinePolicy::kThreads;
    policy.registers = 255;
    policy.why = "with fewer choices, more columns keep loads in flight";
    policy.invariant = true;
    policy.pack = pack_length(hardware, shape.dtype, shape.aligned);
    policy.packs = packs;
    policies.push_back(policy);
  }
  return policies;
}

}  // namespace hotops
