// split_product.h with plain weights, which wgmma reads from shared memory.
#include "ops/linear/split_product.h"

namespace hotops::gpu::split {
namespace {

struct Prefetch {
  int blocks;
  int bytes;  // of each row
};

template <class T>
class PlainWeights {
 public:
  using Source = Prefetch;
  static constexpr bool kPacked = false;

  HOTOPS_DEVICE PlainWeights(const Arguments& a, const Prefetch& ahead, const Tile& tile,
                             Storage& s)
      : a_(a), ahead_(ahead), tile_(tile), s_(s) {}

  // Of a warp's 16 rows, the one in a lane's upper or lower sums.
  HOTOPS_DEVICE static int own_row(int lower) { return lower * 8 + lane_index() / 4; }

  // Where the kernel before may still write the weights, they only go as far as L2 until it ends.
  HOTOPS_DEVICE void prepare(bool /*multiplies*/) const {
    const Half half = thread_index() % 2 == 0 ? tile_.halves[0] : tile_.halves[1];
    const int row = thread_index() / 2;
    const int start = tile_.first_step * Layout::kDepth;
    const auto bytes = static_cast<int>(lesser(ahead_.bytes, (a_.p.depth - start) * 2));
    if (a_.early_steps > 0 || blockIdx.x >= ahead_.blocks || bytes <= 0) return;
    if (row >= lesser(half.live_rows, a_.policy.tile_rows / 2)) return;
    const StackedWeights::Part& part = a_.p.weights.parts[half.part];
    prefetch(static_cast<const T*>(part.weight) + (half.row + row) * part.stride + start, bytes);
  }

  HOTOPS_DEVICE void load(char* to, const Half& half, int step, Barrier& full) const {
    load_box<Eviction::EVICT_FIRST>(to, a_.weights[half.part], full, step * Layout::kDepth,
                                    half.row);
  }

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

 private:
  const Arguments& a_;
  const Prefetch& ahead_;
  const Tile& tile_;
  Storage& s_;
};

void run(Call& call, const LinearProblem& p, const ProductPolicy& policy) {
  if (policy.ring) return run_ring(call, p, policy);
  Arguments a = arguments_of(call, p, policy, /*bits=*/16);
  for (int i = 0; i < p.parts; ++i) {
    const StackedWeights::Part& part = p.weights.parts[i];
    const int box_rows = Layout::box_rows(policy.tile_rows, p.gated);
    a.weights[i] =
        tensor_map(call, p.dtype, part.weight,
                   {{p.depth, 1, Layout::kDepth}, {p.rows_of_part(i), part.stride, box_rows}});
  }
  const Hardware& hardware = call.hardware();
  const auto first_wave =
      static_cast<int>(lesser(a.blocks, hardware.sms * resident_blocks(policy, hardware)));
  const int share = policy.prefetch_kib * 1024 / (first_wave * policy.tile_rows);
  const Prefetch ahead{first_wave,
                       lesser(round_up(share, 2 * kLineBytes), a.split_steps * kLineBytes)};
  with_half_type(p.dtype, [&](auto element) {
    with_constant<16, 32, 64, 96, 128, 192, 256>(policy.tokens, [&](auto tokens) {
      using T = decltype(element);
      launch_clusters(call, multiply_splits<T, decltype(tokens)::value, PlainWeights<T>>, a.blocks,
                      policy.splits, policy, a, ahead);
    });
  });
}

HOTOPS_PROVIDE(linear_kernel, GpuTier::sm90, run);

}  // namespace
}  // namespace hotops::gpu::split
