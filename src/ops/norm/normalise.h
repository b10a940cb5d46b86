// The arithmetic of an RMS norm, for the kernels that have one inside them.
#pragma once

#include "gpu/pack.h"
#include "ops/norm/kernels.h"

namespace hotops::gpu {

HOTOPS_DEVICE float inverse_rms(float sum_of_squares, int64_t width, float eps) {
  const float root = rsqrtf(static_cast<float>(width));  // squared, it stands in for a division
  return rsqrtf(sum_of_squares * (root * root) + eps);
}

template <int N>
HOTOPS_DEVICE Floats<N> normalised(Floats<N> x, float scale, const Floats<N>& weight,
                                   float offset) {
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] = x[i] * scale * (weight[i] + offset);
  return x;
}

}  // namespace hotops::gpu
