// Picks the launches of the streaming product. The figures are for Qwen3.6's and Llama-3.1-8B's
// shapes on an H200, from whole decode steps.
#include "ops/matmul/slab_policies.h"

#include <algorithm>

namespace hotops {
namespace {

constexpr int kUsualGroups = 8;     // of a block, where an SM has several
constexpr int kMostGroups = 16;     // of a block that has its SM to itself
constexpr int kCrowdedGroups = 24;  // of an SM; more leave no room for the next kernel's blocks
constexpr int kLeastSteps = 2;

class Launches {
 public:
  Launches(const Hardware& hardware, const SlabWork& work) : hardware_(hardware), work_(work) {}

  bool takes(int tile) const { return kSlabTiles[tile].band_rows() <= work_.needs.row_alignment; }

  // Bands, times the tiles of tokens that each meets.
  int64_t units(int tile) const {
    const SlabTileShape& shape = kSlabTiles[tile];
    return work_.matrices * ceil_div(work_.weight_rows, shape.band_rows()) *
           ceil_div(work_.tokens, shape.tokens);
  }
  int64_t units_per_sm(int tile) const { return ceil_div(units(tile), hardware_.sms); }

  // Cuts x into as few panels as fit, and shares the depth among fewer groups if none do.
  void add(int tile, int64_t bands, int depth_groups, const char* why, int prefetch_kib = 0,
           int token_rows = 8) {
    const SlabTileShape& shape = kSlabTiles[tile];
    if (!takes(tile)) return;
    SlabPolicy policy;
    policy.tile = tile;
    policy.bands = static_cast<int>(
        round_up(lesser(greater(bands, 1), ceil_div(work_.weight_rows, shape.band_rows())),
                 work_.gated ? 2 : 1));
    policy.token_rows = shape.tokens > 8 ? shape.tokens : lesser(work_.most_tokens, token_rows);
    policy.prefetch_kib = prefetch_kib;
    const int64_t steps = ceil_div(work_.needs.depth, shape.step_columns());
    if (hardware_.batch_invariant) depth_groups = 1;
    for (; depth_groups > 0; depth_groups /= 2) {
      if (depth_groups > 1 && depth_groups * kLeastSteps > steps) continue;
      policy.depth_groups = depth_groups;
      // A norm needs the whole row.
      const int64_t most_panels = work_.normed ? 1 : ceil_div(steps, depth_groups * kLeastSteps);
      for (policy.panels = 1; policy.panels <= most_panels; policy.panels *= 2) {
        if (keep(completed(policy, work_.needs, work_.other_bytes, why))) return;
      }
    }
  }

  void add_lone_row(int64_t bands, int depth_groups) {
    const int64_t slabs = ceil_div(work_.weight_rows, kSlabRows);
    const int64_t even = round_up(lesser(greater(bands, 1), slabs), work_.gated ? 2 : 1);
    if (even * depth_groups * kGroupLanes > LoneRowTile::kMostThreads) return;
    SlabPolicy policy =
        lone_row_policy(work_.needs, static_cast<int>(even), depth_groups, 1, work_.other_bytes);
    // Blocks that start early go to whichever SMs have room, two at a time. Keeping a slab to each
    // SM gained 0.5 us in Qwen3.6's output projections, but two slabs lost as much in Llama's.
    const bool has_slab_per_sm =
        work_.matrices == 1 && slabs <= hardware_.sms && 2 * slabs > hardware_.sms;
    const int over_half =
        lesser(hardware_.shared_bytes_per_sm / 2, hardware_.shared_bytes_per_block);
    if (hardware_.dependent_launch && has_slab_per_sm)
      policy.shared_bytes = greater(policy.shared_bytes, over_half);
    keep(policy);
  }

  std::vector<SlabPolicy> finish() {
    if (!work_.normed) {
      keep(smallest_slab_policy(work_.needs, work_.gated ? 2 : 1, lesser(work_.most_tokens, 8),
                                work_.other_bytes));
    }
    return std::move(policies_);
  }

 private:
  bool keep(SlabPolicy policy) {
    policy.invariant = hardware_.batch_invariant && !policy.lone_row;
    const auto is_same = [&](const SlabPolicy& other) {
      return other.tile == policy.tile && other.bands == policy.bands &&
             other.shared_bytes == policy.shared_bytes && other.threads == policy.threads &&
             other.prefetch_kib == policy.prefetch_kib && other.lone_row == policy.lone_row;
    };
    if (!fits(policy, hardware_)) return false;
    if (std::none_of(policies_.begin(), policies_.end(), is_same)) policies_.push_back(policy);
    return true;
  }

  const Hardware& hardware_;
  const SlabWork& work_;
  std::vector<SlabPolicy> policies_;
};

int largest_power_of_two(int64_t most) {
  return static_cast<int>(next_power_of_two(greater(most, 1) + 1) / 2);
}

// As many groups as an SM holds share its slabs, in one block or in two equal ones. Experts take
// small blocks, as each has its own few slabs.
void add_for_lone_rows(Launches& launches, const Hardware& hardware, const SlabWork& work) {
  const int64_t even =
      ceil_div(work.matrices * ceil_div(work.weight_rows, kSlabRows), hardware.sms);
  const int groups = even <= 2 ? kMostGroups : LoneRowTile::kMostGroups;
  const int most_split = largest_power_of_two(work.needs.depth / LoneRowTile::kStepColumns / 2);
  const int split = lesser(largest_power_of_two(groups / even), most_split);
  const bool halves = !work.gated && (even % 2 == 0 || even > 4) && even * split > kMostGroups;
  if (work.matrices == 1 && even <= groups)
    launches.add_lone_row(halves ? ceil_div(even, 2) : even, split);
  // Where experts overflow a wave, shorter groups end the next sooner. For Qwen3.6's four tokens, a
  // layer gained 0.9 us with eight bits, and lost 2.4 with four.
  const bool overflows = work.matrices > 1 && even * split >= LoneRowTile::kMostGroups;
  if (overflows && work.needs.bits == 8 && split == 2 && 2 * split <= most_split)
    launches.add_lone_row(kUsualGroups / split, 2 * split);
  launches.add_lone_row(kUsualGroups / split, split);
  if (2 * split <= most_split) launches.add_lone_row(kUsualGroups / split, 2 * split);
  if (split > 1) launches.add_lone_row(2 * kUsualGroups / split, split / 2);
}

void add_for_one_token(Launches& launches, const Hardware& hardware, const SlabWork& work) {
  constexpr const char* kWhy = "enough groups to hide each other's waits, spread evenly";
  const int64_t even = launches.units_per_sm(kOneSlabTile);
  const int most_split = even == 1 || work.needs.depth >= 8192 ? 8 : 4;
  const int split = lesser(largest_power_of_two(kCrowdedGroups / even), most_split);
  const int64_t bands = even * split <= kMostGroups ? even : kUsualGroups / split;
  // Four bits are bound by decoding, and lost 1% with a prefetch. Eight gained 2%.
  const int prefetch = work.needs.bits == 8 && work.normed ? 3 * prefetch_kib(hardware) : 0;
  launches.add(kOneSlabTile, bands, split, kWhy, prefetch);
  launches.add(kOneSlabTile, bands, split, kWhy, 3 * prefetch_kib(hardware) - prefetch);
  launches.add(kOneSlabTile, 4 / split, split, kWhy);
  launches.add(kOneSlabTile, 4 / split, 2 * split, kWhy);
}

// Each block loads x for itself, so an SM gets one block where it can.
void add_for_many_tokens(Launches& launches, const SlabWork& work) {
  std::vector<std::pair<int64_t, int>> loads;
  for (int tile = kOneSlabTile; tile < kSlabTileCount; ++tile) {
    const SlabTileShape& shape = kSlabTiles[tile];
    // Decoding a segment takes as many instructions as multiplying it by 40 tokens.
    const int64_t load = launches.units_per_sm(tile) * shape.slabs * (40 + shape.tokens);
    if (launches.takes(tile) && shape.tokens / 2 < greater(work.tokens, 8))
      loads.emplace_back(load, tile);
  }
  std::sort(loads.begin(), loads.end());
  loads.resize(lesser(loads.size(), size_t{2}));
  for (const auto& [load, tile] : loads) {
    constexpr const char* kWhy = "the tile with which the busiest SM has least to do";
    const int64_t even = launches.units_per_sm(tile);
    const int64_t bands = even <= kMostGroups ? even : ceil_div(even, ceil_div(even, 12));
    const int split = lesser(largest_power_of_two(kMostGroups / bands), 8);
    launches.add(tile, bands, split, kWhy);
    launches.add(tile, ceil_div(bands, 2), split, kWhy);
  }
}

}  // namespace

bool can_stream(const Hardware& hardware, DType dtype, const SlabNeeds& needs) {
  return has_tensor_cores(hardware, dtype, needs.streamable);
}

std::vector<SlabPolicy> policies_for_tiles(const Hardware& hardware, const SlabWork& work) {
  Launches launches(hardware, work);
  if (work.lone_rows) add_for_lone_rows(launches, hardware, work);
  work.most_tokens == 1 ? add_for_one_token(launches, hardware, work)
                        : add_for_many_tokens(launches, work);
  return launches.finish();
}

std::vector<SlabPolicy> policies_for_experts(const Hardware& hardware, const SlabWork& work) {
  constexpr const char* kWhy = "each expert's weights stream through the tensor cores once";
  Launches launches(hardware, work);
  const int64_t slabs_per_sm = launches.units_per_sm(kOneSlabTile);
  if (work.lone_rows) add_for_lone_rows(launches, hardware, work);
  if (work.tokens > 8) launches.add(kManyTokensTile, 8, 1, kWhy);
  // Four rows of x leave room for more blocks, and most experts have no more tokens than that.
  const int rows = work.gated && work.tokens <= 2 ? 4 : 8;
  // Four slabs share a group's prologue. Over short rows that gained 23%, and over long ones 3%
  // with eight bits; with four bits it lost 5%. At about two tokens an expert, a split gained 4%.
  const bool prefers_four =
      slabs_per_sm >= 2 * kCrowdedGroups && (work.needs.depth <= 1024 || work.needs.bits == 8);
  if (prefers_four && work.needs.depth > 1024 && work.tokens > 2 && work.tokens <= 4)
    launches.add(kFourSlabTile, 2, 2, kWhy);
  const auto add_four = [&] { launches.add(kFourSlabTile, work.gated ? 8 : 4, 1, kWhy, 0, rows); };
  if (prefers_four) add_four();
  const int split = 2 * slabs_per_sm <= kCrowdedGroups ? 2 : 1;
  launches.add(kOneSlabTile, (rows == 4 ? 4 : 8) / split, split, kWhy, 0, rows);
  launches.add(kOneSlabTile, 8, 1, kWhy, 0, 12 - rows);
  add_four();
  return launches.finish();
}

}  // namespace hotops
