// Small kernels that each make one mistake if asked to. Otherwise every thread returns 1.
#include <map>

#include "core/control.h"
#include "core/profiles.h"
#include "gpu/mma.h"
#include "gpu/reduce.h"

namespace hotops::gpu {
namespace {

using Specimen = int (*)(bool faulty);

int shuffle_as_barrier(bool faulty) {
  int* shared = shared_memory<int>();
  shared[thread_index()] = 1;
  faulty ? void(shuffle_xor(0, 1)) : block_barrier();
  return shared[thread_index() ^ 2];
}

int unwritten_shared_memory(bool faulty) {
  float* mine = shared_memory<float>() + thread_index();
  if (!faulty) *mine = 0;
  return *mine + 1 > 0;
}

int unawaited_copy(bool faulty) {
  static const int4 ones{1, 1, 1, 1};
  int4* mine = shared_memory<int4>() + thread_index();
  copy_async(mine, &ones, true);
  commit_copies();
  faulty ? await_copies<1>() : await_copies<0>();
  return mine->w;
}

int unawaited_cluster(bool faulty) {
  static unsigned arrived[2];
  if (thread_index() == 0) arrived[blockIdx.x % 2] = blockIdx.x;
  cluster_arrive();
  if (!faulty) cluster_wait();
  return arrived[1 - blockIdx.x % 2] == (blockIdx.x ^ 1);
}

int barrier_in_a_branch(bool faulty) {
  if (!faulty || lane_index() < 5) block_barrier();
  return 1;
}

int two_barriers(bool faulty) {
  if (faulty && group_index() == 0) {
    block_barrier();
  } else {
    block_barrier();
  }
  return 1;
}

int shuffle_in_a_branch(bool faulty) {
  return !faulty || lane_index() < 16 ? shuffle_xor(1, 16) : 1;
}

int shuffle_by_half_a_group(bool faulty) {
  return !faulty || lane_index() < 16 ? shuffle_xor(1, 1) : 1;
}

int misaligned_pack(bool faulty) {
  static int4 packs[2];
  *reinterpret_cast<int4*>(&packs[0].x + faulty) = {1, 1, 1, 1};
  return packs[0].y;
}

int past_shared_memory(bool faulty) {
  shared_memory<int4>()[thread_index() + faulty] = {};
  return 1;
}

const std::map<std::string, Specimen> kSpecimens = {
    {"shuffle as barrier", shuffle_as_barrier},
    {"unwritten shared memory", unwritten_shared_memory},
    {"unawaited copy", unawaited_copy},
    {"unawaited cluster", unawaited_cluster},
    {"barrier in a branch", barrier_in_a_branch},
    {"two barriers", two_barriers},
    {"shuffle in a branch", shuffle_in_a_branch},
    {"shuffle by half a group", shuffle_by_half_a_group},
    {"misaligned pack", misaligned_pack},
    {"past shared memory", past_shared_memory},
};

}  // namespace

// Answers with the number of threads that got a wrong value.
extern "C" const char* hotops_run_specimen(const char* name, int faulty, const char* profile,
                                           int threads, int shared_bytes, int cluster) {
  return answer([&] {
    const Specimen specimen = kSpecimens.at(name);
    int wrong = 0;
    const char* fault =
        emulator::run_grid(find_profile(profile), {8, threads, shared_bytes, cluster}, [&] {
          await_previous_kernel();
          const int value = specimen(faulty != 0);
          wrong += value != 1;
        });
    if (fault != nullptr) throw DeviceError(fault);
    return wrong;
  });
}

}  // namespace hotops::gpu
