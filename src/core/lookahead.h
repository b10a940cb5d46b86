// Keeps memory busy while a few small kernels run, with the weights of the products after them.
//
// No op knows the next one's weights, but a graph does. A kernel is captured with an empty
// Lookahead as its last parameter, and the products that are captured later fill it in.
#pragma once

#include "core/call.h"

namespace hotops {

struct Lookahead {
  static constexpr int kRanges = 4;
  static constexpr int kPieceBytes = 8192;
  // On an H200, twice as much gained no more, and four times as much slowed the step.
  static constexpr int kUsualBytes = 2 << 20;

  const char* starts[kRanges] = {};
  int pieces[kRanges] = {};
  int blocks = 0;  // the first ones of the grid, which share the pieces
};

// Straight after the launch of a kernel with so many parameters, which may ask for `bytes`.
void offer_lookahead(const Call& call, int parameters, int64_t blocks, int bytes);

// Before a product. Its weights take what is left of the graph's latest offer.
void claim_lookahead(const Call& call, const std::vector<Tensor>& weights);

}  // namespace hotops
