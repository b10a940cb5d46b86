// A few columns of one token's result a block: the products with all its experts' w2, their
// weighted sum and the residual. The experts' rows, laid end to end, are shared among the groups.
#include "gpu/pack.h"
#include "ops/moe/router_letters.h"

namespace hotops::gpu {
namespace {

using Problem = TokenProblem<TokenDownShape>;
constexpr int kRows = kTokenDownRows;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
constexpr int kLargeBlock = ProductPolicy::kMaxThreads;  // A T4's SM has only 1,024.
#else
constexpr int kLargeBlock = kTokenDownGroups * kGroupLanes;
#endif

// A `Large` block has a group for every slice, and too few registers to loop.
template <class P, bool Biased, bool Large>
__global__ void __launch_bounds__(Large ? kLargeBlock : ProductPolicy::kMaxThreads, 2)
    token_down(Problem p, unsigned tiles, unsigned early_blocks) {
  using T = typename P::Element;
  const int64_t token = blockIdx.x / tiles;
  const int first_row = static_cast<int>(blockIdx.x % tiles) * kRows;
  const int rows = static_cast<int>(lesser(p.hidden - first_row, kRows));
  const int expert_slices = static_cast<int>(ceil_div(p.width, kGroupLanes * P::kLength));
  const int slices = p.slots() * expert_slices;
  auto* partial = shared_memory<float>();  // [groups][kRows], and then the residual

  const auto k_of = [&](int slice) { return slice / expert_slices - (p.shared ? 1 : 0); };
  const auto column_of = [&](int slice) {
    return (slice % expert_slices * kGroupLanes + lane_index()) * P::kLength;
  };
  // A lane looks up one choice, or else each slice would wait for its own.
  const int own_expert = published_expert(p, token, lesser(lane_index(), p.topk - 1));
  const auto expert_of = [&](int slice) {
    const int k = k_of(slice);
    if (k < 0) return p.experts;
    return Large || k < kGroupLanes ? shuffle(own_expert, k) : published_expert(p, token, k);
  };
  // Returns whether the lane has any.
  const auto for_each_row = [&](int slice, auto body) {
    const int expert = expert_of(slice);
    if (expert < 0 || column_of(slice) >= p.width) return false;
    const T* first = p.down.row<T>(expert, first_row) + column_of(slice);
    const int64_t stride = p.down.row_stride(expert);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (r < rows) body(r, first + r * stride);
    }
    return true;
  };

  // The residual is older than the up kernel, and the weights leave it no register.
  const bool stores = thread_index() < rows;
  if (stores) {
    partial[group_count() * kRows + thread_index()] =
        p.residual ? to_float(p.residual.at<T>(token)[first_row + thread_index()]) : 0;
  }
  float sums[kRows] = {};
#pragma unroll 1
  for (int slice = group_index(); slice < slices; slice = Large ? slices : slice + group_count()) {
    P weights[kRows];
    const bool is_live =
        for_each_row(slice, [&](int r, const T* at) { weights[r] = P::stream(at); });
    // The first weights need not wait for the up kernel.
    if (slice == group_index()) {
      if (!Large && blockIdx.x < early_blocks && slice + group_count() < slices) {
        for_each_row(slice + group_count(), [](int /*r*/, const T* at) {
          if (lane_index() % 4 == 0) prefetch_line(at);
        });
      }
      await_previous_kernel();
    }
    if (!is_live) continue;
    const int k = k_of(slice);
    const int column = column_of(slice);
    const P hidden = P::load(p.hidden_rows.at<T>(p.row_of(token, k)) + column);
    const float share = k >= 0            ? p.weights.load(token, k)
                        : p.shared_logits ? sigmoid(p.shared_logits.load(token))
                                          : 1;
#pragma unroll
    for (int r = 0; r < kRows; ++r) sums[r] += share * dot(weights[r].values(), hidden.values());
  }

#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const float sum = lane_sum(sums[r]);
    if (lane_index() == r) partial[group_index() * kRows + r] = sum;
  }
  block_barrier();
  wipe_letters(p.router);
  if (!stores) return;
  float total = Biased ? p.weighted_bias<T>(token, first_row + thread_index()) : 0;
  for (int group = 0; group <= group_count(); ++group)
    total += partial[group * kRows + thread_index()];
  p.out.at<T>(token)[first_row + thread_index()] = from_float<T>(total);
}

void run(Call& call, const Problem& problem, const ProductPolicy& policy) {
  const int64_t tiles = ceil_div(problem.hidden, kRows);
  const Hardware& hardware = call.hardware();
  const unsigned early_blocks =
      hardware.dependent_launch ? hardware.sms * resident_blocks(policy, hardware) : 0;
  with_pack(problem.dtype, policy.pack, [&](auto pack) {
    using P = decltype(pack);
    auto* kernel =
        problem.epilogue.down_bias ? token_down<P, true, false> : token_down<P, false, false>;
    if (policy.threads > ProductPolicy::kMaxThreads)
      kernel = problem.epilogue.down_bias ? token_down<P, true, true> : token_down<P, false, true>;
    launch(call, kernel, problem.tokens * tiles, policy, problem, static_cast<unsigned>(tiles),
           early_blocks);
  });
}

HOTOPS_PROVIDE(token_down_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
