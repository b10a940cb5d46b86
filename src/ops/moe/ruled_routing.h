// One token's sigmoid routing by any RoutingRule, the same on the CPU and the GPU.
#pragma once

#include "ops/moe/kernels.h"
#include "ops/sampling/draw.h"

namespace hotops {

// `Lanes` has kCount, index(), max() and sum(). Expert e is lane e % kCount's, which alone touches
// keys[e], and likewise for choices. So no barrier is needed.
template <class Lanes>
class RuledRouter {
 public:
  // `words` has room for a word for each expert and each choice.
  HOTOPS_INLINE RuledRouter(const RuledTopkProblem& problem, int64_t token, uint32_t* words)
      : p_(problem), token_(token), keys_(words), chosen_(words + problem.experts) {
    for (int expert = Lanes::index(); expert < p_.experts; expert += Lanes::kCount) {
      const float bias = p_.selection_bias ? p_.selection_bias.load(expert) : 0;
      keys_[expert] = ordered(p_.sigmoid_score(token, expert) + bias);
    }
  }

  HOTOPS_INLINE void route() {
    if (p_.topk_groups < p_.groups) drop_worse_groups();
    uint64_t rank = kAboveAll;
    for (int k = 0; k < p_.topk; ++k) {
      rank = best_below(rank, 0, p_.experts);
      if (k % Lanes::kCount == Lanes::index()) chosen_[k] = token_of(rank);
    }
    float total = 0;
    for (int k = Lanes::index(); k < p_.topk; k += Lanes::kCount)
      total += p_.sigmoid_score(token_, static_cast<int>(chosen_[k]));
    total = p_.sigmoid_divisor(Lanes::sum(total));
    for (int k = Lanes::index(); k < p_.topk; k += Lanes::kCount) {
      const auto expert = static_cast<int>(chosen_[k]);
      p_.write_choice(token_, k, expert, p_.sigmoid_score(token_, expert) / total);
    }
  }

 private:
  static constexpr uint64_t kAboveAll = ~uint64_t{0};

  // This lane's first expert from `begin` on.
  HOTOPS_INLINE static int first_own(int begin) {
    return begin + ((Lanes::index() - begin) & (Lanes::kCount - 1));
  }

  // Ranks are unique, so the next choice is the best one below the last.
  HOTOPS_INLINE uint64_t best_below(uint64_t limit, int begin, int end) const {
    uint64_t best = 0;
    for (int expert = first_own(begin); expert < end; expert += Lanes::kCount) {
      const uint64_t rank = uint64_t{keys_[expert]} << 32 | ~static_cast<uint32_t>(expert);
      if (rank < limit) best = greater(best, rank);
    }
    return Lanes::max(best);
  }

  HOTOPS_INLINE void drop_worse_groups() {
    const int size = p_.experts / p_.groups;
    uint64_t own_ranks[kMaxExpertGroups / Lanes::kCount] = {};
    for (int group = 0; group < p_.groups; ++group) {
      const uint64_t first = best_below(kAboveAll, group * size, (group + 1) * size);
      const uint64_t second = best_below(first, group * size, (group + 1) * size);
      if (group % Lanes::kCount == Lanes::index())
        own_ranks[group / Lanes::kCount] = rank_of(value_of(first) + value_of(second), group);
    }
    uint32_t kept = 0;
    uint64_t limit = kAboveAll;
    for (int i = 0; i < p_.topk_groups; ++i) {
      uint64_t best = 0;
      for (const uint64_t rank : own_ranks) best = rank < limit ? greater(best, rank) : best;
      limit = Lanes::max(best);
      kept |= 1U << token_of(limit);
    }
    for (int expert = Lanes::index(); expert < p_.experts; expert += Lanes::kCount) {
      if ((kept >> (expert / size) & 1) == 0) keys_[expert] = 0;  // below any score's
    }
  }

  const RuledTopkProblem& p_;
  int64_t token_;
  uint32_t* keys_;
  uint32_t* chosen_;
};

}  // namespace hotops
