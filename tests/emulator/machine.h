// A GPU on one CPU thread. Each of its threads is a fiber that runs until it must wait for another,
// in an order drawn afresh at every barrier: a race gives wrong values, and a hang gives a message.
#pragma once

#include <functional>

#include "core/kernel.h"

#pragma GCC visibility push(hidden)
namespace hotops::emulator {

struct Index {
  unsigned x;
};

// The running thread's view.
inline Index threadIdx, blockIdx, blockDim, gridDim;
inline int warpSize;
inline void* shared_base;
inline bool awaited_previous_kernel;

// A place in the source. Threads that meet must do so at the same one.
struct Site {
  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE())  // NOLINT: implicit
      : file(file), line(line) {}

  const char* file;
  int line;
};

struct Grid {
  unsigned blocks;
  int threads;
  int shared_bytes;
  int cluster;
  int leading_blocks;
};

void seed_order(unsigned seed);

// Returns why the card refused or what went wrong, or null.
const char* run_grid(const Hardware& card, const Grid& grid, const std::function<void()>& kernel);

void block_barrier(Site site);
void cluster_arrive();
void cluster_wait();
// The same place in the shared memory of the cluster's block `rank`, which must not have exited.
const void* in_block(const void* own, int rank);

// Gives `value`, and takes that of thread `source`, waiting for no other thread.
uint32_t exchange(uint32_t value, int source, int width, Site site);

// An sm80 instruction: runs once, on the operands of all the group's lanes.
using Instruction = void (*)(void* const* operands);
void together(Instruction instruction, void* operands, Site site);

// The 16 bytes at `to` are NaN from the start of a copy until its batch is awaited.
void start_copy(void* to, const void* bytes);
void commit_copies();
void await_copies(int pending);

void check_prefetch(const void* address, int bytes);
void check_poll(const void* address);
void check_shared_pack(const void* address);

bool offer_slot(const char* mutant, KernelSlots& kernel, GpuTier tier,
                KernelSlots::Function function);

template <class Problem, class LaunchPolicy>
bool offer(const char* mutant, Kernel<Problem, LaunchPolicy>& kernel, GpuTier tier,
           typename Kernel<Problem, LaunchPolicy>::GpuFunction function) {
  return offer_slot(mutant, kernel, tier, reinterpret_cast<KernelSlots::Function>(function));
}

}  // namespace hotops::emulator
#pragma GCC visibility pop
