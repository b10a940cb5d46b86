// One lane group's choice of a token's experts, in order. Each lane touches only its own words of
// shared memory, so no barrier is needed.
#pragma once

#include "gpu/reduce.h"
#include "ops/moe/kernels.h"
#include "ops/sampling/draw.h"

namespace hotops::gpu {

class Router {
 public:
  // `words` has room for topk_words().
  HOTOPS_DEVICE Router(const TopkProblem& problem, int64_t token, uint32_t* words)
      : p_(problem), token_(token), keys_(words), chosen_(words + problem.experts) {
    for (int first = lane_index(); first < p_.experts; first += kBatch * kGroupLanes) {
      float logits[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        logits[i] = p_.logits.load(token, lesser(first + i * kGroupLanes, p_.experts - 1));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kGroupLanes < p_.experts)
          keys_[first + i * kGroupLanes] = ordered(logits[i]);
      }
    }
  }

  // Makes the first `count` choices, and returns the last.
  HOTOPS_DEVICE int choose(int count) {
    int expert = 0;
    for (int k = 0; k < count; ++k) {
      uint32_t best = 0;
      for (int first = lane_index(); first < p_.experts; first += kBatch * kGroupLanes) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int other = first + i * kGroupLanes;
          const uint32_t key = other < p_.experts ? keys_[other] : 0;
          expert = key > best ? other : expert;
          best = greater(key, best);
        }
      }
      const uint32_t top = group_max(best);
      expert = static_cast<int>(~group_max(best == top ? ~static_cast<uint32_t>(expert) : 0U));
      if (k == 0) max_ = unordered(top);
      if (expert % kGroupLanes == lane_index()) keys_[expert] = 0;
      if (k % kGroupLanes == lane_index()) {
        chosen_[2 * k] = expert;
        chosen_[2 * k + 1] = top;
      }
    }
    return expert;
  }

  // Writes the ids and their weights, once all are chosen.
  HOTOPS_DEVICE void publish() const {
    float total = 0;
    for (int k = lane_index(); k < p_.topk; k += kGroupLanes) total += mass(chosen_[2 * k + 1]);
    for (int expert = lane_index(); !p_.renormalize && expert < p_.experts; expert += kGroupLanes) {
      if (keys_[expert] != 0) total += mass(keys_[expert]);
    }
    total = lane_sum(total);
    for (int k = lane_index(); k < p_.topk; k += kGroupLanes) {
      *p_.ids.at<int32_t>(token_, k) = static_cast<int32_t>(chosen_[2 * k]);
      *p_.weights.at<float>(token_, k) = mass(chosen_[2 * k + 1]) / total;
    }
  }

 private:
  static constexpr int kBatch = 8;  // loads in flight

  HOTOPS_DEVICE float mass(uint32_t key) const {
    const float logit = unordered(key);
    return logit == max_ ? 1 : expf(logit - max_);
  }

  const TopkProblem& p_;
  int64_t token_;
  uint32_t* keys_;    // 0 once chosen
  uint32_t* chosen_;  // (expert, key) for each k
  float max_ = 0;
};

}  // namespace hotops::gpu
