// How the tensor-core prefill kernels share out a batch. The plan is made on the device, where the
// lengths are, so a captured graph follows them.
#pragma once

#include "ops/attention/rows.h"

namespace hotops::gpu {

// Up to policy.rows consecutive rows of one sequence, and the keys to go
// through for them. A tile is run once for each KV head.
struct alignas(16) Tile {
  int sequence;
  int token;     // of the first row
  int position;  // of that token
  int member;    // of the first row: which of the KV head's query heads it is
  int group;
  uint32_t inverse_group;  // 2^31 / group, rounded up; it divides exactly up to 2^31 / group
  int rows;
  int slot;        // for the partial result if the tile is one piece of a context, else -1
  KeyRange keys;   // never empty; begins at a multiple of kKeyAlignment
  KeyRange clear;  // seen by every row
  KeyRange live;   // safe to multiply; the rest of the cache may hold anything
};

constexpr int kKeyAlignment = 16;

// The uncut tile from a sequence's row `first_row` on. It has no rows if there is no such row.
HOTOPS_DEVICE Tile tile_of(const AnyAttention& p, int sequence, int64_t first_row, int most_rows,
                           int alignment) {
  const int group = p.group();
  const int length = key_count(p, sequence);
  const int token = static_cast<int>(first_query(p, sequence));
  const int queries = static_cast<int>(first_query(p, sequence + 1)) - token;
  if (first_row < 0 || first_row >= queries * group) return {};

  const int row = static_cast<int>(first_row);
  const int rows = lesser(queries * group - row, most_rows);
  const int anchor = length - queries;
  const KeyRange first = visible_keys(p, anchor + row / group, length);
  const KeyRange last = visible_keys(p, anchor + (row + rows - 1) / group, length);
  const int begin = first.begin / alignment * alignment;
  return {
      sequence,
      token + row / group,
      anchor + row / group,
      row % group,
      group,
      ceil_div(1U << 31, group),
      rows,
      -1,
      {begin, greater(last.end, begin + 1)},
      {last.begin, first.end},
      {visible_keys(p, anchor, length).begin, lesser(round_up(last.end, kKeyAlignment), length)}};
}

// A tile whose pieces have consecutive slots, from tile.slot on.
struct SplitTile {
  Tile tile;
  int pieces;
};

struct PlanCounts {
  int tiles;
  int split_tiles;
  int taken;  // zero; for a persistent kernel to count its work with
};

struct Plan {
  PlanCounts* counts;
  Tile* tiles;  // heaviest first
  int most_tiles;

  SplitTile* split_tiles;
  int slots;
  int slot_rows;
  float* weighted;  // [slots, kv_heads, slot_rows, head_size]
  Mass* masses;     // [slots, kv_heads, slot_rows]

  HOTOPS_DEVICE int64_t partial_row(const AnyAttention& p, int slot, int kv_head, int row) const {
    return (int64_t{slot} * p.kv_heads + kv_head) * slot_rows + row;
  }
};

struct Row {
  int token;
  int position;
  int head;
};

HOTOPS_DEVICE Row row_of(const Tile& tile, int kv_head, int row) {
  const int member = tile.member + row;
  const int tokens =
      static_cast<int>(uint64_t{tile.inverse_group} * static_cast<uint32_t>(member) >> 31);
  return {tile.token + tokens, tile.position + tokens, (kv_head - tokens) * tile.group + member};
}

// These two go before and after the kernel that runs the tiles.
Plan plan_tiles(Call& call, const AnyAttention& problem, const AttentionPolicy& policy);
void merge_pieces(Call& call, const AnyAttention& problem, const Plan& plan);

// Hopper's kernel for a policy with a cluster, which needs no plan.
void run_spread(Call& call, const AnyAttention& problem, const AttentionPolicy& policy);

}  // namespace hotops::gpu
