// What both tensor-core decode kernels do alike. A block takes some rows of a KV head, and one
// piece of a sequence's context. A row is one query head of one of the sequence's few tokens.
#pragma once

#include "gpu/reduce.h"
#include "gpu/stages.h"
#include "ops/attention/pieces.h"

namespace hotops::gpu {

constexpr int kTileRows = kDecodeRows;
constexpr int kTileKeys = 16;
constexpr int kCacheLineBytes = 128;

struct DecodeGrid {
  Divisor row_blocks;  // of a KV head
  Divisor kv_heads;
  Divisor pieces;
  Divisor block_size;
  Divisor group;
  Divisor key_tiles;  // of a stage
  int rows;           // of a block
  int stages;

  DecodeGrid(const AnyAttention& p, const AttentionPolicy& policy, const Pieces& plan)
      : row_blocks(ceil_div(p.max_queries * p.group(), policy.rows)),
        kv_heads(p.kv_heads),
        pieces(plan.launched),
        block_size(p.block_size),
        group(p.group()),
        key_tiles(policy.piece_keys / kTileKeys),
        rows(policy.rows),
        stages(policy.stages) {}

  int64_t blocks(int64_t sequences) const {
    return sequences * pieces.value() * kv_heads.value() * row_blocks.value();
  }
};

// Which part of the batch is a block's. It reads no memory.
struct DecodePlace {
  int sequence, piece, kv_head, first_row;

  HOTOPS_DEVICE explicit DecodePlace(const DecodeGrid& grid) {
    const Divisor::Parts by_rows = grid.row_blocks.split(blockIdx.x);
    const Divisor::Parts by_head = grid.kv_heads.split(by_rows.quotient);
    const Divisor::Parts by_piece = grid.pieces.split(by_head.quotient);
    sequence = by_piece.quotient;
    piece = by_piece.remainder;
    kv_head = by_head.remainder;
    first_row = by_rows.remainder * grid.rows;
  }
};

struct DecodeRow {
  int64_t token;
  int head;
  int position;
};

// A block's work, once it has read its sequence's lengths.
struct DecodeBlock : DecodePlace {
  DecodedSequence own;
  int rows;  // from first_row to the sequence's last
  KeyRange keys;

  HOTOPS_DEVICE DecodeBlock(const AnyAttention& p, const Pieces& pieces, const DecodeGrid& grid,
                            const DecodePlace& place)
      : DecodePlace(place),
        own(p, sequence),
        rows(own.queries * grid.group.value() - first_row),
        keys(pieces.piece(own.context(p), piece)) {}

  HOTOPS_DEVICE bool has_keys() const { return keys.begin < keys.end; }

  // Without keys, it still owes zeros if its piece is the only one.
  HOTOPS_DEVICE bool has_work(const Pieces& pieces) const {
    return rows > 0 && (has_keys() || pieces.values == nullptr);
  }

  // Past the end it repeats the last row.
  HOTOPS_DEVICE DecodeRow row(const DecodeGrid& grid, int index) const {
    const auto [query, member] = grid.group.split(first_row + lesser(index, rows - 1));
    return {own.first_token + query, kv_head * grid.group.value() + member,
            own.keys - own.queries + query};
  }

  // The piece's keys that a row sees, give or take those before the piece.
  HOTOPS_DEVICE KeyRange seen_from(const AnyAttention& p, int position) const {
    return visible_keys(p, position, keys.end);
  }

  // A key's page and its offset there. Past the end it repeats the last key.
  HOTOPS_DEVICE Divisor::Parts page_of(const DecodeGrid& grid, int key) const {
    return grid.block_size.split(lesser(key, keys.end - 1));
  }
};

// Starts copies of four rows, eight lanes to each. A null row becomes zeros.
template <class T, int D, class... Hint>
HOTOPS_DEVICE void copy_four_rows(T* tile, int first_row, const T* from, const AnyAttention& p,
                                  Hint... hint) {
  const int first = lane_index() % 8 * 8;
  const int width = from != nullptr ? p.head_size - first : 0;
  const T* source = from != nullptr ? from + first : p.query.at<T>();
#pragma unroll
  for (int column = 0; column < D; column += 64) {
    copy_async(tile + tile_offset<D>(first_row + lane_index() / 8, first / 8) + column,
               source + column, column < width, hint...);
  }
}

// Each of these three gives a lane's part in loading matrices from rows of D columns. The first
// gives the two B fragments of 8 queries' 32 columns, and the second the A fragment of 16 keys' 16
// columns. The last, transposed, gives the A fragment of 16 values' 16 columns.
template <int D>
HOTOPS_DEVICE int query_offset(int index) {
  return tile_offset<D>(lane_index() % 8, index % 2 * 4 + lane_index() / 8) + index / 2 * 64;
}
template <int D>
HOTOPS_DEVICE int key_offset(int index) {
  return tile_offset<D>(lane_index() % 16, index % 4 * 2 + lane_index() / 16) + index / 4 * 64;
}
template <int D>
HOTOPS_DEVICE int value_offset(int index) {
  const int lane = lane_index();
  return tile_offset<D>(lane / 16 * 8 + lane % 8, index % 4 * 2 + lane / 8 % 2) + index / 4 * 64;
}

void run_wide_decode(Call& call, const AnyAttention& problem, const Pieces& pieces,
                     const AttentionPolicy& policy);

}  // namespace hotops::gpu
