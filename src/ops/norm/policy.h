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
};

inline std::vector<NormPolicy> candidates(const Hardware& hardware, const NormShape& shape) {
  const int pack = pack_length(hardware, shape.dtype, shape.aligned);
  const int64_t packs = shape.width / pack;
  const bool fills_card = shape.rows * packs > int64_t{hardware.sms} * hardware.threads_per_sm;
  const char* why = fills_card ? "many rows: several loads in flight a thread"
                               : "few rows: one load a thread, for the shortest path";
  const int most_threads = lesser(NormPolicy::kMaxThreads, hardware.threads_per_block);
  std::vector<NormPolicy> policies;
  for (const int held : {fills_card ? 4 : 1, 2, fills_card ? 1 : 4}) {
    const int lanes = lesser(next_power_of_two(ceil_div(packs, held)), most_threads);
    const int threads = greater(lanes, 128);
    const int shared_bytes = threads / kGroupLanes * 4;
    policies.push_back({{{GpuTier::portable, threads, 64, shared_bytes, why}, pack, lanes}});
  }
  return policies;
}

}  // namespace hotops
