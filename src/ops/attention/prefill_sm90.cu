// Attention over block tables with TMA and wgmma. A block stays on its SM and takes tiles from the
// plan, heaviest first.
//
// Of the producer's four warps one takes tiles and loads keys, one loads values, and two load
// queries. The consumers have 64 of a tile's rows each. They take turns on the tensor cores, so
// one's softmax runs under the others' products. A turn multiplies one step's keys and the step
// before's values, also from one tile to the next: the pipeline never drains.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // for steps of 80 keys

#include "gpu/hopper_mma.h"
#include "gpu/hopper_tensor_map.h"
#include "ops/attention/prefill_policy.h"
#include "ops/attention/prefill_rows.h"

namespace hotops::gpu {
namespace {

constexpr int kConsumerRows = Sm90Attention::kConsumerRows;
constexpr int kBoxKeys = Sm90Attention::kBoxKeys;
constexpr int kWarpgroupWarps = kWarpgroupThreads / kGroupLanes;
constexpr int kQueuedJobs = 4;
static_assert(kKeyAlignment % kBoxKeys == 0);

struct CacheMaps {
  CUtensorMap boxes;
  CUtensorMap single_keys;
};

// A job without rows is the last.
struct Job {
  Tile tile;
  int kv_head;
};

template <int Stages>
struct Handover {
  Barrier full[Stages];
  Barrier empty[Stages];

  HOTOPS_DEVICE void init(int writers, int readers) {
    for (int stage = 0; stage < Stages; ++stage) {
      full[stage].init(writers);
      empty[stage].init(readers);
    }
  }
  HOTOPS_DEVICE void await_full(Ring<Stages> at) { full[at.stage].wait(at.parity); }
  HOTOPS_DEVICE void await_empty(Ring<Stages> at) { empty[at.stage].wait(at.parity ^ 1); }
  // For what only products read: a warp counts as one reader.
  HOTOPS_DEVICE void release(Ring<Stages> at) {
    if (elect_one()) empty[at.stage].arrive();
  }
};

template <class Element, int Columns>
struct Shared {
  using T = Element;
  static constexpr int kColumns = Columns;
  static constexpr int kPanels = Columns / kPanelColumns;
  static constexpr Sm90Attention kShape = Sm90Attention::of(Columns);
  static constexpr int kConsumers = kShape.consumers;
  static constexpr int kKeys = kShape.keys;
  static constexpr int kStages = kShape.stages;
  using Stages = T[kStages][kPanels][kKeys][kPanelColumns];

  T queries[kConsumers][kPanels][kConsumerRows][kPanelColumns];
  Stages keys;
  Stages values;
  Job jobs[kQueuedJobs];
  Handover<1> query_handover[kConsumers];
  Handover<kStages> key_handover;
  Handover<kStages> value_handover;
  Handover<kQueuedJobs> job_handover;

  HOTOPS_DEVICE const Job& await_job(Ring<kQueuedJobs> at) {
    job_handover.await_full(at);
    return jobs[at.stage];
  }
  // Every thread reads a job, so every thread must let go of it.
  HOTOPS_DEVICE void release_job(Ring<kQueuedJobs> at) { job_handover.empty[at.stage].arrive(); }
};

// One warp loads a job's keys or values. Whatever is not live is asked of page -1, for which the
// copy engine writes zeros. A box that is partly live, or lies in two pages, goes key by key.
template <class S>
HOTOPS_DEVICE void load_steps(const AnyAttention& p, const Job& job, const CacheMaps& maps,
                              typename S::Stages& stages, Handover<S::kStages>& handover,
                              Ring<S::kStages>& ring) {
  constexpr int kBoxes = S::kKeys / kBoxKeys;
  const KeyRange keys = job.tile.keys;
  const KeyRange live = job.tile.live;
  const int sequence = job.tile.sequence;
  const int kv_head = shuffle(job.kv_head, 0);
  const auto look_up = [&](int key) {
    return live.holds(key) ? find_key(p, sequence, key) : KeyPlace{};
  };
  const auto place_in = [](KeyPlace place, int lane) {
    return KeyPlace{shuffle(place.block, lane), shuffle(place.offset, lane)};
  };
  const auto load = [&](const CUtensorMap& map, int row, KeyPlace place) {
#pragma unroll
    for (int panel = 0; panel < S::kPanels; ++panel) {
      load_box(stages[ring.stage][panel][row], map, handover.full[ring.stage],
               panel * kPanelColumns, place.offset, kv_head, place.block);
    }
  };

  for (int key = keys.begin; __all_sync(~0U, key < keys.end); key += S::kKeys, ring.advance()) {
    const int first = key + lane_index() % kBoxes * kBoxKeys;
    const KeyPlace own = look_up(first);
    const bool whole = first >= live.begin && first + kBoxKeys <= live.end &&
                       own.offset + kBoxKeys <= p.block_size;
    const uint32_t broken = __ballot_sync(~0U, !whole && first < live.end) % (1U << kBoxes);

    // This warp must keep pace with the tensor cores, so its usual path is straight.
    KeyPlace places[kBoxes];
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) places[box] = place_in(own, box);
    handover.await_empty(ring);
    if (broken == 0) {
      if (elect_one()) {
        handover.full[ring.stage].arrive_expecting(sizeof(stages[0]));
#pragma unroll
        for (int box = 0; box < kBoxes; ++box) load(maps.boxes, box * kBoxKeys, places[box]);
      }
      continue;
    }

    if (elect_one()) handover.full[ring.stage].arrive_expecting(sizeof(stages[0]));
#pragma unroll 1
    for (int box = 0; box < kBoxes; ++box) {
      if ((broken >> box & 1) == 0) {
        const KeyPlace place = place_in(own, box);
        if (elect_one()) load(maps.boxes, box * kBoxKeys, place);
        continue;
      }
      const KeyPlace single = look_up(key + box * kBoxKeys + lane_index() % kBoxKeys);
#pragma unroll 4
      for (int row = 0; row < kBoxKeys; ++row) {
        const KeyPlace place = place_in(single, row);
        if (elect_one()) load(maps.single_keys, box * kBoxKeys + row, place);
      }
    }
  }
}

template <class S>
HOTOPS_DEVICE void take_jobs_and_load_keys(const AnyAttention& p, const Plan& plan,
                                           const CacheMaps& maps, S& shared) {
  const int count = plan.counts->tiles * p.kv_heads;
  int index = static_cast<int>(blockIdx.x);
  Ring<S::kStages> ring;
  for (Ring<kQueuedJobs> at;; at.advance()) {
    shared.job_handover.await_empty(at);
    if (elect_one()) {
      const Tile tile = index < count ? plan.tiles[index / p.kv_heads] : Tile{};
      shared.jobs[at.stage] = {tile, index % p.kv_heads};
      shared.job_handover.full[at.stage].arrive();
    }
    if (index >= count) return;
    load_steps<S>(p, shared.await_job(at), maps, shared.keys, shared.key_handover, ring);
    shared.release_job(at);
    if (lane_index() == 0) index = static_cast<int>(gridDim.x) + atomicAdd(&plan.counts->taken, 1);
    index = shuffle(index, 0);
  }
}

template <class S, class Body>
HOTOPS_DEVICE void for_each_job(S& shared, Body body) {
  for (Ring<kQueuedJobs> at; shared.await_job(at).tile.rows > 0; at.advance()) {
    body(shared.jobs[at.stage]);
    shared.release_job(at);
  }
}

// One warp loads half of each consumer's queries. A tile's rows may begin and end within a token,
// which no box describes, so these are plain copies. They cannot start before the last job's
// queries are done with, so L2 fetches them first.
template <class S>
HOTOPS_DEVICE void load_queries(const AnyAttention& p, S& shared, int half) {
  using T = typename S::T;
  const int own_row = half * kGroupLanes + lane_index();
  Ring<1> ring;
  for_each_job(shared, [&](const Job& job) {
    const auto prefetch_rows = [&](const View<2>& tensor) {
#pragma unroll 1
      for (int row = own_row; row < job.tile.rows; row += kConsumerRows) {
        const Row at = row_of(job.tile, job.kv_head, row);
        const T* data = tensor.at<T>(at.token, at.head);
#pragma unroll
        for (int column = 0; column < S::kColumns; column += kPanelColumns) {
          if (column < p.head_size) asm volatile("prefetch.global.L2 [%0];" ::"l"(data + column));
        }
      }
    };
    prefetch_rows(p.query);
#pragma unroll 1
    for (int consumer = 0; consumer < S::kConsumers; ++consumer) {
      const Panels<T> queries{shared.queries[consumer][0][0], kConsumerRows};
      const T* row = query_row<T>(p, job.tile, job.kv_head, consumer * kConsumerRows + own_row);
      shared.query_handover[consumer].await_empty(ring);
      copy_rows<S::kColumns>(p, queries, half * kGroupLanes, kGroupLanes, row);
      shared.query_handover[consumer].full[0].arrive_after_copies();
    }
    ring.advance();
    if (p.gate) prefetch_rows(p.gate);
  });
  commit_copies();
  await_copies<0>();
}

template <class S>
class Consumer {
 public:
  HOTOPS_DEVICE Consumer(const AnyAttention& p, S& shared, int index)
      : p_(p), shared_(shared), index_(index) {}

  HOTOPS_DEVICE void run(const Plan& plan) {
    if (!take_job()) return;
    if (index_ == kConsumers - 1) pass_turn();
    step<false>();
    for (bool more = true; more;) {
      while (key_ < end_) {
        step<true>();
        softmax_.rescale(weighted_);
      }
      ended_ = {job_, softmax_};
      job_.advance();
      more = take_job();
      if (more) {
        step<true>();
      } else {
        start_values();
        await_values();
      }
      finish_job(plan);
    }
    if (index_ == 0) await_turn();
  }

 private:
  using T = typename S::T;
  static constexpr int kKeys = S::kKeys;
  static constexpr int kConsumers = S::kConsumers;

  HOTOPS_DEVICE void await_turn() { team_barrier(1 + index_, 2 * kWarpgroupThreads); }
  HOTOPS_DEVICE void pass_turn() {
    team_arrive(1 + (index_ + 1) % kConsumers, 2 * kWarpgroupThreads);
  }

  HOTOPS_DEVICE LaneRows rows_of(Ring<kQueuedJobs> at) const {
    const Job& job = shared_.jobs[at.stage];
    const int warp = group_index() - kWarpgroupWarps;
    return {job.tile, job.kv_head, warp * kWarpRows + lane_index() / 4};
  }

  HOTOPS_DEVICE bool take_job() {
    const Tile& tile = shared_.await_job(job_).tile;
    if (shuffle(tile.rows, 0) == 0) return false;
    key_ = shuffle(tile.keys.begin, 0);
    end_ = shuffle(tile.keys.end, 0);
    clear_ = {shuffle(tile.clear.begin, 0), shuffle(tile.clear.end, 0)};
    softmax_ = {};
    shared_.query_handover[index_].await_full({0, job_.stage % 2});
    publish_shared_writes();
    return true;
  }

  HOTOPS_DEVICE void finish_job(const Plan& plan) {
    finish_rows<T>(p_, plan, rows_of(ended_.job), ended_.softmax, weighted_);
    shared_.release_job(ended_.job);
    has_weighted_ = false;
  }

  template <bool WithValues>
  HOTOPS_DEVICE void step() {
    float products[kKeys / 8][4];
    shared_.key_handover.await_full(key_ring_);
    await_turn();
    start_keys(products);
    if (WithValues) start_values();
    pass_turn();

    await_products<WithValues ? 1 : 0>();
    pin(products);
    shared_.key_handover.release(key_ring_);
    key_ring_.advance();
    if (key_ + kKeys >= end_) shared_.query_handover[index_].release({});
    const bool masked = key_ < clear_.begin || key_ + kKeys > clear_.end;
    softmax_.weigh(p_, rows_of(job_), key_, masked, products);
    key_ += kKeys;

    pin(products);
    if (WithValues) {
      // This passes at once. But it is a branch, without which ptxas moves the wait for the values'
      // product up, ahead of the softmax that should run under it.
      shared_.value_handover.await_full(value_ring_);
      await_values();
    }
    round_weights<T>(weights_, products);
  }

  HOTOPS_DEVICE void start_keys(float (&products)[kKeys / 8][4]) {
    const Operand queries = Operand::at(shared_.queries[index_]);
    const Operand keys = Operand::at(shared_.keys[key_ring_.stage]);
    begin_products();
#pragma unroll
    for (int column = 0; column < S::kColumns; column += 16) {
      const int panel_bytes = column / kPanelColumns * kTileRowBytes;
      const int bytes = column % kPanelColumns * sizeof(T);
      wgmma<T>(flat(products), queries + (panel_bytes * kConsumerRows + bytes),
               keys + (panel_bytes * kKeys + bytes), column > 0);
    }
    commit_products();
  }

  HOTOPS_DEVICE void start_values() {
    const Operand values = Operand::at(shared_.values[value_ring_.stage], kKeys * kTileRowBytes);
    shared_.value_handover.await_full(value_ring_);
    pin(weighted_);
    pin(weights_);
    begin_products();
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      wgmma<T, Major::MN>(flat(weighted_), weights_[i], values + 16 * i * kTileRowBytes,
                          i > 0 || has_weighted_);
    }
    commit_products();
    has_weighted_ = true;
  }

  HOTOPS_DEVICE void await_values() {
    await_products<0>();
    pin(weighted_);
    shared_.value_handover.release(value_ring_);
    value_ring_.advance();
  }

  const AnyAttention& p_;
  S& shared_;
  const int index_;
  Ring<kQueuedJobs> job_;
  Ring<S::kStages> key_ring_;
  Ring<S::kStages> value_ring_;
  int key_ = 0;  // the next step's first
  int end_ = 0;
  KeyRange clear_{};
  RunningSoftmax softmax_;
  struct {
    Ring<kQueuedJobs> job;
    RunningSoftmax softmax;
  } ended_;
  uint32_t weights_[kKeys / 16][4];  // of the last step, whose values are yet to be multiplied
  float weighted_[S::kColumns / 8][4] = {};
  bool has_weighted_ = false;  // otherwise it is left over from the job before
};

template <class S>
__global__ void __launch_bounds__(S::kShape.threads(), 1)
    attend_tiles(const __grid_constant__ AnyAttention p, const __grid_constant__ Plan plan,
                 const __grid_constant__ CacheMaps key_maps,
                 const __grid_constant__ CacheMaps value_maps) {
  static_assert(sizeof(S) <= S::kShape.shared_bytes());
  constexpr int kConsumerWarps = S::kConsumers * kWarpgroupWarps;
  S& shared = shared_storage<S>();
  if (thread_index() == 0) {
    prefetch_map(key_maps.boxes);
    prefetch_map(value_maps.boxes);
    for (auto& handover : shared.query_handover) handover.init(kConsumerRows, kWarpgroupWarps);
    shared.key_handover.init(1, kConsumerWarps);
    shared.value_handover.init(1, kConsumerWarps);
    shared.job_handover.init(1, thread_count());
    publish_barriers();
  }
  block_barrier();
  await_previous_kernel();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    shrink_registers<S::kShape.producer_registers()>();
    const int warp = shuffle(group_index(), 0);
    if (warp == 0) {
      take_jobs_and_load_keys(p, plan, key_maps, shared);
    } else if (warp == 1) {
      Ring<S::kStages> ring;
      for_each_job(shared, [&](const Job& job) {
        load_steps<S>(p, job, value_maps, shared.values, shared.value_handover, ring);
      });
    } else {
      load_queries(p, shared, warp - 2);
    }
  } else {
    grow_registers<S::kShape.consumer_registers()>();
    Consumer<S>(p, shared, warpgroup - 1).run(plan);
  }
}

CacheMaps maps_of(const Call& call, const AnyAttention& p, const View<3>& cache) {
  // An empty cache is never read, but a map needs an address and a size.
  const void* data = cache ? cache.data : p.query.data;
  const auto map = [&](int keys) {
    return tensor_map(call, p.dtype, data,
                      {{p.head_size, 1, kPanelColumns},
                       {greater(p.block_size, 1), cache.stride[1], keys},
                       {p.kv_heads, cache.stride[2], 1},
                       {greater(p.blocks, 1), cache.stride[0], 1}});
  };
  return {map(kBoxKeys), map(1)};
}

void run(Call& call, const PrefillProblem& prefill, const AttentionPolicy& policy) {
  const AnyAttention problem = any_attention(prefill);
  if (policy.cluster > 1) return run_spread(call, problem, policy);
  const CacheMaps key_maps = maps_of(call, problem, problem.key_cache);
  const CacheMaps value_maps = maps_of(call, problem, problem.value_cache);
  const Plan plan = plan_tiles(call, problem, policy);
  const int64_t blocks = lesser(int64_t{plan.most_tiles} * problem.kv_heads, call.hardware().sms);
  with_half_type(problem.dtype, [&](auto element) {
    with_constant<64, 128, 256>(padded_head_size(problem.head_size), [&](auto columns) {
      launch(call, attend_tiles<Shared<decltype(element), decltype(columns)::value>>, blocks,
             policy, problem, plan, key_maps, value_maps);
    });
  });
  merge_pieces(call, problem, plan);
}

HOTOPS_PROVIDE(prefill_attention_kernel, GpuTier::sm90, run);

}  // namespace
}  // namespace hotops::gpu
