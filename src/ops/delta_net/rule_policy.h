// The delta rule over sequences of any length.
#pragma once

#include "ops/delta_net/policy.h"

namespace hotops {

struct DeltaRuleShape : DeltaShape {
  int64_t sequence_count = 0;
  bool aligned = false;  // q, k, v and out

  std::string describe() const {
    return DeltaShape::describe() + " " +
           fields("sequences", bucket(sequence_count), "aligned", aligned);
  }
};

struct DeltaRulePolicy : Policy {
  int chunk = 0;  // tokens staged in shared memory at a time

  std::string describe() const { return fields("chunk", chunk); }
};

inline std::vector<DeltaRulePolicy> candidates(const Hardware& /*hardware*/,
                                               const DeltaRuleShape& /*shape*/) {
  return {{{GpuTier::portable, 128, 128, 0, "token by token, with the state in registers"}, 16}};
}

}  // namespace hotops
