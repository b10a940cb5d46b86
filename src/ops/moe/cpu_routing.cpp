// Choosing each token's experts, and sorting the choices by expert.
#include "cpu/functions.h"
#include "cpu/threads.h"
#include "ops/moe/ruled_routing.h"

namespace hotops::HOTOPS_ISA {
namespace {

// Marks a logit that is chosen already, or is padding: it is never the largest, and equals nothing.
constexpr float kTaken = __builtin_nanf("");

HOTOPS_INLINE Floats mass_of(Floats logits, float peak, float scale) {
  return logits == peak ? broadcast(1) : exp((logits - peak) * scale);
}

template <class T>
void route(const TopkProblem& p, int64_t token) {
  float logits[kMaxExperts];
  for_each_vector(p.experts, [&](int64_t i, auto count) {
    const Floats values = max(broadcast(-kInfinity), load(p.logits.at<T>(token) + i, count));
    store(logits + i, lane_numbers() < static_cast<int>(count) ? values : broadcast(kTaken));
  });

  float peak = 0;
  float total = 0;
  for (int k = 0; k < p.topk; ++k) {
    const float best = max_in(logits, p.experts);
    const auto expert = static_cast<int>(index_of(best, logits, p.experts));
    if (k == 0) peak = best;
    const float mass = mass_of(broadcast(best), peak, p.logit_scale)[0];
    total += mass;
    *p.ids.at<int32_t>(token, k) = expert;
    *p.weights.at<float>(token, k) = mass;
    logits[expert] = kTaken;
  }
  if (!p.renormalize) {
    Floats rest = {};
    for (int i = 0; i < p.experts; i += kLanes)
      rest += max(Floats{}, mass_of(load(logits + i), peak, p.logit_scale));
    total += sum_of(rest);
  }
  for (int k = 0; k < p.topk; ++k)
    p.write_choice(token, k, *p.ids.at<int32_t>(token, k), *p.weights.at<float>(token, k) / total);
}

void run_softmax(Call& call, const TopkProblem& p) {
  share_evenly(call, p.tokens, p.tokens * p.experts * p.topk, [&](int64_t begin, int64_t end) {
    with_float_type(p.logits.dtype, [&](auto type) {
      for (int64_t token = begin; token < end; ++token) route<decltype(type)>(p, token);
    });
  });
}

struct OneLane {
  static constexpr int kCount = 1;

  static int index() { return 0; }
  static uint64_t max(uint64_t x) { return x; }
  static float sum(float x) { return x; }
};

void run_by_rule(Call& call, const RuledTopkProblem& p) {
  share_evenly(call, p.tokens, p.tokens * p.experts * p.topk, [&](int64_t begin, int64_t end) {
    uint32_t words[2 * kMaxExperts];
    for (int64_t token = begin; token < end; ++token) RuledRouter<OneLane>(p, token, words).route();
  });
}

// A counting sort. It takes nanoseconds a choice, beside a product of microseconds, so one thread.
void run_sort(Call& /*call*/, const SortProblem& p) {
  const int64_t tokens = p.choices > 0 ? p.choices / p.topk : 0;
  std::fill_n(p.expert_sizes, p.experts, 0);
  for (int64_t token = 0; token < tokens; ++token) {
    for (int k = 0; k < p.topk; ++k) {
      const int expert = p.src_dst[token * p.topk + k] = p.expert_of(token, k);
      if (expert >= 0) ++p.expert_sizes[expert];
    }
  }
  int32_t next_row[kMaxExperts];
  int32_t rows = 0;
  for (int expert = 0; expert < p.experts; ++expert) {
    next_row[expert] = rows;
    rows += p.expert_sizes[expert];
  }
  for (int32_t choice = 0; choice < p.choices; ++choice) {
    if (p.src_dst[choice] < 0) continue;
    p.src_dst[choice] = next_row[p.src_dst[choice]]++;
    p.dst_src[p.src_dst[choice]] = choice;
  }
  std::fill(p.dst_src + rows, p.dst_src + p.choices, -1);
}

HOTOPS_PROVIDE(topk_kernel, CpuIsa::HOTOPS_ISA, run_softmax);
HOTOPS_PROVIDE(ruled_topk_kernel, CpuIsa::HOTOPS_ISA, run_by_rule);
HOTOPS_PROVIDE(sort_kernel, CpuIsa::HOTOPS_ISA, run_sort);

}  // namespace
}  // namespace hotops::HOTOPS_ISA
