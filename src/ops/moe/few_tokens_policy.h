// With few tokens the experts are bound by reading their weights, and sorting would only add time.
#pragma once

#include "ops/linear/policy.h"
#include "ops/moe/routing_policy.h"

namespace hotops {

// Two counts, then an entry for each choice.
HOTOPS_INLINE int member_list_bytes(int choices) { return round_up(8 + 2 * choices, kLineBytes); }

struct ExpertsShape {
  DType dtype = DType::float32;
  int64_t tokens = 0;
  int topk = 0;
  int experts = 0;         // local ones
  int routed_experts = 0;  // that the router chooses from; 0 if the routing is given
  int64_t hidden = 0;
  int64_t width = 0;
  bool shared = false;  // the shared expert is one more that every token takes
  bool aligned = false;

  HOTOPS_INLINE int slots() const { return topk + (shared ? 1 : 0); }

  // Of shared memory beside a tile's: the list of its members, and then the router's words.
  HOTOPS_INLINE int list_bytes() const {
    return member_list_bytes(static_cast<int>(tokens * topk));
  }
  HOTOPS_INLINE int other_bytes() const {
    return list_bytes() + round_up(4 * topk_words(routed_experts, topk), kLineBytes);
  }

  std::string describe() const {
    return fields("dtype", name_of(dtype), "tokens", bucket(tokens), "slots", slots(), "experts",
                  experts, "routed", routed_experts, "hidden", hidden, "width", width, "aligned",
                  aligned);
  }
};

// "Up" is the gated product with w13, and "down" the one with w2.
struct TokenUpShape : ExpertsShape {};
struct TokenDownShape : ExpertsShape {};
struct ExpertUpShape : ExpertsShape {};
struct ExpertDownShape : ExpertsShape {};

constexpr int kTokenDownRows = 8;     // rows of w2 a block
constexpr int kTokenDownGroups = 18;  // at most; two such blocks fill an SM's registers

std::vector<ProductPolicy> candidates(const Hardware& hardware, const TokenUpShape& shape);
std::vector<ProductPolicy> candidates(const Hardware& hardware, const TokenDownShape& shape);
std::vector<ProductPolicy> candidates(const Hardware& hardware, const ExpertUpShape& shape);
std::vector<ProductPolicy> candidates(const Hardware& hardware, const ExpertDownShape& shape);

}  // namespace hotops
