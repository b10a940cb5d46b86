#include "ops/moe/few_tokens_policy.h"

#include <algorithm>

namespace hotops {
namespace {

std::vector<ProductPolicy> by_expert(const Hardware& hardware, const ExpertsShape& shape,
                                     int64_t depth) {
  const int64_t choices = shape.tokens * shape.topk;
  const int tokens = choices <= 3 * shape.experts ? 8 : choices <= 10 * shape.experts ? 16 : 32;
  std::vector<ProductPolicy> policies;
  for (int i = 0; i < kExpertTileCount; ++i) {
    // Long rows get the wider tile, and short ones the taller.
    const int tile = depth > 1024 ? i : kExpertTileCount - 1 - i;
    if (kStreamTiles[tile].tokens != tokens) continue;
    if (tile == kUnsplitEightTile && !hardware.batch_invariant) continue;
    // On an H200, a lone token's short rows gained 0.7 us from loading less before the wait.
    const bool is_lone_and_short = shape.tokens == 1 && depth <= 512;
    // And four tokens' long rows gained 0.6 us from four blocks an SM, but lost 1.1 with five.
    const bool are_few_and_long = shape.tokens <= 4 && depth > 1024 && !hardware.batch_invariant;
    const int usual = is_lone_and_short || are_few_and_long ? 2 : 3;
    for (const int stages : {usual, 4, 5 - usual}) {
      policies.push_back(stream_policy(
          tile, stages, depth, "each expert's weights stream through the tensor cores once"));
      policies.back().prefetch_kib = 8 * prefetch_kib(hardware);  // of the shared expert's w13
      policies.back().invariant = kStreamTiles[tile].depth_groups == 1;
      policies.back().shared_bytes += shape.tokens == 1 ? shape.other_bytes() : shape.list_bytes();
      if (are_few_and_long) {
        policies.back().shared_bytes =
            greater(policies.back().shared_bytes, hardware.shared_bytes_per_sm / 5);
      }
    }
  }
  return policies;
}

// Where no dependent launch fills a last, partial wave, it costs as much as a whole one. A block's
// routing takes about as long as one pair of rows.
int pairs_for_whole_waves(const TokenUpShape& shape, int64_t wave, int groups) {
  std::pair<int64_t, int> best{INT64_MAX, 1};
  for (int pairs = 1; pairs <= 16; ++pairs) {
    const int64_t blocks = shape.tokens * shape.slots() * ceil_div(shape.width, groups * pairs);
    best = std::min(best, {ceil_div(blocks, wave) * (pairs + 1), pairs});
  }
  return best.second;
}

}  // namespace

std::vector<ProductPolicy> candidates(const Hardware& hardware, const TokenUpShape& shape) {
  const int shared_bytes = topk_words(shape.routed_experts, shape.topk) * 4;
  std::vector<ProductPolicy> policies;
  const auto add = [&](int threads, int group_pairs, int prefetch) {
    ProductPolicy policy;
    policy.threads = threads;
    policy.registers = 64;
    policy.shared_bytes = shared_bytes;
    policy.why = "each block repeats the routing, then streams its rows";
    policy.invariant = true;
    policy.pack = pack_length(hardware, shape.dtype, shape.aligned);
    policy.group_pairs = group_pairs;
    policy.prefetch_kib = prefetch;
    policies.push_back(policy);
  };
  const int64_t room = int64_t{hardware.sms} * hardware.registers_per_sm / 64 / kGroupLanes;
  // Two waves of blocks even out better than one.
  const int usual = lesser(greater(shape.tokens * shape.slots() * shape.width / (2 * room), 1), 16);
  const int prefetch = prefetch_kib(hardware);
  if (usual > 1 && prefetch == 0) add(256, pairs_for_whole_waves(shape, room / 8, 8), 0);
  for (const int threads : {256, 128, 512}) {
    add(threads, usual, prefetch);
    add(threads, usual * 2, prefetch);
    if (usual > 1) add(threads, usual / 2, prefetch);
  }
  if (prefetch > 0) {
    for (const int other : {0, prefetch * 2, prefetch * 4}) add(256, usual, other);
  }
  return policies;
}

std::vector<ProductPolicy> candidates(const Hardware& hardware, const TokenDownShape& shape) {
  const int pack = pack_length(hardware, shape.dtype, shape.aligned);
  const int64_t slices = shape.slots() * ceil_div(shape.width, kGroupLanes * pack);
  std::vector<ProductPolicy> policies;
  const bool fills_card = shape.tokens * shape.hidden / kTokenDownRows >= int64_t{8} * hardware.sms;
  std::vector<int> group_counts{fills_card ? 4 : 16, 8, fills_card ? 16 : 4};
  // With a slice each, the groups hold all weights before the up kernel has ended. In a layer of
  // Qwen3.6, that gained 1 us on an H200.
  const bool is_one_wave = shape.tokens * shape.hidden / kTokenDownRows <= 2 * hardware.sms;
  if (hardware.dependent_launch && is_one_wave && slices > 16 && slices <= kTokenDownGroups)
    group_counts.insert(group_counts.begin(), kTokenDownGroups);
  // Without dependent launch, the smallest blocks leave the shortest tail.
  if (fills_card && !hardware.dependent_launch) group_counts.insert(group_counts.begin(), 2);
  for (const int most_groups : group_counts) {
    // As many groups as share the slices evenly.
    const int groups = round_up(ceil_div(slices, ceil_div(slices, most_groups)), 2);
    ProductPolicy policy;
    policy.threads = groups * kGroupLanes;
    policy.registers = policy.threads > ProductPolicy::kMaxThreads ? 56 : 64;
    policy.shared_bytes = (groups + 1) * kTokenDownRows * 4;
    policy.why = "groups share a token's experts, and add up in a fixed order";
    policy.invariant = most_groups == 8;
    policy.pack = pack;
    policy.depth_groups = groups;
    policies.push_back(policy);
  }
  return policies;
}

std::vector<ProductPolicy> candidates(const Hardware& hardware, const ExpertUpShape& shape) {
  return by_expert(hardware, shape, shape.hidden);
}

std::vector<ProductPolicy> candidates(const Hardware& hardware, const ExpertDownShape& shape) {
  return by_expert(hardware, shape, shape.width);
}

}  // namespace hotops
