// A lane group adds up a span of one token's columns. Its lanes look up one choice each and share
// what they find, or the lookups would take longer than the sums.
#include "gpu/pack.h"
#include "gpu/reduce.h"
#include "ops/moe/kernels.h"

namespace hotops::gpu {
namespace {

template <class T>
struct Choice {
  const T* row = nullptr;  // of y, unless the choice adds nothing
  float weight = 0;
};

template <class T>
HOTOPS_DEVICE Choice<T> look_up(const CombineProblem& p, int64_t token, int k) {
  if (k >= p.topk) return {};
  const int64_t choice = token * p.topk + k;
  const float weight = p.weights.load(token, k);
  const int64_t row = p.src_dst                   ? p.src_dst.integer(choice)
                      : p.expert_of(token, k) < 0 ? -1
                                                  : choice;
  if (row < 0 || row >= p.y_rows) return {};
  return {p.y.at<T>(row), weight};
}

// Here nvcc would split a pack's own store into four.
template <class P>
HOTOPS_DEVICE void store_whole(const P& pack, typename P::Element* to) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  if constexpr (P::kLength > 1)
    __stwb(reinterpret_cast<uint4*>(to), pack.bits);
  else
#endif
    pack.store(to);
}

// Unless told how many registers it may use, the compiler saves some by waiting for each load.
template <class P, int Packs>
__global__ void __launch_bounds__(CombinePolicy::kThreads, Packs == 1 ? 7 : 5)
    combine_rows(CombineProblem p, uint32_t row_blocks, int row_group_bits) {
  using T = typename P::Element;
  constexpr int kChoices = CombinePolicy::kLoads / Packs;
  constexpr int kStride = kGroupLanes * P::kLength;
  const int64_t token = int64_t{blockIdx.x / row_blocks} * (group_count() >> row_group_bits) +
                        (group_index() >> row_group_bits);
  const int64_t span = (int64_t{blockIdx.x % row_blocks} << row_group_bits) +
                       (group_index() & ((1 << row_group_bits) - 1));
  const int64_t column = span * Packs * kStride + lane_index() * P::kLength;
  const auto inside = [&](int pack) { return column + pack * kStride < p.width; };
  if (!p.routing_is_older || token >= p.rows) await_previous_kernel();
  if (token >= p.rows) return;
  T* const out = p.out.at<T>(token) + column;
  const float shared_logit = p.shared_logits ? p.shared_logits.load(token) : kInfinity;
  Choice<T> own = look_up<T>(p, token, lane_index());
  await_previous_kernel();

  P shared[Packs], residual[Packs];
#pragma unroll
  for (int j = 0; j < Packs; ++j) {
    if (p.shared && inside(j)) shared[j] = P::load(p.shared.at<T>(token) + column + j * kStride);
    if (p.residual && inside(j))
      residual[j] = P::load(p.residual.at<T>(token) + column + j * kStride);
  }
  const float shared_weight = sigmoid(shared_logit);

  typename P::Values sums[Packs] = {};
  for (int first = 0; first < p.topk; first += kChoices) {
    const int lane = first % kGroupLanes;
    if (lane == 0 && first > 0) own = look_up<T>(p, token, first + lane_index());
    const T* rows[kChoices];
#pragma unroll
    for (int i = 0; i < kChoices; ++i) rows[i] = shuffle_address(own.row, lane + i);
    P parts[kChoices][Packs];
#pragma unroll
    for (int i = 0; i < kChoices; ++i) {
#pragma unroll
      for (int j = 0; j < Packs; ++j) {
        if (rows[i] != nullptr && inside(j))
          parts[i][j] = P::stream(rows[i] + column + j * kStride);
      }
    }
#pragma unroll
    for (int i = 0; i < kChoices; ++i) {
      if (first + i >= p.topk) break;
      const float weight = shuffle(own.weight, lane + i);
#pragma unroll
      for (int j = 0; j < Packs; ++j) {
        const auto part = parts[i][j].values();
#pragma unroll
        for (int n = 0; n < P::kLength; ++n) sums[j][n] += weight * part[n];
      }
    }
  }

#pragma unroll
  for (int j = 0; j < Packs; ++j) {
#pragma unroll
    for (int n = 0; n < P::kLength; ++n) {
      sums[j][n] =
          p.scale * sums[j][n] + shared_weight * shared[j].values()[n] + residual[j].values()[n];
    }
    if (inside(j)) store_whole(P::round(sums[j]), out + j * kStride);
  }
}

void run(Call& call, const CombineProblem& problem, const CombinePolicy& policy) {
  const int groups = policy.threads / kGroupLanes;
  const int64_t spans = ceil_div(problem.width, kGroupLanes * policy.pack * policy.packs);
  const int row_groups = lesser(next_power_of_two(spans), groups);
  const int64_t row_blocks = ceil_div(spans, row_groups);
  with_pack(problem.dtype, policy.pack, [&](auto pack) {
    with_constant<1, 2>(policy.packs, [&](auto packs) {
      launch(call, combine_rows<decltype(pack), decltype(packs)::value>,
             ceil_div(problem.rows, groups / row_groups) * row_blocks, policy, problem, row_blocks,
             __builtin_ctz(row_groups));
    });
  });
}

HOTOPS_PROVIDE(combine_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
