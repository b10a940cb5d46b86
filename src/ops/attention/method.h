// Which of hotops' kernels takes a ragged batch on the GPU.
#pragma once

#include "core/selection.h"
#include "ops/attention/policy.h"

namespace hotops {

enum class RaggedMethod : uint8_t { prefill, decode };

struct RaggedMethodShape : AttentionShape {
  std::string describe() const {
    return AttentionShape::describe() + " " + fields("queries", bucket(max_queries));
  }
};

inline std::vector<Method<RaggedMethod>> candidates(const Hardware& hardware,
                                                    const RaggedMethodShape& shape) {
  using M = Method<RaggedMethod>;
  constexpr M kPrefill{RaggedMethod::prefill, "prefill", "sequences have rows enough for tiles"};
  constexpr M kFew{RaggedMethod::decode, "decode", "a few queries a sequence need no plan"};
  constexpr M kWide{RaggedMethod::decode, "decode", "no other tensor-core kernel takes such heads"};
  // The decode kernel has blocks for the most rows that any sequence may have.
  const int64_t rows = int64_t{shape.max_queries} * shape.group();
  if (hardware.tier == GpuTier::portable || hardware.batch_invariant ||
      rows > (1 << 24) / (shape.sequences * shape.kv_heads)) {
    return {kPrefill};
  }
  if (suits_wide_decode(shape)) return {kWide, kPrefill};
  // With more than four tiles of rows for each key, shared memory bounds the decode kernel.
  if (!suits_tensor_cores(shape) || rows > 8 * kDecodeRows) return {kPrefill};
  if (rows > 4 * kDecodeRows) return {kPrefill, kFew};
  return {kFew, kPrefill};
}

}  // namespace hotops
