#pragma once

#include "ops/linear/ring_policy.h"
#include "ops/linear/sm90_policy.h"

namespace hotops {

struct FillShape {
  DType dtype = DType::float32;
  int64_t vocabulary = 0;
  int depth = 0;

  std::string describe() const {
    return fields("dtype", name_of(dtype), "vocabulary", vocabulary, "depth", depth);
  }
};

struct FillPolicy : Policy {
  static constexpr int kThreads = 256;

  std::string describe() const { return fields("rows", threads / kGroupLanes); }
};

inline std::vector<FillPolicy> candidates(const Hardware& /*hardware*/,
                                          const FillShape& /*shape*/) {
  return {{{GpuTier::portable, FillPolicy::kThreads, /*registers=*/64, /*shared_bytes=*/0,
            "a group of lanes rounds each row", /*invariant=*/true}}};
}

struct ScreenShape : LinearShape {
  int top_k = 0;
};

struct ScreenPolicy : Policy {
  static constexpr int kThreads = 256;
  static constexpr int kGroups = kThreads / kGroupLanes;
  static constexpr int kMostRows = 4;
  static constexpr int kStepColumns = 32;
  // The bounds widen with the root of the depth, and ever more tokens pass them.
  static constexpr int kMostDepth = 4096;
  // The tokens are dealt to this many blocks. The k-th of their best is a floor for the k-th of
  // all.
  static constexpr int kHands = 512;
  static constexpr int kMostTopK = kHands / 4;
  static constexpr int kTileTokens = 8;  // whose rows of the weight a block multiplies at once
  static constexpr int kPassTokens = 8 * kThreads;
  static constexpr int kHeaderBytes = 4 * kPassTokens + 2048;

  int blocks = 0;
  int runs = 0;  // of the depth, each for a group of lanes

  // Padding spreads rows in shared memory over the banks.
  HOTOPS_INLINE static constexpr int pitch(int depth) { return depth + 8; }

  std::string describe() const { return fields("blocks", blocks, "runs", runs); }
};

// None, where the plain product must serve.
inline std::vector<ScreenPolicy> candidates(const Hardware& hardware, const ScreenShape& shape) {
  using P = ScreenPolicy;
  if (!has_tensor_cores(hardware, shape.dtype, shape.aligned) || shape.rows > P::kMostRows ||
      shape.depth > P::kMostDepth || shape.top_k > P::kMostTopK) {
    return {};
  }
  P policy;
  policy.tier = GpuTier::sm80;
  policy.threads = P::kThreads;
  policy.registers = 128;
  policy.shared_bytes = P::kHeaderBytes + (P::kTileTokens + static_cast<int>(shape.rows)) *
                                              P::pitch(static_cast<int>(shape.depth)) * 2;
  policy.why = "few tokens pass the screen, so each SM multiplies a handful";
  policy.blocks = hardware.sms;
  policy.runs = P::kGroups;
  if (hardware.batch_invariant && suits_sm90(hardware, shape)) {
    // With linear's runs, the bits are linear's.
    policy.runs = invariant_splits(hardware, shape);
    policy.invariant = RingLayout::has_whole_stages(shape.depth, policy.runs);
  }
  return {policy};
}

}  // namespace hotops
