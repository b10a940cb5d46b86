// The real norm, but only its first candidate writes anything.
#define MUTANT "wrong candidates"
#include "gpu/intrinsics.h"

#pragma push_macro("HOTOPS_PROVIDE")
#undef HOTOPS_PROVIDE
#define HOTOPS_PROVIDE(...)
#include "ops/norm/norm.cu"
#pragma pop_macro("HOTOPS_PROVIDE")

namespace hotops::gpu {

static void run_the_first(Call& call, const NormProblem& problem, const NormPolicy& policy) {
  if (policy.describe() == norm_kernel.fitting(call, problem).front().describe()) {
    run(call, problem, policy);
  }
}

HOTOPS_PROVIDE(norm_kernel, GpuTier::portable, run_the_first);

}  // namespace hotops::gpu
