#include "ops/latent/policy.h"

namespace hotops {
namespace {

// Whether there are any does not depend on the number of tokens.
std::vector<HeadLinearPolicy> on_tensor_cores(const Hardware& hardware,
                                              const HeadLinearShape& shape) {
  constexpr int kLeastTokens = 16;
  if (hardware.tier < GpuTier::sm80 || shape.dtype == DType::float32 || !shape.aligned ||
      shape.depth > HeadTile::kMaxDepth) {
    return {};
  }
  const HeadTile tile(shape.depth, shape.transposed);
  if (tile.shared_bytes(kLeastTokens) > hardware.shared_bytes_per_block) return {};
  std::vector<HeadLinearPolicy> policies;
  for (const int tokens : {64, 32, kLeastTokens}) {
    if (tokens > kLeastTokens && tokens / 2 >= shape.tokens) continue;
    HeadLinearPolicy policy;
    policy.tier = GpuTier::sm80;
    policy.threads = HeadTile::kThreads;
    policy.registers = 128;
    policy.shared_bytes = tile.shared_bytes(static_cast<int>(lesser(tokens, shape.tokens)));
    policy.why = "a block asks for all its weights at once";
    policy.invariant = true;
    policy.tokens = tokens;
    policy.pack = pack_length(hardware, shape.dtype, shape.aligned);
    policies.push_back(policy);
  }
  return policies;
}

}  // namespace

std::vector<HeadLinearPolicy> candidates(const Hardware& hardware, const HeadLinearShape& shape) {
  std::vector<HeadLinearPolicy> policies = on_tensor_cores(hardware, shape);
  const bool is_only_order = policies.empty();
  for (const int threads : {HeadLinearPolicy::kPortableThreads, 128}) {
    HeadLinearPolicy policy;
    policy.threads = threads;
    policy.registers = 128;
    policy.why = "the lanes of a group share the depth";
    policy.invariant = is_only_order;
    policy.pack = pack_length(hardware, shape.dtype, shape.aligned);
    policies.push_back(policy);
  }
  return policies;
}

}  // namespace hotops
