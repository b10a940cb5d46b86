#include "ops/attention/policy.h"

namespace hotops {

AttentionPolicy portable_attention(const Hardware& hardware, const AttentionShape& shape,
                                   bool few_rows) {
  constexpr int kThreads = kPortableAttentionThreads;
  const int lane_columns = shape.value_size <= 256 ? 8 : 16;
  AttentionPolicy policy;
  policy.threads = kThreads;
  policy.registers = 255;
  policy.why = "each lane group takes 32 keys at a time, and rows share their loads";
  policy.pack = pack_length(hardware, shape.dtype, shape.aligned);
  policy.rows = few_rows || lane_columns == 16 ? 4 : 8;
  policy.lanes =
      greater(next_power_of_two(ceil_div(shape.value_size, lane_columns)), kLeastTeamLanes);
  policy.piece_keys = 64;
  policy.shared_bytes =
      (policy.rows * staged_query_columns(shape.head_size) + kThreads * (lane_columns + 2)) * 4;
  return policy;
}

namespace {

AttentionPolicy tensor_core_decode(const DecodeShape& shape, int row_tiles, int key_groups,
                                   int stages) {
  const bool is_latent = shape.has_narrow_values();
  const int columns = is_latent               ? kMaxKeySize
                      : shape.head_size > 256 ? kMaxHeadSize
                                              : padded_head_size(shape.head_size);
  const int row_bytes = columns * 2;
  const int key_bytes = (is_latent ? 1 : 2) * (shape.fp8_cache ? columns : row_bytes);
  AttentionPolicy policy;
  policy.tier = GpuTier::sm80;
  policy.threads = row_tiles * key_groups * kGroupLanes;
  policy.registers = columns >= 256 ? 255 : 128;
  policy.why = "keys stream through the tensor cores, in enough pieces to fill the card";
  policy.pack = 8;
  policy.rows = row_tiles * kDecodeRows;
  policy.piece_keys = key_groups * 16;
  policy.stages = stages;
  // In the end each group's sums and masses take the place of the queries and the stages.
  const int sum_bytes = key_groups * policy.rows * (lesser(columns, kMaxHeadSize) + 6) * 4;
  policy.shared_bytes =
      greater(policy.rows * row_bytes + stages * policy.piece_keys * key_bytes, sum_bytes);
  return policy;
}

}  // namespace

std::vector<AttentionPolicy> candidates(const Hardware& hardware, const DecodeShape& shape) {
  const int64_t rows = int64_t{shape.max_queries} * shape.group();
  std::vector<AttentionPolicy> policies;
  // The splits never depend on the table's width, so neither do a result's bits.
  const auto add = [&](AttentionPolicy policy, int waves) {
    const int64_t tiles = shape.sequences * shape.kv_heads * ceil_div(rows, policy.rows);
    const int64_t room = int64_t{waves} * hardware.sms * resident_blocks(policy, hardware);
    policy.splits = lesser(greater(room / tiles, 1), 256);
    policies.push_back(policy);
  };
  if (suits_tensor_cores(shape) || suits_wide_decode(shape)) {
    // Several tiles of rows share one read of the keys.
    constexpr int kMostGroups = AttentionPolicy::kMaxThreads / kGroupLanes;
    const int64_t tiles = ceil_div(rows, kDecodeRows);
    const auto even = static_cast<int>(ceil_div(tiles, ceil_div(tiles, kMostGroups)));
    for (const int key_groups : {2, 4, 1}) {
      const int row_tiles = key_groups == 1 ? round_up(even, 2) : even;
      if (tiles == 1 || row_tiles * key_groups > kMostGroups) continue;
      for (const int stages : {4, 3, 2})
        add(tensor_core_decode(shape, row_tiles, key_groups, stages), /*waves=*/1);
    }
    using GroupsAndStages = std::initializer_list<std::pair<int, int>>;
    const GroupsAndStages for_halves = {{4, 3}, {2, 3}, {4, 2}, {2, 2}, {8, 3}};
    // Twice the groups keep as many bytes in flight, and share the work of widening them.
    const GroupsAndStages for_fp8 = {{8, 3}, {4, 3}, {4, 2}, {2, 2}, {8, 2}, {4, 5}};
    for (const auto& [key_groups, stages] : shape.fp8_cache ? for_fp8 : for_halves)
      add(tensor_core_decode(shape, 1, key_groups, stages), /*waves=*/1);
  }
  // Its pieces would differ between the queries of a sequence.
  if (shape.max_queries > 1) {
    add(portable_attention(hardware, shape), /*waves=*/0);
    return policies;
  }
  const bool has_packs = pack_length(hardware, shape.dtype, shape.aligned) == 8;
  AttentionPolicy whole_rounds =
      portable_attention(hardware, shape, shape.group() <= 4 && has_packs);
  whole_rounds.piece_keys = whole_rounds.threads;
  add(whole_rounds, 1);
  for (const int waves : {1, 2, 0}) add(portable_attention(hardware, shape), waves);
  return policies;
}

}  // namespace hotops
