#include "ops/attention/blas_policy.h"

namespace hotops {
namespace {

// Every sequence takes a whole tile, and every tile copies its keys.
// The scores of 8,192 rows, counted over all heads, take 96 MiB.
int tile_tokens_within(const AttentionShape& shape, int most_rows, int most_tokens) {
  const int64_t mean_tokens = ceil_div(shape.tokens, shape.sequences);
  const int64_t most = lesser(greater(most_rows / shape.query_heads, 1), most_tokens);
  return static_cast<int>(lesser(round_up(mean_tokens, 16), most));
}

}  // namespace

std::vector<BlasAttentionPolicy> candidates(const Hardware& hardware,
                                            const BlasAttentionShape& shape) {
  const auto make = [](int tile_tokens, int step_keys) {
    BlasAttentionPolicy policy;
    policy.threads = BlasAttentionPolicy::kThreads;
    policy.registers = 128;
    policy.why =
        "the BLAS multiplies tiles of queries by steps of keys, and a softmax lies between";
    policy.tile_tokens = tile_tokens;
    policy.step_keys = step_keys;
    return policy;
  };
  constexpr int kKeys = BlasAttentionPolicy::kMostStepKeys;
  const int tokens = tile_tokens_within(shape, 8192, 256);
  std::vector policies{make(tokens, kKeys), make(ceil_div(tokens, 2), kKeys),
                       make(tokens, kKeys / 2), make(tokens, kKeys / 8)};
  // With heads of 512, an H200 took a fifth less time in such tiles.
  const int large = tile_tokens_within(shape, 16384, 1024);
  if (hardware.tier == GpuTier::sm90 && large > tokens)
    policies.insert(policies.begin(), make(large, kKeys));
  return policies;
}

// The BLAS gains nothing on a decoding sequence, and gives it as much time as a tile of a prompt.
std::vector<Method<BlasMethod>> candidates(const Hardware& /*hardware*/,
                                           const PrefillMethodShape& shape) {
  constexpr int kLeastRows = 256;  // of a KV head, in the mean sequence
  return blas_methods(shape.tokens * shape.group() / shape.sequences, kLeastRows);
}

}  // namespace hotops
