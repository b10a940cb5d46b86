// What Hopper's products with plain and with packed weights share. A block stays on its SM and
// takes every so-manyth tile. One warp finds the tiles and posts them as orders, a warpgroup
// gathers their rows, and two consumer warpgroups take turns at the tensor cores.
#pragma once

#include "gpu/hopper.h"
#include "ops/moe/group_gemm_tiles.h"

namespace hotops::gpu {

using Element = uint16_t;  // of x, to those that only move it

constexpr int kConsumers = 2;
constexpr int kWarpgroupWarps = kWarpgroupThreads / kGroupLanes;
constexpr int kGranule = 8;  // of a tile's height
// A warpgroup moves rows in passes, a pack a thread.
constexpr int kPackLength = kPackBytes / sizeof(Element);
constexpr int kRowPacks = kTileRowBytes / kPackBytes;
constexpr int kPassRows = kWarpgroupThreads / kRowPacks;

HOTOPS_DEVICE int own_row() {
  return static_cast<int>(threadIdx.x % kWarpgroupThreads / kRowPacks);
}
HOTOPS_DEVICE int own_pack() { return static_cast<int>(threadIdx.x % kRowPacks); }

// Each consumer does its other work in the other's turn. The second one passes the first turn.
HOTOPS_DEVICE void await_turn(int consumer) {
  team_barrier(1 + consumer, kConsumers * kWarpgroupThreads);
}
HOTOPS_DEVICE void pass_turn(int consumer) {
  team_arrive(2 - consumer, kConsumers * kWarpgroupThreads);
}

inline int64_t persistent_blocks(const Hardware& hardware, int64_t tiles, int cluster) {
  return cluster * lesser(ceil_div(tiles, cluster), greater(hardware.sms / cluster, 1));
}

// A tile, as the other warps learn of it.
struct Order {
  int expert;  // negative after the last tile
  int first_row;
  int rows;
  int first_column;
  int shares_weights;  // with the cluster's other block
};

template <int Rows, int Slots>
struct OrderQueue {
  static constexpr int kRows = Rows;
  static constexpr int kSlots = Slots;

  Barrier posted[Slots], taken[Slots];
  Order orders[Slots];
  const Element* sources[Slots][Rows];  // of an order's rows

  HOTOPS_DEVICE void init(int reading_threads) {
    for (int slot = 0; slot < Slots; ++slot) {
      posted[slot].init(kGroupLanes);
      taken[slot].init(reading_threads);
    }
  }
};

// A warp's place in the queue.
template <class Queue>
class Inbox {
 public:
  HOTOPS_DEVICE explicit Inbox(Queue& queue) : queue_(queue) {}

  // Waits for the next order, and returns whether it is a tile. Its slot stays until close().
  HOTOPS_DEVICE bool open(Order& order) {
    queue_.posted[slot()].wait(ring_.parity);
    // The shuffles let the compiler keep all that follows from an order in uniform registers.
    const Order& posted = queue_.orders[slot()];
    order = {shuffle(posted.expert, 0), shuffle(posted.first_row, 0), shuffle(posted.rows, 0),
             shuffle(posted.first_column, 0), shuffle(posted.shares_weights, 0)};
    return order.expert >= 0;
  }

  HOTOPS_DEVICE int slot() const { return ring_.stage; }

  HOTOPS_DEVICE void close() {
    queue_.taken[slot()].arrive();
    ring_.advance();
  }

  HOTOPS_DEVICE bool take(Order& order) {
    const bool is_tile = open(order);
    close();
    return is_tile;
  }

 private:
  Queue& queue_;
  Ring<Queue::kSlots> ring_;
};

// also(tile, slot) may post more beside each order.
template <class Queue, class Also>
HOTOPS_DEVICE void post_orders(Queue& queue, const GroupGemmProblem& p, const Tiling& tiling,
                               int cluster, Also also) {
  const int rank = static_cast<int>(blockIdx.x) & (cluster - 1);
  TileFinder finder(p, tiling);
  Ring<Queue::kSlots> ring;
  for (uint32_t number = blockIdx.x - rank;; number += gridDim.x, ring.advance()) {
    GroupTile tile = finder.find(number);
    bool shares_weights = false;
    if (tile && cluster > 1) {
      // The blocks of a cluster keep step, so one that has no tile follows along with no rows.
      const GroupTile next = finder.find(number + 1);
      shares_weights =
          !next || (next.expert == tile.expert && next.column_tile == tile.column_tile);
      if (rank == 1 && next) tile = next;
      if (rank == 1 && !next) tile.rows = 0;
    }
    queue.taken[ring.stage].wait(ring.parity ^ 1);
    // The last row repeats, so that whole passes can be copied.
    for (int row = lane_index(); row < round_up(tile.rows, kPassRows); row += kGroupLanes)
      queue.sources[ring.stage][row] =
          input_row<Element>(p, tile.first_row + lesser(row, tile.rows - 1));
    if (lane_index() == 0) {
      queue.orders[ring.stage] = {tile.expert, tile.first_row, tile.rows,
                                  tile.column_tile * tiling.tile_columns, shares_weights};
    }
    also(tile, ring.stage);
    queue.posted[ring.stage].arrive();
    if (!tile) return;
  }
}

// Threads copy the rows, as the copy engine can neither follow an index nor stop at an expert's
// end. What a stage holds past them reaches only sums that are never stored.
template <class Storage>
HOTOPS_DEVICE void gather_rows(Storage& s, const GroupGemmProblem& p, int steps) {
  constexpr int kPasses = decltype(s.orders)::kRows / kPassRows;
  // A short queue needs its slot back, and so the sources take registers.
  constexpr bool kClosesEarly = decltype(s.orders)::kSlots <= 2;
  Inbox inbox(s.orders);
  Ring<std::extent_v<decltype(s.stages)>> ring;
  for (Order order; inbox.open(order);) {
    const Element* const* posted = s.orders.sources[inbox.slot()] + own_row();
    const Element* sources[kPasses];
    if constexpr (kClosesEarly) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) sources[pass] = posted[pass * kPassRows];
      inbox.close();
    }
    for (int step = 0; step < steps; ++step, ring.advance()) {
      const uint32_t start = (step * kRowPacks + own_pack()) * kPackLength;
      const bool inside = start < static_cast<uint32_t>(p.depth);
      char* const to = s.stages[ring.stage].inputs + swizzled_offset(own_row(), own_pack());
      s.empty[ring.stage].wait(ring.parity ^ 1);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const Element* const from =
            (kClosesEarly ? sources[pass] : posted[pass * kPassRows]) + (inside ? start : 0);
        if (pass * kPassRows < order.rows)
          copy_async(to + pass * kPassRows * kTileRowBytes, from, inside);
      }
      s.full[ring.stage].arrive_after_copies();
    }
    if constexpr (!kClosesEarly) inbox.close();
  }
}

// Calls body(constant) with the least multiple of Step, from Low to High, that holds `rows`.
template <int Low, int High, int Step = kGranule, class Body>
HOTOPS_DEVICE void with_height(int rows, Body body) {
  if constexpr (Low == High) {
    body(std::integral_constant<int, Low>{});
  } else {
    constexpr int kMiddle = (Low + High) / 2 / Step * Step;
    if (rows <= kMiddle)
      with_height<Low, kMiddle, Step>(rows, body);
    else
      with_height<kMiddle + Step, High, Step>(rows, body);
  }
}

}  // namespace hotops::gpu
