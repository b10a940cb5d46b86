// The convolution and the fused decode step.
#pragma once

#include <algorithm>
#include <utility>

#include "core/policy.h"

namespace hotops {

constexpr int kMaxTaps = 8;
constexpr int kMaxDeltaHeadSize = 256;
constexpr int kMaxDraftColumns = 64;

// A few lanes share a row of the recurrent state, and each holds this many of its columns.
constexpr int kHeldColumns = 16;

constexpr int row_lanes(int pack, int key_size) { return pack > 1 && key_size <= 128 ? 8 : 16; }

struct ConvShape {
  DType dtype = DType::float32;
  int64_t tokens = 0;
  int64_t channels = 0;
  int taps = 0;
  bool aligned = false;

  std::string describe() const {
    return fields("dtype", name_of(dtype), "tokens", bucket(tokens), "channels", channels, "taps",
                  taps, "aligned", aligned);
  }
};

struct ConvPolicy : Policy {
  static constexpr int kThreads = 128;
  static constexpr int kResidentBlocks = 4;
  static constexpr int kMostTapsInPacks = 4;  // with more, a pack's window outgrows the registers

  int pack = 1;
  int tokens = 0;  // a tile; at least kMaxTaps, so that only a first tile reads state

  std::string describe() const { return fields("pack", pack, "tokens", tokens); }
};

inline std::vector<ConvPolicy> candidates(const Hardware& hardware, const ConvShape& shape) {
  const bool packs = shape.aligned && shape.taps <= ConvPolicy::kMostTapsInPacks;
  const int pack = pack_length(hardware, shape.dtype, packs);
  std::vector<ConvPolicy> policies;
  // Tiles of 128 tokens gained nothing on an H200.
  for (const int tokens : {64, 32, 16, 8}) {
    ConvPolicy policy;
    policy.threads = ConvPolicy::kThreads;
    policy.registers = 128;
    policy.why = "a sliding window in registers";
    policy.invariant = true;
    policy.pack = pack;
    policy.tokens = tokens;
    policies.push_back(policy);
  }
  // Long tiles spread the cost of the weights, which pays until over half of the card is idle.
  const int64_t threads = hardware.sms * ConvPolicy::kResidentBlocks * ConvPolicy::kThreads;
  const auto fills = [&](const ConvPolicy& policy) {
    return shape.tokens / policy.tokens * (shape.channels / pack) >= threads * 2 / 5;
  };
  const auto best = std::find_if(policies.begin(), policies.end() - 1, fills);
  std::rotate(policies.begin(), best, best + 1);
  return policies;
}

struct DeltaShape {
  DType dtype = DType::float32;
  int64_t tokens = 0;
  int key_heads = 0;
  int value_heads = 0;
  int key_size = 0;
  int value_size = 0;
  bool aligned_state = false;  // its rows are whole packs

  HOTOPS_INLINE int heads_per_key() const { return value_heads / key_heads; }

  std::string describe() const {
    return fields("dtype", name_of(dtype), "tokens", bucket(tokens), "key_heads", key_heads,
                  "value_heads", value_heads, "key_size", key_size, "value_size", value_size,
                  "aligned_state", aligned_state);
  }
};

struct DeltaStepShape : DeltaShape {
  int64_t sequence_count = 0;
  int longest = 0;  // tokens of a sequence with drafts; 0 if the call has none
  int draft_columns = 1;
  bool settled = false;  // all but qkv, z and the gates' inputs may be read before the wait

  std::string describe() const {
    return DeltaShape::describe() + (longest > 0 ? " " + fields("longest", longest) : "");
  }
};

// Hopper's kernel, in which several blocks share a value head.
struct SplitHeadLayout {
  static constexpr int kHeadSize = 128;
  static constexpr int kStateThreads = 2 * kHeadSize;
  static constexpr int kLaneRows = 2;                    // on an H200, one was no faster
  static constexpr int kRows = kLaneRows * kGroupLanes;  // of a block
  static constexpr int kParts = kHeadSize / kRows;
  // There is also a thread for each of the block's rows, and a warp for the gates.
  static constexpr int kThreads = round_up(kStateThreads + kRows + kGroupLanes, 64);
  static constexpr int kRegisters = 80;
  static constexpr int kSharedBytes = 8192;
};

// The value heads of one key head share its convolution state, so they run in one block or cluster.
struct DeltaStepPolicy : Policy {
  static constexpr int kMaxTaps = 4;
  static constexpr int kDraftTile = 4;

  // The launch bounds, which allow 128, 96 or 64 registers.
  static constexpr int most_threads(bool drafts, bool two_rows) {
    return drafts ? 512 : two_rows ? 640 : 1024;
  }

  int pack = 1;
  int cluster = 1;      // blocks a key head: one, or as many for each of its value heads
  int early_rows = 0;   // of a block's state, prefetched while the kernel before still runs
  int hint_floats = 0;  // each round's rows are prefetched in pieces of so many; 0: not at all
  int tile = 1;         // tokens that share one read of the state: 1 or kDraftTile

  std::string describe() const {
    if (tier == GpuTier::sm90) return fields("cluster", cluster);
    return fields("pack", pack, "cluster", cluster, "early_rows", early_rows, "hint_floats",
                  hint_floats) +
           (tile > 1 ? " " + fields("tile", tile) : "");
  }
};

constexpr int kMaxCluster = 8;

// With more blocks than SMs, it was no faster on an H200.
inline bool suits_split_heads(const Hardware& hardware, const DeltaStepShape& shape) {
  using Layout = SplitHeadLayout;
  return hardware.tier == GpuTier::sm90 && shape.dtype != DType::float32 && shape.aligned_state &&
         shape.key_size == Layout::kHeadSize && shape.value_size == Layout::kHeadSize &&
         shape.longest <= DeltaStepPolicy::kDraftTile && shape.draft_columns <= kGroupLanes &&
         shape.heads_per_key() * Layout::kParts <= kMaxCluster &&
         shape.sequence_count * shape.value_heads * Layout::kParts <= hardware.sms;
}

inline DeltaStepPolicy split_heads_policy(const DeltaStepShape& shape) {
  using Layout = SplitHeadLayout;
  DeltaStepPolicy policy;
  policy.tier = GpuTier::sm90;
  policy.threads = Layout::kThreads;
  policy.registers = Layout::kRegisters;
  policy.shared_bytes = Layout::kSharedBytes;
  policy.why = "few sequences: two blocks share each value head";
  policy.invariant = true;
  policy.cluster = shape.heads_per_key() * Layout::kParts;
  return policy;
}

inline std::vector<DeltaStepPolicy> candidates(const Hardware& hardware,
                                               const DeltaStepShape& shape) {
  std::vector<DeltaStepPolicy> policies;
  if (suits_split_heads(hardware, shape)) policies.push_back(split_heads_policy(shape));
  int tile = shape.longest > 1 ? DeltaStepPolicy::kDraftTile : 1;
  const auto add = [&](int cluster, int threads, int early_rows, int hint_floats, const char* why) {
    const int heads = shape.heads_per_key() / cluster;
    const int floats = 2 * kMaxDeltaHeadSize + heads * (3 * shape.value_size + 2);
    DeltaStepPolicy policy;
    policy.threads = threads;
    policy.registers = shape.longest > 0 ? 128 : cluster > 1 ? 96 : 64;
    policy.shared_bytes = tile * round_up(floats, 4) * 4;
    policy.tile = tile;
    policy.why = why;
    policy.invariant = true;
    policy.pack = pack_length(hardware, DType::float32, shape.aligned_state);
    policy.cluster = cluster;
    policy.early_rows = early_rows;
    policy.hint_floats = hint_floats;
    policies.push_back(policy);
  };
  if (hardware.tier == GpuTier::sm90) {
    // In a cluster each channel needs a thread to hold its window until all have read it.
    const bool clusters = shape.heads_per_key() <= kMaxCluster && shape.longest <= tile &&
                          2 * shape.key_size + shape.value_size <= 512;
    if (clusters && shape.sequence_count * shape.value_heads <= hardware.sms) {
      add(/*cluster=*/shape.heads_per_key(), /*threads=*/512, /*early_rows=*/shape.value_size,
          /*hint_floats=*/0, "few sequences: one block per value head");
      // Split heads lose where they cannot load their state early: 5.0 us against 2.7 on an H200.
      if (!shape.settled && shape.longest == 0) std::swap(policies.front(), policies.back());
    }
    // With drafts, blocks of 512 would each have an SM to themselves.
    if (shape.longest > 0) {
      add(/*cluster=*/1, /*threads=*/256, /*early_rows=*/0, /*hint_floats=*/32,
          "one block per key head");
    }
    // Prefetching more than a round ahead would crowd L2: with the whole state prefetched, batch 64
    // took 160 us on an H200.
    for (const int hint_floats : {32, 16, shape.key_size}) {
      for (const int early_rows : {32, 8}) {
        add(/*cluster=*/1, /*threads=*/512, early_rows, hint_floats, "one block per key head");
      }
    }
  }
  for (const int threads : {512, 256}) {
    add(/*cluster=*/1, threads, /*early_rows=*/0, /*hint_floats=*/0, "one block per key head");
  }
  if (std::exchange(tile, 1) > 1) {
    add(/*cluster=*/1, /*threads=*/256, /*early_rows=*/0, /*hint_floats=*/0,
        "the least shared memory");
  }
  return policies;
}

}  // namespace hotops
