#include "gpu/launch.h"
#include "ops/moe/router.h"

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

HOTOPS_PROVIDE(topk_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
