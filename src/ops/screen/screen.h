// An output head for sampling with top-k, which reads half the bytes and draws the same tokens.
//
// A screen is a copy of the weight in int8, with a bound on each row's error. It shows which tokens
// cannot be among the k likeliest, and the weight itself then gives the logits of the others.
#pragma once

#include "hotops/context.h"

namespace hotops {

struct Screen {
  Tensor codes;  // int8, of the weight's shape
  Tensor spans;  // float32 [vocabulary, 2]: the codes' scale, and the error's radius in that unit
};

// On a GPU, for a 16-bit weight whose rows are aligned multiples of 32 columns.
void fill_screen(Context& context, const Screen& screen, const Tensor& weight);

// Each element of `out` is that of x weightᵀ, or else both lie below their row's top_k largest.
// If `whole`, it reads the whole weight too. Then all are right, and the largest keep their bits.
void screened_linear(Context& context, const Tensor& out, const Tensor& x, const Tensor& weight,
                     const Screen& screen, int64_t top_k, bool whole);

}  // namespace hotops
