#pragma once

#include "ops/attention/shape.h"

namespace hotops {

// In prefill, a piece is about this fraction of an SM's share of the batch, which bounds the idle
// tail.
constexpr int kPiecesPerShare = 4;

// A row is one query head of one token. A block takes `rows` of one KV head, and one piece of
// their keys.
struct AttentionPolicy : Policy {
  static constexpr int kMaxThreads = 256;

  int pack = 1;
  int rows = 0;
  int lanes = 0;                   // portable: the lanes that share a value
  int splits = 1;                  // the most pieces that a context is cut into
  int piece_keys = 0;              // pieces are multiples of this; in decode, a power of two
  int stages = 0;                  // tensor cores: of keys and values in shared memory
  int fewest_piece_keys = 0;       // tensor-core prefill: no context is cut finer than this
  int cluster = 1;                 // sm90 prefill: the blocks that a tile is spread over
  bool starts_next_early = false;  // decode: the merge lets the next kernel start before its wait

  std::string describe() const {
    return fields("pack", pack, "rows", rows, "splits", splits, "piece_keys", piece_keys, "stages",
                  stages);
  }
};

// The tensor-core kernels are built for these head sizes, and pad smaller ones with zeros.
constexpr int padded_head_size(int head_size) {
  return head_size <= 64 ? 64 : head_size <= 128 ? 128 : 256;
}

constexpr bool suits_tensor_cores(const AttentionShape& shape) {
  return shape.dtype != DType::float32 && shape.aligned && shape.head_size <= 256 &&
         shape.value_size == shape.head_size;
}

// Decode alone has tensor-core kernels for wider heads: of 512, and of 576 with the values in them.
constexpr bool suits_wide_decode(const AttentionShape& shape) {
  return shape.dtype != DType::float32 && shape.aligned && !shape.fp8_cache &&
         shape.head_size > 256 && (shape.value_size == shape.head_size || shape.values_are_keys);
}

constexpr int kPortableAttentionThreads = 128;
// That kernel's queries are padded with zeros to a multiple of this.
constexpr int kQueryColumnUnit = 64;
constexpr int kLeastTeamLanes = 8;

HOTOPS_INLINE int staged_query_columns(int head_size) {
  return round_up(head_size, kQueryColumnUnit);
}

// The tensor-core decode kernels take rows in tiles of this many.
constexpr int kDecodeRows = 8;

struct WideDecodeTile {
  static constexpr int kThreads = 256;
  static constexpr int kMostKeys = 64;  // of a step, and half as many where each has a value too
  static constexpr int kSumPitch = kMaxHeadSize + 4;

  static constexpr int exchange_bytes(int rows) { return rows * 704; }
};

// The portable kernel in one pass, which serves every shape. It takes 8 rows unless `few_rows`.
AttentionPolicy portable_attention(const Hardware& hardware, const AttentionShape& shape,
                                   bool few_rows = false);

std::vector<AttentionPolicy> candidates(const Hardware& hardware, const DecodeShape& shape);
std::vector<AttentionPolicy> candidates(const Hardware& hardware, const PrefillShape& shape);

}  // namespace hotops
