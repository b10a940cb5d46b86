// Rounds the weight, and bounds what that can do to a logit.
#include "ops/screen/kernels.h"
#include "ops/screen/rounding.h"

namespace hotops::gpu {
namespace {

// A product of the codes with the rounded x lies within radius |x| of the one that the weight
// gives. Cauchy-Schwarz bounds the share of the row's own error. The rest allows for half a unit in
// each element of x, whose norm is at least kMostInput, and for float32's sums on tensor cores.
HOTOPS_DEVICE float radius_of(const RoundedRow& row, int depth) {
  const auto columns = static_cast<float>(depth);
  const float slack = sqrtf(columns) / (2 * kMostInput) + columns * 0x1p-22F;
  return (row.error_norm + slack * (row.norm + row.error_norm)) * 1.001F;
}

template <class T>
__global__ void __launch_bounds__(FillPolicy::kThreads, 4) fill(FillProblem p) {
  const int64_t token = int64_t{blockIdx.x} * group_count() + group_index();
  await_previous_kernel();
  if (token >= p.vocabulary) return;
  const auto store = [&](int column, const int(&codes)[8]) {
    uint32_t words[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) words[i / 4] |= (codes[i] & 0xffU) << i % 4 * 8;
    *reinterpret_cast<uint2*>(p.codes.at<int8_t>(token) + column) = {words[0], words[1]};
  };
  const RoundedRow row = round_row<kMostCode>(p.weight.at<T>(token), p.depth, store);
  if (lane_index() < 2)
    p.spans.at<float>(token)[lane_index()] =
        lane_index() == 0 ? row.scale : radius_of(row, p.depth);
}

void run(Call& call, const FillProblem& p, const FillPolicy& policy) {
  with_half_type(p.dtype, [&](auto element) {
    launch(call, fill<decltype(element)>, ceil_div(p.vocabulary, policy.threads / kGroupLanes),
           policy, p);
  });
}

HOTOPS_PROVIDE(fill_screen_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
