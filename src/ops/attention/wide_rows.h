// How the decode kernels for wide heads and latents end a row, whose sums lie in shared memory.
#pragma once

#include "gpu/reduce.h"
#include "ops/attention/pieces.h"

namespace hotops::gpu {

// A lane group stores one row's piece or, in one pass, its result. Both go in whole packs.
template <class T>
HOTOPS_DEVICE void store_wide_row(const AnyAttention& p, const Pieces& pieces, int64_t token,
                                  int head, int piece, Mass mass, const float* sums) {
  const auto four_at = [&](int column) { return Pack<float>::load(sums + column).values(); };
  if (pieces.values != nullptr) {
    return pieces.store_row<T>(p, token, head, piece, mass, 4 * lane_index(), 4 * kGroupLanes,
                               four_at);
  }
  constexpr int kLength = Pack<T>::kLength;
  const RowEnd end = end_row(p, head, mass);
  if (p.lse && lane_index() == 0) *p.lse.at<float>(head, token) = end.lse;
#pragma unroll
  for (int first = 0; first < kMaxHeadSize; first += kLength * kGroupLanes) {
    const int column = first + kLength * lane_index();
    if (column >= p.value_size) break;
    const Floats<4> halves[] = {four_at(column), four_at(column + 4)};
    Floats<kLength> values;
#pragma unroll
    for (int i = 0; i < kLength; ++i) values[i] = halves[i / 4][i % 4] * end.factor;
    if (p.gate) {
      const auto gates = Pack<T>::load(p.gate.at<T>(token, head) + column).values();
#pragma unroll
      for (int i = 0; i < kLength; ++i) values[i] *= sigmoid(gates[i]);
    }
    (mass.sum == 0 ? Pack<T>{} : Pack<T>::round(values)).store(p.out.at<T>(token, head) + column);
  }
}

}  // namespace hotops::gpu
