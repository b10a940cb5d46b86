// Rounds the rows of x to e4m3, for Hopper's product with FP8 activations.
#pragma once

#include <cuda_fp8.h>

#include "gpu/pack.h"
#include "gpu/reduce.h"
#include "ops/matmul/kernels.h"

namespace hotops::gpu {

// x = scale * code. Each row's codes are in the order of the weights' quads.
struct RoundedRows {
  uint8_t* codes;  // [rows, depth]
  float* scales;   // [rows]
};

// A lane group takes a row, and a lane 16 columns at a time.
template <class T>
__global__ void round_rows(RoundedRows out, View<1> x, int64_t rows, int depth) {
  constexpr int kColumns = 16;
  constexpr float kLargestCode = 448;
  const int64_t row = int64_t{blockIdx.x} * group_count() + group_index();
  await_previous_kernel();
  if (row >= rows) return;
  const T* from = x.at<T>(row);

  uint32_t largest = 0;  // As integers, NaN is larger than any magnitude.
#pragma unroll 4
  for (int column = lane_index() * 8; column < depth; column += kGroupLanes * 8) {
    for (const float value : Pack<T>::load(from + column).values().values) {
      largest = greater(largest, bit_cast<uint32_t>(fabsf(value)));
    }
  }
  const float scale = greater(bit_cast<float>(group_max(largest)) / kLargestCode, __FLT_MIN__);
  const float inverse = 1 / scale;
  if (lane_index() == 0) out.scales[row] = scale;

#pragma unroll 2
  for (int column = lane_index() * kColumns; column < depth; column += kGroupLanes * kColumns) {
    const Floats<8> halves[2] = {Pack<T>::load(from + column).values(),
                                 Pack<T>::load(from + column + 8).values()};
    const auto quad = [&](int index) {
      const auto value = [&](int byte) {
        return halves[column_of(index, byte) / 8][column_of(index, byte) % 8] * inverse;
      };
      return __nv_fp8x4_e4m3(float4{value(0), value(1), value(2), value(3)}).__x;
    };
    *reinterpret_cast<uint4*>(out.codes + row * depth + column) = {quad(0), quad(1), quad(2),
                                                                   quad(3)};
  }
}

inline RoundedRows rounded_to_e4m3(Call& call, const PackedProblem& p) {
  constexpr int kThreads = 256;
  const RoundedRows out{call.scratch<uint8_t>(p.x_rows * p.depth), call.scratch<float>(p.x_rows)};
  with_half_type(p.dtype, [&](auto element) {
    launch(call, round_rows<decltype(element)>, ceil_div(p.x_rows, kThreads / kGroupLanes),
           block_of(kThreads), out, p.x, p.x_rows, static_cast<int>(p.depth));
  });
  return out;
}

}  // namespace hotops::gpu
