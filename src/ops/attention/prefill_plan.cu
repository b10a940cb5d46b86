// One block cuts a batch into tiles, cuts the contexts that would keep an SM busy for too long into
// pieces, and sorts them all by weight. A second kernel joins the pieces' results.
#include "gpu/reduce.h"
#include "ops/attention/prefill_plan.h"

namespace hotops::gpu {
namespace {

constexpr int kPlanThreads = 512;
constexpr int kMergeThreads = 256;

// Four ranks to each doubling of the weight. Tiles of one rank stay roughly in order, so those that
// run together mostly read the same keys.
constexpr int kRanks = 128;

struct Cuts {
  int rows;
  int step_keys;
  int places;  // at least as many as there are uncut tiles
  int most_pieces;
  int fewest_piece_keys;
  int alignment;  // of a tile's first key
};

struct Tally {
  int ranks[kRanks];
  float exchange[kPlanThreads / kGroupLanes];
  int rank_sums[kRanks / kGroupLanes];
  int slots;
  int split_tiles;
};

HOTOPS_DEVICE int rank_of(int steps) {
  constexpr uint32_t kOne = 0x3f800000;
  return kRanks - 1 -
         static_cast<int>((bit_cast<uint32_t>(static_cast<float>(steps)) - kOne) >> 21);
}

// Every sequence gets one place more than its rows fill, so its first is known without a prefix
// sum.
HOTOPS_DEVICE int first_place(const AnyAttention& p, const Cuts& cuts, int sequence) {
  return static_cast<int>(first_query(p, sequence)) * p.group() / cuts.rows + sequence;
}

// A place that is not needed gives a tile without rows.
HOTOPS_DEVICE Tile tile_at(const AnyAttention& p, const Cuts& cuts, int place) {
  int sequence = 0;
  for (int end = static_cast<int>(p.sequences); end - sequence > 1;) {
    const int middle = (sequence + end) / 2;
    (first_place(p, cuts, middle) <= place ? sequence : end) = middle;
  }
  const int64_t first_row = int64_t{place - first_place(p, cuts, sequence)} * cuts.rows;
  return tile_of(p, sequence, first_row, cuts.rows, cuts.alignment);
}

__global__ void __launch_bounds__(kPlanThreads) make_plan(AnyAttention p, Cuts cuts, Plan plan) {
  Tally& tally = *shared_memory<Tally>();
  const int thread = thread_index();
  if (thread < kRanks) tally.ranks[thread] = 0;
  if (thread == 0) tally.slots = tally.split_tiles = 0;
  await_previous_kernel();

  const Tile own = thread < cuts.places ? tile_at(p, cuts, thread) : Tile{};
  const auto for_each_tile = [&](auto body) {
    for (int place = thread; place < cuts.places; place += thread_count()) {
      const Tile tile = place == thread ? own : tile_at(p, cuts, place);
      if (tile.rows > 0) body(tile, ceil_div(tile.keys.end - tile.keys.begin, cuts.step_keys));
    }
  };

  // A tile gets pieces in proportion to its weight, so the slots cannot run out.
  float total = 0;
  for_each_tile([&](const Tile&, int steps) { total += static_cast<float>(steps); });
  total = thread_sum(total, thread_count(), tally.exchange);
  const float pieces_per_step = static_cast<float>(kPiecesPerShare * cuts.most_pieces) / total;
  const auto pieces_of = [&](const Tile& tile, int steps) {
    const int keys = tile.keys.end - tile.keys.begin;
    const int fair = static_cast<int>(static_cast<float>(steps) * pieces_per_step);
    return greater(lesser(lesser(fair, cuts.most_pieces), keys / cuts.fewest_piece_keys), 1);
  };

  // Count the tiles of each rank, and turn the counts into where each rank begins.
  for_each_tile([&](const Tile& tile, int steps) {
    const int pieces = pieces_of(tile, steps);
    atomic_add(&tally.ranks[rank_of(steps / pieces)], pieces);
  });
  block_barrier();
  const int count = thread < kRanks ? tally.ranks[thread] : 0;
  int end = running_sum(count);
  if (thread < kRanks && lane_index() == kGroupLanes - 1) tally.rank_sums[group_index()] = end;
  block_barrier();
  if (thread < kRanks) {
    for (int group = 0; group < group_index(); ++group) end += tally.rank_sums[group];
    tally.ranks[thread] = end - count;
  }
  block_barrier();

  for_each_tile([&](Tile tile, int steps) {
    const int pieces = pieces_of(tile, steps);
    Tile* to = plan.tiles + atomic_add(&tally.ranks[rank_of(steps / pieces)], pieces);
    if (pieces > 1) {
      tile.slot = atomic_add(&tally.slots, pieces);
      plan.split_tiles[atomic_add(&tally.split_tiles, 1)] = {tile, pieces};
    }
    for (int piece = 0; piece < pieces; ++piece, ++tile.slot) {
      const int piece_steps = steps / pieces + (piece < steps % pieces ? 1 : 0);
      tile.keys.end = tile.keys.begin + piece_steps * cuts.step_keys;
      to[piece] = tile;
      tile.keys.begin = tile.keys.end;
    }
  });
  block_barrier();
  if (thread == kRanks - 1) *plan.counts = {end, tally.split_tiles, 0};
}

// A group of lanes takes a row, and each lane a pack of its columns.
template <class T>
__global__ void __launch_bounds__(kMergeThreads) merge_rows(AnyAttention p, Plan plan) {
  using Wide = Pack<float>;
  await_previous_kernel();
  const int heads = plan.counts->split_tiles * p.kv_heads;
  const int groups = static_cast<int>(gridDim.x) * group_count();
  const int first = group_index() * static_cast<int>(gridDim.x) + static_cast<int>(blockIdx.x);
  for (int index = first; index < heads * plan.slot_rows; index += groups) {
    const auto& [tile, pieces] = plan.split_tiles[index % heads / p.kv_heads];
    const int kv_head = index % p.kv_heads;
    const int row = index / heads;
    if (row >= tile.rows) continue;
    const int64_t start = plan.partial_row(p, tile.slot, kv_head, row);
    const int64_t stride = plan.partial_row(p, 1, 0, 0);

    Mass mass;
    for (int piece = lane_index(); piece < pieces; piece += kGroupLanes) {
      mass.max = fmaxf(mass.max, plan.masses[start + piece * stride].max);
    }
    mass.max = lane_max(mass.max);

    const int column = lane_index() * 2 * Wide::kLength;
    if (column >= p.head_size) continue;
    Floats<2 * Wide::kLength> sum{};
#pragma unroll 8
    for (int piece = 0; piece < pieces; ++piece) {
      const Mass part = plan.masses[start + piece * stride];
      const float* weighted = plan.weighted + (start + piece * stride) * p.head_size + column;
      const auto low = Wide::load(weighted).values();
      const auto high = Wide::load(weighted + Wide::kLength).values();
      const float share = exp2f(part.max - finite_or_zero(mass.max));
      mass.sum += share * part.sum;
#pragma unroll
      for (int i = 0; i < Wide::kLength; ++i) {
        sum[i] += share * low[i];
        sum[i + Wide::kLength] += share * high[i];
      }
    }

    const Row at = row_of(tile, kv_head, row);
    const RowEnd end = end_row(p, at.head, mass);
    const bool gated = p.gate && mass.sum != 0;
    const auto gate = gated ? Pack<T>::load(p.gate.at<T>(at.token, at.head) + column) : Pack<T>{};
#pragma unroll
    for (int i = 0; i < Pack<T>::kLength; ++i) {
      sum[i] *= gated ? end.factor * sigmoid(gate.values()[i]) : end.factor;
    }
    Pack<T>::round(sum).store(p.out.at<T>(at.token, at.head) + column);
    if (p.lse && column == 0) *p.lse.at<float>(at.head, at.token) = end.lse;
  }
}

}  // namespace

Plan plan_tiles(Call& call, const AnyAttention& problem, const AttentionPolicy& policy) {
  const int64_t rows = problem.tokens * problem.group();
  const int64_t piece_keys = policy.fewest_piece_keys;
  const Cuts cuts{policy.rows,
                  policy.piece_keys,
                  static_cast<int>(rows / policy.rows + problem.sequences),
                  policy.splits,
                  static_cast<int>(piece_keys),
                  policy.invariant ? policy.piece_keys : kKeyAlignment};
  const int64_t most_pieces = lesser(problem.table_keys / piece_keys, policy.splits);

  Plan plan{};
  if (most_pieces > 1) {
    plan.slots =
        static_cast<int>(lesser(most_pieces * cuts.places, kPiecesPerShare * policy.splits));
    plan.slot_rows = static_cast<int>(lesser(rows, policy.rows));
    const int64_t partial_rows = int64_t{plan.slots} * problem.kv_heads * plan.slot_rows;
    plan.split_tiles = call.scratch<SplitTile>(plan.slots / 2);
    plan.weighted = call.scratch<float>(partial_rows * problem.head_size);
    plan.masses = call.scratch<Mass>(partial_rows);
  }
  plan.most_tiles = cuts.places + plan.slots;
  plan.tiles = call.scratch<Tile>(plan.most_tiles);
  plan.counts = call.scratch<PlanCounts>(1);

  const int threads = lesser(kPlanThreads, call.hardware().threads_per_block);
  launch(call, make_plan, 1, block_of(threads, sizeof(Tally)), problem, cuts, plan);
  return plan;
}

void merge_pieces(Call& call, const AnyAttention& problem, const Plan& plan) {
  if (plan.slots == 0) return;
  with_half_type(problem.dtype, [&](auto element) {
    launch(call, merge_rows<decltype(element)>, 2 * call.hardware().sms, block_of(kMergeThreads),
           problem, plan);
  });
}

}  // namespace hotops::gpu
