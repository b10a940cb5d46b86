// Both products of a decode batch with FP8 experts, on Hopper.
//
// The blocks are persistent. Each lists the jobs, which are an expert and up to eight of its
// tokens, and takes an even share of their pairs of slabs. A team of lane groups shares the depth
// of a pair. Each group has the copy engine bring its own two pieces, and keeps their x in
// registers.
#include "gpu/divisor.h"
#include "gpu/hopper.h"
#include "gpu/launch.h"
#include "ops/matmul/fragments.h"
#include "ops/moe/few_tokens.h"

namespace hotops::gpu {
namespace {

using Problem = PackedExpertsProblem<PackedExpertsShape>;
using Tile = Fp8ExpertsTile;

struct Plan {
  Divisor topk;
  Divisor pairs;  // of slabs, in a job
  Divisor team;   // the groups that share a pair's depth
  int teams;
  int pieces;  // of a pair
  int most_jobs;
  // From a pair to the next, and from its first slab to its second.
  int pair_bytes, half_bytes;
};

struct Slot {
  char codes[2][kSlabRows * Tile::kColumns];
  char scales[2][Tile::kScaleBytes];
};

// A lane group's list of its job's choices.
using Members = uint16_t[Tile::kTokens];

struct alignas(kLineBytes) GroupMemory {
  Slot slots[Tile::kPieces];
  float4 sums[2][kGroupLanes];
  Barrier full[Tile::kPieces];
  Members members;
};
static_assert(sizeof(GroupMemory) == Tile::kGroupBytes);

// In shared memory, after all else. The shared expert follows the others, and its choices do too.
// Blocks share jobs, so all must find the same ones.
class Jobs {
 public:
  struct Job {
    uint16_t expert;
    uint16_t skipped;  // of the expert's choices, which earlier jobs have
  };

  HOTOPS_DEVICE Jobs(const Problem& p, const Plan& plan, void* memory)
      : choices_(static_cast<int>(p.tokens) * p.slots()),
        end_(static_cast<int*>(memory)),
        counts_(end_ + 1),
        jobs_(reinterpret_cast<Job*>(counts_ + p.experts + 1)),
        experts_(reinterpret_cast<int16_t*>(jobs_ + plan.most_jobs)) {}

  // The whole block calls it. The ids may be read after `await`.
  template <class Await>
  HOTOPS_DEVICE void list(const Problem& p, const Plan& plan, Await await) const {
    for (int expert = thread_index(); expert <= p.experts; expert += thread_count())
      counts_[expert] = 0;
    block_barrier();
    await();
#pragma unroll 2
    for (int choice = thread_index(); choice < choices_; choice += thread_count()) {
      const auto [token, k] = plan.topk.split(choice);
      const int expert = token < p.tokens ? p.expert_of(token, k) : p.experts;
      experts_[choice] = static_cast<int16_t>(expert);
      if (expert >= 0) atomic_add(counts_ + expert, 1);
    }
    block_barrier();
    if (group_index() == 0) number_jobs(p.experts + 1);
    block_barrier();
  }

  HOTOPS_DEVICE int count() const { return *end_; }
  HOTOPS_DEVICE int expert(int job) const { return jobs_[job].expert; }

  // A whole group calls it. Returns how many there are.
  HOTOPS_DEVICE int find_members(int job, Members& members) const {
    const Job own = jobs_[job];
    int seen = -own.skipped;
    warp_barrier();
#pragma unroll 4
    for (int first = 0; first < choices_; first += kGroupLanes) {
      const int choice = first + lane_index();
      const bool matches = choice < choices_ && experts_[choice] == own.expert;
      const uint32_t all = __ballot_sync(~0U, matches);
      const int place = seen + __popc(all & ((1U << lane_index()) - 1));
      if (matches && place >= 0 && place < Tile::kTokens) members[place] = choice;
      seen += __popc(all);
    }
    warp_barrier();
    return lesser(seen, Tile::kTokens);
  }

 private:
  // A lane takes a run of experts.
  HOTOPS_DEVICE void number_jobs(int experts) const {
    const int run = ceil_div(experts, kGroupLanes) | 1;  // odd, for the banks
    const int first = lane_index() * run, end = lesser(first + run, experts);
    int own = 0;
#pragma unroll 4
    for (int expert = first; expert < end; ++expert)
      own += ceil_div(counts_[expert], Tile::kTokens);
    int job = running_sum(own) - own;
#pragma unroll 1
    for (int expert = first; expert < end; ++expert) {
      const int count = counts_[expert];
#pragma unroll 1
      for (int skipped = 0; skipped < count; skipped += Tile::kTokens)
        jobs_[job++] = {static_cast<uint16_t>(expert), static_cast<uint16_t>(skipped)};
    }
    if (lane_index() == kGroupLanes - 1) *end_ = job;
  }

  int choices_;
  int *end_, *counts_;
  Job* jobs_;
  int16_t* experts_;  // of each choice
};

// For each slab, an mma's C: rows 2 * own_row_pair() and the next, by members.
using Sums = float[2][4];

// For each slab of a piece, and each half of its columns.
template <class T, class Stored>
HOTOPS_DEVICE void load_factors(Factor (&factors)[2][2], const Slot& slot, int group_shift) {
  const float made_up = two_to_the(shortfall<T>(Encoding::e4m3) - sum_shortfall<T>(Encoding::e4m3));
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int group = i % 2 * Tile::kLeastGroup >> group_shift;
    const Stored* two = reinterpret_cast<const Stored*>(slot.scales[i / 2]) + group * kSlabRows +
                        2 * own_row_pair();
    factors[i / 2][i % 2] = {
        round_to_word<T>(to_float(two[0]) * made_up, to_float(two[1]) * made_up)};
  }
}

// A piece's B fragments, by segment.
using Inputs = uint32_t[Tile::kColumns / kSegmentColumns][4];

template <class T>
HOTOPS_DEVICE void multiply_piece(Sums& sums, const Slot& slot, const LoneRowFormat& format,
                                  const Inputs& inputs) {
  Factor factors[2][2];
  const DType dtype = format.scale_dtype;
  dtype == DType::bfloat16  ? load_factors<T, BFloat16>(factors, slot, format.group_shift)
  : dtype == DType::float16 ? load_factors<T, Float16>(factors, slot, format.group_shift)
                            : load_factors<T, float>(factors, slot, format.group_shift);
#pragma unroll
  for (int segment = 0; segment < Tile::kColumns / kSegmentColumns; ++segment) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* lines =
          slot.codes[half] + segment * kSlabRows * kSegmentColumns + own_row_pair() * 8;
      uint32_t w[2][4];
      decode_segment<T, Encoding::e4m3>(
          w,
          [&](int line) { return *reinterpret_cast<const uint2*>(lines + line * kSlabLineBytes); },
          [&](int /*column*/) {
            return factors[half][segment * kSegmentColumns / Tile::kLeastGroup];
          });
      mma<T>(sums[half], w[0], inputs[segment][0], inputs[segment][1]);
      mma<T>(sums[half], w[1], inputs[segment][2], inputs[segment][3]);
    }
  }
}

// Over a team of `groups`. Returns whether this is its first, which gets the total.
HOTOPS_DEVICE bool add_up(Sums& sums, GroupMemory* own, Divisor::Parts place, int groups) {
  const auto meet = [&] { team_barrier(1 + place.quotient, groups * kGroupLanes); };
#pragma unroll
  for (int half = 0; half < 2; ++half)
    own->sums[half][lane_index()] = {sums[half][0], sums[half][1], sums[half][2], sums[half][3]};
  meet();
#pragma unroll 1
  for (int other = 1; other < groups && place.remainder == 0; ++other) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 part = own[other].sums[half][lane_index()];
      sums[half][0] += part.x, sums[half][1] += part.y, sums[half][2] += part.z,
          sums[half][3] += part.w;
    }
  }
  meet();
  return place.remainder == 0;
}

template <class T>
HOTOPS_DEVICE void store_pair(const Problem& p, const Sums& sums, int expert, int pair, int member,
                              int choice) {
  const float unit = two_to_the(sum_shortfall<T>(Encoding::e4m3));
  const auto sum = [&](int half, int row) { return sums[half][2 * row + member] * unit; };
  const ExpertEpilogue& epilogue = p.epilogue;
  const auto gated = [&](int column, float gate, float up) {
    return epilogue.is_plain ? silu(gate) * up
                             : epilogue.gated<T>(expert, column, p.width, gate, up);
  };
  T* const out = (p.is_up ? p.hidden_rows : p.y).at<T>(choice);
  const auto store_two = [&](int column, float first, float second) {
    *reinterpret_cast<uint32_t*>(out + column) = round_to_word<T>(first, second);
  };
  if (p.is_up && !epilogue.interleaved) {
    const int column = pair * kSlabRows + 2 * own_row_pair();
    return store_two(column, gated(column, sum(0, 0), sum(1, 0)),
                     gated(column + 1, sum(0, 1), sum(1, 1)));
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = (2 * pair + half) * kSlabRows + 2 * own_row_pair();
    if (p.is_up) {
      out[row / 2] = from_float<T>(gated(row / 2, sum(half, 0), sum(half, 1)));
    } else {
      store_two(row, sum(half, 0) + epilogue.bias_of<T>(expert, row),
                sum(half, 1) + epilogue.bias_of<T>(expert, row + 1));
    }
  }
}

// Four lanes each copy the codes or the scales of one slab.
HOTOPS_DEVICE void fetch_piece(const Problem& p, const Plan& plan, int expert, int pair, int piece,
                               Slot& slot, Barrier& full) {
  if (lane_index() >= 4) return;
  const LoneRowFormat& format = p.needs.lone_row_format;
  const int half = lane_index() % 2;
  const bool is_apart = expert == p.experts && p.is_up;  // The shared expert has two matrices.
  const char* slab =
      expert < p.experts ? p.routed_view.slab(expert, 0) : p.shared_views[is_apart ? half : 0].data;
  slab += int64_t{pair} * plan.pair_bytes + (is_apart ? 0 : half * plan.half_bytes);
  constexpr int kCodeBytes = sizeof(slot.codes[0]);
  const int group_bytes = kSlabRows * format.scale_bytes;
  const int scale_bytes = greater(Tile::kColumns >> format.group_shift, 1) * group_bytes;
  if (lane_index() == 0) full.arrive_expecting(2 * (kCodeBytes + scale_bytes));
  const bool takes_codes = lane_index() < 2;
  const int offset = takes_codes ? format.codes + piece * kCodeBytes
                                 : (piece * Tile::kColumns >> format.group_shift) * group_bytes;
  load_bytes(takes_codes ? slot.codes[half] : slot.scales[half], slab + offset,
             takes_codes ? kCodeBytes : scale_bytes, full);
}

template <class T>
HOTOPS_DEVICE const T* input_row(const Problem& p, const Plan& plan, int choice) {
  const auto routed = static_cast<int>(p.tokens) * p.topk;
  if (!p.is_up) return p.hidden_rows.at<T>(choice);
  return p.x.at<T>(choice < routed ? plan.topk.split(choice).quotient : choice - routed);
}

template <class T>
__global__ void __launch_bounds__(Tile::kMostGroups* kGroupLanes, 1)
    multiply_jobs(const __grid_constant__ Problem p, const __grid_constant__ Plan plan) {
  const int group = shuffle(group_index(), 0);
  auto* const all_groups = &shared_storage<GroupMemory>();
  GroupMemory& own = all_groups[group];
  if (lane_index() < Tile::kPieces) own.full[lane_index()].init(1);
  publish_shared_writes();
  const Jobs jobs(p, plan, all_groups + group_count());
  // The down kernel starts only once the up kernel is past its own wait, so its ids are final.
  jobs.list(p, plan, [&] {
    if (p.is_up) await_previous_kernel();
  });

  // A unit is a pair of slabs of a job.
  const auto share = [&](unsigned block) {
    return static_cast<int>(uint64_t{block} * jobs.count() * plan.pairs.value() / gridDim.x);
  };
  const Divisor::Parts place = plan.team.split(group);
  const int first = share(blockIdx.x) + place.quotient, end = share(blockIdx.x + 1);
  const int first_piece = place.remainder * Tile::kPieces;
  const auto fetch = [&](int unit, int i) {
    if (unit >= end || first_piece + i >= plan.pieces) return;
    const auto [job, pair] = plan.pairs.split(unit);
    fetch_piece(p, plan, jobs.expert(job), pair, first_piece + i, own.slots[i], own.full[i]);
  };
#pragma unroll 1
  for (int i = 0; i < Tile::kPieces; ++i) fetch(first, i);
  await_previous_kernel();

  Inputs inputs[Tile::kPieces];
  int held_job = -1, size = 0;
#pragma unroll 1
  for (int unit = first, parity = 0; unit < end; unit += plan.teams, parity ^= 1) {
    const auto [job, pair] = plan.pairs.split(unit);
    if (job != held_job) {
      held_job = job;
      size = jobs.find_members(job, own.members);
      // The columns of absent members repeat the last.
      const T* x = input_row<T>(p, plan, own.members[lesser(lane_index() / 4, size - 1)]) +
                   lane_index() % 4 * 2;
#pragma unroll
      for (int i = 0; i < Tile::kPieces; ++i) {
        const auto* words = reinterpret_cast<const uint32_t*>(
            x + lesser(first_piece + i, plan.pieces - 1) * Tile::kColumns);
#pragma unroll
        for (int j = 0; j < Tile::kColumns / 8; ++j) inputs[i][j / 4][j % 4] = words[4 * j];
      }
    }
    Sums sums = {};
#pragma unroll
    for (int i = 0; i < Tile::kPieces; ++i) {
      if (i > 0 && first_piece + i >= plan.pieces) break;
      own.full[i].wait(parity);
      multiply_piece<T>(sums, own.slots[i], p.needs.lone_row_format, inputs[i]);
      warp_barrier();
      fetch(unit + plan.teams, i);
    }
    if (plan.team.value() > 1 && !add_up(sums, &own, place, plan.team.value())) continue;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int member = lane_index() % 4 * 2 + i;
      if (member < size) store_pair<T>(p, sums, jobs.expert(job), pair, i, own.members[member]);
    }
  }
}

void run(Call& call, const Problem& p, const SlabPolicy& policy) {
  const bool halves_follow = !p.is_up || p.epilogue.interleaved;
  const auto slab_bytes = static_cast<int>(p.routed_view.slab_bytes);
  const int64_t pairs = (p.is_up ? 2 * p.width : p.hidden) / (2 * kSlabRows);
  const Plan plan{Divisor(p.topk),
                  Divisor(pairs),
                  Divisor(policy.depth_groups),
                  policy.bands,
                  static_cast<int>(p.needs.depth / Tile::kColumns),
                  p.most_jobs(),
                  halves_follow ? 2 * slab_bytes : slab_bytes,
                  halves_follow ? slab_bytes : static_cast<int>(pairs) * slab_bytes};
  with_half_type(p.dtype, [&](auto element) {
    launch(call, multiply_jobs<decltype(element)>, call.hardware().sms, policy, p, plan);
  });
}

HOTOPS_PROVIDE(packed_up_kernel, GpuTier::sm90, run);
HOTOPS_PROVIDE(packed_down_kernel, GpuTier::sm90, run);

}  // namespace
}  // namespace hotops::gpu
