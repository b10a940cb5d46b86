// The blocks' side of folded_router.h.
#pragma once

#include "ops/linear/by_columns.h"
#include "ops/moe/router.h"

namespace hotops::gpu {

HOTOPS_DEVICE WordPair* letters_of(const FoldedRouter& router, int copy = 0) {
  return static_cast<WordPair*>(router.letters) + copy * router.pairs;
}

template <class T>
HOTOPS_DEVICE T* shared_memory_at(int bytes) {
  return reinterpret_cast<T*>(shared_memory<char>() + bytes);
}

// All that one of the router's blocks does. The logits themselves are for token_down.
template <class T>
HOTOPS_DEVICE void post_logits(const FoldedRouter& router) {
  const auto post = [&](int64_t pair, float first, float second) {
    const WordPair letter{router.ticket[0] << 16 | from_float<T>(first).bits,
                          router.ticket[1] << 16 | from_float<T>(second).bits};
#pragma unroll
    for (int copy = 0; copy < FoldedRouter::kCopies; ++copy)
      store_coherently(letters_of(router, copy) + pair, letter);
    store_pair<T>(router.product, 0, pair, first, second);
  };
  multiply_by_columns<T, FoldedRouter::kBlockPairs>(router.product, 0, static_cast<int>(blockIdx.x),
                                                    shared_memory_at<float>(router.sums_at), post);
}

// For token_down, after its wait.
HOTOPS_DEVICE void wipe_letters(const FoldedRouter& router) {
  if (blockIdx.x > 0) return;
#pragma unroll 1
  for (int i = thread_index(); i < FoldedRouter::kCopies * router.pairs; i += thread_count())
    letters_of(router)[i] = {};
}

// The whole block calls it after its wait. It returns the normalised x, which is there once the
// block has met again.
template <class T>
HOTOPS_DEVICE const T* stage_input(const FoldedRouter& router) {
  const LinearProblem& product = router.product;
  const Pack<T> normed = normalised_columns(product, own_columns(product, product.x.at<T>()),
                                            own_columns(product, product.norm.weight.at<T>()),
                                            shared_memory_at<float>(router.sums_at));
  T* const input = shared_memory_at<T>(router.input_at);
  const int column = thread_index() * Pack<T>::kLength;
  if (column < product.depth) normed.store(input + column);
  return input;
}

// Likewise. It returns the routing of the logits, which are then in shared memory.
template <class T>
HOTOPS_DEVICE TopkProblem receive_logits(const FoldedRouter& router, TopkProblem routing) {
  auto* const logits = shared_memory_at<uint32_t>(router.logits_at);
  const WordPair* letters = letters_of(router, blockIdx.x % FoldedRouter::kCopies);
#pragma unroll 1
  for (int pair = thread_index(); pair < router.pairs; pair += thread_count()) {
    WordPair letter;
    do {
      letter = load_coherently(letters + pair);
    } while (letter.first >> 16 != router.ticket[0] || letter.second >> 16 != router.ticket[1]);
    logits[pair] = static_cast<uint16_t>(letter.first) | static_cast<uint32_t>(letter.second << 16);
  }
  block_barrier();
  routing.logits.data = logits;
  // These are so already, but the compiler then leaves out the other cases.
  routing.logits.dtype = std::is_same_v<T, BFloat16> ? DType::bfloat16 : DType::float16;
  routing.logits.stride[1] = 1;
  routing.is_sigmoid = false;
  return routing;
}

}  // namespace hotops::gpu
