#include "gpu/launch.h"
#include "ops/moe/router.h"
#include "ops/moe/ruled_routing.h"

namespace hotops::gpu {
namespace {

__global__ void route_tokens(TopkProblem p) {
  const int64_t token = int64_t{blockIdx.x} * group_count() + group_index();
  await_previous_kernel();
  if (token >= p.tokens) return;
  Router router(p, token,
                shared_memory<uint32_t>() + group_index() * topk_words(p.experts, p.topk));
  router.choose(p.topk);
  router.publish();
}

void run(Call& call, const TopkProblem& problem, const TopkPolicy& policy) {
  launch(call, route_tokens, ceil_div(problem.tokens, policy.threads / kGroupLanes), policy,
         problem);
}

struct GroupLanes {
  static constexpr int kCount = kGroupLanes;

  HOTOPS_DEVICE static int index() { return lane_index(); }
  HOTOPS_DEVICE static uint64_t max(uint64_t x) { return group_max(x); }
  HOTOPS_DEVICE static float sum(float x) { return lane_sum(x); }
};

__global__ void route_tokens_by_rule(RuledTopkProblem p) {
  const int64_t token = int64_t{blockIdx.x} * group_count() + group_index();
  await_previous_kernel();
  if (token >= p.tokens) return;
  uint32_t* words = shared_memory<uint32_t>() + group_index() * topk_words(p.experts, p.topk);
  RuledRouter<GroupLanes>(p, token, words).route();
}

void run_by_rule(Call& call, const RuledTopkProblem& problem, const TopkPolicy& policy) {
  launch(call, route_tokens_by_rule, ceil_div(problem.tokens, policy.threads / kGroupLanes), policy,
         problem);
}

HOTOPS_PROVIDE(topk_kernel, GpuTier::portable, run);
HOTOPS_PROVIDE(ruled_topk_kernel, GpuTier::portable, run_by_rule);

}  // namespace
}  // namespace hotops::gpu
