#include "machine.h"

#include <mutex>
#include <numeric>
#include <random>
#include <utility>

#include "faults.h"
#include "fiber.h"

namespace hotops::emulator {
namespace {

constexpr int kWidestWarp = 64;
constexpr int kLargestCluster = 8;

// One shuffle or sm80 instruction of a set of lanes, which they reach at different times.
struct Meeting {
  unsigned turn;
  Site site;
  uint64_t present;
  int unfinished;
  uint64_t blocked;  // lanes that are a whole ring ahead
  uint64_t waiting_for[kWidestWarp];
  uint32_t values[kWidestWarp];
  void* operands[kGroupLanes];
};
using Ring = std::array<Meeting, 8>;

struct Copy {
  void* to;
  char bytes[kPackBytes];
  unsigned batch;
};

enum class State : uint8_t { in_shuffle, at_barrier, at_cluster_barrier, exited };

struct Block;

struct Thread {
  void* fiber;
  Block* block;
  unsigned index;
  unsigned turns[2];  // meetings so far, of the group and of a 64-lane warp
  unsigned cluster_arrivals;
  unsigned batches;
  State state;        // when it last stopped
  const void* where;  // likewise
  std::vector<Copy> copies;
  Fenced stack;
};

struct Block {
  unsigned index;
  std::vector<Thread> threads;
  std::vector<Ring> rings[2];
  SharedMemory shared;
  int live;
  int at_barrier;
  Site barrier;
};

std::mutex one_launch;
std::minstd_rand order;
const std::function<void()>* kernel;
GpuTier tier;
std::vector<Block> blocks;  // of the running cluster, and spare ones
int cluster_size;
unsigned cluster_phase;
int cluster_arrivals;
std::vector<Thread*> ready;
Thread* current;
void* launcher;
std::string fault;
const void* fault_instruction;

#define CALLER (static_cast<const char*>(__builtin_return_address(0)) - 1)

// Abandons the launch.
template <class... Parts>
__attribute__((cold, noinline)) void fail(const void* instruction, const Parts&... what) {
  fault = text("thread ", current->index, " of block ", blockIdx.x, " ", what...);
  fault_instruction = instruction;
  switch_fiber(&current->fiber, launcher);
}

void on_fault(int signal, const void* address, const void* instruction) {
  if (signal == SIGILL) fail(instruction, "made a misaligned access");
  if (signal == SIGFPE) fail(instruction, "divided an integer by zero");
  const auto offset = static_cast<const char*>(address) - static_cast<const char*>(shared_base);
  if (std::abs(offset) < static_cast<int64_t>(2 * Fenced::kBytes)) {
    fail(instruction, "overran shared memory, to byte ", offset);
  }
  fail(instruction, "touched the unmapped address ", address);
}

// The last thread to become ready goes first, so that some threads get far ahead of others.
void run_next(void** from) {
  if (ready.empty()) return switch_fiber(from, launcher);
  Thread* next = ready.back();
  ready.pop_back();
  if (&next->fiber == from) return;
  current = next;
  threadIdx.x = next->index;
  blockIdx.x = next->block->index;
  shared_base = next->block->shared.begin();
  switch_fiber(from, next->fiber);
}

void stop(State state, const void* where) {
  current->state = state;
  current->where = where;
  run_next(&current->fiber);
}

void wake(Thread* first, uint64_t lanes) {
  for (; lanes != 0; lanes &= lanes - 1) ready.push_back(first + __builtin_ctzll(lanes));
}

// Readies the block's threads that are in `state`: warps in any order, and their lanes too.
void release(Block& block, State state) {
  std::array<unsigned, 1024 / kGroupLanes> warps{};
  const unsigned count = blockDim.x / warpSize;
  std::iota(warps.begin(), warps.begin() + count, 0);
  std::shuffle(warps.begin(), warps.begin() + count, order);
  for (unsigned i = 0; i < count; ++i) {
    const unsigned start = order() >> 8;
    const unsigned step = order() >> 8 | 1;
    for (int lane = 0; lane < warpSize; ++lane) {
      Thread& thread =
          block.threads[warps[i] * warpSize + ((start + lane * step) & (warpSize - 1))];
      if (thread.state != state) continue;
      thread.state = State::in_shuffle;
      ready.push_back(&thread);
    }
  }
}

// A thread of a group whose lanes have not all taken the same path, or null.
const Thread* straggler(const Block& block) {
  for (unsigned i = 0; i < blockDim.x; ++i) {
    const Thread& thread = block.threads[i];
    const Thread& leader = block.threads[i & -kGroupLanes];
    if (thread.state != leader.state || thread.turns[0] != leader.turns[0]) return &thread;
  }
  return nullptr;
}

void open_barrier_if_full(Block& block, const void* where) {
  if (block.at_barrier < block.live) return;
  if (const Thread* thread = straggler(block)) {
    fail(where, "found that a divergent barrier or shuffle split the group of thread ",
         thread->index);
  }
  block.at_barrier = 0;
  if (block.live > 0) release(block, State::at_barrier);
}

void open_cluster_barrier_if_full() {
  int live = 0;
  for (int i = 0; i < cluster_size; ++i) live += blocks[i].live;
  if (cluster_arrivals == 0 || cluster_arrivals < live) return;
  cluster_arrivals = 0;
  ++cluster_phase;
  const unsigned first = order();
  for (int i = 0; i < cluster_size; ++i) {
    release(blocks[(first + i) % cluster_size], State::at_cluster_barrier);
  }
}

void thread_main() {
  (*kernel)();
  Block& block = *current->block;
  current->state = State::exited;
  --block.live;
  if (current->cluster_arrivals > cluster_phase) --cluster_arrivals;
  open_barrier_if_full(block, nullptr);
  open_cluster_barrier_if_full();
  run_next(&current->fiber);
}

void reset(Block& block, unsigned index, const Grid& grid) {
  block.index = index;
  block.live = grid.threads;
  block.at_barrier = 0;
  block.shared.reset(grid.shared_bytes);
  block.threads.resize(greater(block.threads.size(), blockDim.x));
  for (auto& rings : block.rings) {
    rings.resize(greater(rings.size(), blockDim.x / kGroupLanes));
    for (unsigned i = 0; i < blockDim.x / kGroupLanes; ++i) {
      unsigned turn = 0;
      for (Meeting& meeting : rings[i]) meeting.turn = turn++;
    }
  }
  for (unsigned i = 0; i < blockDim.x; ++i) {
    Thread& thread = block.threads[i];
    // Stacks that all ended at a page's edge would share a few cache sets.
    thread.fiber = new_fiber(thread.stack.end() - i % 61 * 64, thread_main);
    thread.block = &block;
    thread.index = i;
    thread.turns[0] = thread.turns[1] = thread.cluster_arrivals = thread.batches = 0;
    thread.state = State::at_barrier;
    thread.copies.clear();
  }
  release(block, State::at_barrier);
}

// Says what is wrong with a block once no thread can run.
void examine(const Block& block) {
  const auto end = block.threads.begin() + blockDim.x;
  for (const State state : {State::in_shuffle, State::at_cluster_barrier, State::at_barrier}) {
    const auto stuck = std::find_if(block.threads.begin(), end,
                                    [&](const Thread& thread) { return thread.state == state; });
    if (stuck == end) continue;
    fault =
        text("thread ", stuck->index, " of block ", block.index, " waits for ever in a divergent ",
             state == State::in_shuffle ? "shuffle" : "barrier");
    fault_instruction = stuck->where;
    return;
  }
  if (!block.shared.margins_intact()) fault = text("block ", block.index, " overran shared memory");
}

void run_cluster(unsigned first_block, const Grid& grid) {
  cluster_phase = cluster_arrivals = 0;
  const unsigned start = order();
  for (int i = 0; i < cluster_size; ++i) {
    reset(blocks[i], first_block + (start + i) % cluster_size, grid);
  }
  run_next(&launcher);
  for (int i = 0; i < cluster_size && fault.empty(); ++i) examine(blocks[i]);
}

// Clears what abandoned threads leave behind.
void clean_up() {
  ready.clear();
  for (Block& block : blocks) {
    for (auto& rings : block.rings) rings.clear();
    for (Thread& thread : block.threads)
      set_addressable(thread.stack.begin(), Fenced::kBytes, true);
  }
}

const char* refusal(const Hardware& card, const Grid& grid) {
  const int warp = card.tier == GpuTier::portable ? kWidestWarp : kGroupLanes;
  if (grid.threads <= 0 || grid.threads % warp != 0) return "portable blocks are multiples of 64";
  if (grid.threads > card.threads_per_block) return "too many threads for this card";
  if (grid.shared_bytes > card.shared_bytes_per_block)
    return "too much shared memory for this card";
  if (grid.cluster > (card.tier == GpuTier::sm90 ? kLargestCluster : 1)) {
    return "too large a cluster for this card";
  }
  return grid.blocks % grid.cluster != 0 ? "the grid is not made of whole clusters" : nullptr;
}

// The current thread's part in its next meeting of `size` lanes.
class Attendance {
 public:
  Attendance(int size, Site site, const void* where)
      : lane(current->index & (size - 1)),
        first(current - lane),
        meeting(
            current->block->rings[size / kWidestWarp][first->index / kGroupLanes]
                                 [current->turns[size / kWidestWarp] % std::tuple_size_v<Ring>]) {
    if (meeting.turn != current->turns[size / kWidestWarp]++) {
      meeting.blocked |= uint64_t{1} << lane;
      stop(State::in_shuffle, where);
    }
    if (meeting.present == 0) {
      meeting.site = site;
      meeting.unfinished = size;
    } else if (meeting.site.line != site.line) {
      fail(where, "is in a divergent shuffle: others of its group are at ", meeting.site.file, ":",
           meeting.site.line);
    }
    meeting.present |= uint64_t{1} << lane;
  }

  ~Attendance() {
    if (--meeting.unfinished > 0) return;
    meeting.present = 0;
    meeting.turn += std::tuple_size_v<Ring>;
    wake(first, std::exchange(meeting.blocked, 0));
  }

  const unsigned lane;
  Thread* const first;
  Meeting& meeting;
};

void require_tier(GpuTier needed, const void* where) {
  if (tier < needed) fail(where, "used an ", name_of(needed), " instruction on a card without it");
}

}  // namespace

void seed_order(unsigned seed) { order.seed(std::mt19937(seed)()); }

const char* run_grid(const Hardware& card, const Grid& grid, const std::function<void()>& body) {
  if (const char* reason = refusal(card, grid)) return reason;
  const std::lock_guard lock(one_launch);
  kernel = &body;
  tier = card.tier;
  warpSize = card.lanes;
  blockDim.x = grid.threads;
  gridDim.x = grid.blocks;
  cluster_size = grid.cluster;
  blocks.resize(greater(blocks.size(), static_cast<size_t>(grid.cluster)));
  awaited_previous_kernel = false;
  fault.clear();
  fault_instruction = nullptr;

  std::vector<unsigned> clusters(grid.blocks / grid.cluster);
  std::iota(clusters.begin(), clusters.end(), 0);
  const auto followers = clusters.begin() + grid.leading_blocks / grid.cluster;
  std::shuffle(clusters.begin(), followers, order);
  std::shuffle(followers, clusters.end(), order);
  {
    const FaultCatcher catcher(on_fault);
    for (size_t i = 0; i < clusters.size() && fault.empty(); ++i) {
      run_cluster(clusters[i] * grid.cluster, grid);
    }
  }
  if (fault.empty() && !awaited_previous_kernel) fault = "no thread awaited the previous kernel";
  if (fault.empty()) return nullptr;
  clean_up();
  thread_local std::string report;
  report = fault + source_lines(fault_instruction);
  return report.c_str();
}

void block_barrier(Site site) {
  Block& block = *current->block;
  if (block.at_barrier++ == 0) block.barrier = site;
  if (block.barrier.line != site.line) {
    fail(CALLER, "is at a divergent barrier: others are at ", block.barrier.file, ":",
         block.barrier.line);
  }
  current->state = State::at_barrier;
  current->where = CALLER;
  open_barrier_if_full(block, CALLER);
  run_next(&current->fiber);
}

void cluster_arrive() {
  if (tier < GpuTier::sm90) return;
  if (current->cluster_arrivals++ > cluster_phase) fail(CALLER, "arrived twice without waiting");
  ++cluster_arrivals;
  open_cluster_barrier_if_full();
}

void cluster_wait() {
  if (current->cluster_arrivals > cluster_phase) stop(State::at_cluster_barrier, CALLER);
}

const void* in_block(const void* own, int rank) {
  current->where = CALLER;
  check_shared_pack(own);
  const auto block =
      std::find_if(blocks.begin(), blocks.begin() + cluster_size, [&](const Block& x) {
        return static_cast<int>(x.index % cluster_size) == rank && x.live > 0;
      });
  if (block == blocks.begin() + cluster_size) fail(CALLER, "read from a block that is not there");
  const auto offset = static_cast<const char*>(own) - static_cast<const char*>(shared_base);
  return block->shared.begin() + offset;
}

uint32_t exchange(uint32_t value, int source, int width, Site site) {
  const int size = greater(width, kGroupLanes);
  const Attendance me(size, site, CALLER);
  const int from = source & (size - 1);
  me.meeting.values[me.lane] = value;
  wake(me.first, std::exchange(me.meeting.waiting_for[me.lane], 0));
  if ((me.meeting.present >> from & 1) == 0) {
    me.meeting.waiting_for[from] |= uint64_t{1} << me.lane;
    stop(State::in_shuffle, CALLER);
  }
  return me.meeting.values[from];
}

void together(Instruction instruction, void* operands, Site site) {
  constexpr uint64_t kAll = UINT32_MAX;
  require_tier(GpuTier::sm80, CALLER);
  const Attendance me(kGroupLanes, site, CALLER);
  me.meeting.operands[me.lane] = operands;
  if (me.meeting.present != kAll) return stop(State::in_shuffle, CALLER);
  current->where = CALLER;
  instruction(me.meeting.operands);
  wake(me.first, kAll ^ uint64_t{1} << me.lane);
}

void start_copy(void* to, const void* bytes) {
  require_tier(GpuTier::sm80, CALLER);
  current->where = CALLER;
  check_shared_pack(to);
  Copy& copy = current->copies.emplace_back(Copy{to, {}, current->batches});
  memcpy(copy.bytes, bytes, kPackBytes);
  poison(to, kPackBytes);
}

void commit_copies() { ++current->batches; }

void await_copies(int pending) {
  std::vector<Copy>& copies = current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->batch + pending < current->batches; ++copy) {
    memcpy(copy->to, copy->bytes, kPackBytes);
  }
  copies.erase(copies.begin(), copy);
}

void check_prefetch(const void* address, int bytes) {
  if (tier == GpuTier::sm90 && (reinterpret_cast<uintptr_t>(address) | bytes) % kPackBytes != 0) {
    fail(CALLER, "made a misaligned prefetch");
  }
}

// Nothing else runs while a thread polls.
void check_poll(const void* address) {
  static const void* last;
  static int repeats;
  repeats = std::exchange(last, address) == address ? repeats + 1 : 0;
  if (repeats == 1 << 20) fail(CALLER, "waits for a block that is not among the leading ones");
}

void check_shared_pack(const void* address) {
  const auto offset = static_cast<const char*>(address) - static_cast<const char*>(shared_base);
  if (!current->block->shared.holds(address, kPackBytes)) {
    fail(current->where, "overran shared memory, to byte ", offset);
  }
  if (offset % kPackBytes != 0) fail(current->where, "made a misaligned access");
}

}  // namespace hotops::emulator
