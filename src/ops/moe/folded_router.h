// A lone token's router, as the first blocks of token_up.
//
// Those blocks post each pair of logits as a letter, and all others normalise x for themselves and
// wait for the letters. They cannot wait in vain, since the router's blocks wait for nobody and, as
// in CUB's scans, a card starts blocks in the order of their numbers.
//
// Scratch memory is dirty, so a letter counts only if it bears the call's random ticket of 96 bits.
// A graph's replays share their ticket, and so token_down wipes the letters.
#pragma once

#include <optional>

#include "ops/linear/kernels.h"

namespace hotops {

struct FoldedRouter {
  static constexpr int kBlockPairs = 2;
  static constexpr int kCopies = 4;  // of each letter, which spreads its readers over L2

  int blocks = 0;  // none, unless the router is folded
  int pairs = 0;
  void* letters = nullptr;  // [kCopies][pairs] of 16 bytes
  uint64_t ticket[2] = {};  // 48 bits for each of a letter's words, beside its logit
  // In shared memory, after the policy's own bytes.
  int sums_at = 0, logits_at = 0, input_at = 0;
  LinearProblem product;
};

// If blocks of this policy can take the product, it adapts the policy to that.
std::optional<FoldedRouter> fold_router(Call& call, const LinearProblem& product,
                                        ProductPolicy& policy);

}  // namespace hotops
