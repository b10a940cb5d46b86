// A stable counting sort in two kernels. Each block takes a run of pairs: first it counts them by
// expert, then, knowing every block's counts, it places them. Pairs of other ranks' experts sort
// into one more bucket at the end.
#include "gpu/launch.h"
#include "gpu/reduce.h"
#include "ops/moe/kernels.h"

namespace hotops::gpu {
namespace {

constexpr int kThreads = SortPolicy::kThreads;

HOTOPS_DEVICE int bucket_of(const SortProblem& p, int64_t pair) {
  const int expert = p.expert_of(pair / p.topk, static_cast<int>(pair % p.topk));
  return expert < 0 ? p.experts : expert;
}

__global__ void __launch_bounds__(kThreads) count_pairs(SortProblem p, int64_t run, int* counts) {
  const int buckets = p.experts + 1;
  int* own = shared_memory<int>();
  for (int bucket = thread_index(); bucket < buckets; bucket += kThreads) own[bucket] = 0;
  await_previous_kernel();
  block_barrier();
  const int64_t end = lesser((blockIdx.x + 1) * run, p.pairs);
  for (int64_t pair = blockIdx.x * run + thread_index(); pair < end; pair += kThreads) {
    atomic_add(own + bucket_of(p, pair), 1);
  }
  block_barrier();
  for (int bucket = thread_index(); bucket < buckets; bucket += kThreads) {
    counts[blockIdx.x * buckets + bucket] = own[bucket];
  }
}

__global__ void __launch_bounds__(kThreads)
    place_pairs(SortProblem p, int64_t run, const int* counts) {
  const int buckets = p.experts + 1;
  int* batch = shared_memory<int>();  // the buckets of the pairs in hand
  int* next_row = batch + kThreads;
  int* totals = next_row + buckets;
  await_previous_kernel();

  // A bucket's rows for this block follow all lower buckets, and earlier blocks' share of it.
  for (int bucket = thread_index(); bucket < buckets; bucket += kThreads) {
    int total = 0;
    int earlier = 0;
#pragma unroll 16
    for (unsigned block = 0; block < gridDim.x; ++block) {
      const int count = counts[block * buckets + bucket];
      total += count;
      earlier += block < blockIdx.x ? count : 0;
    }
    next_row[bucket] = earlier;
    totals[bucket] = total;
    if (blockIdx.x == 0 && bucket < p.experts) p.expert_sizes[bucket] = total;
  }
  block_barrier();
  for (int first = 0, lower = 0; group_index() == 0 && first < buckets; first += kGroupLanes) {
    const int bucket = first + lane_index();
    const int total = bucket < buckets ? totals[bucket] : 0;
    const int through = lower + running_sum(total);
    if (bucket < buckets) next_row[bucket] += through - total;
    lower = shuffle(through, kGroupLanes - 1);
  }

  const int64_t end = lesser((blockIdx.x + 1) * run, p.pairs);
  for (int64_t first = blockIdx.x * run; first < end; first += kThreads) {
    const int64_t pair = first + thread_index();
    const int bucket = pair < end ? bucket_of(p, pair) : -1;
    batch[thread_index()] = bucket;
    block_barrier();
    if (pair < end) {
      int row = next_row[bucket];
#pragma unroll 8
      for (int other = 0; other < thread_index(); ++other) row += batch[other] == bucket ? 1 : 0;
      p.src_dst[pair] = bucket < p.experts ? row : -1;
      p.dst_src[row] = bucket < p.experts ? static_cast<int32_t>(pair) : -1;
    }
    block_barrier();
    if (pair < end) atomic_add(next_row + bucket, 1);
  }
}

void run(Call& call, const SortProblem& problem, const SortPolicy& policy) {
  const int64_t pairs = greater(problem.pairs, 1);  // the sizes are written even if there are none
  const int64_t run = round_up(ceil_div(pairs, policy.most_blocks), kThreads);
  const int64_t blocks = ceil_div(pairs, run);
  int* counts = call.scratch<int>(blocks * (problem.experts + 1));
  launch(call, count_pairs, blocks, policy, problem, run, counts);
  launch(call, place_pairs, blocks, policy, problem, run, counts);
}

HOTOPS_PROVIDE(sort_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
