#include <algorithm>

#include "ops/attention/latent_tile.h"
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

AttentionPolicy on_tensor_cores(int threads, int row_tiles, int key_tiles, int stages) {
  AttentionPolicy policy;
  policy.tier = GpuTier::sm80;
  policy.threads = threads;
  policy.registers = 255;
  policy.why = "keys stream through the tensor cores, in enough pieces to fill the card";
  policy.pack = 8;
  policy.rows = row_tiles * kDecodeRows;
  policy.piece_keys = key_tiles * 16;
  policy.stages = stages;
  return policy;
}

// The fewest tiles of rows, up to `most`, with which no more blocks are needed.
int even_row_tiles(const DecodeShape& shape, int most) {
  const int64_t tiles = ceil_div(int64_t{shape.max_queries} * shape.group(), kDecodeRows);
  return static_cast<int>(ceil_div(tiles, ceil_div(tiles, most)));
}

// In the end, the sums take the place of the queries and the stages in both kernels.
std::vector<AttentionPolicy> wide_decodes(const DecodeShape& shape) {
  using Tile = WideDecodeTile;
  const bool is_latent = shape.has_narrow_values();
  const int row_bytes = (is_latent ? kMaxKeySize : kMaxHeadSize) * 2;
  std::vector<AttentionPolicy> policies;
  const auto add = [&](int row_tiles, int key_tiles, int stages) {
    AttentionPolicy policy = on_tensor_cores(Tile::kThreads, row_tiles, key_tiles, stages);
    const int staged_rows = policy.rows + stages * policy.piece_keys * (is_latent ? 1 : 2);
    policy.shared_bytes = Tile::exchange_bytes(policy.rows) +
                          greater(staged_rows * row_bytes, policy.rows * Tile::kSumPitch * 4);
    policies.push_back(policy);
  };
  const int key_tiles = Tile::kMostKeys / (is_latent ? 16 : 32);
  for (int rows = even_row_tiles(shape, is_latent ? 4 : 2); rows > 0; --rows)
    add(rows, key_tiles, 2);
  for (const int stages : {4, 2}) add(1, key_tiles / 2, stages);
  return policies;
}

// The copy engine sees a key as whole panels of 64 columns. A Tile numbers its rows with ints.
bool suits_latent_decode(const DecodeShape& shape) {
  return suits_wide_decode(shape) && shape.values_are_keys && shape.head_size % 64 == 0 &&
         shape.tokens < (1 << 30) && shape.group() <= (1 << 15);
}

// wgmma multiplies 64 rows however few there are, and its kernel takes longer to start. For 20
// heads on 4,096 keys, an H200 took 28.3 us against 30.8 with 16 sequences, but 10.7 against 9.1
// with a single one.
bool prefers_latent_decode(const Hardware& hardware, const DecodeShape& shape, int64_t rows) {
  const bool has_many_sequences = shape.sequences * shape.kv_heads >= hardware.sms / 8;
  return rows > (has_many_sequences ? 2 : 4) * kDecodeRows;
}

AttentionPolicy latent_decode(int64_t rows) {
  using Tile = LatentDecodeTile;
  AttentionPolicy policy;
  policy.tier = GpuTier::sm90;
  policy.threads = Tile::kThreads;
  policy.registers = Tile::kMeanRegisters;
  policy.shared_bytes = Tile::kSharedBytes;
  policy.why = "one warpgroup scores the latents for 64 rows, while two sum them up";
  policy.pack = 8;
  policy.rows = Tile::kRows;
  // With many rows, a short piece costs more to write and merge than to compute.
  policy.piece_keys = rows > Tile::kRows ? 128 : 64;
  policy.stages = Tile::kStages;
  return policy;
}

std::vector<AttentionPolicy> decodes(const Hardware& hardware, const DecodeShape& shape) {
  const int columns = padded_head_size(shape.head_size);
  const int key_bytes = columns * (shape.fp8_cache ? 2 : 4);  // with its value
  const bool is_alone = shape.sequences == 1 && !shape.fp8_cache && hardware.dependent_launch;
  std::vector<AttentionPolicy> policies;
  const auto add = [&](int row_tiles, int key_groups, int stages) {
    AttentionPolicy policy =
        on_tensor_cores(row_tiles * key_groups * kGroupLanes, row_tiles, key_groups, stages);
    policy.registers = columns == 256 ? 255 : 128;
    // Where small blocks pair up on some SMs, the next product's crowd onto the others.
    policy.starts_next_early = is_alone && (columns == 256 || key_groups == 8);
    policy.shared_bytes =
        greater(policy.rows * columns * 2 + stages * policy.piece_keys * key_bytes,
                key_groups * policy.rows * (columns + 6) * 4);
    policies.push_back(policy);
  };
  // Several tiles of rows share one read of the keys.
  constexpr int kMostGroups = AttentionPolicy::kMaxThreads / kGroupLanes;
  if (const int even = even_row_tiles(shape, kMostGroups); even > 1) {
    const int key_groups = even == 2 ? 4 : even <= 4 ? 2 : 1;
    for (const int stages : {3, 2})
      add(key_groups == 1 ? round_up(even, 2) : even, key_groups, stages);
  }
  // Twice the groups keep as many bytes of an FP8 cache in flight, and share the work of widening
  // them.
  using GroupsAndStages = std::vector<std::pair<int, int>>;
  GroupsAndStages usual = shape.fp8_cache
                              ? GroupsAndStages{{8, 3}, {4, 3}, {4, 2}, {2, 2}, {8, 2}, {4, 5}}
                              : GroupsAndStages{{4, 3}, {2, 3}, {4, 2}, {2, 2}, {8, 3}};
  // Small blocks hide each other's beginnings. With 128 sequences, an H200 gained 9% over 350 keys,
  // and lost 1% over 4,096.
  if (!shape.fp8_cache && shape.sequences * shape.kv_heads >= 4 * hardware.sms)
    std::swap(usual[0], usual[1]);
  // An SM that never falls idle keeps its split between shared memory and L1, and the products of a
  // few rows need L1 for their loads. With two stages, Qwen3.6's step at 4K gained 4% on an H200.
  if (is_alone && columns == 256) std::swap(usual[0], usual[2]);
  // With eight groups, a small model's products start during attention, and Qwen3-0.6B gained 8% on
  // an H200. Llama-3.1-8B gained 1.5%, but its attention alone at 32K lost 1 to 7%.
  const bool is_small = shape.query_heads * shape.head_size <= 2048;
  if (is_alone && columns < 256 && is_small) usual.insert(usual.begin(), {8, 2});
  for (const auto& [key_groups, stages] : usual) add(1, key_groups, stages);
  return policies;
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
    for (const auto& policy :
         suits_wide_decode(shape) ? wide_decodes(shape) : decodes(hardware, shape))
      add(policy, /*waves=*/1);
  }
  if (suits_latent_decode(shape)) {
    add(latent_decode(rows), /*waves=*/1);
    if (prefers_latent_decode(hardware, shape, rows))
      std::rotate(policies.begin(), policies.end() - 1, policies.end());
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
