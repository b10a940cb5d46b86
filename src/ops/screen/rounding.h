// How rows of the weight and of x become integers. A row that is not finite gets a norm of NaN.
#pragma once

#include "gpu/pack.h"
#include "gpu/reduce.h"

namespace hotops::gpu {

struct RoundedRow {
  float scale;
  float norm, error_norm;  // of the row and of what the integers lack, in units of the scale
};

// A group of lanes calls store(column, eight integers from -Most to Most) for each pack of a row.
template <int Most, class T, class Store>
HOTOPS_DEVICE RoundedRow round_row(const T* row, int depth, Store store) {
  using P = Pack<T>;
  const auto for_each_pack = [&](auto body) {
#pragma unroll 4
    for (int i = lane_index() * P::kLength; i < depth; i += kGroupLanes * P::kLength)
      body(i, P::load(row + i).values());
  };
  float largest = 0;
  for_each_pack([&](int /*column*/, const Floats<8>& values) {
#pragma unroll
    for (const float value : values.values) largest = fmaxf(largest, fabsf(value));
  });
  largest = lane_max(largest);

  const float factor = largest > 0 ? Most / largest : 1;
  float squares[2] = {};
  for_each_pack([&](int column, const Floats<8>& values) {
    int integers[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float exact = values[i] * factor;
      const float nearest = rintf(fminf(fmaxf(exact, -Most), Most));
      integers[i] = static_cast<int>(nearest);
      squares[0] += exact * exact;
      squares[1] += (exact - nearest) * (exact - nearest);
    }
    store(column, integers);
  });
  lane_sum_each(squares, kGroupLanes);
  const float norm = squares[0] < kInfinity ? sqrtf(squares[0]) : NAN;
  return {largest / Most, norm, sqrtf(squares[1])};
}

constexpr int kMostCode = 127;
constexpr int kMostInput = 32767;

}  // namespace hotops::gpu
