#pragma once

#include "core/row_policy.h"

namespace hotops {

struct NormShape : RowShape {
  bool adds_residual = false;

  std::string describe() const { return RowShape::describe() + " " + fields("add", adds_residual); }
};

struct NormPolicy : RowPolicy {
  static constexpr int kMaxThreads = 1024;
  static constexpr int kHeldPacks = 4;  // a thread keeps so many in registers, and rereads the rest
  static constexpr int kMostHeadColumns = 256;
};

inline std::vector<NormPolicy> candidates(const Hardware& hardware, const NormShape& shape) {
  // The delta net's step has a norm of its own, in which a lane takes every 32nd column of a head.
  const bool as_in_step = hardware.batch_invariant && shape.width <= NormPolicy::kMostHeadColumns;
  const int pack = as_in_step ? 1 : pack_length(hardware, shape.dtype, shape.aligned);
  const int64_t packs = shape.width / pack;
  const bool fills_card = shape.rows * packs > int64_t{hardware.sms} * hardware.threads_per_sm;
  const char* why = fills_card ? "many rows: several loads in flight per thread"
                               : "few rows: one load per thread, for the shortest path";
  const int most_threads =
      as_in_step ? kGroupLanes : lesser(NormPolicy::kMaxThreads, hardware.threads_per_block);
  std::vector<NormPolicy> policies;
  for (const int held : {fills_card ? 4 : 1, 2, fills_card ? 1 : 4}) {
    NormPolicy policy;
    policy.pack = pack;
    policy.lanes = lesser(next_power_of_two(ceil_div(packs, held)), most_threads);
    policy.threads = greater(policy.lanes, 128);
    policy.registers = 64;
    policy.shared_bytes = policy.threads / kGroupLanes * 4;
    policy.why = why;
    policy.invariant = held == 1;
    policies.push_back(policy);
  }
  return policies;
}

}  // namespace hotops
