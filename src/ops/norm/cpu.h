#pragma once

#include "cpu/functions.h"
#include "ops/norm/kernels.h"

namespace hotops::HOTOPS_ISA {

// `out` may be x, and `gate` null.
template <class T>
void normalize_row(T* out, const T* x, int64_t width, NormFactor factor, const T* gate = nullptr) {
  const float scale = 1 / sqrtf(sum_of_squares(x, width) / static_cast<float>(width) + factor.eps);
  for_each_vector(width, [=](int64_t i, auto count) {
    const Floats weight = load_side<T>(factor.weight.data, factor.weight.dtype, i, count);
    Floats y = load(x + i, count) * scale * (weight + factor.offset);
    if (gate != nullptr) y *= silu(load(gate + i, count));
    store(out + i, y, count);
  });
}

}  // namespace hotops::HOTOPS_ISA
