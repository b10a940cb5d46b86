// How data moves on the sm90 tier: barriers in shared memory, the copy engine (TMA), and the roles
// of warpgroups. Products are in hopper_mma.h, and tensor maps in hopper_tensor_map.h.
#pragma once

#include <cuda.h>
#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "gpu/mma.h"

namespace hotops::gpu {

constexpr int kWarpgroupThreads = 128;

// The block's policy.shared_bytes as one struct, aligned as swizzled tiles need.
template <class Storage>
HOTOPS_DEVICE Storage& shared_storage() {
  extern __shared__ __align__(1024) uint4 aligned_memory[];
  return *reinterpret_cast<Storage*>(aligned_memory);
}

// The shuffle tells the compiler that a whole warp agrees, so what follows from it stays uniform.
HOTOPS_DEVICE int warpgroup_index() {
  return shuffle(static_cast<int>(threadIdx.x) / kWarpgroupThreads, 0);
}

// True in one lane of a warp, all of which must ask.
HOTOPS_DEVICE bool elect_one() { return cute::elect_one_sync() != 0; }

// Each warpgroup calls one at the top of its branch. The kernel needs __launch_bounds__(threads,
// 1).
template <int Registers>
HOTOPS_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
HOTOPS_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// A barrier among some of a block's warps. Ids run from 1 to 15; `threads` counts both those that
// wait and those that only arrive.
HOTOPS_DEVICE void team_barrier(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
HOTOPS_DEVICE void team_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Lives in shared memory. A phase ends once all its arrivals and all its expected bytes have come.
class Barrier {
 public:
  // One thread calls this, then publish_barriers(), and the block or cluster meets.
  HOTOPS_DEVICE void init(int arrivals) { Native::init(&state_, arrivals); }

  HOTOPS_DEVICE void arrive() { cutlass::arch::ClusterBarrier::arrive(&state_); }
  HOTOPS_DEVICE void arrive_expecting(int bytes) { Native::arrive_and_expect_tx(&state_, bytes); }
  // At the same barrier of the cluster's block `rank`.
  HOTOPS_DEVICE void arrive_at(int rank) {
    cutlass::arch::ClusterBarrier::arrive(&state_, rank, true);
  }
  // Arrives once this thread's copy_async calls so far have landed.
  HOTOPS_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  HOTOPS_DEVICE bool has_ended(int parity) {
    return cutlass::arch::ClusterBarrier::test_wait(&state_, parity, true);
  }

  // Until the phase of this parity has ended. A new barrier lets parity 1 pass.
  HOTOPS_DEVICE void wait(int parity) {
    uint32_t ended = 0;
    do {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
          " selp.b32 %0, 1, 0, p; }"
          : "=r"(ended)
          : "r"(address()), "r"(parity)
          : "memory");
    } while (ended == 0);
  }

  HOTOPS_DEVICE uint64_t* native() { return &state_; }

 private:
  using Native = cutlass::arch::ClusterTransactionBarrier;

  HOTOPS_DEVICE uint32_t address() const { return shared_address(&state_); }

  uint64_t state_;
};

HOTOPS_DEVICE void publish_barriers() { cutlass::arch::fence_barrier_init(); }

// A place in a ring of stages. Consumers wait on full[stage] for `parity`, and producers on
// empty[stage] for `parity ^ 1`. A ring may use fewer stages than it has barriers for.
template <int Stages>
struct Ring {
  int stage = 0;
  int parity = 0;

  HOTOPS_DEVICE void advance(int stages = Stages) {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }
};

// Stores `value` at the same place in the shared memory of the cluster's block `rank`, and counts
// its bytes at that block's barrier.
HOTOPS_DEVICE void send_to_block(float* own, float value, Barrier& barrier, int rank) {
  asm volatile(
      "{ .reg .b32 a, b; mapa.shared::cluster.u32 a, %0, %3; mapa.shared::cluster.u32 b, %2, %3;"
      " st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [a], %1, [b]; }" ::"r"(
          shared_address(own)),
      "f"(value), "r"(shared_address(barrier.native())), "r"(rank)
      : "memory");
}

// Goes between ordinary writes to shared memory and their use by the copy engine or a product.
HOTOPS_DEVICE void publish_shared_writes() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Tiles have rows of 128 bytes and start at multiples of 1024. This is the offset in bytes of a
// row's 16-byte pack in the swizzle that the copy engine and the tensor cores share.
constexpr int kTileRowBytes = 128;
HOTOPS_DEVICE int swizzled_offset(int row, int pack) {
  return row * kTileRowBytes + (pack ^ (row & 7)) * kPackBytes;
}

// The inverse of load_matrices_transposed.
HOTOPS_DEVICE void store_matrices_transposed(void* row, const uint32_t (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(row)),
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

// Which lines L2 should give up first.
using Eviction = cute::TMA::CacheHintSm90;

// A map must be, or be part of, a `const __grid_constant__` parameter. One thread starts a copy,
// and names the box's corner innermost axis first.
HOTOPS_DEVICE void prefetch_map(const CUtensorMap& map) { cute::prefetch_tma_descriptor(&map); }

// What lies outside the tensor arrives as zeros, and counts toward the barrier's bytes.
template <Eviction Hint = Eviction::EVICT_NORMAL, class... Index>
HOTOPS_DEVICE void load_box(void* to, const CUtensorMap& map, Barrier& barrier, Index... corner) {
  cute::SM90_TMA_LOAD::copy(&map, barrier.native(), static_cast<uint64_t>(Hint), to,
                            static_cast<int32_t>(corner)...);
}

// Into L2.
template <class... Index>
HOTOPS_DEVICE void prefetch_box(const CUtensorMap& map, Index... corner) {
  cute::SM90_TMA_LOAD::PREFETCH::copy(&map, static_cast<int32_t>(corner)...);
}

// Dense bytes, in whole packs. Before they are overwritten, each thread that read them arrives
// itself: racecheck does not let one lane arrive for its warp.
HOTOPS_DEVICE void load_bytes(void* to, const void* from, int bytes, Barrier& barrier) {
  cute::SM90_BULK_COPY_G2S::copy(from, barrier.native(), to, bytes);
}

// The other way, after publish_shared_writes(). The same thread then calls await_stores_read(),
// after which the shared memory is free.
HOTOPS_DEVICE void store_bytes(void* to, const void* from, int bytes) {
  cute::SM90_BULK_COPY_S2G::copy(from, to, bytes);
}
// What lies outside the tensor is not written.
template <class... Index>
HOTOPS_DEVICE void store_box(const CUtensorMap& map, const void* from, Index... corner) {
  cute::SM90_TMA_STORE::copy(&map, from, static_cast<int32_t>(corner)...);
}
HOTOPS_DEVICE void await_stores_read() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// A flag in global memory, which passes data from one block's copy engine to another's.
HOTOPS_DEVICE void raise_flag_after_stores(int32_t* flag) {
  asm volatile(
      "cp.async.bulk.wait_group 0; fence.proxy.async.global; st.release.gpu.global.b32 [%0], 1;" ::
          "l"(flag)
      : "memory");
}
// The whole warp calls it, each lane with a flag or with null. Returns how many of the first lanes
// have raised flags.
HOTOPS_DEVICE int count_raised(const int32_t* flag) {
  int32_t value = 0;
  if (flag != nullptr)
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  const int count = __clz(__brev(__ballot_sync(~0U, value == 0)));
  warp_barrier();
  asm volatile("fence.proxy.async.global;" ::: "memory");
  return count;
}

// To the same place and barrier in each block of the cluster whose bit is set in `ranks`.
template <Eviction Hint = Eviction::EVICT_NORMAL, class... Index>
HOTOPS_DEVICE void multicast_box(void* to, const CUtensorMap& map, Barrier& barrier, uint16_t ranks,
                                 Index... corner) {
  cute::SM90_TMA_LOAD_MULTICAST::copy(&map, barrier.native(), ranks, static_cast<uint64_t>(Hint),
                                      to, static_cast<int32_t>(corner)...);
}

}  // namespace hotops::gpu
