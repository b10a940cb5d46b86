#include "ops/moe/packed_policy.h"

#include <cmath>

namespace hotops {
namespace {

bool suits_fp8_jobs(const PackedExpertsShape& shape) {
  const LoneRowFormat& format = shape.needs.lone_row_format;
  return !shape.by_token && shape.suits_lone_rows() && format.encoding == Encoding::e4m3 &&
         format.row_scales < 0 && 1 << format.group_shift >= Fp8ExpertsTile::kLeastGroup &&
         shape.hidden % Fp8ExpertsTile::kColumns == 0 &&
         shape.width % Fp8ExpertsTile::kColumns == 0 && shape.tokens * shape.slots() < 1 << 16;
}

// It has no teams if the rows are too long for one.
SlabPolicy fp8_jobs_policy(const PackedExpertsShape& shape) {
  using Tile = Fp8ExpertsTile;
  SlabPolicy policy;
  policy.tier = GpuTier::sm90;
  policy.depth_groups =
      static_cast<int>(ceil_div(shape.needs.depth, Tile::kPieces * Tile::kColumns));
  policy.bands = Tile::kMostGroups / policy.depth_groups;
  policy.bands -= policy.bands * policy.depth_groups % 2;
  policy.threads = policy.bands * policy.depth_groups * kGroupLanes;
  policy.registers = 255;
  const auto list_bytes = static_cast<int>(4 * (shape.experts + 2 + shape.most_jobs()) +
                                           2 * shape.tokens * shape.slots());
  policy.shared_bytes = policy.bands * policy.depth_groups * Tile::kGroupBytes + list_bytes;
  policy.why = "persistent blocks stream even shares of the experts that have tokens";
  return policy;
}

}  // namespace

std::vector<SlabPolicy> candidates(const Hardware& hardware, const PackedExpertsShape& shape) {
  const int64_t choices = shape.tokens * shape.topk;
  // As many as choices at random would touch.
  const double missed = std::exp(-static_cast<double>(choices) / shape.experts);
  const auto touched = static_cast<int64_t>(std::ceil(shape.experts * (1 - missed)));
  SlabWork work{shape.needs};
  work.matrices = (shape.by_token ? choices : touched) + (shape.shared ? 1 : 0);
  work.weight_rows = shape.is_up ? 2 * shape.width : shape.hidden;
  work.tokens = ceil_div(2 * choices, shape.experts);  // of a busy expert
  work.most_tokens = static_cast<int>(lesser(shape.tokens, 32));
  work.gated = shape.is_up;
  work.lone_rows = shape.by_token && shape.suits_lone_rows();
  work.other_bytes = shape.other_bytes();
  std::vector<SlabPolicy> policies = policies_for_experts(hardware, work);
  if (suits_fp8_jobs(shape)) {
    // With little to read, listing the jobs takes longer than it saves. Six groups are too few to
    // keep up with the memory.
    const SlabPolicy policy = fp8_jobs_policy(shape);
    const bool wins =
        policy.threads == Fp8ExpertsTile::kMostGroups * kGroupLanes &&
        work.tokens <= Fp8ExpertsTile::kTokens &&
        work.matrices * shape.width * shape.hidden >= int64_t{hardware.sms} * (384 << 10);
    if (policy.bands > 0) policies.insert(wins ? policies.begin() : policies.end(), policy);
  }
  return policies;
}

std::vector<SlabPolicy> candidates(const Hardware& /*hardware*/,
                                   const PackedTokenDownShape& shape) {
  std::vector<SlabPolicy> policies;
  // A lone token's groups are few enough to hold all their codes before the wait.
  const int split = shape.tokens == 1 && shape.needs.bits == 8 ? 2 : 1;
  for (const int depth_groups : {split, 3 - split}) {
    SlabPolicy policy = lone_row_policy(shape.needs, shape.slots(), depth_groups, shape.slots(),
                                        /*other_bytes=*/0);
    // On an H200, four tokens gained 2.7 us once all their blocks were resident. A lone token lost.
    if (shape.tokens > 1 && policy.threads <= LoneRowTile::kLeanThreads)
      policy.registers = LoneRowTile::kLeanRegisters;
    if (shape.suits_lone_rows() && policy.threads <= LoneRowTile::kMostThreads)
      policies.push_back(policy);
  }
  // Over Qwen3.6's 512 columns, a split cost 1 us a layer on an H200.
  const bool splits =
      shape.tokens == 1 && shape.width >= 8 * kSlabTiles[kOneSlabTile].step_columns();
  for (const int depth_groups : {splits ? 2 : 1, splits ? 1 : 2}) {
    SlabPolicy policy;
    policy.bands = policy.token_rows = shape.slots();
    policy.depth_groups = depth_groups;
    policies.push_back(completed(policy, shape.needs, /*other_bytes=*/0,
                                 "the weights arrive while the up kernel still runs"));
  }
  policies.push_back(
      smallest_slab_policy(shape.needs, shape.slots(), shape.slots(), /*other_bytes=*/0));
  return policies;
}

bool can_skip_the_sort(const Hardware& hardware, const PackedExpertsShape& up,
                       const PackedExpertsShape& down) {
  const auto can_take = [&](const PackedExpertsShape& shape, int bands, int token_rows) {
    return can_stream(hardware, shape.dtype, shape.needs) && shape.tokens * shape.topk < 1 << 16 &&
           has_room_for(smallest_slab_policy(shape.needs, bands, token_rows, shape.other_bytes()),
                        hardware);
  };
  return can_take(up, 2, 8) && can_take(down, down.slots(), greater(down.slots(), 8));
}

}  // namespace hotops
