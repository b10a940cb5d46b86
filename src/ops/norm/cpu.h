#pragma once

#include "cpu/functions.h"
#include "ops/norm/kernels.h"

namespace hotops::HOTOPS_ISA {

// `out` may be x. `finish(y, index, count)` gives what is stored for each normalised vector.
template <class T, class Finish>
void normalize_row(T* out, const T* x, int64_t width, NormFactor factor, Finish finish) {
  const float scale = 1 / sqrtf(sum_of_squares(x, width) / static_cast<float>(width) + factor.eps);
  for_each_vector(width, [=](int64_t i, auto count) {
    const Floats weight = load_side<T>(factor.weight.data, factor.weight.dtype, i, count);
    store(out + i, finish(load(x + i, count) * scale * (weight + factor.offset), i, count), count);
  });
}

template <class T>
void normalize_row(T* out, const T* x, int64_t width, NormFactor factor) {
  normalize_row(out, x, width, factor, [](Floats y, int64_t /*i*/, auto /*count*/) { return y; });
}

}  // namespace hotops::HOTOPS_ISA
