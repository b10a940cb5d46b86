// Which kernels make fused_delta_net on the GPU.
#pragma once

#include "core/selection.h"
#include "ops/delta_net/policy.h"

namespace hotops {

enum class DeltaNetMethod : uint8_t {
  step,   // one kernel does it all
  chain,  // the convolution, the rule and the norm each have their own
};

struct DeltaNetMethodShape : DeltaShape {
  bool ragged = false;  // a sequence may have any number of tokens
  int64_t taps = 0;
  bool mixed_dtypes = false;  // the convolution's weight or bias is wider than its input
  bool has_drafts = false;

  bool suits_the_step() const { return taps <= DeltaStepPolicy::kMaxTaps && !mixed_dtypes; }

  std::string describe() const { return DeltaShape::describe() + " " + fields("ragged", ragged); }
};

inline std::vector<Method<DeltaNetMethod>> candidates(const Hardware& /*hardware*/,
                                                      const DeltaNetMethodShape& shape) {
  using M = Method<DeltaNetMethod>;
  constexpr M kStep{DeltaNetMethod::step, "step", "one token per sequence needs only one kernel"};
  constexpr M kChain{DeltaNetMethod::chain, "chain", "takes any lengths and any convolution"};
  if (shape.ragged || !shape.suits_the_step()) return {kChain};
  if (shape.has_drafts) return {kStep};
  return {kStep, kChain};
}

}  // namespace hotops
