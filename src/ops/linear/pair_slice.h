// A lane group's loads in flight from two rows of weights.
#pragma once

#include "gpu/pack.h"
#include "ops/linear/policy.h"

namespace hotops::gpu {

// `column` is the lane's first; its packs lie a group's width apart.
template <class P>
class PairSlice {
  using T = typename P::Element;
  static constexpr int kStep = kGroupLanes * P::kLength;

 public:
  static constexpr int kColumns = kPacksInFlight * kStep;

  HOTOPS_DEVICE void load(const T* first, const T* second, int column, int depth) {
#pragma unroll
    for (int i = 0; i < kPacksInFlight; ++i) {
      const bool inside = column + i * kStep < depth;
      first_[i] = inside ? P::stream(first + column + i * kStep) : P{};
      second_[i] = inside ? P::stream(second + column + i * kStep) : P{};
    }
  }

  HOTOPS_DEVICE void accumulate(Floats<2>& sums, const T* x, int column, int depth) const {
    P inputs[kPacksInFlight];
#pragma unroll
    for (int i = 0; i < kPacksInFlight; ++i) {
      if (column + i * kStep < depth) inputs[i] = P::load(x + column + i * kStep);
    }
#pragma unroll
    for (int i = 0; i < kPacksInFlight; ++i) {
      const auto input = inputs[i].values();
      sums[0] = dot(first_[i].values(), input, sums[0]);
      sums[1] = dot(second_[i].values(), input, sums[1]);
    }
  }

 private:
  P first_[kPacksInFlight];
  P second_[kPacksInFlight];
};

}  // namespace hotops::gpu
