// Decode for latent attention, with TMA and wgmma. A block takes 64 rows and a piece of their keys.
//
// One warpgroup, the scorer, turns keys into weights. It keeps the queries in its registers, which
// leaves nearly all of shared memory to the keys. Two summers add up the weighted values, half of
// the columns each. They are the last to read a stage, so they also refill it.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // for steps of 48 keys

#include "gpu/hopper_mma.h"
#include "gpu/hopper_tensor_map.h"
#include "gpu/lookahead.h"
#include "ops/attention/decode_block.h"
#include "ops/attention/latent_tile.h"
#include "ops/attention/prefill_rows.h"

namespace hotops::gpu {
namespace {

using Layout = LatentDecodeTile;
constexpr int kRows = Layout::kRows;
constexpr int kKeys = Layout::kKeys;
constexpr int kStages = Layout::kStages;
constexpr int kBoxRows = 8;
constexpr int kStageBoxes = kKeys / kBoxRows;
constexpr int kBoxes = kStages * kStageBoxes;
constexpr int kPanels = kMaxKeySize / kPanelColumns;
constexpr int kLastPanel = kPanels - 1;  // which holds no values
constexpr int kPanelBytes = kBoxRows * kTileRowBytes;
constexpr int kBoxBytes = kPanels * kPanelBytes;
constexpr int kWarpgroupWarps = kWarpgroupThreads / kGroupLanes;
constexpr int kSummerThreads = Layout::kThreads - kWarpgroupThreads;
constexpr int kSummerColumns = kMaxHeadSize / 2;
constexpr int kSumPitch = kMaxHeadSize + 8;  // which spreads a fragment's rows over the banks
// The queries pass through the last boxes, on their way to the registers.
constexpr int kFirstQueryBox = kBoxes - kRows / kBoxRows;

// Ids for team_barrier.
enum Meeting { kScorer = 1, kSummers, kQueriesTaken, kEnded };

// Eight keys, which one copy moves. Once they are scored, their weights replace the last panel.
template <class T>
struct Box {
  T panels[kPanels][kBoxRows][kPanelColumns];

  using Weights = uint32_t[kRows][kBoxRows / 2];
  HOTOPS_DEVICE Weights& weights() { return reinterpret_cast<Weights&>(panels[kLastPanel]); }
};

template <class T>
struct Shared {
  union {
    Box<T> boxes[kBoxes];
    float sums[kRows][kSumPitch];  // in the end
  };
  T last_query_panel[kRows][kPanelColumns];  // for which the registers have no room
  float shrinks[kStages][kRows];
  Mass masses[kRows];
  Tile tile;
  Barrier full[kStages];
  Barrier weighed[kStages];

  HOTOPS_DEVICE Box<T>* stage(int index) { return boxes + index * kStageBoxes; }
};

// A block's rows and keys as the prefill kernels describe theirs, to share their softmax.
HOTOPS_DEVICE Tile tile_of(const AnyAttention& p, const DecodeGrid& grid,
                           const DecodeBlock& block) {
  const DecodeRow first = block.row(grid, 0);
  const DecodeRow last = block.row(grid, kRows - 1);
  Tile tile{};
  tile.sequence = block.sequence;
  tile.token = static_cast<int>(first.token);
  tile.position = first.position;
  tile.group = grid.group.value();
  tile.member = first.head - block.kv_head * tile.group;
  tile.inverse_group = grid.group.split(INT32_MAX).quotient + 1U;
  tile.rows = lesser(block.rows, kRows);
  tile.keys = tile.live = block.keys;
  tile.clear = {block.seen_from(p, last.position).begin, block.seen_from(p, first.position).end};
  return tile;
}

// Four lanes start copying a row, which becomes zeros if it is null.
template <class T>
HOTOPS_DEVICE void copy_row(const AnyAttention& p, Box<T>& box, T* last_panel, const T* row) {
  const int width = row != nullptr ? p.head_size : 0;
  if (row == nullptr) row = p.query.at<T>();
#pragma unroll 1
  for (int pack = lane_index() % 4; pack < kPanelPacks; pack += 4) {
    const int offset = swizzled_offset(lane_index() / 4, pack) / sizeof(T);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      copy_async((panel == kLastPanel ? last_panel : box.panels[panel][0]) + offset,
                 row + pack * kPackColumns + panel * kPanelColumns, panel * kPanelColumns < width);
    }
  }
}

// Past the piece's end a key has no place, so that whatever the cache holds there stays unread.
HOTOPS_DEVICE KeyPlace place_of(const AnyAttention& p, const DecodeGrid& grid,
                                const DecodeBlock& block, int key) {
  if (key >= block.keys.end) return {};
  const auto [index, offset] = grid.block_size.split(key);
  const int64_t page = p.block_tables.integer(block.sequence, index);
  return {page >= 0 && page < p.blocks ? static_cast<int>(page) : -1, offset};
}

// A warp loads a box, with four lanes for each key. The copy engine takes it if its keys are
// neighbours in one page. Keys are read once, so L2 had better keep the pieces for their merge.
template <class T>
HOTOPS_DEVICE void load_keys(const AnyAttention& p, const CUtensorMap& map, int kv_head,
                             KeyPlace own, Box<T>& box, Barrier& full) {
  const KeyPlace first{shuffle(own.block, 0), shuffle(own.offset, 0)};
  if (warp_any(!own || own.block != first.block || own.offset != first.offset + lane_index() / 4)) {
    const T* row = own ? p.key_cache.at<T>(own.block, own.offset, kv_head) : nullptr;
    copy_row(p, box, box.panels[kLastPanel][0], row);
    full.arrive_after_copies();
  } else if (elect_one()) {
    full.arrive_expecting(kBoxBytes);
    load_box<Eviction::EVICT_FIRST>(&box, map, full, 0, first.offset, 0, kv_head, first.block);
  } else {
    full.arrive();
  }
}

// Of a lane's two rows, which lie 8 apart.
HOTOPS_DEVICE int first_lane_row() {
  return group_index() % kWarpgroupWarps * kWarpRows + lane_index() / 4;
}

using QueryFragments = uint32_t[kLastPanel * kPanelColumns / 16][4];

// Each warp fetches its own rows.
template <class T>
HOTOPS_DEVICE void load_queries(const AnyAttention& p, Shared<T>& shared, int kv_head,
                                QueryFragments& queries) {
  Box<T>* const boxes = shared.boxes + kFirstQueryBox + 2 * group_index();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    copy_row(p, boxes[half], shared.last_query_panel[group_index() * kWarpRows + half * kBoxRows],
             query_row<T>(p, shared.tile, kv_head, first_lane_row() + half * kBoxRows));
  }
  commit_copies();
  await_copies<0>();
  warp_barrier();
  const Box<T>& box = boxes[lane_index() / 8 % 2];
#pragma unroll
  for (int i = 0; i < std::extent_v<QueryFragments>; ++i) {
    const int offset = swizzled_offset(lane_index() % 8, i % 4 * 2 + lane_index() / 16);
    load_matrices(queries[i], box.panels[i / 4][0] + offset / sizeof(T));
  }
  publish_shared_writes();
  team_arrive(kQueriesTaken, Layout::kThreads);
  team_barrier(kScorer, kWarpgroupThreads);
}

template <class T>
HOTOPS_DEVICE void start_scores(float (&products)[kStageBoxes][4], Shared<T>& shared, int stage,
                                const QueryFragments& queries) {
  constexpr int kHeld = std::extent_v<QueryFragments>;
  const Operand keys = Operand::at(shared.stage(stage), kPanelBytes, kBoxBytes);
  const Operand last_panel = Operand::at(shared.last_query_panel);
  begin_products();
#pragma unroll
  for (int i = 0; i < kMaxKeySize / 16; ++i) {
    const int bytes = i % 4 * 16 * sizeof(T);
    if (i < kHeld)
      wgmma<T>(flat(products), queries[i], keys + (i / 4 * kPanelBytes + bytes), i > 0);
    else
      wgmma<T>(flat(products), last_panel + bytes, keys + (i / 4 * kPanelBytes + bytes));
  }
  commit_products();
}

template <class T>
HOTOPS_DEVICE void score_keys(const AnyAttention& p, Shared<T>& shared, int kv_head, int steps) {
  QueryFragments queries;
  load_queries(p, shared, kv_head, queries);
  const LaneRows rows{shared.tile, kv_head, first_lane_row()};
  RunningSoftmax softmax;
  int held_back = -1;  // the stage whose weights the summers have yet to be told of, if any
  Ring<kStages> ring;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    float products[kStageBoxes][4];
    shared.full[ring.stage].wait(ring.parity);
    publish_shared_writes();  // those of copy_row
    start_scores(products, shared, ring.stage, queries);
    if (held_back >= 0) shared.weighed[held_back].arrive();
    const KeyRange clear = shared.tile.clear;
    const int key = shared.tile.keys.begin + step * kKeys;
    const bool masked = warp_any(key < clear.begin || key + kKeys > clear.end);
    await_products<0>();
    pin(products);

    softmax.weigh(p, rows, key, masked, products);
    team_barrier(kScorer, kWarpgroupThreads);  // All warps are done with the last panels.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (lane_index() % 4 == 0)
        shared.shrinks[ring.stage][rows.index(half)] = softmax.shrink(half);
#pragma unroll
      for (int box = 0; box < kStageBoxes; ++box) {
        shared.stage(ring.stage)[box].weights()[rows.index(half)][lane_index() % 4] =
            round_to_word<T>(products[box][2 * half], products[box][2 * half + 1]);
      }
    }
    publish_shared_writes();

    // If the next keys are there, their product goes ahead of this step's sums, which then keep the
    // tensor cores busy during the next softmax.
    held_back = ring.stage;
    ring.advance();
    if (step + 1 == steps || warp_any(!shared.full[ring.stage].has_ended(ring.parity))) {
      shared.weighed[held_back].arrive();
      held_back = -1;
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Mass mass = softmax.total(half);
    if (lane_index() % 4 == 0) shared.masses[rows.index(half)] = mass;
  }
  team_arrive(kEnded, Layout::kThreads);
}

using Sums = float[kSummerColumns / 8][4];

template <class T>
HOTOPS_DEVICE void start_sums(Sums& sums, Shared<T>& shared, int stage, int summer) {
  const float* const own = shared.shrinks[stage] + first_lane_row();
  const float shrinks[2] = {own[0], own[8]};
  if (warp_any(shrinks[0] != 1 || shrinks[1] != 1)) {
#pragma unroll
    for (int i = 0; i < kSummerColumns / 2; ++i) flat(sums)[i] *= shrinks[i / 2 % 2];
  }
  Box<T>& first = *shared.stage(stage);
  const Operand weights = Operand::unswizzled(first.weights(), kBoxBytes, 8 * kPackBytes);
  const Operand values =
      Operand::at(first.panels[summer * kSummerColumns / kPanelColumns], kPanelBytes, kBoxBytes);
  pin(sums);
  begin_products();
#pragma unroll
  for (int box = 0; box < kStageBoxes; box += 2)
    wgmma<T, Major::K, Major::MN>(flat(sums), weights + box * kBoxBytes, values + box * kBoxBytes);
  commit_products();
}

// Shared memory turns the fragments into rows.
template <class T>
HOTOPS_DEVICE void store_rows(const AnyAttention& p, const Pieces& pieces, const DecodePlace& place,
                              Shared<T>& shared, int summer, const Sums& sums) {
  team_barrier(kEnded, Layout::kThreads);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_lane_row() + 8 * half;
    if (row >= shared.tile.rows) continue;
    auto* to = reinterpret_cast<float2*>(shared.sums[row] + summer * kSummerColumns);
#pragma unroll
    for (int i = 0; i < kSummerColumns / 8; ++i)
      to[4 * i + lane_index() % 4] = {sums[i][2 * half], sums[i][2 * half + 1]};
  }
  team_barrier(kSummers, kSummerThreads);
  const Tile tile = shared.tile;
#pragma unroll 1
  for (int index = group_index() - kWarpgroupWarps; index < tile.rows;
       index += kSummerThreads / kGroupLanes) {
    const Row row = row_of(tile, place.kv_head, index);
    pieces.store_row<T>(p, row.token, row.head, place.piece, shared.masses[index],
                        shared.sums[index]);
  }
}

template <class T>
HOTOPS_DEVICE void sum_values(const AnyAttention& p, const Pieces& pieces, const DecodeGrid& grid,
                              const DecodeBlock& block, const CUtensorMap& map, Shared<T>& shared,
                              int steps) {
  const int warp = shuffle(group_index(), 0) - kWarpgroupWarps;
  const int summer = warp / kWarpgroupWarps;
  const int own_key = block.keys.begin + warp * kBoxRows + lane_index() / 4;
  const auto look_up = [&](int step) { return place_of(p, grid, block, own_key + step * kKeys); };
  const auto load = [&](int step, int stage, KeyPlace place) {
    if (step >= steps) return;
    // Every summer has read the stage's shrinks, so every one must let go of them.
    if (warp >= kStageBoxes) return shared.full[stage].arrive();
    load_keys(p, map, block.kv_head, place, shared.stage(stage)[warp], shared.full[stage]);
  };

  KeyPlace next = look_up(0);
  await_previous_kernel();
#pragma unroll 1
  for (int step = 0; step < kStages; ++step) {
    if (step == kFirstQueryBox / kStageBoxes) team_barrier(kQueriesTaken, Layout::kThreads);
    load(step, step, next);
    next = look_up(step + 1);
  }

  Sums sums = {};
  Ring<kStages> ring;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    shared.weighed[ring.stage].wait(ring.parity);
    start_sums(sums, shared, ring.stage, summer);
    next = look_up(step + kStages);
    await_products<0>();
    pin(sums);
    team_barrier(kSummers, kSummerThreads);
    load(step + kStages, ring.stage, next);
  }
  store_rows(p, pieces, block, shared, summer, sums);
}

template <class T>
__global__ void __launch_bounds__(Layout::kThreads, 1)
    decode_latent(const __grid_constant__ AnyAttention p, const __grid_constant__ Pieces pieces,
                  const __grid_constant__ DecodeGrid grid, const __grid_constant__ CUtensorMap map,
                  Lookahead ahead) {
  static_assert(sizeof(Shared<T>) <= Layout::kSharedBytes);
  Shared<T>& shared = shared_storage<Shared<T>>();
  const DecodePlace place(grid);
  prefetch_ahead(ahead);
  if (thread_index() == 0) {
    prefetch_map(map);
    for (Barrier& full : shared.full) full.init(kSummerThreads);
    for (Barrier& weighed : shared.weighed) weighed.init(kWarpgroupThreads);
    publish_barriers();
  }
  if (!p.settled) await_previous_kernel();

  const DecodeBlock block(p, pieces, grid, place);
  if (!block.has_work(pieces)) return await_previous_kernel();
  if (thread_index() == 0) shared.tile = tile_of(p, grid, block);
  block_barrier();

  const int steps = shuffle(ceil_div(greater(block.keys.end - block.keys.begin, 0), kKeys), 0);
  if (warpgroup_index() == 0) {
    grow_registers<Layout::kScorerRegisters>();
    await_previous_kernel();
    score_keys(p, shared, block.kv_head, steps);
  } else {
    shrink_registers<Layout::kSummerRegisters>();
    sum_values(p, pieces, grid, block, map, shared, steps);
  }
}

// With the panels as an axis of their own, one copy moves whole keys.
CUtensorMap map_of_boxes(const Call& call, const AnyAttention& p) {
  // An empty cache is never read, but a map needs an address and a size.
  const View<3>& cache = p.key_cache;
  return tensor_map(call, p.dtype, cache ? cache.data : p.query.data,
                    {{kPanelColumns, 1, kPanelColumns},
                     {greater(p.block_size, 1), cache.stride[1], kBoxRows},
                     {p.head_size / kPanelColumns, kPanelColumns, kPanels},
                     {p.kv_heads, cache.stride[2], 1},
                     {greater(p.blocks, 1), cache.stride[0], 1}});
}

void run(Call& call, const DecodeProblem& decode, const AttentionPolicy& policy) {
  const AnyAttention problem = any_attention(decode);
  const Pieces pieces = plan_pieces(call, problem, policy);
  const DecodeGrid grid(problem, policy, pieces);
  const CUtensorMap map = map_of_boxes(call, problem);
  with_half_type(problem.dtype, [&](auto element) {
    launch_looking_ahead(call, decode_latent<decltype(element)>, grid.blocks(problem.sequences),
                         policy, problem, pieces, grid, map);
  });
  merge_pieces(call, problem, pieces);
}

HOTOPS_PROVIDE(decode_attention_kernel, GpuTier::sm90, run);

}  // namespace
}  // namespace hotops::gpu
