#include "ops/moe/packed_policy.h"

#include <cstdlib>

namespace hotops {

std::vector<SlabPolicy> candidates(const Hardware& hardware, const PackedExpertsShape& shape) {
  const int64_t choices = shape.tokens * shape.topk;
  const int64_t touched = shape.by_token ? choices : lesser(choices, shape.experts);
  return slab_policies(hardware, {shape.needs, ceil_div(2 * choices, greater(shape.experts, 1)),
                                  touched + (shape.shared ? 1 : 0),
                                  shape.is_up ? 2 * shape.width : shape.hidden, shape.is_up,
                                  static_cast<int>(lesser(shape.tokens, 64)), kExpertSlabTileCount,
                                  shape.other_bytes()});
}

std::vector<SlabPolicy> candidates(const Hardware& /*hardware*/, const PackedTokenDownShape& shape) {
  std::vector<SlabPolicy> policies;
  const int64_t steps = ceil_div(shape.width, kSlabTiles[0].step_columns());
  for (const int depth_groups : {2, 1}) {
    if (depth_groups > steps) continue;
    SlabPolicy policy;
    policy.bands = policy.token_rows = shape.slots();
    policy.depth_groups = depth_groups;
    policy.stages = static_cast<int>(lesser(ceil_div(steps, depth_groups) + 1, 4));
    policy.resident = true;
    policies.push_back(completed(policy, shape.needs, shape.other_bytes(),
                                 "the weights arrive while the up kernel still runs"));
    if (getenv("HOTOPS_WIDE")) {
      policy.prefetch_kib = 32768;
      policy.stages = 2;
      policies.push_back(completed(policy, shape.needs, shape.other_bytes(), ""));
    }
  }
  policies.push_back(smallest_slab_policy(shape.needs, shape.slots(), shape.slots(), shape.other_bytes()));
  return policies;
}

bool can_skip_the_sort(const Hardware& hardware, const PackedExpertsShape& up,
                       const PackedExpertsShape& down) {
  const auto can_take = [&](const PackedExpertsShape& shape, int bands, int token_rows) {
    return can_stream(hardware, shape.dtype, shape.needs) && shape.tokens * shape.topk < 1 << 16 &&
           fits(smallest_slab_policy(shape.needs, bands, token_rows, shape.other_bytes()), hardware);
  };
  return can_take(up, 2, 8) && can_take(down, down.slots(), greater(down.slots(), 8));
}

}  // namespace hotops
