// split_product.h with plain weights, which wgmma reads from shared memory.
#include "ops/linear/plain_weights.h"

namespace hotops::gpu::split {
namespace {

template <class T>
class UprightWeights : public PlainWeights<T> {
  using Base = PlainWeights<T>;
  using Base::a_, Base::s_, Base::tile_;

 public:
  using Base::Base;
  static constexpr TileForm kForm = TileForm::plain;

  // Of a warp's 16 rows, the one in a lane's upper or lower sums.
  HOTOPS_DEVICE static int own_row(int lower) { return lower * 8 + lane_index() / 4; }

  // What follows a tile's last weight row in a stage reaches only sums that are never used.
  template <int Count>
  HOTOPS_DEVICE void multiply(int warp, float (&sums)[Count]) const {
    Ring<Layout::kMaxStages> ring;
#pragma unroll 1
    for (int step = 0; step < tile_.steps; ++step, ring.advance(a_.policy.stages)) {
      const Operand stage = Operand::at(s_.stages) + ring.stage * a_.stage_bytes;
      const Operand weights =
          stage + warp / kWarpgroupWarps * Layout::kWarpgroupRows * kTileRowBytes;
      const Operand tokens = stage + a_.tokens_at;
      s_.full[ring.stage].wait(ring.parity);
      pin(sums);
      begin_products();
#pragma unroll
      for (int k = 0; k < kTileRowBytes; k += 32) wgmma<T>(sums, weights + k, tokens + k);
      commit_products();
      await_products<0>();
      pin(sums);
      if (lane_index() == 0) s_.empty[ring.stage].arrive();
    }
  }
};

void run(Call& call, const LinearProblem& p, const ProductPolicy& policy) {
  if (policy.ring) return run_ring(call, p, policy);
  if (policy.turned) return run_turned(call, p, policy);
  with_half_type(p.dtype, [&](auto element) {
    with_constant<16, 32, 64, 96, 128, 192, 256>(policy.tokens, [&](auto tokens) {
      using T = decltype(element);
      launch_with_plain_weights(
          call, multiply_splits<T, decltype(tokens)::value, UprightWeights<T>>, p, policy);
    });
  });
}

HOTOPS_PROVIDE(linear_kernel, GpuTier::sm90, run);

}  // namespace
}  // namespace hotops::gpu::split
