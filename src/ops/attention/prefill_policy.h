// The tiles that the tensor-core prefill kernels are built for. `columns` is the padded head size.
#pragma once

#include "ops/attention/policy.h"

namespace hotops {

struct Sm80Attention {
  static constexpr int kKeys = 64;     // a step
  static constexpr int kFewKeys = 16;  // a step, where shared memory is scarce

  // Twice the rows halve the reads of shared memory, where the registers allow it.
  static constexpr int warp_rows(int columns, int keys) {
    return columns <= 128 && keys == kKeys ? 32 : 16;
  }
};

}  // namespace hotops
