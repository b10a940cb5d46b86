#pragma once

#include "hotops/context.h"

namespace hotops {

// One number for all rows or, if given, a [S] tensor.
struct PerRow {
  double number = 0;
  Tensor rows;
};

struct SamplingOptions {
  PerRow temperature{1, {}};  // 0 is argmax
  PerRow top_k{0, {}};        // 0 is off
  PerRow top_p{1, {}};
  PerRow min_p{0, {}};
};

// Draws int64 ids[s] from logits[s], as a function of that row, seeds[s] and offsets[s] alone.
void sample(Context& context, const Tensor& ids, const Tensor& logits, const Tensor& seeds,
            const Tensor& offsets, const SamplingOptions& options = {});
// Also writes each row's largest logit, or NaN if it has one, to the float32 peaks[s], if given.
void sample(Context& context, const Tensor& ids, const Tensor& logits, const Tensor& seeds,
            const Tensor& offsets, const SamplingOptions& options, const Tensor& peaks);

// Verifies speculative drafts. logits is [S, N, vocabulary], and drafts [S, N - 1]. ids[s, i] is
// what sample() draws from logits[s, i] at offsets[s] + i. counts[s] says how many of them stand:
// those that equal their drafts up to the first that does not, and that one. Both are int64.
void rejection_sample(Context& context, const Tensor& ids, const Tensor& counts,
                      const Tensor& logits, const Tensor& drafts, const Tensor& seeds,
                      const Tensor& offsets, const SamplingOptions& options = {},
                      const Tensor& peaks = {});

// Corrects logits that came from a rounded copy of `weight`. Among the tokens whose ids are equal
// modulo 128, the one with a row's largest logit gets its exact one, x weightᵀ + bias, in place.
void rescore_logits(Context& context, const Tensor& logits, const Tensor& x, const Tensor& weight,
                    const Tensor& bias = {});

}  // namespace hotops
