// What all launch policies share.
//
// A kernel's policy.h has a shape (the sizes that matter), a policy (launch parameters) and
// `candidates(hardware, shape)`, which lists policies best first. The first that fits is selected.
// Where an op can be built from different kernels, its method.h lists the ways likewise.
#pragma once

#include <string>
#include <type_traits>
#include <vector>

#include "core/text.h"
#include "core/view.h"
#include "hotops/hardware.h"

namespace hotops {

// Kernels exchange values within groups of this many lanes, whatever the width of a warp.
constexpr int kGroupLanes = 32;

struct Policy {
  GpuTier tier = GpuTier::portable;
  int threads = 0;       // per block; a multiple of 64
  int registers = 0;     // per thread, at most: what the kernel's launch bounds allow
  int shared_bytes = 0;  // per block
  const char* why = "";
  // All such policies of a kernel add up a token's sums in one order, whatever else the batch has.
  bool invariant = false;
  int leading_blocks = 0;  // the first of the grid, which the others wait for
};

inline bool has_room_for(const Policy& policy, const Hardware& hardware) {
  return policy.tier <= hardware.tier && policy.threads <= hardware.threads_per_block &&
         policy.threads * policy.registers <= hardware.registers_per_sm &&
         policy.shared_bytes <= hardware.shared_bytes_per_block;
}

inline bool fits(const Policy& policy, const Hardware& hardware) {
  return has_room_for(policy, hardware) && (policy.invariant || !hardware.batch_invariant);
}

// How many such blocks an SM is sure to hold at once.
inline int resident_blocks(const Policy& policy, const Hardware& hardware) {
  constexpr int kDriverSharedBytes = 1024;
  const int by_threads = hardware.threads_per_sm / policy.threads;
  const int by_registers = hardware.registers_per_sm / (policy.threads * policy.registers);
  const int by_memory = hardware.shared_bytes_per_sm / (policy.shared_bytes + kDriverSharedBytes);
  return greater(1, lesser(by_threads, lesser(by_registers, by_memory)));
}

// Elements a load: a whole pack where the data and the card allow it, else one.
inline int pack_length(const Hardware& hardware, DType dtype, bool aligned) {
  return aligned && hardware.load_bytes >= kPackBytes ? kPackBytes / size_of(dtype) : 1;
}

// Sizes that change from call to call are rounded up in a shape's description, which keys its
// tuning.
inline int64_t bucket(int64_t size) { return next_power_of_two(size); }

template <class Value, class... Rest>
void append_fields(std::string& line, const char* name, const Value& value, const Rest&... rest) {
  line.append(name).push_back('=');
  if constexpr (std::is_integral_v<Value>) {
    line += std::to_string(value);
  } else {
    line += value;
  }
  if constexpr (sizeof...(Rest) > 0) append_fields(line += ' ', rest...);
}

// "a=1 b=2", from fields("a", 1, "b", 2). A tuned card calls it at each launch, so it uses no
// stream.
template <class... Parts>
std::string fields(const Parts&... parts) {
  std::string line;
  append_fields(line, parts...);
  return line;
}

}  // namespace hotops
