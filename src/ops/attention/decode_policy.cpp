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

std::vector<AttentionPolicy> candidates(const Hardware& hardware, const DecodeShape& shape) {
  std::vector<AttentionPolicy> policies;
  // The splits never depend on the table's width, so neither do a result's bits.
  const auto add = [&](AttentionPolicy policy, int waves) {
    const int64_t tiles = shape.sequences * shape.kv_heads * ceil_div(shape.group(), policy.rows);
    const int64_t room = int64_t{waves} * hardware.sms * resident_blocks(policy, hardware);
    policy.splits = lesser(greater(room / tiles, 1), 256);
    policies.push_back(policy);
  };
  if (suits_tensor_cores(shape) || suits_wide_decode(shape)) {
    const bool is_latent = shape.has_narrow_values();
    const int columns = is_latent               ? kMaxKeySize
                        : shape.head_size > 256 ? kMaxHeadSize
                                                : padded_head_size(shape.head_size);
    const int registers = columns >= 256 ? 255 : 128;
    const int row_bytes = columns * 2;
    const int cached_row_bytes = shape.fp8_cache ? columns : row_bytes;
    using ThreadsAndStages = std::initializer_list<std::pair<int, int>>;
    const ThreadsAndStages for_halves = {{128, 3}, {64, 3}, {128, 2}, {64, 2}, {256, 3}};
    // Twice the groups keep as many bytes in flight, and share the work of widening them.
    const ThreadsAndStages for_fp8 = {{256, 3}, {128, 3}, {128, 2}, {64, 2}, {256, 2}, {128, 5}};
    for (const auto& [threads, stages] : shape.fp8_cache ? for_fp8 : for_halves) {
      AttentionPolicy policy;
      policy.tier = GpuTier::sm80;
      policy.threads = threads;
      policy.registers = registers;
      policy.why = "keys stream through the tensor cores, in enough pieces to fill the card";
      policy.pack = 8;
      policy.rows = 8;
      policy.piece_keys = threads / kGroupLanes * 16;
      policy.stages = stages;
      policy.shared_bytes = policy.rows * row_bytes +
                            stages * (is_latent ? 1 : 2) * policy.piece_keys * cached_row_bytes;
      add(policy, /*waves=*/1);
    }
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
