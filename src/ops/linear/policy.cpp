#include "ops/linear/policy.h"

namespace hotops {
namespace {

int scalar_tokens(const LinearShape& shape) { return shape.rows == 1 ? 1 : 4; }

int64_t staged_bytes(const LinearShape& shape) {
  return scalar_tokens(shape) * shape.depth * size_of(shape.dtype);
}

// The most groups, up to `most`, that each get a slice of the depth and that the card has room for.
int depth_split(int64_t slices, int64_t tiles, int64_t room, int most) {
  int groups = 1;
  while (2 * groups <= lesser(slices, most) && 2 * groups * tiles <= room) groups *= 2;
  return groups;
}

void add_scalar(std::vector<ProductPolicy>& policies, const Hardware& hardware,
                const LinearShape& shape) {
  const int pack = pack_length(hardware, shape.dtype, shape.aligned);
  const int tokens = scalar_tokens(shape);
  const int registers = tokens == 1 ? 80 : 128;
  const int64_t slices = ceil_div(shape.depth, kGroupLanes * pack * kPacksInFlight);
  const int64_t room = int64_t{hardware.sms} * hardware.registers_per_sm / registers / kGroupLanes;
  const auto add = [&](int threads, int blocks_per_sm, int prefetch) {
    const int groups = threads / kGroupLanes;
    const int sums = groups * tokens * (2 * 2 + 1) * 4;
    const int shared_bytes = sums + (shape.normed ? round_up(staged_bytes(shape), kPackBytes) : 0);
    const char* why = "a lane group streams each pair of weight rows";
    ProductPolicy policy{{GpuTier::portable, threads, registers, shared_bytes, why}, pack, tokens};
    policy.depth_groups = depth_split(slices, shape.pairs(), room, groups);
    const int64_t tiles = ceil_div(shape.pairs(), policy.tile_pairs());
    const int64_t wave = int64_t{hardware.sms} * blocks_per_sm;
    policy.blocks = tiles > wave && wave > 0 ? ceil_div(tiles, ceil_div(tiles, wave)) : 0;
    policy.prefetch_kib = prefetch;
    policies.push_back(policy);
  };
  const int prefetch = prefetch_kib(hardware);
  for (const int threads : {256, 128}) {
    for (const int resident : {512, 768, 0}) {
      add(threads, resident / threads, prefetch);
    }
  }
  if (prefetch == 0) return;
  for (const int other : {0, prefetch / 2, prefetch * 2, prefetch * 4}) add(256, 2, other);
}

void add_tensor_core(std::vector<ProductPolicy>& policies, const Hardware& hardware,
                     const LinearShape& shape) {
  const int tokens = lesser(greater(next_power_of_two(shape.rows), 8), 64);
  const auto add = [&](int group_pairs, int pair_groups, int depth_groups, const char* why) {
    if (depth_groups > greater(shape.depth / 64, 2)) return;
    policies.push_back(tensor_core_tile(tokens, group_pairs, pair_groups, depth_groups, why));
    policies.back().prefetch_kib = prefetch_kib(hardware);
  };
  const int64_t pairs_per_sm = ceil_div(shape.pairs(), hardware.sms);
  if (pairs_per_sm <= 8) add(8, 1, 16, "few weight rows: split the depth to fill the card");
  if (tokens > 16 && pairs_per_sm > 32) add(16, 3, 4, "tall tiles, so that x is read seldom");
  if (tokens > 16 && pairs_per_sm > 8) add(16, 1, 8, "tall tiles, so that x is read seldom");
  for (const int depth_groups : {8, 4, 2}) {
    for (const int pair_groups : {1, 2, 4}) {
      if (pair_groups * depth_groups > 16) continue;
      add(8, pair_groups, depth_groups, "weights stream through the tensor cores");
      if (tokens > 16 && pair_groups * depth_groups <= 8) add(16, pair_groups, depth_groups, "");
    }
  }
}

}  // namespace

bool fuses_norm(const Hardware& hardware, const LinearShape& shape) {
  const int most_rows = has_tensor_cores(hardware, shape.dtype, shape.aligned) ? 1 : 4;
  return shape.rows <= most_rows && staged_bytes(shape) <= hardware.shared_bytes_per_block / 2;
}

ProductPolicy tensor_core_tile(int tokens, int group_pairs, int pair_groups, int depth_groups,
                               const char* why) {
  const int groups = pair_groups * depth_groups;
  const int registers = group_pairs == 8 ? 128 : 168;
  const int shared_bytes = groups * tokens * (group_pairs + kSumPadding) * 8;
  return {{GpuTier::sm80, groups * kGroupLanes, registers, shared_bytes, why},
          8,
          tokens,
          group_pairs,
          depth_groups};
}

std::vector<ProductPolicy> candidates(const Hardware& hardware, const LinearShape& shape) {
  const bool tensor_cores = has_tensor_cores(hardware, shape.dtype, shape.aligned) && !shape.normed;
  std::vector<ProductPolicy> policies;
  if (tensor_cores && shape.rows > 1) add_tensor_core(policies, hardware, shape);
  if (!tensor_cores || shape.rows <= 4) add_scalar(policies, hardware, shape);
  if (tensor_cores && shape.rows == 1) add_tensor_core(policies, hardware, shape);
  return policies;
}

}  // namespace hotops
