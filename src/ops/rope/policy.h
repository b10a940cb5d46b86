#pragma once

#include "core/row_policy.h"

namespace hotops {

// A row is one head of one token; `width` is the columns of it that the kernel visits.
struct RopeShape : RowShape {};

struct RopePolicy : RowPolicy {
  static constexpr int kMaxThreads = 256;
  static constexpr int kWaveBlocks = 3;  // of that size on an SM
};

inline bool fits_one_wave(const Hardware& hardware, const RopeShape& shape, int lanes) {
  return shape.rows * lanes / hardware.sms <= RopePolicy::kWaveBlocks * RopePolicy::kMaxThreads;
}

inline std::vector<RopePolicy> candidates(const Hardware& hardware, const RopeShape& shape) {
  const int pack = pack_length(hardware, shape.dtype, shape.aligned);
  const int lanes = lesser(next_power_of_two(ceil_div(shape.width, 2 * pack)), kGroupLanes);
  std::vector<RopePolicy> policies;
  // On an H200, large blocks gained 2 us for 128 sequences of Llama-3.1-8B, and lost on prompts.
  const int64_t sm_threads = shape.rows * lanes / hardware.sms;
  const bool is_one_wave = sm_threads > 128 && fits_one_wave(hardware, shape, lanes);
  const int usual = is_one_wave ? RopePolicy::kMaxThreads : 128;
  for (const int threads : {usual, is_one_wave ? 128 : RopePolicy::kMaxThreads, 64}) {
    RopePolicy policy;
    policy.threads = threads;
    policy.registers = 80;
    policy.why = "a thread owns both packs that rotate together";
    policy.invariant = true;
    policy.pack = pack;
    policy.lanes = lanes;
    policies.push_back(policy);
  }
  return policies;
}

}  // namespace hotops
