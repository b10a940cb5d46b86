#pragma once

#include "core/kernel.h"
#include "hotops/sampling.h"
#include "ops/sampling/draw.h"
#include "ops/sampling/policy.h"

namespace hotops {

struct SequenceOption {
  float number = 0;
  View<1> values;

  HOTOPS_INLINE float operator()(int64_t sequence) const {
    return values ? values.load(sequence) : number;
  }
};

// With z = (logit - max) / temperature, and tokens in the order of rank_of(logit):
// top-k keeps the first k; top-p those with less than top_p of top-k's mass before them; min-p
// those with exp(z) >= min_p. The first is always kept, and is the result if the temperature is not
// positive or the maximum is infinite. Else the kept token of the highest z + noise is.
struct SampleProblem : SampleShape {
  View<2> ids;     // int64 [S, width]
  View<2> peaks;   // float32, of the same shape; optional
  View<2> logits;  // [S, width], then dense
  int width = 1;   // rows of a sequence
  View<1> seeds, offsets;
  SequenceOption temperatures, top_ps, min_ps;
  int64_t top_k_number = 0;
  View<1> top_ks;
  View<2> drafts;  // [S, width - 1]
  View<1> counts;  // int64; optional

  // There are fewer than 2^31 rows if sequences have several.
  HOTOPS_INLINE int64_t sequence(int64_t row) const {
    return width == 1 ? row : static_cast<uint32_t>(row) / width;
  }
  HOTOPS_INLINE int64_t place(int64_t row) const { return row - sequence(row) * width; }

  template <class T>
  HOTOPS_INLINE const T* logits_of(int64_t row) const {
    return logits.at<T>(sequence(row), place(row));
  }
  HOTOPS_INLINE int64_t& id(int64_t row) const {
    return *ids.at<int64_t>(sequence(row), place(row));
  }
  HOTOPS_INLINE void store_peak(int64_t row, float largest, bool has_nan) const {
    *peaks.at<float>(sequence(row), place(row)) = has_nan ? NAN : largest;
  }
  HOTOPS_INLINE GumbelNoise noise(int64_t row) const {
    return {static_cast<uint64_t>(seeds.integer(sequence(row))),
            static_cast<uint64_t>(offsets.integer(sequence(row))) + place(row)};
  }
  HOTOPS_INLINE float temperature(int64_t row) const { return temperatures(sequence(row)); }
  HOTOPS_INLINE float top_p(int64_t row) const { return top_ps(sequence(row)); }
  HOTOPS_INLINE float min_p(int64_t row) const { return min_ps(sequence(row)); }

  // The whole vocabulary if it is off.
  HOTOPS_INLINE int top_k(int64_t row) const {
    const int64_t k = top_ks ? top_ks.integer(sequence(row)) : top_k_number;
    return k <= 0 || k > vocabulary ? vocabulary : static_cast<int>(k);
  }

  // Once the ids are drawn.
  HOTOPS_INLINE void count_accepted(int64_t sequence) const {
    int right = 0;
    while (right < width - 1 &&
           *ids.at<int64_t>(sequence, right) == drafts.integer(sequence, right))
      ++right;
    *counts.at<int64_t>(sequence) = right + 1;
  }
};

struct RescoreProblem : RescoreShape {
  View<1> logits, x, weight;  // each then dense
  View<1> bias;
};

extern Kernel<SampleProblem, SamplePolicy> sample_kernel;
extern Kernel<RescoreProblem, RescorePolicy> rescore_kernel;

}  // namespace hotops
