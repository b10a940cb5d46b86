// Stands in for src/gpu/mma.h.
#pragma once

#include <type_traits>

#include "gpu/intrinsics.h"
#include "tensor_core.h"

namespace hotops::gpu {

template <class T>
void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Site site = {}) {
  emulator::Fragments mine{c, a, {b0, b1}};
  emulator::together(emulator::multiply<T>, &mine, site);
}

template <class T>
T* held_in_register(T* shared, int /*from_lane*/) {
  return shared;
}

inline void load_matrices(uint32_t (&m)[4], const void* row, Site site = {}) {
  emulator::MatrixRow mine{m, row};
  emulator::together(emulator::load_matrices<false>, &mine, site);
}
inline void load_matrices_transposed(uint32_t (&m)[4], const void* row, Site site = {}) {
  emulator::MatrixRow mine{m, row};
  emulator::together(emulator::load_matrices<true>, &mine, site);
}

inline void copy_async(void* to, const void* from, bool live) {
  const uint4 bytes = live ? *static_cast<const uint4*>(from) : uint4{};
  emulator::start_copy(to, &bytes);
}

struct Retention {
  explicit Retention(bool /*is_brief*/) {}
};
inline void copy_async(void* to, const void* from, bool live, Retention /*retention*/) {
  copy_async(to, from, live);
}

// The other half of the pack is left undefined.
inline void copy_half_async(void* to, const void* from, bool live) {
  const uint64_t bytes[2] = {live ? *static_cast<const uint64_t*>(from) : 0, ~uint64_t{0}};
  emulator::start_copy(to, bytes);
}

using emulator::commit_copies;

template <int Pending>
void await_copies() {
  emulator::await_copies(Pending);
}

inline void warp_barrier(Site site = {}) {
  emulator::together([](void* const*) {}, nullptr, site);
}

template <bool EvenThenOdd = false>
void halves_of_codes(uint32_t& first, uint32_t& second, uint32_t codes) {
  const auto half = [codes](int byte) -> uint32_t {
    return from_float<Float16>(to_float(Float8{static_cast<uint8_t>(codes >> 8 * byte)})).bits;
  };
  first = half(0) | half(EvenThenOdd ? 2 : 1) << 16;
  second = half(EvenThenOdd ? 1 : 2) | half(3) << 16;
}

inline bool warp_any(bool holds, Site site = {}) { return group_max(holds ? 1U : 0U, site) != 0; }

inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float fast_inverse(float x) { return 1 / x; }

}  // namespace hotops::gpu
