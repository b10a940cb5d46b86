// A block takes a few neighbouring classes of one row. All its threads search them, and then a team
// for each class multiplies the winner's weights.
#include "gpu/pack.h"
#include "gpu/reduce.h"
#include "ops/sampling/kernels.h"

namespace hotops::gpu {
namespace {

constexpr int kClasses = RescorePolicy::kBlockClasses;
constexpr int kRowBlocks = kRescoredClasses / kClasses;
constexpr int kLoads = 8;  // in flight, a thread

// The best rank among every `step`-th token from `first` on, or 0 if there is none.
template <class T>
HOTOPS_DEVICE uint64_t best_rank(const T* logits, int vocabulary, int first, int step) {
  uint64_t best = 0;
#pragma unroll 1
  for (; first < vocabulary; first += kLoads * step) {
    T values[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      values[i] = first + i * step < vocabulary ? logits[first + i * step] : T{};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int token = first + i * step;
      if (token < vocabulary) best = greater(best, rank_of(to_float(values[i]), token));
    }
  }
  return best;
}

template <class P>
__global__ void __launch_bounds__(RescorePolicy::kMaxThreads) rescore_classes(RescoreProblem p) {
  using T = typename P::Element;
  const int64_t row = blockIdx.x / kRowBlocks;
  const int first_class = static_cast<int>(blockIdx.x % kRowBlocks) * kClasses;
  const int team_threads = thread_count() / kClasses;
  auto* const ranks = shared_memory<uint64_t>();  // [kClasses][groups]
  auto* const exchange = reinterpret_cast<float*>(ranks + kClasses * group_count());
  T* const logits = p.logits.at<T>(row);
  await_previous_kernel();

  const int searched = thread_index() % kClasses;
  const uint64_t own = best_rank(
      logits, p.vocabulary, thread_index() / kClasses * kRescoredClasses + first_class + searched,
      team_threads * kRescoredClasses);
#pragma unroll
  for (int i = 0; i < kClasses; ++i) {
    const uint64_t best = group_max(searched == i ? own : 0);
    if (lane_index() == 0) ranks[i * group_count() + group_index()] = best;
  }
  block_barrier();

  const int team = thread_index() / team_threads, member = thread_index() % team_threads;
  const uint64_t winner =
      group_max(lane_index() < group_count() ? ranks[team * group_count() + lane_index()] : 0);
  const int token = winner != 0 ? token_of(winner) : 0;
  const T *x = p.x.at<T>(row), *weights = p.weight.at<T>(token);
  float sum = member == 0 && p.bias ? p.bias.load(token) : 0;
#pragma unroll 2
  for (int64_t column = member * P::kLength; column < p.depth; column += team_threads * P::kLength)
    sum = dot(P::load(weights + column).values(), P::load(x + column).values(), sum);
  sum = thread_sum(sum, team_threads, exchange);
  if (member == 0 && winner != 0) logits[token] = from_float<T>(sum);
}

void run(Call& call, const RescoreProblem& problem, const RescorePolicy& policy) {
  with_pack(problem.dtype, policy.pack, [&](auto pack) {
    launch(call, rescore_classes<decltype(pack)>, problem.rows * kRowBlocks, policy, problem);
  });
}

HOTOPS_PROVIDE(rescore_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
