#include "gpu/pack.h"
#include "gpu/row_grid.h"
#include "ops/moe/kernels.h"

namespace hotops::gpu {
namespace {

template <class P>
__global__ void __launch_bounds__(RowPolicy::kMaxThreads)
    combine_rows(CombineProblem p, RowGrid grid) {
  using T = typename P::Element;
  constexpr int kBatch = 8;  // loads in flight
  const RowGrid::Place place = grid.place();
  const int64_t token = place.row;
  await_previous_kernel();
  if (!place.inside) return;

  const P shared = p.shared ? P::load(p.shared.at<T>(token) + place.column) : P{};
  const P residual = p.residual ? P::load(p.residual.at<T>(token) + place.column) : P{};
  const float shared_weight = p.shared_logits ? sigmoid(p.shared_logits.load(token)) : 1;
  typename P::Values sum{};
  for (int first = 0; first < p.topk; first += kBatch) {
    int64_t rows[kBatch];
    float weights[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int k = lesser(first + i, p.topk - 1);
      const int64_t pair = token * p.topk + k;
      const int64_t row = p.src_dst                   ? p.src_dst.integer(pair)
                          : p.expert_of(token, k) < 0 ? -1
                                                      : pair;
      rows[i] = first + i < p.topk && row < p.y_rows ? row : -1;
      weights[i] = p.weights.load(token, k);
    }
    P parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (rows[i] >= 0) parts[i] = P::stream(p.y.at<T>(rows[i]) + place.column);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const auto part = parts[i].values();
#pragma unroll
      for (int j = 0; j < P::kLength; ++j) sum[j] += (rows[i] >= 0 ? weights[i] : 0) * part[j];
    }
  }
#pragma unroll
  for (int j = 0; j < P::kLength; ++j) {
    sum[j] = p.scale * sum[j] + shared_weight * shared.values()[j] + residual.values()[j];
  }
  P::round(sum).store(p.out.at<T>(token) + place.column);
}

void run(Call& call, const CombineProblem& problem, const RowPolicy& policy) {
  const RowGrid grid(problem, policy);
  with_pack(problem.dtype, policy.pack, [&](auto pack) {
    launch(call, combine_rows<decltype(pack)>, grid.blocks(), policy, problem, grid);
  });
}

HOTOPS_PROVIDE(combine_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
