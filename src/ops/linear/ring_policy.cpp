#include "ops/linear/ring_policy.h"

#include "ops/linear/sm90_policy.h"
#include "ops/norm/policy.h"

namespace hotops {
namespace {

// A split must be whole stages, and its team needs a thread for each result. The norm's kernel must
// give each pack a thread.
bool can_keep_the_order(const Hardware& hardware, const LinearShape& shape, int splits) {
  const int threads = lesser(NormPolicy::kMaxThreads, hardware.threads_per_block);
  return RingLayout::has_whole_stages(shape.depth, splits) &&
         shape.rows * RingLayout::kPairs <= splits * kGroupLanes &&
         (!shape.normed || shape.depth <= threads * pack_length(hardware, shape.dtype, true));
}

}  // namespace

std::optional<ProductPolicy> ring_policy(const Hardware& hardware, const LinearShape& shape) {
  using Layout = RingLayout;
  if (hardware.tier != GpuTier::sm90 || !has_tensor_cores(hardware, shape.dtype, shape.aligned) ||
      shape.rows > Layout::kMostTokens || (shape.normed && shape.wide_norm) || shape.depth == 0 ||
      shape.depth % Layout::kChunkColumns != 0 || shape.weight_rows > INT32_MAX / 2) {
    return {};
  }
  const int64_t tiles = ceil_div(shape.weight_rows, Layout::kRows);
  const int64_t block_tiles = ceil_div(tiles, hardware.sms);
  const int64_t steps = block_tiles * ceil_div(shape.depth, Layout::kColumns);
  const int64_t room =
      (hardware.shared_bytes_per_block - Layout(shape, 0).end) / Layout::kStageBytes;
  if (room <= Layout::kStagesInFlight) return {};

  ProductPolicy policy;
  if (hardware.batch_invariant) {
    if (!suits_sm90(hardware, shape)) return {};
    policy.invariant = true;
    policy.splits = invariant_splits(hardware, shape);
    if (!can_keep_the_order(hardware, shape, policy.splits)) return {};
  }
  policy.tier = GpuTier::sm90;
  policy.threads = Layout::kThreads;
  policy.registers = Layout::registers(policy.invariant);
  policy.why = "each SM streams its share of the weights through one ring";
  policy.ring = true;
  policy.tokens = Layout::kMostTokens;
  policy.stages = static_cast<int>(lesser(lesser(room, steps), Layout::kMostStages));
  policy.blocks = static_cast<int>(ceil_div(tiles, block_tiles));
  policy.shared_bytes = static_cast<int>(Layout(shape, policy.stages).end);
  // Blocks that start early would otherwise go in twos to the SMs that are free, and take twice as
  // long.
  if (2 * policy.blocks > hardware.sms)
    policy.shared_bytes = greater(policy.shared_bytes, hardware.shared_bytes_per_sm / 2);
  return policy;
}

}  // namespace hotops
