// The experts' biases and activation, after a grouped product.
#include "gpu/pack.h"
#include "gpu/row_grid.h"
#include "ops/moe/kernels.h"

namespace hotops::gpu {
namespace {

// Adds a pack of a row's gates to sums[0], and of what they multiply to sums[1].
template <class P>
HOTOPS_DEVICE void add_halves(typename P::Values (&sums)[2], const EpilogueProblem& p,
                              const typename P::Element* row, int64_t column) {
  constexpr int kLength = P::kLength;
  const bool alternate = p.epilogue.interleaved;
  row += alternate ? 2 * column : column;
  const typename P::Values packs[2] = {P::load(row).values(),
                                       P::load(row + (alternate ? kLength : p.width)).values()};
#pragma unroll
  for (int i = 0; i < 2 * kLength; ++i)
    sums[i % 2][i / 2] += alternate ? packs[i / kLength][i % kLength] : packs[i % 2][i / 2];
}

template <class P>
__global__ void __launch_bounds__(RowPolicy::kMaxThreads)
    finish_rows(EpilogueProblem p, RowGrid grid) {
  using T = typename P::Element;
  const auto [row, column, inside] = grid.place();
  await_previous_kernel();
  const int expert = inside ? p.expert_of_row(row) : -1;
  if (expert < 0) return;

  const ExpertEpilogue& epilogue = p.epilogue;
  T* out = p.out.at<T>(row) + column;
  typename P::Values sums[2] = {};
  if (p.products) {
    add_halves<P>(sums, p, p.products.at<T>(row), column);
    if (epilogue.gate_up_bias) add_halves<P>(sums, p, epilogue.gate_up_bias.at<T>(expert), column);
  } else {
    sums[0] = P::load(out).values();
    sums[1] = P::load(epilogue.down_bias.at<T>(expert) + column).values();
  }
#pragma unroll
  for (int i = 0; i < P::kLength; ++i)
    sums[0][i] = p.products ? epilogue.gating(sums[0][i], sums[1][i]) : sums[0][i] + sums[1][i];
  P::round(sums[0]).store(out);
}

void run(Call& call, const EpilogueProblem& problem, const RowPolicy& policy) {
  const RowGrid grid(problem, policy);
  with_pack(problem.dtype, policy.pack, [&](auto pack) {
    launch(call, finish_rows<decltype(pack)>, grid.blocks(), policy, problem, grid);
  });
}

HOTOPS_PROVIDE(epilogue_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
