// The delta rule over sequences of any length.
#pragma once

#include "ops/delta_net/policy.h"

namespace hotops {

struct DeltaRuleShape : DeltaShape {
  int64_t sequence_count = 0;
  bool aligned = false;      // q, k, v and out
  bool offers_norm = false;  // a gated one that follows, whose tensors are aligned

  std::string describe() const {
    return DeltaShape::describe() + " " +
           fields("sequences", bucket(sequence_count), "aligned", aligned);
  }
};

// How the token-by-token kernel lays a state over a block.
struct TokenRule {
  static constexpr int kThreads = 128;
  static constexpr int kResidentBlocks = 4;
  static constexpr int kHeldRows = 2;  // by a thread
  static constexpr int kScalars = 8;   // floats, of a staged token

  int lanes;  // a row

  constexpr int width() const { return lanes * kHeldColumns; }
  constexpr int rows() const { return kThreads / lanes * kHeldRows; }
  constexpr int token_floats() const { return 2 * width() + rows() + kScalars; }
};

// The sizes of the kernels that take the rule in chunks; chunk.h explains them.
struct Chunks {
  static constexpr int kTokens = 64;
  static constexpr int kBlockSide = 16;
  static constexpr int kBlocks = kTokens / kBlockSide;
  static constexpr int kTriangle = kBlocks * (kBlocks + 1) / 2;
  static constexpr int kScanRows = 64;  // of a state, in four groups of lanes

  // Keys are padded with zeros to this size.
  static int width(int key_size) {
    return greater(64, static_cast<int>(next_power_of_two(key_size)));
  }
  // Rows in shared memory are a pack apart, which puts any eight in different banks.
  HOTOPS_INLINE static constexpr int pitch(int width) { return width + kPackBytes / 2; }
  static constexpr int tile_bytes(int width) { return kTokens * pitch(width) * 2; }
  static constexpr int terms_bytes(int width) {
    return 2 * kTokens * 4 + 128 + (kTokens * width + kTriangle * kBlockSide * kBlockSide) * 2;
  }
};

struct HopperScan {
  static constexpr int kWidth = 128;
  static constexpr int kTokens = 32;              // of a chunk
  static constexpr int64_t kMaxTokens = 1 << 30;  // the copy engine counts in 32 bits
  static constexpr int kTermsBytes = kTokens * (kWidth + kTokens) * 2 + 3 * 128;
  static constexpr int kSharedBytes = 227 * 1024;
  // With only one, the scan waited for its norm on an H200.
  static constexpr int kNormingWarpgroups = 2;

  // A warpgroup moves the data, and one carries each 64 rows. Beside two of those, one finds terms.
  HOTOPS_INLINE static constexpr int threads(int rows, bool takes_norm) {
    return 128 * (rows > Chunks::kScanRows ? 4 : 2 + (takes_norm ? kNormingWarpgroups : 0));
  }
};

struct DeltaRulePolicy : Policy {
  int chunk = 0;  // tokens at a time
  int rows = 0;   // of a state, in a block
  int pack = 4;   // token by token: the neighbouring columns that a lane holds
  bool takes_norm = false;
  int terms_blocks = 0;  // sm90: of the kernel that finds the terms, if there is one

  std::string describe() const { return fields("chunk", chunk, "rows", rows); }
};

inline std::string former_label_of(const DeltaRulePolicy& policy) {
  if (policy.tier != GpuTier::sm90 || policy.takes_norm) return {};
  return "sm90 " + fields("threads", 2 * policy.rows + 128, "chunk", 64, "rows", policy.rows);
}

inline std::vector<DeltaRulePolicy> candidates(const Hardware& hardware,
                                               const DeltaRuleShape& shape) {
  std::vector<DeltaRulePolicy> by_token;
  // The bits are those of the decode step if the lanes hold the same columns.
  const int step_pack = pack_length(hardware, DType::float32, shape.aligned_state);
  const int pack = hardware.batch_invariant ? step_pack : 4;
  const TokenRule rule{row_lanes(pack, shape.key_size)};
  const auto add_by_token = [&](int chunk, int teams) {
    DeltaRulePolicy policy;
    policy.threads = teams * TokenRule::kThreads;
    policy.registers = 128;
    policy.shared_bytes = lesser(teams, 2) * chunk * rule.token_floats() * 4;
    policy.why = "token by token, with the state in registers";
    policy.invariant = pack == step_pack;
    policy.chunk = chunk;
    policy.rows = rule.rows();
    policy.pack = pack;
    by_token.push_back(policy);
  };
  // With no other blocks to hide the wait for a chunk, more teams of threads stage the next.
  const int64_t blocks =
      shape.sequence_count * shape.value_heads * ceil_div(shape.value_size, rule.rows());
  if (blocks <= hardware.sms && shape.tokens > 32 * shape.sequence_count) add_by_token(32, 3);
  if (blocks <= 2 * hardware.sms && shape.tokens > 16 * shape.sequence_count) add_by_token(16, 2);
  for (const int chunk : {16, 8}) add_by_token(chunk, 1);
  if (shape.dtype == DType::float32 || !shape.aligned) return by_token;

  std::vector<DeltaRulePolicy> by_chunk;
  const int width = Chunks::width(shape.key_size);
  if (width == HopperScan::kWidth && shape.tokens > 0 && shape.tokens <= HopperScan::kMaxTokens) {
    const int64_t heads = shape.sequence_count * shape.value_heads;
    const auto add = [&](int rows, bool takes_norm, const char* why) {
      DeltaRulePolicy policy;
      policy.tier = GpuTier::sm90;
      policy.threads = HopperScan::threads(rows, takes_norm);
      policy.registers = policy.threads > 256 ? 128 : 255;
      policy.shared_bytes = HopperScan::kSharedBytes;
      policy.why = why;
      policy.chunk = HopperScan::kTokens;
      policy.rows = rows;
      policy.takes_norm = takes_norm;
      const int64_t scan_blocks = heads * ceil_div(shape.value_size, rows);
      const bool overlaps = hardware.dependent_launch && 2 * scan_blocks <= hardware.sms;
      if (rows == Chunks::kScanRows)
        policy.terms_blocks = hardware.sms - (overlaps ? static_cast<int>(scan_blocks) : 0);
      by_chunk.push_back(policy);
    };
    if (shape.offers_norm && shape.value_size == 2 * Chunks::kScanRows) {
      add(Chunks::kScanRows, /*takes_norm=*/true,
          "chunks with wgmma; two SMs share a head, and apply its norm while they wait");
    }
    add(Chunks::kScanRows, /*takes_norm=*/false,
        "chunks with wgmma; few sequences, so a head is split among SMs");
    add(2 * Chunks::kScanRows, /*takes_norm=*/false,
        "chunks with wgmma; two warpgroups share terms that never leave the SM");
    const int64_t slabs = ceil_div(shape.value_size, Chunks::kScanRows);
    // One long prompt may hide among the sequences. On an H200, two SMs a head then gained 27% with
    // the norm, and lost 7% if all were as long.
    const bool may_hide_one = by_chunk[0].takes_norm && shape.tokens >= 128 * shape.sequence_count;
    if (slabs > 1 && heads * slabs > hardware.sms && !may_hide_one)
      std::rotate(by_chunk.begin(), by_chunk.end() - 1, by_chunk.end());
  }
  DeltaRulePolicy sm80;
  sm80.tier = GpuTier::sm80;
  sm80.threads = 2 * Chunks::kScanRows;
  sm80.registers = 255;
  sm80.shared_bytes = Chunks::terms_bytes(width) + 2 * Chunks::tile_bytes(width) +
                      Chunks::tile_bytes(Chunks::kScanRows);
  sm80.why = "chunks with mma.sync";
  sm80.chunk = Chunks::kTokens;
  sm80.rows = Chunks::kScanRows;  // 128 rows were no faster on an H200
  by_chunk.push_back(sm80);

  // A chunk costs the same however few tokens it has.
  const bool short_sequences = shape.tokens <= 6 * shape.sequence_count + 28;
  by_chunk.insert(short_sequences ? by_chunk.begin() : by_chunk.end(), by_token.begin(),
                  by_token.end());
  return by_chunk;
}

}  // namespace hotops
