// One lane group's choice of a token's experts, in order. Each lane touches only its own words of
// shared memory, so no barrier is needed.
#pragma once

#include "gpu/reduce.h"
#include "ops/moe/few_tokens.h"
#include "ops/sampling/draw.h"

namespace hotops::gpu {

class Router {
 public:
  // `words` has room for topk_words().
  HOTOPS_DEVICE Router(const TopkProblem& problem, int64_t token, uint32_t* words)
      : p_(problem),
        token_(token),
        keys_(words),
        chosen_(words + problem.experts),
        id_mask_(problem.logits.dtype == DType::float32 || problem.is_sigmoid ? 0
                                                                              : kMaxExperts - 1) {
    p_.is_sigmoid ? load_sigmoid_keys() : load_logit_keys();
  }

  // Makes the first `count` choices.
  HOTOPS_DEVICE void choose(int count) {
    id_mask_ != 0 ? choose_among_unique(count) : choose_among_equal(count);
  }

  // Writes the ids and their weights, once all are chosen.
  HOTOPS_DEVICE void publish() {
    const auto mass_of_choice = [&](int k) {
      if (p_.is_sigmoid) return p_.sigmoid_score(token_, static_cast<int>(chosen_[2 * k]));
      return mass(chosen_[2 * k + 1]);
    };
    float total = 0;
#pragma unroll 1
    for (int k = lane_index(); k < p_.topk; k += kGroupLanes) total += mass_of_choice(k);
    if (!p_.renormalize && !p_.is_sigmoid)
      for_each_key([&](int /*expert*/, uint32_t key) { total += key != 0 ? mass(key) : 0; });
    total = lane_sum(total);
    if (p_.is_sigmoid) total = p_.sigmoid_divisor(total);
#pragma unroll 1
    for (int k = lane_index(); k < p_.topk; k += kGroupLanes)
      p_.write_choice(token_, k, static_cast<int>(chosen_[2 * k]), mass_of_choice(k) / total);
  }

 private:
  static constexpr int kHeld = 8;  // keys that a lane has in registers; the rest spill
  static_assert(kMaxExperts == next_power_of_two(kMaxExperts) && kMaxExperts <= 1 << 13);

  HOTOPS_DEVICE static int first_spilled() { return kHeld * kGroupLanes + lane_index(); }

  HOTOPS_DEVICE void load_logit_keys() {
    const auto key_of = [&](int expert, float logit) {
      return expert < p_.experts ? (ordered(logit) & ~id_mask_) | (~expert & id_mask_) : 0;
    };
    // Every expert's weights wait for these, and View::load() takes four times the instructions.
    float logits[kHeld];
    const auto load = [&](auto type) {
      const auto* own = p_.logits.at<decltype(type)>(token_, lane_index());
#pragma unroll
      for (int i = 0; i < kHeld; ++i, own += kGroupLanes * p_.logits.stride[1])
        logits[i] = to_float(lane_index() + i * kGroupLanes < p_.experts ? *own : decltype(type){});
    };
    const DType dtype = p_.logits.dtype;
    dtype == DType::bfloat16  ? load(BFloat16{})
    : dtype == DType::float16 ? load(Float16{})
                              : load(float{});
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = key_of(lane_index() + i * kGroupLanes, logits[i]);
#pragma unroll 1
    for (int expert = first_spilled(); expert < p_.experts; expert += kGroupLanes)
      keys_[expert] = key_of(expert, p_.logits.load(token_, expert));
  }

  // By way of shared memory, which keeps short the code that a softmax jumps over.
  HOTOPS_DEVICE void load_sigmoid_keys() {
    const auto key_of = [&](int expert) {
      return ordered(p_.sigmoid_score(token_, expert) + p_.selection_bias.load(expert));
    };
#pragma unroll 1
    for (int expert = lane_index(); expert < p_.experts; expert += 2 * kGroupLanes) {
      // Two at a time, since the compiler moves no load above a store.
      const int next = expert + kGroupLanes < p_.experts ? expert + kGroupLanes : expert;
      const uint32_t keys[] = {key_of(expert), key_of(next)};
      keys_[expert] = keys[0];
      keys_[next] = keys[1];
    }
    for_each_key([&](int expert, uint32_t& key) { key = expert < p_.experts ? keys_[expert] : 0; });
  }

  // Over this lane's experts. A key is 0 once chosen.
  template <class Body>
  HOTOPS_DEVICE void for_each_key(Body body) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) body(lane_index() + i * kGroupLanes, held_[i]);
#pragma unroll 1
    for (int expert = first_spilled(); expert < p_.experts; expert += kGroupLanes)
      body(expert, keys_[expert]);
  }

  // Subtracting the last key wraps the smaller ones round to the top, so one maximum finds the
  // next.
  HOTOPS_DEVICE void choose_among_unique(int count) {
    uint32_t top = 0;
    int k = 0;
    // Every expert's weights wait for this loop, so the usual sizes get a short one.
    if (p_.experts <= kHeld * kGroupLanes && count <= kGroupLanes) {
      uint32_t own = 0;
#pragma unroll 1
      for (; k < count; ++k) {
        uint32_t steps[2] = {};
#pragma unroll
        for (int i = 0; i < kHeld; ++i) steps[i % 2] = greater(steps[i % 2], held_[i] - top);
        top += group_max(greater(steps[0], steps[1]));
        if (k == lane_index()) own = top;
      }
      if (lane_index() < count) record(lane_index(), ~own & id_mask_, own);
      max_ = logit_of(shuffle(own, 0));
    }
#pragma unroll 1
    for (; k < count; ++k) {
      uint32_t step = 0;
      for_each_key([&](int /*expert*/, uint32_t key) { step = greater(step, key - top); });
      top += group_max(step);
      record(k, ~top & id_mask_, top);
    }
    for_each_key([&](int /*expert*/, uint32_t& key) { key = key >= top ? 0 : key; });
  }

  HOTOPS_DEVICE void choose_among_equal(int count) {
#pragma unroll 1
    for (int k = 0; k < count; ++k) {
      uint32_t best = 0;
      for_each_key([&](int /*expert*/, uint32_t key) { best = greater(best, key); });
      const uint32_t top = group_max(best);
      uint32_t first = 0;  // inverted, so that the lowest id is the largest
      for_each_key([&](int expert, uint32_t key) {
        first = greater(first, key == top ? ~static_cast<uint32_t>(expert) : 0U);
      });
      const int choice = static_cast<int>(~group_max(first));
      for_each_key([&](int expert, uint32_t& key) { key = expert == choice ? 0 : key; });
      record(k, choice, top);
    }
  }

  HOTOPS_DEVICE void record(int k, uint32_t expert, uint32_t key) {
    if (k == 0) max_ = logit_of(key);
    if (k % kGroupLanes != lane_index()) return;
    chosen_[2 * k] = expert;
    chosen_[2 * k + 1] = key;
  }

  HOTOPS_DEVICE float logit_of(uint32_t key) const {
    return bit_cast<float>(bit_cast<uint32_t>(unordered(key)) & ~id_mask_);
  }

  HOTOPS_DEVICE float mass(uint32_t key) const {
    const float logit = logit_of(key);
    return logit == max_ ? 1 : expf((logit - max_) * p_.logit_scale);
  }

  const TopkProblem& p_;
  int64_t token_;
  uint32_t held_[kHeld];
  uint32_t* keys_;
  uint32_t* chosen_;  // (expert, key) for each k
  uint32_t id_mask_;  // A 16-bit logit leaves these bits of its key free for the inverted id.
  float max_ = 0;
};

// The whole block calls this: the id of a token's k-th choice. A block that `publishes` all choices
// has held the next kernel, and hands the ids over to it.
HOTOPS_DEVICE uint32_t choose_expert(const TopkProblem& routing, int64_t token, int k,
                                     uint32_t* words, bool publishes = false) {
  if (group_index() == 0) {
    Router router(routing, token, words);
    router.choose(k + 1);
    if (publishes) {
      router.publish();
      hand_over();
    }
  }
  block_barrier();
  if (publishes) let_next_kernel_start();
  return words[routing.experts + 2 * k];
}

// The same as a local expert, or -1, even where the routing is given.
HOTOPS_DEVICE int find_expert(const FewTokenArguments& p, int64_t token, int k, uint32_t* words,
                              bool publishes = false) {
  if (!p.routing.logits) return p.expert_of(token, k);
  return p.expert_of.local(choose_expert(p.routing, token, k, words, publishes));
}

// A kernel that repeats the routing has a block for each token that only writes it down, so that
// no block with weights to read is held up.
HOTOPS_INLINE unsigned publishing_blocks(const TopkProblem& routing) {
  return routing.logits ? static_cast<unsigned>(routing.tokens) : 0;
}
HOTOPS_DEVICE void publish_routing(const FewTokenArguments& p, uint32_t* words) {
  await_previous_kernel_and_hold_next();
  find_expert(p, blockIdx.x, p.routing.topk - 1, words, /*publishes=*/true);
}

// These two are for the down kernel, which may ask before its wait.
HOTOPS_DEVICE int published_expert(const FewTokenArguments& p, int64_t token, int k) {
  if (!p.routing.logits) return p.expert_of(token, k);
  return p.expert_of.local(load_handed_over(p.routing.ids.at<int32_t>(token, k)));
}

HOTOPS_DEVICE float published_weight(const FewTokenArguments& p, int64_t token, int k) {
  if (!p.routing.logits) return p.weights.load(token, k);
  return bit_cast<float>(load_handed_over(p.routing.weights.at<int32_t>(token, k)));
}

}  // namespace hotops::gpu
