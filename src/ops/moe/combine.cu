// A lane group adds up a span of one token's columns. Its lanes look up one choice each and share
// what they find, or the lookups would take longer than the sums.
#include "gpu/pack.h"
#include "gpu/reduce.h"
#include "ops/moe/kernels.h"

namespace hotops::gpu {
namespace {

struct Choice {
  int64_t row = -1;  // of y, or -1 if it adds nothing
  float weight = 0;

  HOTOPS_DEVICE Choice of_lane(int lane) const {
    const auto low = shuffle(static_cast<uint32_t>(row), lane);
    const auto high = shuffle(static_cast<int32_t>(row >> 32), lane);
    return {high * (int64_t{1} << 32) + low, shuffle(weight, lane)};
  }
};

HOTOPS_DEVICE Choice look_up(const CombineProblem& p, int64_t token, int k) {
  if (k >= p.topk) return {};
  const int64_t pair = token * p.topk + k;
  const float weight = p.weights.load(token, k);
  const int64_t row = p.src_dst ? p.src_dst.integer(pair) : p.expert_of(token, k) < 0 ? -1 : pair;
  return row >= 0 && row < p.y_rows ? Choice{row, weight} : Choice{};
}

template <class P, int Packs>
__global__ void __launch_bounds__(CombinePolicy::kThreads)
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
  await_previous_kernel();
  if (token >= p.rows) return;

  P shared[Packs], residual[Packs];
#pragma unroll
  for (int j = 0; j < Packs; ++j) {
    if (p.shared && inside(j)) shared[j] = P::load(p.shared.at<T>(token) + column + j * kStride);
    if (p.residual && inside(j))
      residual[j] = P::load(p.residual.at<T>(token) + column + j * kStride);
  }
  const float shared_weight = p.shared_logits ? sigmoid(p.shared_logits.load(token)) : 1;

  typename P::Values sums[Packs] = {};
  Choice own;
  for (int first = 0; first < p.topk; first += kChoices) {
    if (first % kGroupLanes == 0) own = look_up(p, token, first + lane_index());
    float weights[kChoices];
    P parts[kChoices][Packs];
#pragma unroll
    for (int i = 0; i < kChoices; ++i) {
      const Choice choice = own.of_lane(first % kGroupLanes + i);
      weights[i] = choice.weight;
#pragma unroll
      for (int j = 0; j < Packs; ++j) {
        if (choice.row >= 0 && inside(j))
          parts[i][j] = P::stream(p.y.at<T>(choice.row) + column + j * kStride);
      }
    }
#pragma unroll
    for (int i = 0; i < kChoices * Packs; ++i) {
      const auto part = parts[i / Packs][i % Packs].values();
#pragma unroll
      for (int n = 0; n < P::kLength; ++n) sums[i % Packs][n] += weights[i / Packs] * part[n];
    }
  }

#pragma unroll
  for (int j = 0; j < Packs; ++j) {
#pragma unroll
    for (int n = 0; n < P::kLength; ++n) {
      sums[j][n] =
          p.scale * sums[j][n] + shared_weight * shared[j].values()[n] + residual[j].values()[n];
    }
    if (inside(j)) P::round(sums[j]).store(p.out.at<T>(token) + column + j * kStride);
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
