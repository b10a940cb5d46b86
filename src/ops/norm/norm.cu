// policy.lanes threads take a row. They read it once, if it fits in their registers.
#include "gpu/reduce.h"
#include "ops/norm/normalise.h"

namespace hotops::gpu {
namespace {

// A `Short` row has at most a pack a thread, and takes the shortest code. Gates stay in registers
// across the sum, which would slow the norms that have none.
template <class P, bool Short, bool Gated>
__global__ void __launch_bounds__(NormPolicy::kMaxThreads)
    normalise_rows(NormProblem p, int lane_bits) {
  using T = typename P::Element;
  constexpr int kHeld = Short ? 1 : NormPolicy::kHeldPacks;
  const int lanes = 1 << lane_bits;
  const int64_t row =
      int64_t{blockIdx.x} * (thread_count() >> lane_bits) + (thread_index() >> lane_bits);
  const int first = (thread_index() & (lanes - 1)) * P::kLength;
  const int step = lanes * P::kLength;
  const T* x = p.x.at<T>(row);
  T* residual = !Gated && p.residual ? p.residual.at<T>(row) : nullptr;
  T* out = p.out.at<T>(row);
  const T* side = Gated ? p.gate.at<T>(row) : residual;
  await_previous_kernel();
  const int64_t rows = Gated ? p.live_rows() : p.rows;
  const int64_t width = row < rows ? p.width : 0;  // threads past the end only join the sum

  // Ask for everything before using anything.
  P held[kHeld];
  P sides[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (first + i * step >= width) continue;
    held[i] = P::load(x + first + i * step);
    if (Gated || side != nullptr) sides[i] = P::load(side + first + i * step);
  }
  typename P::Values first_weight{};
  if (first < width) first_weight = P::load_either(p.factor.weight, first);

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

  // Scale, gate and store.
  const float scale = inverse_rms(squares, p.width, p.factor.eps);
  const bool gates_apply = Gated && !(p.keeps_zero_rows && squares == 0);
  const auto give = [&](const P& input, const typename P::Values& weight, const P& gates,
                        int64_t column) {
    auto y = input.values();
#pragma unroll
    for (int j = 0; j < P::kLength; ++j) {
      // In the order of the delta net's step.
      const float gate = gates_apply ? silu(gates.values()[j]) : 1;
      y[j] = y[j] * scale * ((weight[j] + p.factor.offset) * gate);
    }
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
         P::load_either(p.factor.weight, column), Gated ? P::load(side + column) : P{}, column);
  }
}

void run(Call& call, const NormProblem& problem, const NormPolicy& policy) {
  with_pack(problem.dtype, policy.pack, [&](auto pack) {
    const int64_t blocks = ceil_div(problem.rows, policy.threads / policy.lanes);
    using P = decltype(pack);
    const bool is_short = problem.width <= policy.lanes * policy.pack;
    const auto plain = is_short ? normalise_rows<P, true, false> : normalise_rows<P, false, false>;
    const auto gated = is_short ? normalise_rows<P, true, true> : normalise_rows<P, false, true>;
    launch(call, problem.gate ? gated : plain, blocks, policy, problem,
           __builtin_ctz(policy.lanes));
  });
}

HOTOPS_PROVIDE(norm_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
