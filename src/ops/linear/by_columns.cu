// by_columns.h as a kernel of its own.
#include "gpu/divisor.h"
#include "gpu/lookahead.h"
#include "ops/linear/by_columns.h"

namespace hotops::gpu {
namespace {

// Enough for a router, whose blocks find no room until those of a large output projection end.
constexpr int kNextRouterBytes = 1 << 20;
constexpr int kLargeProjectionBytes = 10 << 20;

template <class T, int Pairs>
__global__ void __launch_bounds__(ProductPolicy::max_column_threads(Pairs))
    multiply_columns(LinearProblem p, Divisor tiles, int pause_ns, bool starts_next_early,
                     Lookahead ahead) {
  if (starts_next_early) let_next_kernel_start();
  const Divisor::Parts place = tiles.split(blockIdx.x);
  if (Pairs > 2) prefetch_ahead(ahead);
  const auto store = [&](int64_t pair, float first, float second) {
    store_pair<T>(p, place.quotient, pair, first, second);
  };
  multiply_by_columns<T, Pairs>(p, place.quotient, place.remainder, shared_memory<float>(), store,
                                pause_ns);
}

}  // namespace

void run_by_columns(Call& call, const LinearProblem& problem, const ProductPolicy& policy) {
  const Divisor tiles(ceil_div(problem.pairs(), policy.group_pairs));
  const int64_t blocks = problem.rows * tiles.value();
  const int pause_ns = problem.settled ? policy.pause_ns : 0;
  // A router keeps its normalised input for the experts, which lose by starting before it ends.
  const bool early = problem.ends_op && !problem.norm_out && call.lets_next_start_early();
  with_half_type(problem.dtype, [&](auto element) {
    with_constant<2, 4, 8>(policy.group_pairs, [&](auto pairs) {
      auto* kernel = multiply_columns<decltype(element), decltype(pairs)::value>;
      if (!problem.residual || problem.weight_bytes() <= kLargeProjectionBytes)
        return launch(call, kernel, blocks, policy, problem, tiles, pause_ns, early, Lookahead{});
      launch_looking_ahead<kNextRouterBytes>(call, kernel, blocks, policy, problem, tiles, pause_ns,
                                             early);
    });
  });
}

}  // namespace hotops::gpu
