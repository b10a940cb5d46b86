// What makes a draw the same on every device: the order of tokens, and each token's noise.
//
// The token drawn is the one of the highest score among those kept. That is a draw from their
// softmax (the Gumbel-max trick), and needs neither a sort nor a running sum.
#pragma once

#include "core/numerics.h"

namespace hotops {

// An integer that sorts as x does, with NaN as -inf and both zeros alike. Never 0.
HOTOPS_INLINE uint32_t ordered(float x) {
  const auto bits = bit_cast<uint32_t>(x != x ? -kInfinity : x + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}
HOTOPS_INLINE float unordered(uint32_t key) {
  return bit_cast<float>(key >> 31 != 0 ? key & 0x7fffffffU : ~key);
}

// Ranks a token by a value, ties to the lower id. No two tokens have the same rank.
HOTOPS_INLINE uint64_t rank_of(float value, int token) {
  return uint64_t{ordered(value)} << 32 | ~static_cast<uint32_t>(token);
}
HOTOPS_INLINE float value_of(uint64_t rank) { return unordered(static_cast<uint32_t>(rank >> 32)); }
HOTOPS_INLINE int token_of(uint64_t rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

// SplitMix64, indexed by token.
class GumbelNoise {
 public:
  HOTOPS_INLINE GumbelNoise(uint64_t seed, uint64_t offset)
      : key_(mix(seed ^ mix(offset + kStep))) {}

  HOTOPS_INLINE float operator()(int token) const { return -logf(-log1pf(-uniform(token))); }

  // The noise is at most -log of this, which is cheap enough to rule most tokens out.
  HOTOPS_INLINE float uniform(int token) const {
    const auto bits = static_cast<uint32_t>(mix(key_ + (token + uint64_t{1}) * kStep) >> 32);
    // Winners draw small ones, where a float is finest, so even very unlikely tokens get their
    // share.
    return fminf((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
  }

 private:
  static constexpr uint64_t kStep = 0x9E3779B97F4A7C15;

  HOTOPS_INLINE static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
  }

  uint64_t key_;
};

}  // namespace hotops
