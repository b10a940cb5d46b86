// Stands in for src/gpu/intrinsics.h, and for the parts of CUDA C++ that kernels use.
#pragma once

#include "core/kernel.h"
#include "machine.h"

#ifdef MUTANT
// The linker must not mistake a mutant's functions for the real ones.
#define HOTOPS_DEVICE inline __attribute__((always_inline))
#else
#define HOTOPS_DEVICE inline
#define MUTANT ""
#endif
#define __global__
#define __grid_constant__
#define __host__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)

// Kernels take their slots only while the emulator is switched on.
#undef HOTOPS_PROVIDE
#define HOTOPS_PROVIDE(kernel, target, function)         \
  [[maybe_unused]] static const bool provides_##kernel = \
      emulator::offer(MUTANT, kernel, target, function)

namespace hotops {

using emulator::blockDim;
using emulator::blockIdx;
using emulator::gridDim;
using emulator::threadIdx;
using emulator::warpSize;

template <class T>
struct alignas(2 * sizeof(T)) Vector2 {
  T x, y;
};
template <class T>
struct alignas(4 * sizeof(T)) Vector4 {
  T x, y, z, w;
};
using int2 = Vector2<int>;
using int4 = Vector4<int>;
using uint2 = Vector2<uint32_t>;
using uint4 = Vector4<uint32_t>;
using float2 = Vector2<float>;
using float4 = Vector4<float>;

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline int __popc(uint32_t x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x == 0 ? 32 : __builtin_clz(x); }

// As in CUDA, a shuffle that names no width spans the whole warp.
template <class T>
T __shfl_sync(unsigned /*mask*/, T value, int from_lane, int width = warpSize,
              emulator::Site site = {}) {
  const int source = (threadIdx.x & -width) | (from_lane & (width - 1));
  return bit_cast<T>(emulator::exchange(bit_cast<uint32_t>(value), source, width, site));
}

}  // namespace hotops

namespace hotops::gpu {

using emulator::Grid;
using emulator::Site;

inline void block_barrier(Site site = {}) { emulator::block_barrier(site); }

template <class T>
T* shared_memory() {
  return static_cast<T*>(emulator::shared_base);
}

template <class T>
T shuffle(T value, int from_lane, Site site = {}) {
  return __shfl_sync(~0U, value, from_lane, kGroupLanes, site);
}
template <class T>
T shuffle_xor(T value, int mask, Site site = {}) {
  return shuffle(value, static_cast<int>(threadIdx.x) ^ mask, site);
}
inline uint32_t group_max(uint32_t value, Site site = {}) {
  for (int mask = kGroupLanes / 2; mask > 0; mask /= 2) {
    value = greater(value, shuffle_xor(value, mask, site));
  }
  return value;
}

constexpr bool kHasByteProducts = true;
inline int add_byte_products(uint2 values, uint32_t bytes, int sum) {
  for (int i = 0; i < 4; ++i) {
    const auto value = static_cast<int16_t>((i < 2 ? values.x : values.y) >> i % 2 * 16);
    sum += value * static_cast<int8_t>(bytes >> 8 * i);
  }
  return sum;
}

inline int atomic_add(int* address, int value) { return (*address += value) - value; }

template <class Word>
Word load_once(const Word* address) {
  return *address;
}

inline void let_next_kernel_start() {}
inline void await_previous_kernel() { emulator::awaited_previous_kernel = true; }
inline void await_previous_kernel_and_hold_next() { await_previous_kernel(); }
inline void pause(int /*nanoseconds*/) {}
inline void hand_over() {}
inline int32_t load_handed_over(const int32_t* address) { return *address; }

struct alignas(16) WordPair {
  uint64_t first, second;
};
inline void store_coherently(WordPair* to, WordPair words) { *to = words; }
inline WordPair load_coherently(const WordPair* from) {
  emulator::check_poll(from);
  return *from;
}

inline void prefetch(const void* address, int bytes) { emulator::check_prefetch(address, bytes); }
inline void prefetch_line(const void* /*address*/) {}

using emulator::cluster_arrive;
using emulator::cluster_wait;
inline void cluster_arrive_relaxed() { cluster_arrive(); }
inline void cluster_arrive_sharing() { cluster_arrive(); }
inline uint4 load_from_block(const void* own, int rank) {
  return *static_cast<const uint4*>(emulator::in_block(own, rank));
}

template <class... Parameters>
const char* start_kernel(const Call& call, void (*kernel)(Parameters...), const Grid& grid,
                         const Parameters&... parameters) {
  return emulator::run_grid(call.hardware(), grid, [&] { kernel(parameters...); });
}

}  // namespace hotops::gpu
