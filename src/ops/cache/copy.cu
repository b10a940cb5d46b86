#include "gpu/pack.h"
#include "gpu/row_grid.h"
#include "ops/cache/kernels.h"

namespace hotops::gpu {
namespace {

template <class P>
__global__ void __launch_bounds__(RowPolicy::kMaxThreads) copy_rows(CopyProblem p, RowGrid grid) {
  using T = typename P::Element;
  const auto [row, column, inside] = grid.place();
  await_previous_kernel();
  if (!inside) return;

  const int64_t item = row / p.heads;
  const int64_t head = row % p.heads;
  const int64_t from = p.from.slot(item, p.run);
  const int64_t to = p.to.slot(item, p.run);
  if (from < 0 || to < 0) return;
  P::load(p.from.at<T>(from, head) + column).store(p.to.at<T>(to, head) + column);
}

void run(Call& call, const CopyProblem& problem, const RowPolicy& policy) {
  const RowGrid grid(problem, policy);
  with_pack(problem.dtype, policy.pack, [&](auto pack) {
    launch(call, copy_rows<decltype(pack)>, grid.blocks(), policy, problem, grid);
  });
}

HOTOPS_PROVIDE(copy_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
