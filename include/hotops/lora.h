#pragma once

#include <vector>

#include "hotops/activation.h"

namespace hotops {

// What some adapters add to one linear layer's columns.
struct LoraSlice {
  Tensor a;           // [adapters, rank, K]
  Tensor b;           // [adapters, columns, rank]
  int64_t start = 0;  // the first of those columns in y
  float scale = 1;
};

// out = y + scale * (x a[i]^T) b[i]^T in each slice's columns, for x of [T, K] and y of [T, N].
// `indices` gives each token's adapter i, or a negative one for none; without it, all take the
// first. An activation then gates the second half of the columns by the first. `out` may be `y`.
void lora(Context& context, const Tensor& out, const Tensor& x, const Tensor& y,
          const std::vector<LoraSlice>& slices, const Tensor& indices = {},
          Activation activation = Activation::none);

}  // namespace hotops
