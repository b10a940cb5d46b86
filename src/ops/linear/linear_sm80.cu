// The product of up to 64 rows a block, on tensor cores.
#include "ops/linear/pairs.h"
#include "ops/linear/stream_tile.h"

namespace hotops::gpu {
namespace {

template <class T, int Tokens, int GroupPairs>
__global__ void __launch_bounds__(GroupPairs == 8 ? ProductPolicy::kMaxThreads
                                                  : ProductPolicy::kMaxPairTileThreads,
                                  1)
    multiply_tiles(LinearProblem p, int depth_groups, unsigned pair_blocks, WeightPrefetch ahead) {
  const int64_t first_pair =
      int64_t{blockIdx.x % pair_blocks} * (group_count() / depth_groups * GroupPairs);
  const int64_t first_token = int64_t{blockIdx.x / pair_blocks} * Tokens;
  ahead.start<T>(p);
  await_previous_kernel();

  stream_tile<T, Tokens, GroupPairs>(
      static_cast<int>(p.depth), depth_groups,
      static_cast<int>(lesser(p.rows - first_token, Tokens)),
      [&](int pair, int half) { return p.weights.row<T>(row_of_pair(p, first_pair + pair, half)); },
      [&](int token) { return p.x.at<T>(first_token + token); },
      [&](int token, int pair, float first, float second) {
        if (first_pair + pair >= p.pairs()) return;
        const PairAddends addends = load_addends<T>(p, first_token + token, first_pair + pair);
        store_pair<T>(p, first_token + token, first_pair + pair, first + addends.first,
                      second + addends.second);
      });
}

void run(Call& call, const LinearProblem& problem, const ProductPolicy& policy) {
  const int64_t pair_blocks = ceil_div(problem.pairs(), policy.tile_pairs());
  const int64_t blocks = pair_blocks * ceil_div(problem.rows, policy.tokens);
  const WeightPrefetch ahead(call.hardware(), problem, policy, pair_blocks);
  with_half_type(problem.dtype, [&](auto element) {
    with_constant<8, 16, 32, 64>(policy.tokens, [&](auto tokens) {
      using T = decltype(element);
      constexpr int kTokens = decltype(tokens)::value;
      auto* kernel = multiply_tiles<T, kTokens, 8>;
      if constexpr (kTokens > 16) {
        if (policy.group_pairs == 16) kernel = multiply_tiles<T, kTokens, 16>;
      }
      launch(call, kernel, blocks, policy, problem, policy.depth_groups,
             static_cast<unsigned>(pair_blocks), ahead);
    });
  });
}

HOTOPS_PROVIDE(linear_kernel, GpuTier::sm80, run);

}  // namespace
}  // namespace hotops::gpu
