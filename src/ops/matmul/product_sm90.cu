// The product of many rows with packed weights on Hopper, dense or grouped; see group_pipeline.h.
//
// A first kernel turns the scales into factors, in the order of the tiles, so that the copy engine
// can load them with the codes. The consumers decode the weights into registers, from where wgmma
// takes them as its M side. Two more warps store the results, while the next tile is under way.
//
// With FP8 activations nothing is decoded. Each step's sums are scaled, and added up in float32,
// because the tensor cores keep only 14 bits of a sum of FP8 products.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include "gpu/hopper_mma.h"
#include "ops/matmul/code_boxes.h"
#include "ops/matmul/factors.h"
#include "ops/matmul/round_rows.h"
#include "ops/matmul/tiles.h"
#include "ops/moe/group_pipeline.h"

namespace hotops::gpu {
namespace {

using Layout = Sm90PackedTile;
using Orders = OrderQueue<Layout::kRows, 4>;

// A tile's weights come in two halves: gate and up, or two runs of columns. Each of the consumers'
// warps takes one slab of both.
constexpr int kHalfRows = Layout::kWeightRows / 2;
constexpr int kHalfSlabs = kHalfRows / kSlabRows;
constexpr int kTileSlabs = 2 * kHalfSlabs;
constexpr int kStorers = 2;  // warps

struct Arguments {
  CUtensorMap codes[StackedWeights::kMaxParts];
  PackedProblem p;
  GroupGemmProblem groups;  // with FP8 activations, its x is the rounded one
  const float* row_scales;
  char* factors;    // [experts][column tiles][groups][a tile's slabs]
  int group_bytes;  // of a tile's factors
  Tiling tiling;
  int steps;
  int cluster;
};

template <bool Fp8>
struct Storage {
  static constexpr bool kFp8 = Fp8;
  static constexpr int kDepth = Fp8 ? 2 * Layout::kDepth : Layout::kDepth;
  static constexpr int kSegments = kDepth / kSegmentColumns;
  static constexpr int kStages = Fp8 ? 3 : 4;

  struct Stage {
    char codes[2][kHalfRows * kDepth];  // each half's slabs lie close, whatever their codes' width
    char inputs[Layout::kRows * kTileRowBytes];
    char factors[(Fp8 ? 1 : kDepth / 16) * Layout::kWeightRows * 4];  // [groups][slabs]
  };

  Stage stages[kStages];
  Element results[Layout::kRows][Layout::kWeightRows + kPackLength];  // padded for the banks
  float row_scales[Orders::kSlots][Layout::kRows];
  Orders orders;
  Barrier full[kStages], empty[kStages];
  Barrier staged, stored;
};

// Where half of a tile's weights begins.
struct Half {
  int part;
  int row;
};

HOTOPS_DEVICE Half half_of(const Arguments& a, int first_column, int half) {
  const int row =
      first_column + half * (a.p.gated ? static_cast<int>(a.groups.columns) : kHalfRows);
  const int part = a.p.part_of(row);
  return {part, row - static_cast<int>(a.p.weights.parts[part].first_row)};
}

HOTOPS_DEVICE char* factors_of(const Arguments& a, int expert, int column_tile) {
  return a.factors + (expert * a.tiling.column_tiles + column_tile) * a.p.views[0].layout.groups *
                         a.group_bytes;
}

// A block takes some groups of one tile. With FP8 activations a factor is a float32 scale, which
// takes as much room as an integer's factor.
template <class T>
__global__ void find_factors(const __grid_constant__ Arguments a, unsigned group_blocks,
                             bool as_floats) {
  const auto tile = static_cast<int>(blockIdx.x / group_blocks);
  const int expert = tile / static_cast<int>(a.tiling.column_tiles);
  const int column_tile = tile % static_cast<int>(a.tiling.column_tiles);
  const int first_row = thread_index() % 2 * kFactorRows;
  const int slab = lane_index() / 2;
  const int group = static_cast<int>(blockIdx.x % group_blocks) * group_count() + group_index();
  const Half half = half_of(a, column_tile * a.tiling.tile_columns, slab / kHalfSlabs);
  const WeightView& view = a.p.views[half.part];
  const int64_t row = lesser(half.row + slab % kHalfSlabs * kSlabRows, view.rows - 1);
  const GroupFactors factors(view.slab(expert, row), view.layout, group, first_row);
  uint4 packs[2];
  if (as_floats) {
    const RowNumbers scales = factors.scales();
    memcpy(packs, &scales, sizeof(packs));
  } else {
    factors.round_to<T>(packs);
  }
  await_previous_kernel();
  if (group >= view.layout.groups) return;
  const Encoding like = as_floats ? Encoding::int8 : view.layout.encoding;
  store_factors(
      factors_of(a, expert, column_tile) + group * a.group_bytes + slab * factor_bytes(like), like,
      first_row, packs);
}

template <class S>
HOTOPS_DEVICE void schedule(const Arguments& a, S& s) {
  post_orders(s.orders, a.groups, a.tiling, a.cluster, [&](const GroupTile& tile, int slot) {
    if constexpr (S::kFp8) {
#pragma unroll
      for (int row = lane_index(); row < Layout::kRows + lane_index(); row += kGroupLanes) {
        if (row < tile.rows)
          s.row_scales[slot][row] = a.row_scales[input_index(a.groups, tile.first_row + row)];
      }
    }
  });
}

template <class S>
HOTOPS_DEVICE void load_codes(const Arguments& a, S& s) {
  const int rank = static_cast<int>(blockIdx.x) & (a.cluster - 1);
  const int slab_bytes = S::kSegments * a.p.views[0].layout.segment_bytes;
  const int shift = a.p.views[0].layout.group_shift;
  const int step_factor_bytes = (S::kFp8 ? 1 : ((S::kDepth - 1) >> shift) + 1) * a.group_bytes;
  Inbox inbox(s.orders);
  Ring<S::kStages> ring;
  for (Order order; inbox.take(order);) {
    const char* factors = factors_of(a, order.expert, order.first_column / a.tiling.tile_columns);
    const Half halves[2] = {half_of(a, order.first_column, 0), half_of(a, order.first_column, 1)};
    const auto first_slab = [&](Half half) {
      return order.expert * ceil_div(static_cast<int>(a.p.views[half.part].rows), kSlabRows) +
             half.row / kSlabRows;
    };
    const int slabs[2] = {first_slab(halves[0]), first_slab(halves[1])};
    for (int step = 0; step < a.steps; ++step, ring.advance()) {
      auto& codes = s.stages[ring.stage].codes;
      Barrier& full = s.full[ring.stage];
      const int start = step * (slab_bytes / kTileRowBytes);
      s.empty[ring.stage].wait(ring.parity ^ 1);
      if (!elect_one()) continue;
      full.arrive_expecting(kTileSlabs * slab_bytes + step_factor_bytes);
      load_bytes(s.stages[ring.stage].factors,
                 factors + (step * S::kDepth >> shift) * a.group_bytes, step_factor_bytes, full);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const CUtensorMap& map = a.codes[halves[half].part];
        if (order.shares_weights == 0) {
          load_box(codes[half], map, full, 0, start, slabs[half]);
        } else if (half == rank) {
          multicast_box(codes[half], map, full, 0b11, 0, start, slabs[half]);
        }
      }
    }
  }
}

// Each element gets one addition, so the result is the same in every run.
template <class T>
HOTOPS_DEVICE void add_in_memory(T* to, uint4 words) {
#define HOTOPS_ADD(type)                                                                           \
  asm volatile("red.global.add.noftz.v4." type " [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words.x), \
               "r"(words.y), "r"(words.z), "r"(words.w)                                            \
               : "memory")
  if constexpr (kIsBFloat16<T>) {
    HOTOPS_ADD("bf16x2");
  } else {
    HOTOPS_ADD("f16x2");
  }
#undef HOTOPS_ADD
}

// A residual is the result's own memory. Loading it would wait behind all the SM's copies of rows.
template <class T, class S>
HOTOPS_DEVICE void store_results(const Arguments& a, S& s, int storer) {
  const int row_lanes = a.tiling.tile_columns / kPackLength;
  const int offset = lane_index() % row_lanes * kPackLength;
  const int first = (storer * kGroupLanes + lane_index()) / row_lanes;
  const int stride = kStorers * kGroupLanes / row_lanes;
  Inbox inbox(s.orders);
  int parity = 0;
  for (Order order; inbox.take(order); parity ^= 1) {
    const int column = order.first_column + offset;
    const int rows = column < a.groups.columns ? order.rows : 0;
    T* out = a.p.out.at<T>(order.first_row + first) + column;
    s.staged.wait(parity);
#pragma unroll 2
    for (int row = first; row < rows; row += stride, out += stride * a.p.out.stride[0]) {
      const uint4 words = *reinterpret_cast<const uint4*>(&s.results[row][offset]);
      a.p.residual ? add_in_memory(out, words) : __stwb(reinterpret_cast<uint4*>(out), words);
    }
    s.stored.arrive();
  }
}

template <class T, class S>
class Consumer {
 public:
  HOTOPS_DEVICE Consumer(const Arguments& a, S& s, int index) : a_(a), s_(s), index_(index) {}

  HOTOPS_DEVICE void run() {
    if (kTakesTurns && index_ == 1) pass_turn(index_);
    Inbox inbox(s_.orders);
    int parity = 1;
    for (Order order; inbox.open(order); inbox.close(), parity ^= 1) {
#pragma unroll
      for (int i = 0; i < Layout::kRows; ++i) sums_[i % 2][i / 2] = 0;
      if constexpr (S::kFp8) {
        with_height<2 * kGranule, Layout::kRows, 2 * kGranule>(
            order.rows, [&](auto height) { multiply_fp8<decltype(height)::value>(); });
      } else {
#pragma unroll 1
        for (int step = 0; step < a_.steps; ++step) {
          const int stage = await_stage();
          multiply_decoded(s_.stages[stage], order.rows);
          free_stage(stage);
        }
      }
      s_.stored.wait(parity);
      stage_results(order, s_.row_scales[inbox.slot()]);
      s_.staged.arrive();
    }
    if (kTakesTurns && index_ == 0) await_turn(index_);
  }

 private:
  using Stage = typename S::Stage;
  using Fragments = uint32_t[4][4];  // of one slab in a step

  // With nothing to decode, the consumers alternate by themselves, and barriers only delay them.
  static constexpr bool kTakesTurns = !S::kFp8;

  HOTOPS_DEVICE int await_stage() {
    const int stage = shuffle(ring_.stage, 0);
    s_.full[ring_.stage].wait(ring_.parity);
    ring_.advance();
    return stage;
  }

  // Each thread has read factors. The other block's multicast lands in the stage too.
  HOTOPS_DEVICE void free_stage(int stage) {
    Barrier& empty = s_.empty[stage];
    empty.arrive();
    if (a_.cluster > 1 && lane_index() == 0) empty.arrive_at(~blockIdx.x & 1);
  }

  HOTOPS_DEVICE void multiply_decoded(const Stage& stage, int rows) {
    const SlabLayout& layout = a_.p.views[0].layout;
    Fragments weights[2];
    with_encoding(layout.encoding, [&](auto kind) {
      constexpr Encoding kKind = decltype(kind)::value;
#pragma unroll
      for (int i = 0; i < 2 * S::kSegments; ++i) {
        const int half = i % 2, segment = i / 2;
        decode_segment<T, kKind>(
            weights[half] + 2 * segment,
            [&](int line) {
              return load_line<code_bits(kKind), S::kSegments>(stage.codes[half], group_index(),
                                                               segment, line);
            },
            [&](int within) {
              const int column = (segment * kSegmentColumns + within) & -least_group(kKind);
              const int group = column >> layout.group_shift;
              const int slab = group * kTileSlabs + half * kHalfSlabs + group_index();
              return load_factor<kKind>(stage.factors + slab * factor_bytes(kKind) +
                                        own_factor_offset(kKind));
            });
      }
    });
    pin(weights);
    const Operand inputs = Operand::at(stage.inputs);
    with_height<kGranule, Layout::kRows>(rows, [&](auto height) {
      using Sums = float[decltype(height)::value / 2];
      auto& first = reinterpret_cast<Sums&>(sums_[0]);
      auto& second = reinterpret_cast<Sums&>(sums_[1]);
      await_turn(index_);
      begin_products();
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        wgmma<T>(first, weights[0][k], inputs + 32 * k);
        wgmma<T>(second, weights[1][k], inputs + 32 * k);
      }
      commit_products();
      pass_turn(index_);
      await_products<0>();
      pin(first);
      pin(second);
    });
  }

  // Loads the warp's slab of one half, and returns the scales of the thread's two rows.
  HOTOPS_DEVICE static float2 load_fp8(Fragments& codes, const Stage& stage, int half) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint2 words = load_line<8, S::kSegments>(stage.codes[half], group_index(), i / 2,
                                                     i % 2 * 4 + lane_index() % 4);
      codes[i / 2][i % 2 * 2] = words.x;
      codes[i / 2][i % 2 * 2 + 1] = words.y;
    }
    const int slab = half * kHalfSlabs + group_index();
    return reinterpret_cast<const float2*>(stage.factors)[slab * 8 + own_row_pair()];
  }

  // All steps of a tile. The next half's codes load while this one's sums are scaled.
  template <int Height>
  HOTOPS_DEVICE void multiply_fp8() {
    int stage = await_stage();
    Fragments codes;
    float2 next_scales = load_fp8(codes, s_.stages[stage], 0);
#pragma unroll 1
    for (int steps_left = a_.steps - 1; steps_left >= 0; --steps_left) {
      const int own_stage = stage;
      const Operand inputs = Operand::at(s_.stages[stage].inputs);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float2 scales = next_scales;
        float part[Height / 2];
        pin(codes);
        begin_products();
#pragma unroll
        for (int k = 0; k < 4; ++k) wgmma<uint8_t>(part, codes[k], inputs + 32 * k, k > 0);
        commit_products();
        if (half == 1 && steps_left > 0) stage = await_stage();
        await_products<0>();
        pin(part);
        if (half == 1) free_stage(own_stage);
        if (half == 0 || steps_left > 0) next_scales = load_fp8(codes, s_.stages[stage], 1 - half);
#pragma unroll
        for (int i = 0; i < Height / 2; ++i) {
          sums_[half][i] += part[i] * (i % 4 < 2 ? scales.x : scales.y);
        }
      }
    }
  }

  HOTOPS_DEVICE void stage_results(const Order& order, const float* row_scales) {
    const int offset = group_index() * kSlabRows + 2 * own_row_pair();
    float biases[2][2] = {};
    if (a_.p.biased) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int64_t row = order.first_column + offset + i % 2 +
                            i / 2 * (a_.p.gated ? a_.groups.columns : kHalfRows);
        biases[i / 2][i % 2] = a_.p.weights.template bias<T>(lesser(row, a_.p.weight_rows - 1));
      }
    }
    const float made_up = two_to_the(sum_shortfall<T>(a_.p.views[0].layout.encoding));
    const auto row_of = [](int i) { return i / 2 * 8 + lane_index() % 4 * 2 + i % 2; };
    // Among the stores, each load of a scale would wait for the store before it.
    float scales[Layout::kRows / 4];
#pragma unroll
    for (int i = 0; i < Layout::kRows / 4; ++i)
      scales[i] = S::kFp8 ? row_scales[row_of(i)] : made_up;
    const auto for_each_row = [&](auto store) {
#pragma unroll
      for (int i = 0; i < Layout::kRows / 4; ++i) {
        if (i % 8 == 0 && 4 * i >= order.rows) break;
        auto* to = reinterpret_cast<uint32_t*>(&s_.results[row_of(i)][offset]);
        store(to, [&](int half, int column) {
          return sums_[half][i / 2 * 4 + 2 * column + i % 2] * scales[i] + biases[half][column];
        });
      }
    };
    if (a_.p.gated) {
      for_each_row([](uint32_t* to, auto sum) {
        *to = round_to_word<T>(silu(sum(0, 0)) * sum(1, 0), silu(sum(0, 1)) * sum(1, 1));
      });
    } else {
      for_each_row([](uint32_t* to, auto sum) {
        to[0] = round_to_word<T>(sum(0, 0), sum(0, 1));
        to[kHalfRows / 2] = round_to_word<T>(sum(1, 0), sum(1, 1));
      });
    }
  }

  const Arguments& a_;
  S& s_;
  int index_;
  Ring<S::kStages> ring_;
  float sums_[2][Layout::kRows / 2];
};

template <class T, bool Fp8>
__global__ void __launch_bounds__(Layout::kThreads, 1)
    multiply_packed_tiles(const __grid_constant__ Arguments a) {
  using S = Storage<Fp8>;
  static_assert(sizeof(S) <= Layout::kSharedBytes);
  S& s = shared_storage<S>();
  if (thread_index() == 0) {
    prefetch_map(a.codes[0]);
    for (int stage = 0; stage < S::kStages; ++stage) {
      s.full[stage].init(1 + kWarpgroupThreads);
      s.empty[stage].init(kConsumers * (kWarpgroupThreads + (a.cluster - 1) * kWarpgroupWarps));
    }
    s.orders.init(Layout::kThreads - kGroupLanes);
    s.staged.init(kConsumers * kWarpgroupThreads);
    s.stored.init(kStorers * kGroupLanes);
    publish_barriers();
  }
  cluster_arrive();
  cluster_wait();
  await_previous_kernel();

  const int warpgroup = warpgroup_index();
  if (warpgroup < kConsumers) {
    grow_registers<Fp8 ? 224 : 216>();
    Consumer<T, S>(a, s, warpgroup).run();
  } else {
    shrink_registers<Fp8 ? 32 : 40>();
    const int warp = shuffle(group_index(), 0) % kWarpgroupWarps;
    if (warpgroup == kConsumers) {
      gather_rows(s, a.groups, a.steps);
    } else if (warp < kStorers) {
      store_results<T>(a, s, warp);
    } else if (warp == kStorers) {
      schedule(a, s);
    } else {
      load_codes(a, s);
    }
  }
  // Until here the other block may still arrive at this one's barriers.
  cluster_arrive();
  cluster_wait();
}

void run(Call& call, const PackedProblem& p, const PackedPolicy& policy) {
  if (policy.split) return run_split(call, p, *policy.split);
  const int step_columns = policy.fp8_inputs ? Storage<true>::kDepth : Storage<false>::kDepth;
  const GroupGemmProblem groups = as_groups(call, p);
  Arguments a{{},
              p,
              groups,
              nullptr,
              nullptr,
              0,
              Tiling(groups, Layout::kRows, kGranule, Layout::kWeightRows),
              static_cast<int>(ceil_div(p.depth, step_columns)),
              policy.cluster};
  for (int part = 0; part < StackedWeights::kMaxParts && p.views[part].rows > 0; ++part) {
    a.codes[part] = code_map(call, p, p.views[part], step_columns, kHalfSlabs);
  }
  const SlabLayout& layout = p.views[0].layout;
  const int64_t tiles = groups.experts * a.tiling.column_tiles;
  a.group_bytes = kTileSlabs * factor_bytes(policy.fp8_inputs ? Encoding::int8 : layout.encoding);
  a.factors = call.scratch<char>(tiles * layout.groups * a.group_bytes);
  with_half_type(p.dtype, [&](auto element) {
    constexpr int kBlockGroups = 8;
    const int group_blocks = ceil_div(layout.groups, kBlockGroups);
    launch(call, find_factors<decltype(element)>, tiles * group_blocks,
           block_of(kBlockGroups * kGroupLanes), a, group_blocks, policy.fp8_inputs);
  });
  if (policy.fp8_inputs) {
    const RoundedRows rounded = rounded_to_e4m3(call, p);
    a.row_scales = rounded.scales;
    a.groups.x.data = rounded.codes;
    a.groups.x.stride[0] = a.groups.depth = p.depth / 2;
  }
  const int64_t blocks =
      persistent_blocks(call.hardware(), tile_count(groups, a.tiling), policy.cluster);
  with_half_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    launch_clusters(
        call, policy.fp8_inputs ? multiply_packed_tiles<T, true> : multiply_packed_tiles<T, false>,
        blocks, policy.cluster, policy, a);
  });
}

HOTOPS_PROVIDE(packed_product_kernel, GpuTier::sm90, run);

}  // namespace
}  // namespace hotops::gpu
