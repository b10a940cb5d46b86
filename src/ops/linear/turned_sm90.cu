// split_product.h with its tile turned: 128 tokens are the products' M side, and plain weights
// their N side. No product then spans rows that the tile lacks, and shared memory is read less.
//
// The tokens can pass through registers, and so take a norm's weight along. The norm's scale is
// known only in the end, and is applied to the sums.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include "gpu/word_math.h"
#include "ops/linear/plain_weights.h"
#include "ops/norm/normalise.h"

namespace hotops::gpu {
namespace split {
namespace {

template <class T>
class TurnedWeights : public PlainWeights<T> {
  using Base = PlainWeights<T>;
  using Base::a_, Base::s_, Base::tile_;
  using Fragments = uint32_t[2][4];  // of a warp's tokens in half a step

 public:
  using Base::Base;
  static constexpr TileForm kForm = TileForm::turned;

  HOTOPS_DEVICE void load_norm_weight(int step, int stage) const {
    load_bytes(norm_weight(stage), a_.p.norm.weight.template at<T>() + step * Layout::kDepth,
               kTileRowBytes, s_.full[stage]);
  }

  template <int Count>
  HOTOPS_DEVICE void multiply(int warp, float (&sums)[Count]) const {
    if constexpr (kIsBFloat16<T> && Layout::may_take_norm(2 * Count)) {
      if (a_.p.normed) return multiply_weighted(warp, sums);
    }
    multiply_in_place(warp, sums);
  }

  // As [tokens][weight rows].
  template <int Count>
  HOTOPS_DEVICE void share(const float (&sums)[Count], float* shared) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      float* const row = shared + own_token(lower) * a_.sum_pitch;
#pragma unroll
      for (int i = 0; i < Count; i += 4) {
        reinterpret_cast<float2*>(row + 2 * i)[lane_index() % 4] = {sums[i + 2 * lower],
                                                                    sums[i + 2 * lower + 1]};
      }
    }
  }

  // A thread holds each of its gates' partners too, so unsplit sums need no exchange. Only the
  // results pass through shared memory, from where the copy engine takes whole rows.
  template <int Count>
  HOTOPS_DEVICE void finish_gated(const float (&sums)[Count]) const {
    constexpr int kPitch = 2 * Count + (Count / 8 % 2 == 0 ? kPackBytes : 0);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const auto result = [&](int i) { return silu(sums[i]) * sums[Count / 2 + i]; };
      auto* const row = reinterpret_cast<uint32_t*>(s_.stages + own_token(lower) * kPitch);
#pragma unroll
      for (int i = 0; i < Count / 2; i += 4)
        row[i + lane_index() % 4] =
            round_to_word<T>(result(i + 2 * lower), result(i + 2 * lower + 1));
    }
    publish_shared_writes();
    warp_barrier();
    const int token = group_index() * 16 + lane_index();
    if (lane_index() >= 16 || tile_.first_token + token >= a_.p.rows) return;
    store_bytes(a_.p.out.template at<T>(tile_.first_token + token) + tile_.first_column,
                s_.stages + token * kPitch, lesser(tile_.halves[0].live_rows, Count) * sizeof(T));
    await_stores_read();
  }

 private:
  HOTOPS_DEVICE static int own_token(int lower) {
    return group_index() * 16 + lower * 8 + lane_index() / 4;
  }

  HOTOPS_DEVICE char* norm_weight(int stage) const {
    return s_.stages + a_.policy.stages * a_.stage_bytes + stage * kTileRowBytes;
  }

  // The warpgroups take turns, so that one's products run while the other waits for its own.
  template <int Count>
  HOTOPS_DEVICE void multiply_in_place(int warp, float (&sums)[Count]) const {
    const int warpgroup = warp / kWarpgroupWarps;
    Ring<Layout::kMaxStages> ring;
#pragma unroll 1
    for (int step = 0; step < tile_.steps; ++step, ring.advance(a_.policy.stages)) {
      const Operand weights = Operand::at(s_.stages) + ring.stage * a_.stage_bytes;
      const Operand tokens =
          weights + (a_.tokens_at + warpgroup * Layout::kWarpgroupRows * kTileRowBytes);
      s_.full[ring.stage].wait(ring.parity);
      s_.turns[warpgroup].wait((step + warpgroup + 1) % 2);
      pin(sums);
      begin_products();
#pragma unroll
      for (int k = 0; k < kTileRowBytes; k += 32) wgmma<T>(sums, tokens + k, weights + k);
      commit_products();
      if (lane_index() == 0) s_.turns[1 - warpgroup].arrive();
      await_products<0>();
      pin(sums);
      if (lane_index() == 0) s_.empty[ring.stage].arrive();
    }
  }

  // A warp weighs its tokens for one half of a step while the other half is multiplied.
  template <int Count>
  HOTOPS_DEVICE void multiply_weighted(int warp, float (&sums)[Count]) const {
    Ring<Layout::kMaxStages> ring;
    const auto start = [&](Fragments& x, int half) {
      const Operand weights = Operand::at(s_.stages) + (ring.stage * a_.stage_bytes + 64 * half);
      pin(sums);
      pin(x);
      begin_products();
      wgmma<T>(sums, x[0], weights);
      wgmma<T>(sums, x[1], weights + 32);
      commit_products();
    };
    Fragments first, second;
    float squares[2] = {};  // of the lane's columns of its two tokens
    weigh(first, squares, warp, ring, 0);
#pragma unroll 1
    for (int step = 0; step < tile_.steps; ++step) {
      const int stage = ring.stage;
      start(first, 0);
      weigh(second, squares, warp, ring, 1);
      await_products<0>();
      start(second, 1);
      ring.advance(a_.policy.stages);
      if (step + 1 < tile_.steps) weigh(first, squares, warp, ring, 0);
      await_products<0>();
      pin(sums);
      s_.empty[stage].arrive();
    }
    lane_sum_each(squares, 4);
#pragma unroll
    for (int i = 0; i < Count; ++i)
      sums[i] *= inverse_rms(squares[i / 2 % 2], a_.p.depth, a_.p.norm.eps);
  }

  // Loads the warp's tokens, notes their squares, and multiplies them by the norm's weight. With an
  // offset of 0 or 1, that rounds only once.
  HOTOPS_DEVICE void weigh(Fragments& x, float (&squares)[2], int warp,
                           Ring<Layout::kMaxStages> ring, int half) const {
    const int lane = lane_index();
    const char* tokens = s_.stages + ring.stage * a_.stage_bytes + a_.tokens_at;
    const __nv_bfloat162 offset = __float2bfloat162_rn(a_.p.norm.offset);
    if (half == 0) s_.full[ring.stage].wait(ring.parity);
    uint32_t weights[4];  // All rows of each matrix are the same pack.
    load_matrices(weights, norm_weight(ring.stage) + (4 * half + lane / 8) * kPackBytes);
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      const int pack = 4 * half + 2 * k + lane / 16;
      load_matrices(x[k], tokens + swizzled_offset(warp * 16 + lane % 16, pack));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Floats<2> values = floats_of_word<T>(x[k][i]);
        squares[i % 2] = dot(values, values, squares[i % 2]);
        const auto pair = bit_cast<__nv_bfloat162>(x[k][i]);
        const auto weight = bit_cast<__nv_bfloat162>(weights[2 * k + i / 2]);
        x[k][i] = bit_cast<uint32_t>(__hfma2(pair, weight, __hmul2_rn(pair, offset)));
      }
    }
  }
};

}  // namespace
}  // namespace split

void run_turned(Call& call, const LinearProblem& p, const ProductPolicy& policy) {
  using namespace split;
  with_half_type(p.dtype, [&](auto element) {
    with_constant<48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256>(
        policy.tile_rows, [&](auto rows) {
          using T = decltype(element);
          launch_with_plain_weights(
              call, multiply_splits<T, decltype(rows)::value, TurnedWeights<T>>, p, policy);
        });
  });
}

}  // namespace hotops::gpu
