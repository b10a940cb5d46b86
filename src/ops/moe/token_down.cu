// A few columns of one token's result a block: the products with all its experts' w2, their
// weighted sum and the residual. The experts' rows, laid end to end, are shared among the groups.
#include "gpu/pack.h"
#include "gpu/reduce.h"
#include "ops/moe/few_tokens.h"

namespace hotops::gpu {
namespace {

using Problem = FewTokenProblem<TokenDownShape>;
constexpr int kRows = kTokenDownRows;

template <class P>
__global__ void __launch_bounds__(ProductPolicy::kMaxThreads, 2)
    token_down(Problem p, unsigned tiles) {
  using T = typename P::Element;
  const int64_t token = blockIdx.x / tiles;
  const int first_row = static_cast<int>(blockIdx.x % tiles) * kRows;
  const int rows = static_cast<int>(lesser(p.hidden - first_row, kRows));
  const int expert_slices = static_cast<int>(ceil_div(p.width, kGroupLanes * P::kLength));
  await_previous_kernel();

  const bool stores = thread_index() < rows;
  const T residual =
      stores && p.residual ? p.residual.at<T>(token)[first_row + thread_index()] : T{};
  float sums[kRows] = {};
  for (int slice = group_index(); slice < p.slots() * expert_slices; slice += group_count()) {
    const int k = slice / expert_slices - (p.shared ? 1 : 0);
    const int column = (slice % expert_slices * kGroupLanes + lane_index()) * P::kLength;
    const int expert = k < 0 ? p.experts : p.expert_of(token, k);
    if (expert < 0 || column >= p.width) continue;
    const T* first = p.down.row<T>(expert, first_row) + column;
    const int64_t stride = p.down.row_stride(expert);
    P weights[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (r < rows) weights[r] = P::stream(first + r * stride);
    }
    const P hidden = P::load(p.hidden_rows.at<T>(p.row_of(token, k)) + column);
    const float share = k >= 0            ? p.weights.load(token, k)
                        : p.shared_logits ? sigmoid(p.shared_logits.load(token))
                                          : 1;
#pragma unroll
    for (int r = 0; r < kRows; ++r) sums[r] += share * dot(weights[r].values(), hidden.values());
  }

  auto* partial = shared_memory<float>();  // [groups][kRows]
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const float sum = lane_sum(sums[r]);
    if (lane_index() == r) partial[group_index() * kRows + r] = sum;
  }
  block_barrier();
  if (!stores) return;
  float total = 0;
  for (int group = 0; group < group_count(); ++group)
    total += partial[group * kRows + thread_index()];
  p.out.at<T>(token)[first_row + thread_index()] = from_float<T>(total + to_float(residual));
}

void run(Call& call, const Problem& problem, const ProductPolicy& policy) {
  const int64_t tiles = ceil_div(problem.hidden, kRows);
  with_pack(problem.dtype, policy.pack, [&](auto pack) {
    launch(call, token_down<decltype(pack)>, problem.tokens * tiles, policy, problem,
           static_cast<unsigned>(tiles));
  });
}

HOTOPS_PROVIDE(token_down_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
