// All that portable kernels may ask of the machine, beyond threadIdx, blockIdx, blockDim and
// gridDim. The tests' emulator replaces this file and mma.h, and runs the same kernels on the CPU.
#pragma once

#include <cuda_runtime.h>

#include "core/call.h"
#include "hotops/error.h"

#define HOTOPS_DEVICE __device__ __forceinline__

namespace hotops::gpu {

HOTOPS_DEVICE void block_barrier() { __syncthreads(); }

// The block's policy.shared_bytes, uninitialised and aligned to 16.
template <class T>
HOTOPS_DEVICE T* shared_memory() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<T*>(memory);
}

// Exchanges of 32 bits within a group of kGroupLanes, all of whose lanes must take part.
// They order no memory.
template <class T>
HOTOPS_DEVICE T shuffle(T value, int from_lane) {
  static_assert(sizeof(T) == 4);
  return __shfl_sync(~0U, value, from_lane, kGroupLanes);
}
template <class T>
HOTOPS_DEVICE T shuffle_xor(T value, int mask) {
  static_assert(sizeof(T) == 4);
  return __shfl_xor_sync(~0U, value, mask, kGroupLanes);
}
HOTOPS_DEVICE uint32_t group_max(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0U, value);
#else
  for (int mask = kGroupLanes / 2; mask > 0; mask /= 2)
    value = greater(value, shuffle_xor(value, mask));
  return value;
#endif
}

// `sum` plus the products of four signed 16-bit values with four signed bytes. clang has the
// instructions only as inline PTX.
#ifdef __clang__
constexpr bool kHasByteProducts = false;
HOTOPS_DEVICE int add_byte_products(uint2 values, uint32_t bytes, int sum);
#else
constexpr bool kHasByteProducts = true;
HOTOPS_DEVICE int add_byte_products(uint2 values, uint32_t bytes, int sum) {
  sum = __dp2a_lo(static_cast<int>(values.x), static_cast<int>(bytes), sum);
  return __dp2a_hi(static_cast<int>(values.y), static_cast<int>(bytes), sum);
}
#endif

// On shared memory. Returns the old value.
HOTOPS_DEVICE int atomic_add(int* address, int value) { return atomicAdd(address, value); }

// For data that is read once, and so should not push anything out of the caches.
template <class Word>
HOTOPS_DEVICE Word load_once(const Word* address) {
  return __ldcs(address);
}

// Every kernel does this after its wait. It may do so sooner if `Call::lets_next_start_early`.
HOTOPS_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// The wait of a block that has something to hand over. The next kernel starts only once every block
// lets it, so it may take that before its own wait. The threads that wrote it call hand_over(), the
// block meets, and then it lets the next kernel start.
HOTOPS_DEVICE void await_previous_kernel_and_hold_next() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}
HOTOPS_DEVICE void hand_over() {
#if __CUDA_ARCH__ >= 900
  __threadfence();
#endif
}
HOTOPS_DEVICE int32_t load_handed_over(const int32_t* address) {
#if __CUDA_ARCH__ >= 900
  int32_t value;  // L1 may still hold what was there before.
  asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
#else
  return *address;
#endif
}

// Two words that the blocks of one kernel pass to each other. Each word arrives whole, and neither
// orders any other memory.
struct alignas(16) WordPair {
  uint64_t first, second;
};
HOTOPS_DEVICE void store_coherently(WordPair* to, WordPair words) {
#if __CUDA_ARCH__ >= 900
  asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};" ::"l"(to), "l"(words.first),
               "l"(words.second)
               : "memory");
#else
  *to = words;
#endif
}
HOTOPS_DEVICE WordPair load_coherently(const WordPair* from) {
#if __CUDA_ARCH__ >= 900
  WordPair words;
  asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];"
               : "=l"(words.first), "=l"(words.second)
               : "l"(from)
               : "memory");
  return words;
#else
  return *from;
#endif
}

// Where the card has dependent launch, a kernel starts while the one before it still runs.
// Every thread calls this before it writes global memory, and before it reads any, but for:
// - prefetches, and reads that only steer prefetches. Such a value may be stale, so it is checked
//   to be in range, and is read again after the wait.
// - reads of packed weights, which no kernel of ours writes.
// - reads of tensors that `Call::is_settled` vouches for.
// - reads of what was written two or more kernels ago, if the same op launched the kernel before,
//   and that one lets the next start only after its own wait. By then every earlier kernel has
//   ended.
// - load_handed_over().
// A kernel that the same op launched may also leave its wait to the end, if it learns from flags of
// all that the kernel before writes, and that one lets it start only after its own wait.
// It may be repeated.
HOTOPS_DEVICE void await_previous_kernel() {
  await_previous_kernel_and_hold_next();
  let_next_kernel_start();
}

// A hint to sleep, for anything up to twice as long.
HOTOPS_DEVICE void pause([[maybe_unused]] int nanoseconds) {
#if __CUDA_ARCH__ >= 900
  __nanosleep(nanoseconds);
#endif
}

// A hint to bring whole packs into L2. It cannot make a later load stale.
HOTOPS_DEVICE void prefetch([[maybe_unused]] const void* address, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes) : "memory");
#endif
}

HOTOPS_DEVICE void prefetch_line([[maybe_unused]] const void* address) {
#if __CUDA_ARCH__ >= 900
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// A barrier across the blocks of a cluster, in two halves. Only sm90 launches clusters.
HOTOPS_DEVICE void cluster_arrive() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive();
#endif
}
// This one orders no memory, and so does not wait for stores to global memory.
HOTOPS_DEVICE void cluster_arrive_relaxed() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive_relaxed();
#endif
}
// This one publishes only what the thread wrote to its block's shared memory.
HOTOPS_DEVICE void cluster_arrive_sharing() {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12080
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster_arrive_relaxed();
#else
  cluster_arrive();
#endif
}
HOTOPS_DEVICE void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_wait();
#endif
}

// The pack at the same place in the shared memory of the cluster's block `rank`.
HOTOPS_DEVICE uint4 load_from_block([[maybe_unused]] const void* own, [[maybe_unused]] int rank) {
  uint4 pack{};
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .b32 a; mapa.shared::cluster.u32 a, %4, %5;"
      " ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [a]; }"
      : "=r"(pack.x), "=r"(pack.y), "=r"(pack.z), "=r"(pack.w)
      : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(own))), "r"(rank)
      : "memory");
#endif
  return pack;
}

struct Grid {
  unsigned blocks;
  int threads;
  int shared_bytes;
  int cluster;
  int leading_blocks;  // A card starts the first blocks first anyway.
};

// Returns why the driver refused, or null.
template <class... Parameters>
const char* start_kernel(const Call& call, void (*kernel)(Parameters...), const Grid& grid,
                         const Parameters&... parameters) {
  constexpr int kSharedBytesUnasked = 48 * 1024;
  const auto* function = reinterpret_cast<const void*>(kernel);
  auto* stream = static_cast<cudaStream_t>(call.context().stream(call.device()));
  void* arguments[] = {const_cast<Parameters*>(&parameters)...};
  if (grid.shared_bytes > kSharedBytesUnasked) {
    cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                         call.hardware().shared_bytes_per_block);
  }
#if CUDART_VERSION >= 11080
  if (call.hardware().dependent_launch) {
    cudaLaunchAttribute attributes[2]{};
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
    const cudaLaunchConfig_t config{grid.blocks,
                                    static_cast<unsigned>(grid.threads),
                                    static_cast<size_t>(grid.shared_bytes),
                                    stream,
                                    attributes,
                                    grid.cluster > 1 ? 2U : 1U};
    cudaLaunchKernelExC(&config, function, arguments);
  } else
#endif
  {
    cudaLaunchKernel(function, grid.blocks, grid.threads, arguments, grid.shared_bytes, stream);
  }
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace hotops::gpu
