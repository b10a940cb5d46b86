// policy.lanes threads take a row. They read it once, if it fits in their registers.
#include "gpu/reduce.h"
#include "ops/norm/normalise.h"

namespace hotops::gpu {
namespace {

// What the normalised row meets before it is stored.
enum class Ending { none, gate, addend, probe };

// A `Short` row has at most a pack a thread, and takes the shortest code. Gates and addends stay in
// registers across the sum, which would slow the norms that have none.
template <class P, bool Short, Ending End>
__global__ void __launch_bounds__(NormPolicy::kMaxThreads)
    normalise_rows(NormProblem p, int lane_bits) {
  using T = typename P::Element;
  constexpr int kHeld = Short ? 1 : NormPolicy::kHeldPacks;
  constexpr bool kGated = End == Ending::gate;
  constexpr bool kPlain = End == Ending::none;
  const int lanes = 1 << lane_bits;
  const int64_t row =
      int64_t{blockIdx.x} * (thread_count() >> lane_bits) + (thread_index() >> lane_bits);
  const int first = (thread_index() & (lanes - 1)) * P::kLength;
  const int step = lanes * P::kLength;
  const T* x = p.x.at<T>(row);
  T* residual = kPlain && p.residual ? p.residual.at<T>(row) : nullptr;
  T* out = p.out.at<T>(row);
  const T* side = kPlain                 ? residual
                  : End == Ending::probe ? p.probe.at<T>()
                                         : (kGated ? p.gate : p.addend).at<T>(row);
  if (row == 0 && first < p.width) prefetch_element<T>(p.factor.weight, first);
  await_previous_kernel();
  const int64_t rows = kGated ? p.live_rows() : p.rows;
  const int64_t width = row < rows ? p.width : 0;  // threads past the end only join the sum

  // Ask for everything before using anything.
  P held[kHeld];
  P sides[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (first + i * step >= width) continue;
    held[i] = P::load(x + first + i * step);
    if (!kPlain || side != nullptr) sides[i] = P::load(side + first + i * step);
  }
  typename P::Values first_weight{};
  if (first < width) first_weight = P::load_either(p.factor.weight, first);
  const float sum_scale = End == Ending::addend && p.sum_scale ? p.sum_scale.load(0) : 1;

  // Add the residual, and sum the squares.
  float squares = 0;
  const auto take = [&](P& input, const P& addend, int64_t column) {
    if (residual != nullptr) {
      auto sum = input.values();
      const auto other = addend.values();
#pragma unroll
      for (int j = 0; j < P::kLength; ++j) sum[j] += other[j];
      input = P::round(sum);
      input.store(residual + column);
    }
    squares = dot(input.values(), input.values(), squares);
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (first + i * step < width) take(held[i], sides[i], first + i * step);
  }
#pragma unroll 1
  for (int64_t column = first + kHeld * step; !Short && column < width; column += step) {
    P input = P::load(x + column);
    take(input, residual != nullptr ? P::load(residual + column) : P{}, column);
  }
  squares = thread_sum(squares, lanes, shared_memory<float>());

  // Scale, gate or add, and store.
  const float scale = inverse_rms(squares, p.width, p.factor.eps);
  const bool gates_apply = kGated && !(p.keeps_zero_rows && squares == 0);
  float probed = 0;
  const auto give = [&](const P& input, const typename P::Values& weight, const P& beside,
                        int64_t column) {
    auto y = input.values();
#pragma unroll
    for (int j = 0; j < P::kLength; ++j) {
      // In the order of the delta net's step.
      const float gate = gates_apply ? silu(beside.values()[j]) : 1;
      y[j] = y[j] * scale * ((weight[j] + p.factor.offset) * gate);
    }
    if constexpr (End == Ending::addend) {
      y = P::round(y).values();
#pragma unroll
      for (int j = 0; j < P::kLength; ++j) y[j] += beside.values()[j];
      y = P::round(y).values();
#pragma unroll
      for (int j = 0; j < P::kLength; ++j) y[j] *= sum_scale;
    }
    if constexpr (End == Ending::probe) probed = dot(P::round(y).values(), beside.values(), probed);
    P::round(y).store(out + column);
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int column = first + i * step;
    if (column >= width) continue;
    give(held[i], i == 0 ? first_weight : P::load_either(p.factor.weight, column), sides[i],
         column);
  }
#pragma unroll 1
  for (int64_t column = first + kHeld * step; !Short && column < width; column += step) {
    give(P::load((residual != nullptr ? residual : x) + column),
         P::load_either(p.factor.weight, column), kPlain ? P{} : P::load(side + column), column);
  }
  if constexpr (End == Ending::probe) {
    block_barrier();
    probed = thread_sum(probed, lanes, shared_memory<float>());
    if (first == 0 && row < rows) *p.probed.at<T>(row) = from_float<T>(probed);
  }
}

template <class P, bool Short>
auto* kernel_for(const NormProblem& problem) {
  if (problem.gate) return normalise_rows<P, Short, Ending::gate>;
  if (problem.addend) return normalise_rows<P, Short, Ending::addend>;
  if (problem.probe) return normalise_rows<P, Short, Ending::probe>;
  return normalise_rows<P, Short, Ending::none>;
}

void run(Call& call, const NormProblem& problem, const NormPolicy& policy) {
  with_pack(problem.dtype, policy.pack, [&](auto pack) {
    const int64_t blocks = ceil_div(problem.rows, policy.threads / policy.lanes);
    using P = decltype(pack);
    const bool is_short = problem.width <= policy.lanes * policy.pack;
    launch(call, is_short ? kernel_for<P, true>(problem) : kernel_for<P, false>(problem), blocks,
           policy, problem, __builtin_ctz(policy.lanes));
  });
}

HOTOPS_PROVIDE(norm_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
