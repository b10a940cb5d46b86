// How plain weights reach the stages of split_product.h, and how that kernel is launched for them.
#pragma once

#include "ops/linear/split_product.h"

namespace hotops::gpu::split {

struct Prefetch {
  int blocks;
  int bytes;  // of each row
};

template <class T>
class PlainWeights {
 public:
  using Source = Prefetch;

  HOTOPS_DEVICE PlainWeights(const Arguments& a, const Prefetch& ahead, const Tile& tile,
                             Storage& s)
      : a_(a), ahead_(ahead), tile_(tile), s_(s) {}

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

 protected:
  const Arguments& a_;
  const Prefetch& ahead_;
  const Tile& tile_;
  Storage& s_;
};

inline void launch_with_plain_weights(Call& call, void (*kernel)(Arguments, Prefetch),
                                      const LinearProblem& p, const ProductPolicy& policy) {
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
  launch_clusters(call, kernel, a.blocks, policy.splits, policy, a, ahead);
}

}  // namespace hotops::gpu::split
