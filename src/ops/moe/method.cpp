#include "ops/moe/method.h"

namespace hotops {

std::vector<Method<ExpertsMethod>> candidates(const Hardware& hardware,
                                              const ExpertsMethodShape& shape) {
  using M = Method<ExpertsMethod>;
  constexpr M kByToken{ExpertsMethod::by_token, "by_token", "tokens hardly share experts yet"};
  constexpr M kByExpert{ExpertsMethod::by_expert, "by_expert",
                        "each expert is read once, with no sort"};
  constexpr M kSorted{ExpertsMethod::sorted, "sorted", "experts have enough tokens for tiles"};
  // Every block of by_expert looks through all the ids, and lists its own in shared memory.
  constexpr int64_t kMaxScannedChoices = 4096;

  const int64_t choices = shape.tokens * shape.topk;
  const bool tensor_cores = has_tensor_cores(hardware, shape.dtype, shape.aligned);
  // Until tokens begin to share experts, reading one for each token costs nothing.
  const int64_t most_unshared = tensor_cores ? shape.experts / 8 : 2 * shape.experts;
  const bool unshared = shape.tokens == 1 || choices <= most_unshared;
  // Hopper's sorted product is at memory speed early.
  const int64_t most_unsorted = (hardware.tier == GpuTier::sm90 ? 10 : 24) * shape.experts;
  const bool can_scan = tensor_cores && choices <= kMaxScannedChoices;
  const bool scans = can_scan && (unshared || choices <= most_unsorted);

  // On tensor cores, two of the methods add up alike. But the sorted one rounds before it applies
  // any other activation than SwiGLU.
  if (hardware.batch_invariant) {
    if (!tensor_cores) return {shape.shared_apart ? kSorted : kByToken};
    if (!can_scan || !shape.is_plain) return {kSorted};
    return {scans ? kByExpert : kSorted, scans ? kSorted : kByExpert};
  }

  // A rival is listed only within a factor of two of its threshold, where it may win.
  std::vector<M> methods;
  if (!shape.shared_apart && unshared) methods.push_back(kByToken);
  if (methods.empty() || (shape.tokens > 1 && 2 * choices > most_unshared)) {
    methods.push_back(scans ? kByExpert : kSorted);
  }
  if (!shape.shared_apart && !unshared && choices <= 2 * most_unshared) methods.push_back(kByToken);
  if (scans && 2 * choices > most_unsorted) methods.push_back(kSorted);
  if (can_scan && !scans && choices <= 2 * most_unsorted) methods.push_back(kByExpert);
  // With plain weights, 4 of Qwen3.6's tokens already took 9% longer by token on an H200.
  const bool nearly_shared = tensor_cores && shape.bits == 0 && 4 * choices > 3 * most_unshared;
  if (nearly_shared && methods.size() > 1 && methods[0].kind == ExpertsMethod::by_token &&
      methods[1].kind == ExpertsMethod::by_expert) {
    std::swap(methods[0], methods[1]);
  }
  return methods;
}

}  // namespace hotops
