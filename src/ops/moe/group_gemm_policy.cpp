#include "ops/moe/group_gemm_policy.h"

namespace hotops {

std::vector<GroupGemmPolicy> candidates(const Hardware& /*hardware*/,
                                        const GroupGemmShape& /*shape*/) {
  return {{{GpuTier::portable, 256, 128, 0, "tiles in shared memory"}, 64}};
}

}  // namespace hotops
