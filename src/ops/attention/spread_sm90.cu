// A tile of a few rows, spread over a cluster, with the same bits as prefill_sm90.cu gives it.
//
// Cutting the context into pieces would change the order of the sums, so this cuts only where no
// sum is crossed. In a round, each block multiplies the queries with the keys of one step. Then
// each repeats the softmax of all those steps, a warp for each, and adds up its own columns of the
// values.
#include "gpu/divisor.h"
#include "gpu/hopper.h"
#include "ops/attention/prefill_policy.h"
#include "ops/attention/prefill_rows.h"

namespace hotops::gpu {
namespace {

constexpr int kOwnColumns = SpreadAttention::kBlockColumns;
constexpr int kOwnPacks = kOwnColumns / kPackColumns;
constexpr int kWarpKeys = SpreadAttention::kWarpKeys;

template <class Element, int Columns>
struct Shared {
  using T = Element;
  static constexpr int kColumns = Columns;
  static constexpr SpreadAttention kShape{Columns};
  static constexpr int kKeys = kShape.keys();
  static constexpr int kSteps = kShape.cluster();  // of a round
  static constexpr int kScorers = kKeys / kWarpKeys;

  T queries[kWarpRows * Columns];
  T keys[kKeys * Columns];
  // Rounds take two buffers in turn.
  T values[2][kSteps][kKeys * kOwnColumns];
  float4 products[2][kKeys / 8][kGroupLanes];  // as C fragments

  struct Step {
    uint4 weights[kKeys / 16][kGroupLanes];  // as A fragments
    Floats<2> peaks[kGroupLanes], sums[kGroupLanes];
  } steps[kSteps];

  // Permuting the packs spreads eight keys over the banks.
  HOTOPS_DEVICE T* value_pack(int buffer, int step, int key, int pack) {
    return values[buffer][step] + key * kOwnColumns + (pack ^ key / 2 % kOwnPacks) * kPackColumns;
  }
};

struct Job {
  Tile tile;
  int kv_head;
  int rank;
  Divisor block_size;

  HOTOPS_DEVICE int first_column() const { return rank * kOwnColumns; }
  HOTOPS_DEVICE LaneRows rows() const { return {tile, kv_head, lane_index() / 4}; }
};

template <class S>
struct Round {
  int key, end;
  int buffer = 0;

  HOTOPS_DEVICE explicit Round(const Tile& tile) : key(tile.keys.begin), end(tile.keys.end) {}

  HOTOPS_DEVICE int steps() const {
    return lesser((end - key + S::kKeys - 1) / S::kKeys, S::kSteps);
  }
  HOTOPS_DEVICE void advance() {
    key += S::kSteps * S::kKeys;
    buffer ^= 1;
  }
};

// In a round, all warps meet three times: for the products, for the peaks and for the weights.
// racecheck cannot follow barriers that only some of them take.
HOTOPS_DEVICE void meet() { team_barrier(1, thread_count()); }
HOTOPS_DEVICE void meet_cluster() {
  cluster_arrive_sharing();
  cluster_wait();
  meet();
}

// A warp that multiplies 16 keys of the block's step, and loads as many values of every step.
template <class S>
class Scorer {
  using T = typename S::T;
  static constexpr int kValueRows = S::kSteps / 2;  // of a lane in a round

 public:
  HOTOPS_DEVICE Scorer(const AnyAttention& p, const Job& job, S& shared, int index)
      : p_(p), job_(job), shared_(shared), first_(index * kWarpKeys) {}

  HOTOPS_DEVICE void run() {
    Round<S> round(job_.tile), next = round;
    const auto look_up_next = [&] {
      next.advance();
      if (next.steps() > 0) look_up(next.key);
    };
    look_up(round.key);
    await_previous_kernel();
    fetch(round.buffer);
    look_up_next();
    meet();  // for the queries
#pragma unroll 1
    for (; round.steps() > 0; round.advance()) {
      await_copies<1>();
      warp_barrier();
      score(round.buffer);
      await_copies<0>();
      meet_cluster();
      if (next.steps() > 0) fetch(next.buffer);
      meet();
      look_up_next();
      meet();
    }
    cluster_arrive_relaxed();
  }

 private:
  // A lane's last row is of the keys. The others are of the values, in even or in odd steps.
  HOTOPS_DEVICE int key_of_row(int first_key, int row) const {
    const int step = row == kValueRows ? job_.rank : 2 * row + lane_index() / kWarpKeys;
    return first_key + step * S::kKeys + first_ + lane_index() % kWarpKeys;
  }

  // Also asks L2 for the rows. With find_key(), each load would wait for the one before.
  HOTOPS_DEVICE void look_up(int first_key) {
    const KeyRange live = job_.tile.live;
    int64_t pages[kValueRows + 1] = {};
    const auto load = [&](auto type) {
#pragma unroll
      for (int row = 0; row <= kValueRows; ++row) {
        const int key = lesser(key_of_row(first_key, row), live.end - 1);
        pages[row] = *p_.block_tables.at<decltype(type)>(job_.tile.sequence,
                                                         job_.block_size.split(key).quotient);
      }
    };
    if (first_key < live.end)
      p_.block_tables.dtype == DType::int64 ? load(int64_t{}) : load(int32_t{});
#pragma unroll
    for (int row = 0; row <= kValueRows; ++row) {
      const int key = key_of_row(first_key, row);
      const View<3>& cache = row == kValueRows ? p_.key_cache : p_.value_cache;
      const T* place = cache.at<T>(static_cast<int>(pages[row]),
                                   job_.block_size.split(key).remainder, job_.kv_head);
      rows_[row] = live.holds(key) && pages[row] >= 0 && pages[row] < p_.blocks ? place : nullptr;
      if (row < kValueRows && rows_[row] != nullptr && job_.first_column() < p_.head_size)
        prefetch_line(rows_[row] + job_.first_column());
    }
#pragma unroll
    for (int column = lane_index() / kWarpKeys * kPanelColumns; column < S::kColumns;
         column += 2 * kPanelColumns) {
      if (rows_[kValueRows] != nullptr && column < p_.head_size)
        prefetch_line(rows_[kValueRows] + column);
    }
  }

  // A null row becomes zeros.
  HOTOPS_DEVICE void fetch(int buffer) const {
    copy_rows<S::kColumns>(p_, Panels<T>{shared_.keys, S::kKeys}, first_, kWarpKeys,
                           rows_[kValueRows]);
    commit_copies();

    const int pack = lane_index() % kOwnPacks;
    const int column = job_.first_column() + pack * kPackColumns;
#pragma unroll
    for (int done = 0; done < S::kSteps * kWarpKeys; done += kGroupLanes / kOwnPacks) {
      const int row = done % kGroupLanes + lane_index() / kOwnPacks;
      const T* from = shuffle_address(rows_[done / kGroupLanes], row);
      const bool is_live = from != nullptr && column < p_.head_size;
      copy_async(shared_.value_pack(buffer, done / kWarpKeys, first_ + row % kWarpKeys, pack),
                 is_live ? from + column : p_.query.at<T>(), is_live);
    }
    commit_copies();
  }

  HOTOPS_DEVICE void score(int buffer) const {
    const Panels<T> queries{shared_.queries, kWarpRows}, keys{shared_.keys, S::kKeys};
    const int lane = lane_index();
    float sums[2][4] = {};
#pragma unroll
    for (int pack = 0; pack < S::kColumns / kPackColumns; pack += 2) {
      uint32_t q[4], k[4];
      load_matrices(q, queries.pack(lane % 16, lane / 16, 0, pack));
      load_matrices(k, keys.pack(lane % 8 + lane / 16 * 8, lane / 8 % 2, first_, pack));
      mma<T>(sums[0], q, k[0], k[1]);
      mma<T>(sums[1], q, k[2], k[3]);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i)
      shared_.products[buffer][first_ / 8 + i][lane] = bit_cast<float4>(sums[i]);
  }

  const AnyAttention& p_;
  const Job& job_;
  S& shared_;
  int first_;  // of its keys in a step
  const T* rows_[kValueRows + 1];
};

// A warp turns one step of each round into weights. The maximum that those are relative to follows
// from the peaks of all steps so far.
template <class S>
HOTOPS_DEVICE void weigh_step(const AnyAttention& p, const Job& job, S& shared, int own_step) {
  const int lane = lane_index();
  typename S::Step& own = shared.steps[own_step];
  RunningSoftmax softmax;
  const auto follow = [&](int first, int end) {
#pragma unroll 1
    for (int step = first; step < end; ++step) softmax.follow(shared.steps[step].peaks[lane]);
  };
  await_previous_kernel();
  meet();
#pragma unroll 1
  for (Round<S> round(job.tile); round.steps() > 0; round.advance()) {
    meet_cluster();
    float products[S::kKeys / 8][4];
#pragma unroll
    for (int i = 0; i < S::kKeys / 8; ++i) {
      const uint4 pack = load_from_block(&shared.products[round.buffer][i][lane], own_step);
      memcpy(products[i], &pack, sizeof(pack));
    }
    const int key = round.key + own_step * S::kKeys;
    const bool masked = key < job.tile.clear.begin || key + S::kKeys > job.tile.clear.end;
    own.peaks[lane] = RunningSoftmax::find_peaks(p, job.rows(), key, masked, products);
    meet();

    follow(0, own_step + 1);
    own.sums[lane] = softmax.exponentiate(p, products);
    uint32_t weights[S::kKeys / 16][4];
    round_weights<typename S::T>(weights, products);
#pragma unroll
    for (int i = 0; i < S::kKeys / 16; ++i) own.weights[i][lane] = bit_cast<uint4>(weights[i]);
    meet();
    follow(own_step + 1, S::kSteps);
  }
  cluster_arrive_relaxed();
}

// One warp adds up the block's columns of the values.
template <class S>
HOTOPS_DEVICE void add_values(const AnyAttention& p, const Job& job, S& shared) {
  using T = typename S::T;
  const int lane = lane_index();
  await_previous_kernel();
  copy_rows<S::kColumns>(p, Panels<T>{shared.queries, kWarpRows}, 0, kWarpRows,
                         query_row<T>(p, job.tile, job.kv_head, lane));
  commit_copies();
  const Row own = row_of(job.tile, job.kv_head, lane);
  if (p.gate && lane < job.tile.rows && job.first_column() < p.head_size)
    prefetch_line(p.gate.at<T>(own.token, own.head) + job.first_column());
  await_copies<0>();
  meet();

  RunningSoftmax softmax;
  float weighted[kOwnPacks][4] = {};
#pragma unroll 1
  for (Round<S> round(job.tile); round.steps() > 0; round.advance()) {
    meet_cluster();
    meet();
    meet();
#pragma unroll 1
    for (int step = 0; step < round.steps(); ++step) {
      const typename S::Step& from = shared.steps[step];
      uint32_t weights[S::kKeys / 16][4], values[S::kKeys / 16][kOwnPacks / 2][4];
#pragma unroll
      for (int i = 0; i < S::kKeys / 16; ++i) {
        memcpy(weights[i], &from.weights[i][lane], sizeof(uint4));
#pragma unroll
        for (int j = 0; j < kOwnPacks / 2; ++j) {
          load_matrices_transposed(
              values[i][j],
              shared.value_pack(round.buffer, step, 16 * i + lane % 16, 2 * j + lane / 16));
        }
      }
      softmax.follow(from.peaks[lane]);
      softmax.add(from.sums[lane]);
      softmax.rescale(weighted);
#pragma unroll
      for (int i = 0; i < S::kKeys / 16; ++i) {
#pragma unroll
        for (int j = 0; j < kOwnPacks; ++j) {
          const uint32_t* v = values[i][j / 2] + j % 2 * 2;
          mma<T>(weighted[j], weights[i], v[0], v[1]);
        }
      }
    }
  }
  cluster_arrive_relaxed();
  store_rows<T>(p, job.rows(), {softmax.total(0), softmax.total(1)}, weighted, job.first_column());
}

template <class S>
__global__ void __maxnreg__(SpreadAttention::kRegisters)
    attend_spread(const __grid_constant__ AnyAttention p, int sequence_tiles, Divisor block_size) {
  static_assert(sizeof(S) == S::kShape.shared_bytes());
  const int cluster = static_cast<int>(blockIdx.x / S::kSteps);
  const int index = cluster / p.kv_heads;
  if (!p.settled) await_previous_kernel();
  const Job job{
      tile_of(p, index / sequence_tiles, index % sequence_tiles * kWarpRows, kWarpRows, S::kKeys),
      cluster % p.kv_heads, static_cast<int>(blockIdx.x % S::kSteps), block_size};
  if (job.tile.rows == 0) return await_previous_kernel();
  if (const int warp = shuffle(group_index(), 0); warp == 0) {
    add_values(p, job, shared_storage<S>());
  } else if (warp <= S::kScorers) {
    Scorer<S>(p, job, shared_storage<S>(), warp - 1).run();
  } else {
    weigh_step(p, job, shared_storage<S>(), warp - 1 - S::kScorers);
  }
  cluster_wait();  // Until here the other blocks may still read this one's products.
}

}  // namespace

void run_spread(Call& call, const AnyAttention& p, const AttentionPolicy& policy) {
  const auto sequence_tiles = static_cast<int>(SpreadAttention::sequence_tiles(p));
  with_half_type(p.dtype, [&](auto element) {
    with_constant<64, 128, 256>(padded_head_size(p.head_size), [&](auto columns) {
      launch_clusters(call, attend_spread<Shared<decltype(element), decltype(columns)::value>>,
                      p.sequences * sequence_tiles * p.kv_heads * policy.cluster, policy.cluster,
                      policy, p, sequence_tiles, Divisor(greater(p.block_size, 1)));
    });
  });
}

}  // namespace hotops::gpu
