// The product of up to 64 rows a block, on tensor cores.
#include "gpu/divisor.h"
#include "ops/linear/pairs.h"
#include "ops/linear/stream_tile.h"

namespace hotops::gpu {
namespace {

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksPerSm)
    multiply_tiles(LinearProblem p, int stages, Divisor pair_blocks, WeightPrefetch ahead) {
  using T = typename Tile::Element;
  const Divisor::Parts block = pair_blocks.split(blockIdx.x);
  const int64_t first_pair = int64_t{block.remainder} * Tile::kPairs;
  const int64_t first_token = int64_t{block.quotient} * Tile::kTokens;
  const int tokens = static_cast<int>(lesser(p.rows - first_token, Tile::kTokens));
  ahead.start<T>(p);
  const Tile tile(shared_memory<char>(), stages);
  tile.aim_at_weights([&](int pair, int half) {
    return p.weights.row<T>(row_of_pair(p, first_pair + pair, half));
  });
  tile.aim_at_tokens(tokens, [&](int token) { return p.x.at<T>(first_token + token); });
  block_barrier();
  await_previous_kernel();

  tile.multiply(static_cast<int>(p.depth), tokens, [&](int tile_pair) {
    const int64_t pair = first_pair + tile_pair;
    return [&p, first_token, pair, biases = load_biases<T>(p, pair)](int token, float first,
                                                                     float second) {
      if (pair >= p.pairs()) return;
      const PairAddends addends = add_residual<T>(p, first_token + token, pair, biases);
      store_pair<T>(p, first_token + token, pair, first + addends.first, second + addends.second);
    };
  });
}

void run(Call& call, const LinearProblem& problem, const ProductPolicy& policy) {
  const int64_t pair_blocks = ceil_div(problem.pairs(), policy.tile_pairs());
  const int64_t blocks = pair_blocks * ceil_div(problem.rows, policy.tokens);
  const WeightPrefetch ahead(call.hardware(), problem, policy, pair_blocks);
  with_stream_tile<kStreamTileCount>(problem.dtype, policy.tile, [&](auto* tile) {
    launch(call, multiply_tiles<std::remove_pointer_t<decltype(tile)>>, blocks, policy, problem,
           policy.stages, Divisor(pair_blocks), ahead);
  });
}

HOTOPS_PROVIDE(linear_kernel, GpuTier::sm80, run);

}  // namespace
}  // namespace hotops::gpu
