#include "gpu/pack.h"
#include "gpu/row_grid.h"
#include "ops/activation/kernels.h"

namespace hotops::gpu {
namespace {

template <class P, Activation Function>
__global__ void __launch_bounds__(RowPolicy::kMaxThreads)
    gate_rows(ActivationProblem p, RowGrid grid) {
  using T = typename P::Element;
  const auto [row, column, inside] = grid.place();
  await_previous_kernel();
  if (!inside) return;

  const T* x = p.x.at<T>(row) + column;
  auto gate = P::load(x).values();
  const auto up = P::load(x + p.width).values();
#pragma unroll
  for (int i = 0; i < P::kLength; ++i) gate[i] = activate(Function, gate[i]);
  gate = P::round(gate).values();
#pragma unroll
  for (int i = 0; i < P::kLength; ++i) gate[i] *= up[i];
  P::round(gate).store(p.out.at<T>(row) + column);
}

void run(Call& call, const ActivationProblem& problem, const RowPolicy& policy) {
  const RowGrid grid(problem, policy);
  with_pack(problem.dtype, policy.pack, [&](auto pack) {
    using P = decltype(pack);
    auto* kernel = gate_rows<P, Activation::silu>;
    if (problem.activation == Activation::gelu) kernel = gate_rows<P, Activation::gelu>;
    if (problem.activation == Activation::gelu_tanh) kernel = gate_rows<P, Activation::gelu_tanh>;
    launch(call, kernel, grid.blocks(), policy, problem, grid);
  });
}

HOTOPS_PROVIDE(activation_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
