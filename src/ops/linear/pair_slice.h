// A lane group's loads in flight from two rows of weights.
#pragma once

#include "gpu/pack.h"

namespace hotops::gpu {

// `column` is the lane's first; its packs lie a group's width apart.
template <class P, int Packs>
class PairSlice {
  using T = typename P::Element;
  static constexpr int kStep = kGroupLanes * P::kLength;

 public:
  static constexpr int kColumns = Packs * kStep;

  HOTOPS_DEVICE void load(const T* first, const T* second, int column, int depth) {
#pragma unroll
    for (int i = 0; i < Packs; ++i) {
      const bool inside = column + i * kStep < depth;
      first_[i] = inside ? P::stream(first + column + i * kStep) : P{};
      second_[i] = inside ? P::stream(second + column + i * kStep) : P{};
    }
  }

  HOTOPS_DEVICE void accumulate(Floats<2>& sums, const T* x, int column, int depth) const {
#pragma unroll
    for (int i = 0; i < Packs; ++i) {
      const auto input =
          (column + i * kStep < depth ? P::load(x + column + i * kStep) : P{}).values();
      sums[0] = dot(first_[i].values(), input, sums[0]);
      sums[1] = dot(second_[i].values(), input, sums[1]);
    }
  }

 private:
  P first_[Packs];
  P second_[Packs];
};

}  // namespace hotops::gpu
