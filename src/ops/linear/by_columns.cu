// by_columns.h as a kernel of its own.
#include "gpu/divisor.h"
#include "gpu/lookahead.h"
#include "ops/linear/by_columns.h"

namespace hotops::gpu {
namespace {

// Enough for a router, whose blocks find no room until those of a large output projection end.
constexpr int kNextRouterBytes = 1 << 20;

template <class T, int Pairs>
__global__ void __launch_bounds__(ProductPolicy::kMaxColumnThreads)
    multiply_columns(LinearProblem p, Divisor tiles, Lookahead ahead) {
  const Divisor::Parts place = tiles.split(blockIdx.x);
  if (Pairs == 4) prefetch_ahead(ahead);
  const auto store = [&](int64_t pair, float first, float second) {
    store_pair<T>(p, place.quotient, pair, first, second);
  };
  multiply_by_columns<T, Pairs>(p, place.quotient, place.remainder, shared_memory<float>(), store);
}

}  // namespace

void run_by_columns(Call& call, const LinearProblem& problem, const ProductPolicy& policy) {
  with_half_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    auto* kernel = policy.group_pairs == 2 ? multiply_columns<T, 2> : multiply_columns<T, 4>;
    const Divisor tiles(ceil_div(problem.pairs(), policy.group_pairs));
    const int64_t blocks = problem.rows * tiles.value();
    if (policy.group_pairs == 2 || !problem.residual)
      return launch(call, kernel, blocks, policy, problem, tiles, Lookahead{});
    launch_looking_ahead<kNextRouterBytes>(call, kernel, blocks, policy, problem, tiles);
  });
}

}  // namespace hotops::gpu
