// Which kernels make a mixture of experts on the GPU.
#pragma once

#include "core/selection.h"
#include "ops/moe/few_tokens_policy.h"

namespace hotops {

enum class ExpertsMethod : uint8_t {
  by_token,   // each token reads its own experts: two kernels, routing included
  by_expert,  // each expert's blocks look through the ids for its tokens
  sorted,     // tokens are sorted by expert, for tiled products
};

struct ExpertsMethodShape : ExpertsShape {
  bool shared_apart = false;  // the shared expert has another width, and so products of its own
  bool is_plain = true;       // SwiGLU without biases
  int bits = 0;               // of packed weights' codes

  std::string describe() const {
    return ExpertsShape::describe() + " " + fields("shared_apart", shared_apart) +
           (bits > 0 ? " " + fields("bits", bits) : "");
  }
};

std::vector<Method<ExpertsMethod>> candidates(const Hardware& hardware,
                                              const ExpertsMethodShape& shape);

}  // namespace hotops
