#pragma once

#include "core/kernel.h"
#include "hotops/sampling.h"
#include "ops/sampling/policy.h"

namespace hotops {

struct RowOption {
  float number = 0;
  View<1> rows;

  HOTOPS_INLINE float operator()(int64_t row) const { return rows ? rows.load(row) : number; }
};

// With z = (logit - max) / temperature, and tokens in the order of rank_of(logit):
// top-k keeps the first k; top-p those with less than top_p of top-k's mass before them; min-p
// those with exp(z) >= min_p. The first is always kept, and is the result if the temperature is not
// positive or the maximum is infinite. Else the kept token of the highest z + noise is.
struct SampleProblem : SampleShape {
  View<1> ids;     // int64
  View<1> logits;  // [rows], then dense
  View<1> seeds, offsets;
  RowOption temperature, top_p, min_p;
  int64_t top_k_number = 0;
  View<1> top_k_rows;

  // The whole vocabulary if it is off.
  HOTOPS_INLINE int top_k(int64_t row) const {
    const int64_t k = top_k_rows ? top_k_rows.integer(row) : top_k_number;
    return k <= 0 || k > vocabulary ? vocabulary : static_cast<int>(k);
  }
};

extern Kernel<SampleProblem, SamplePolicy> sample_kernel;

}  // namespace hotops
