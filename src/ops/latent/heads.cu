// The portable product of each head. The lanes of a group share the depth, and each loads slices of
// the weights: so the group takes one column, or a slice of columns if the weights are transposed.
#include "gpu/reduce.h"
#include "gpu/slice.h"
#include "ops/latent/kernels.h"

namespace hotops::gpu {
namespace {

constexpr int kTokens = HeadLinearPolicy::kPortableTokens;

template <class T, bool Transposed>
__global__ void __launch_bounds__(HeadLinearPolicy::kPortableThreads, 2)
    multiply_heads(HeadLinearProblem p, unsigned tiles, bool whole_packs) {
  constexpr int kColumns = Transposed ? kSliceLength : 1;
  constexpr int kDepth = kSliceLength / kColumns;
  const auto heads = static_cast<unsigned>(p.heads);
  const int64_t column = (int64_t{blockIdx.x % tiles} * group_count() + group_index()) * kColumns;
  const int64_t head = blockIdx.x / tiles % heads;
  const int64_t first_token = int64_t{blockIdx.x / tiles / heads} * kTokens;
  const int64_t tokens = p.tokens - first_token;
  await_previous_kernel();
  if (column >= p.columns) return;

  Floats<kColumns> sums[kTokens]{};
#pragma unroll 2
  for (int64_t k = lane_index() * kDepth; k < p.depth; k += kGroupLanes * kDepth) {
    const Slice<T> slice =
        Transposed ? Slice<T>::load(p.weights.at<T>(head, k), column, p.columns, whole_packs)
                   : Slice<T>::load(p.weights.at<T>(head, column), k, p.depth, whole_packs);
    const auto weights = slice.values();
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (t >= tokens) continue;
      const T* x = p.x.at<T>(first_token + t, head);
      if constexpr (Transposed) {
#pragma unroll
        for (int i = 0; i < kColumns; ++i) sums[t][i] += to_float(x[k]) * weights[i];
      } else {
        sums[t][0] = dot(Slice<T>::load(x, k, p.depth, whole_packs).values(), weights, sums[t][0]);
      }
    }
  }

#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    if (t >= tokens) continue;
    T* out = p.out.at<T>(first_token + t, head) + column;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const float sum = lane_sum(sums[t][i]);
      if (lane_index() == i && column + i < p.columns) out[i] = from_float<T>(sum);
    }
  }
}

void run(Call& call, const HeadLinearProblem& p, const HeadLinearPolicy& policy) {
  const int64_t tiles =
      ceil_div(p.columns, policy.threads / kGroupLanes * (p.transposed ? kSliceLength : 1));
  with_float_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    launch(call, p.transposed ? multiply_heads<T, true> : multiply_heads<T, false>,
           tiles * p.heads * ceil_div(p.tokens, kTokens), policy, p, static_cast<unsigned>(tiles),
           policy.pack > 1);
  });
}

HOTOPS_PROVIDE(head_linear_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
