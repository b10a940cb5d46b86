// The sm80 instructions that a group runs as one. src/gpu/mma.h has their layouts.
#pragma once

#include <cstdint>

namespace hotops::emulator {

struct Fragments {
  float* c;
  const uint32_t* a;
  uint32_t b[2];
};
template <class T>
void multiply(void* const* fragments);

struct MatrixRow {
  uint32_t* pairs;
  const void* row;
};
template <bool Transposed>
void load_matrices(void* const* rows);

}  // namespace hotops::emulator
