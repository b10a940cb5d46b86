// The description of a card from which every launch shape is chosen.
#pragma once

#include <cstdint>
#include <string>

#include "hotops/tensor.h"

namespace hotops {

// Each level may use all that the ones before it do.
enum class CpuIsa : uint8_t { baseline, avx2, avx512, avx512_bf16 };
enum class GpuTier : uint8_t { portable, sm80, sm90 };

const char* name_of(CpuIsa isa);
const char* name_of(GpuTier tier);

struct Hardware {
  std::string name;
  GpuTier tier = GpuTier::portable;
  int sms = 0;
  int lanes = 32;  // threads per warp
  int threads_per_block = 0;
  int threads_per_sm = 0;
  int registers_per_sm = 0;
  int shared_bytes_per_block = 0;
  int shared_bytes_per_sm = 0;
  int load_bytes = 16;  // the widest load that pays
  int64_t l2_bytes = 0;
  int64_t memory_bytes = 0;
  int bandwidth_gbps = 0;
  bool dependent_launch = false;  // a kernel may start while the one before it still runs
  bool batch_invariant = false;   // HOTOPS_BATCH_INVARIANT=1 rules out the other policies
};

// The card as policies see it: its own figures, capped by HOTOPS_HARDWARE and HOTOPS_GPU_TIER.
Hardware gpu_hardware(Device device);

// The best instruction set of this CPU, capped by HOTOPS_CPU_ISA.
CpuIsa cpu_isa();

}  // namespace hotops
