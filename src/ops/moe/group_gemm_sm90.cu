// The grouped product on Hopper. Each block stays on its SM and takes every so-manyth tile. One
// warp finds the tiles, one loads weights, a warpgroup gathers rows, and two warpgroups multiply.
//
// The weights are the products' M side and an expert's rows their N side, which can be any multiple
// of 8. So a tile is only as high as its rows, and uneven routing wastes next to no arithmetic.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include "gpu/hopper_mma.h"
#include "gpu/hopper_tensor_map.h"
#include "gpu/pack.h"
#include "ops/moe/group_pipeline.h"

namespace hotops::gpu {
namespace {

using Layout = Sm90GroupTile;
using Orders = OrderQueue<Layout::kRows, 2>;
// A tile's weights come in two halves: gate and up, or two runs of columns. Each consumer takes one
// slab of both.
constexpr int kHalfRows = Layout::kWeightRows / 2;
constexpr int kSlabRows = kHalfRows / kConsumers;
constexpr int kParcelRows = 48;

struct Arguments {
  CUtensorMap weights;
  GroupGemmProblem p;
  Tiling tiling;
  int steps;
  int cluster;
};

struct Storage {
  struct Stage {
    char weights[2][kHalfRows * kTileRowBytes];
    char inputs[Layout::kRows * kTileRowBytes];
  };

  Stage stages[Layout::kStages];
  char parcels[kConsumers][2][kParcelRows * kTileRowBytes];
  Barrier full[Layout::kStages], empty[Layout::kStages];
  Orders orders;
};
static_assert(sizeof(Storage) <= Layout::kSharedBytes);

HOTOPS_DEVICE void load_weights(const Arguments& a, Storage& s, int rank) {
  const int half_rows = a.p.gated ? static_cast<int>(a.p.columns) : kHalfRows;
  Inbox inbox(s.orders);
  Ring<Layout::kStages> ring;
  for (Order order; inbox.take(order);) {
    for (int step = 0; step < a.steps; ++step, ring.advance()) {
      auto& halves = s.stages[ring.stage].weights;
      Barrier& full = s.full[ring.stage];
      const int start = step * Layout::kDepth;
      s.empty[ring.stage].wait(ring.parity ^ 1);
      if (!elect_one()) continue;
      full.arrive_expecting(sizeof(halves));
      if (order.shares_weights != 0) {
        multicast_box(halves[rank], a.weights, full, 0b11, start,
                      order.first_column + rank * half_rows, order.expert);
      } else {
        load_box(halves[0], a.weights, full, start, order.first_column, order.expert);
        load_box(halves[1], a.weights, full, start, order.first_column + half_rows, order.expert);
      }
    }
  }
}

// Results leave in parcels of a slab's rows. An SM cannot write them as fast as a tile ends, so the
// last slab's wait in registers, and leave one at each of the next tile's steps.
template <class T>
class Consumer {
 public:
  HOTOPS_DEVICE Consumer(const Arguments& a, Storage& s, int index) : a_(a), s_(s), index_(index) {}

  HOTOPS_DEVICE void run() {
    if (index_ == 1) pass_turn(index_);
    Inbox inbox(s_.orders);
    for (Order order; inbox.take(order);) {
      __builtin_assume(a_.steps > 0);
#pragma unroll 1
      for (int step = 0; step < a_.steps; ++step) {
        multiply(order.rows, step > 0);
        if (step < kParcels) send(step, step + 1);
      }
      send(a_.steps, kParcels);
      column_ = order.first_column + index_ * kSlabRows;
      first_row_ = order.first_row;
      rows_ = order.rows;
      if (a_.p.gated) {
        hold([&](int i) { return silu(sums_[0][i]) * sums_[1][i]; });
      } else {
        hold([&](int i) { return sums_[0][i]; });
        send(0, kParcels);
        column_ += kHalfRows;
        hold([&](int i) { return sums_[1][i]; });
      }
    }
    send(0, kParcels);
    if (index_ == 0) await_turn(index_);
  }

 private:
  static constexpr int kParcels = Layout::kRows / kParcelRows;
  static constexpr int kParcelPasses = kParcelRows / kPassRows;

  HOTOPS_DEVICE void meet() { team_barrier(3 + index_, kWarpgroupThreads); }

  HOTOPS_DEVICE void multiply(int rows, bool add) {
    const Operand stage = Operand::at(&s_.stages[shuffle(ring_.stage, 0)]);
    const Operand weights = stage + index_ * kSlabRows * kTileRowBytes;
    const Operand inputs = stage + Layout::kWeightRows * kTileRowBytes;
    with_height<kGranule, Layout::kRows>(rows, [&](auto height) {
      using Sums = float[decltype(height)::value / 2];
      auto& first = reinterpret_cast<Sums&>(sums_[0]);
      auto& second = reinterpret_cast<Sums&>(sums_[1]);
      s_.full[ring_.stage].wait(ring_.parity);
      await_turn(index_);
      begin_products();
#pragma unroll
      for (int k = 0; k < kTileRowBytes; k += 32) {
        wgmma<T>(first, weights + k, inputs + k, add || k > 0);
        wgmma<T>(second, weights + (kHalfRows * kTileRowBytes + k), inputs + k, add || k > 0);
      }
      commit_products();
      pass_turn(index_);
      await_products<0>();
      pin(first);
      pin(second);
    });
    if (lane_index() < a_.cluster) s_.empty[ring_.stage].arrive_at(lane_index());
    ring_.advance();
  }

  template <class Value>
  HOTOPS_DEVICE void hold(Value value) {
#pragma unroll
    for (int pass = 0; pass < Layout::kRows / kPassRows; ++pass) {
      if (pass % kParcelPasses == 0 && pass * kPassRows >= rows_) return;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        held_[pass][i] = round_to_word<T>(value(8 * pass + 2 * i), value(8 * pass + 2 * i + 1));
    }
  }

  // Writes some of the held parcels. Shared memory turns the sums' columns back into rows.
  HOTOPS_DEVICE void send(int first, int end) {
    const int lane = lane_index();
    const int column = column_ + own_pack() * kPackLength;
#pragma unroll
    for (int parcel = 0; parcel < kParcels; ++parcel) {
      if (parcel < first || parcel >= end || parcel * kParcelRows >= rows_) continue;
      char* const buffer = s_.parcels[index_][buffer_ ^= 1];
      char* const to = buffer + swizzled_offset(lane / 16 * 8 + lane % 8,
                                                group_index() % kWarpgroupWarps * 2 + lane / 8 % 2);
      const char* const from = buffer + swizzled_offset(own_row(), own_pack());
#pragma unroll
      for (int i = 0; i < kParcelPasses; ++i)
        store_matrices_transposed(to + i * kPassRows * kTileRowBytes,
                                  held_[parcel * kParcelPasses + i]);
      meet();
      __uint128_t packs[kParcelPasses];  // nvcc would split the store of a uint4 into four
#pragma unroll
      for (int i = 0; i < kParcelPasses; ++i)
        packs[i] = *reinterpret_cast<const __uint128_t*>(from + i * kPassRows * kTileRowBytes);
      const int row = parcel * kParcelRows + own_row();
      T* out = a_.p.out.template at<T>(int64_t{first_row_} + row) + column;
#pragma unroll
      for (int i = 0; i < kParcelPasses; ++i, out += kPassRows * a_.p.out.stride[0]) {
        if (row + i * kPassRows < rows_ && column < static_cast<int>(a_.p.columns))
          *reinterpret_cast<__uint128_t*>(out) = packs[i];
      }
    }
  }

  const Arguments& a_;
  Storage& s_;
  int index_;
  int buffer_ = 0;
  Ring<Layout::kStages> ring_;
  float sums_[2][Layout::kRows / 2] = {};
  // A slab of results, and where it goes.
  uint32_t held_[Layout::kRows / kPassRows][4] = {};
  int first_row_ = 0;
  int rows_ = 0;
  int column_ = 0;
};

template <class T>
__global__ void __launch_bounds__(Layout::kThreads, 1)
    multiply_groups(const __grid_constant__ Arguments a) {
  Storage& s = shared_storage<Storage>();
  if (thread_index() == 0) {
    prefetch_map(a.weights);
    for (int stage = 0; stage < Layout::kStages; ++stage) {
      s.full[stage].init(1 + kWarpgroupThreads);
      s.empty[stage].init(a.cluster * kConsumers * kWarpgroupWarps);
    }
    s.orders.init(kGroupLanes + (kConsumers + 1) * kWarpgroupThreads);
    publish_barriers();
  }
  cluster_arrive();
  cluster_wait();
  await_previous_kernel();

  const int warpgroup = warpgroup_index();
  if (warpgroup < kConsumers) {
    grow_registers<216>();
    Consumer<T>(a, s, warpgroup).run();
  } else {
    shrink_registers<40>();
    const int warp = shuffle(group_index(), 0) % kWarpgroupWarps;
    const int rank = static_cast<int>(blockIdx.x) & (a.cluster - 1);
    if (warpgroup > kConsumers) {
      gather_rows(s, a.p, a.steps);
    } else if (warp == 0) {
      post_orders(s.orders, a.p, a.tiling, a.cluster, [](const GroupTile&, int) {});
    } else if (warp == 1) {
      load_weights(a, s, rank);
    }
  }
  // Until here the other block may still arrive at this one's barriers.
  cluster_arrive();
  cluster_wait();
}

void run(Call& call, const GroupGemmProblem& p, const GroupGemmPolicy& policy) {
  const Tiling tiling(p, Layout::kRows, kGranule, Layout::kWeightRows);
  const CUtensorMap weights =
      tensor_map(call, p.dtype, p.weights.data,
                 {{p.depth, 1, Layout::kDepth},
                  {p.gated ? 2 * p.columns : p.columns, p.weights.stride[1], kHalfRows},
                  {p.experts, p.weights.stride[0], 1}});
  const int steps = static_cast<int>(ceil_div(p.depth, Layout::kDepth));
  const int64_t blocks = persistent_blocks(call.hardware(), tiling.most_tiles(p), policy.cluster);
  with_half_type(p.dtype, [&](auto element) {
    launch_clusters(call, multiply_groups<decltype(element)>, blocks, policy.cluster, policy,
                    Arguments{weights, p, tiling, steps, policy.cluster});
  });
}

HOTOPS_PROVIDE(group_gemm_kernel, GpuTier::sm90, run);

}  // namespace
}  // namespace hotops::gpu
