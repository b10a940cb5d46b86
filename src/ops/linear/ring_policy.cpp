#include "ops/linear/ring_policy.h"

namespace hotops {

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
  policy.tier = GpuTier::sm90;
  policy.threads = Layout::kThreads;
  policy.registers = Layout::kRegisters;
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
