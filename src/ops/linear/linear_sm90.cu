// The product of up to a few hundred rows on Hopper.
//
// The weights are the products' M side and the tokens their N side. Two warps stream both through a
// ring of stages, and each warpgroup multiplies 64 of the weight rows. A tile may have any multiple
// of 8 rows, so that one wave of blocks fills the card.
//
// Every block reads its tokens afresh, which would outweigh a low tile's weights. So the blocks of
// a cluster may split the depth of a higher tile. They then add up each other's sums, always in the
// same order.
#include "gpu/hopper_mma.h"
#include "gpu/hopper_tensor_map.h"
#include "gpu/pack.h"
#include "gpu/reduce.h"
#include "ops/linear/kernels.h"
#include "ops/linear/sm90_policy.h"

namespace hotops::gpu {
namespace {

using Layout = Sm90LinearTile;
constexpr int kMaxParts = StackedWeights::kMaxParts;
constexpr int kWarpgroupWarps = kWarpgroupThreads / kGroupLanes;
constexpr int kLoaders = 2;  // warps, which take the steps in turns

// The tiles of one tensor of weights. With an activation there is one such run, that of the gates.
struct TileRun {
  int first_tile = INT32_MAX;
  int rows = 0;
};

struct Arguments {
  CUtensorMap weights[kMaxParts], x;
  LinearProblem p;
  ProductPolicy policy;
  TileRun runs[kMaxParts];
  int token_tiles;
  int split_steps;
  int early_steps;  // whose weights are loaded before the wait
  int prefetching_blocks;
  int prefetch_bytes;  // of each row
  bool aligned_results;
};

struct Storage {
  Barrier full[Layout::kMaxStages], empty[Layout::kMaxStages];
  // Each stage has the weights' rows and then the tokens'. In the end the sums take their place.
  alignas(Layout::kBarrierBytes) char stages[Layout::kBarrierBytes];
};

// A tile's weights come in two halves: gate and up, or two runs of columns.
struct Half {
  int part;
  int row;        // in that part
  int live_rows;  // those that are left of its run
};

// What a block works on.
struct Tile {
  Half halves[2];
  int first_column;
  int first_token;
  int split;
  int first_step, steps;

  HOTOPS_DEVICE explicit Tile(const Arguments& a) {
    const ProductPolicy& policy = a.policy;
    const unsigned cluster = blockIdx.x / policy.splits;
    split = static_cast<int>(blockIdx.x % policy.splits);
    first_token = static_cast<int>(cluster % a.token_tiles) * policy.tokens;
    first_step = split * a.split_steps;
    steps =
        lesser(ceil_div(static_cast<int>(a.p.depth), Layout::kDepth) - first_step, a.split_steps);

    const int tile = static_cast<int>(cluster / a.token_tiles);
    int part = 0;
#pragma unroll
    for (int i = 1; i < kMaxParts; ++i) part += tile >= a.runs[i].first_tile ? 1 : 0;
    const int half_rows = policy.tile_rows / 2;
    const int row = (tile - a.runs[part].first_tile) * (a.p.gated ? half_rows : policy.tile_rows);
    const int live_rows = a.runs[part].rows - row;
    first_column = static_cast<int>(a.p.weights.parts[part].first_row) + row;
    halves[0] = {part, row, live_rows};
    if (!a.p.gated) {
      halves[1] = {part, row + half_rows, live_rows - half_rows};
    } else {
      halves[1] = {a.p.parts - 1, a.p.parts == 1 ? a.runs[0].rows + row : row, live_rows};
    }
  }
};

HOTOPS_DEVICE int stage_bytes(const ProductPolicy& policy) {
  return (policy.tile_rows + policy.tokens) * kTileRowBytes;
}

// Where the kernel before may still write the weights, they only go as far as L2 until it ends.
template <class T>
HOTOPS_DEVICE void prefetch_weights(const Arguments& a, const Tile& tile) {
  const Half half = thread_index() % 2 == 0 ? tile.halves[0] : tile.halves[1];
  const int row = thread_index() / 2;
  const int start = tile.first_step * Layout::kDepth;
  const auto bytes = static_cast<int>(lesser(a.prefetch_bytes, (a.p.depth - start) * 2));
  if (blockIdx.x >= a.prefetching_blocks || bytes <= 0) return;
  if (row >= lesser(half.live_rows, a.policy.tile_rows / 2)) return;
  const StackedWeights::Part& part = a.p.weights.parts[half.part];
  prefetch(static_cast<const T*>(part.weight) + (half.row + row) * part.stride + start, bytes);
}

// Starts the copies of a step's weights, whose stage then waits for its tokens too.
HOTOPS_DEVICE void load_weights(const Arguments& a, const Tile& tile, Storage& s, int step,
                                int stage) {
  char* const to = s.stages + stage * stage_bytes(a.policy);
  const auto load = [&](char* half_to, const Half& half) {
    load_box<Eviction::EVICT_FIRST>(half_to, a.weights[half.part], s.full[stage],
                                    (tile.first_step + step) * Layout::kDepth, half.row);
  };
  s.full[stage].arrive_expecting(stage_bytes(a.policy));
  load(to, tile.halves[0]);
  if (a.p.gated) load(to + a.policy.tile_rows / 2 * kTileRowBytes, tile.halves[1]);
}

// One warp alone would take longer to start a low tile's copies than they take to arrive.
HOTOPS_DEVICE void load_stages(const Arguments& a, const Tile& tile, Storage& s, int loader) {
  const ProductPolicy& policy = a.policy;
  const int early_steps = lesser(a.early_steps, tile.steps);
#pragma unroll 1
  for (int step = loader; step < early_steps; step += kLoaders) {
    if (elect_one()) load_weights(a, tile, s, step, step);
  }
  await_previous_kernel();
  Ring<Layout::kMaxStages> ring{loader};
#pragma unroll 1
  for (int step = loader; step < tile.steps; step += kLoaders) {
    const int stage = ring.stage;
    s.empty[stage].wait(ring.parity ^ 1);
    for (int i = 0; i < kLoaders; ++i) ring.advance(policy.stages);
    if (!elect_one()) continue;
    if (step >= early_steps) load_weights(a, tile, s, step, stage);
    load_box(s.stages + stage * stage_bytes(policy) + policy.tile_rows * kTileRowBytes, a.x,
             s.full[stage], (tile.first_step + step) * Layout::kDepth, tile.first_token);
  }
}

// What follows a tile's last weight row in a stage reaches only sums that are never used.
template <class T, int Count>
HOTOPS_DEVICE void multiply_stages(const Arguments& a, const Tile& tile, Storage& s, int warpgroup,
                                   float (&sums)[Count]) {
  const ProductPolicy& policy = a.policy;
  Ring<Layout::kMaxStages> ring;
#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step, ring.advance(policy.stages)) {
    const Operand stage = Operand::at(s.stages) + ring.stage * stage_bytes(policy);
    const Operand weights = stage + warpgroup * Layout::kWarpgroupRows * kTileRowBytes;
    const Operand tokens = stage + policy.tile_rows * kTileRowBytes;
    s.full[ring.stage].wait(ring.parity);
    pin(sums);
    begin_products();
#pragma unroll
    for (int k = 0; k < kTileRowBytes; k += 32) wgmma<T>(sums, weights + k, tokens + k);
    commit_products();
    await_products<0>();
    pin(sums);
    if (lane_index() == 0) s.empty[ring.stage].arrive();
  }
}

// As [tokens][weight rows], which is the order of the results.
template <int Count>
HOTOPS_DEVICE void share_sums(const float (&sums)[Count], int tile_rows, float* shared) {
  const int pitch = tile_rows + Layout::kSumPadding;
#pragma unroll
  for (int eight = 0; eight < 2; ++eight) {
    const int row = group_index() * 16 + eight * 8 + lane_index() / 4;
    if (row >= tile_rows) return;
    float* to = shared + lane_index() % 4 * 2 * pitch + row;
#pragma unroll
    for (int i = 0; i < Count; i += 4, to += 8 * pitch) {
      to[0] = sums[i + 2 * eight];
      to[pitch] = sums[i + 2 * eight + 1];
    }
  }
}

// Four neighbouring values of T, of which those from `live` on lie outside their matrix. `Whole`
// ones are all inside, and aligned.
template <class T>
struct Quad {
  uint2 words{};

  template <bool Whole>
  HOTOPS_DEVICE static Quad load(const T* from, int live) {
    if constexpr (Whole) return {*reinterpret_cast<const uint2*>(from)};
    const auto bits = [&](int i) { return i < live ? uint32_t{from[i].bits} : 0; };
    return {{bits(0) | bits(1) << 16, bits(2) | bits(3) << 16}};
  }

  template <bool Whole>
  HOTOPS_DEVICE static void store(T* to, int live, const Floats<4>& x) {
    if constexpr (Whole) {
      *reinterpret_cast<uint2*>(to) = {round_to_word<T>(x[0], x[1]), round_to_word<T>(x[2], x[3])};
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < live) to[i] = from_float<T>(x[i]);
      }
    }
  }

  HOTOPS_DEVICE Floats<4> values() const {
    const Floats<2> low = floats_of_word<T>(words.x), high = floats_of_word<T>(words.y);
    return {{low[0], low[1], high[0], high[1]}};
  }
};

// A thread finishes four columns of both halves, for some of the tokens. The blocks that split
// the depth take the tokens in turns.
template <class T>
class Finisher {
 public:
  // Asks for the first addends, which then have all of the product's time to arrive.
  HOTOPS_DEVICE Finisher(const Arguments& a, const Tile& tile) : a_(a), tile_(tile) {
    const int token_threads = a.policy.tile_rows / 8;
    const int pass_tokens = thread_count() / token_threads;
    const int own = thread_index() / token_threads;
    const int tokens = lesser(static_cast<int>(a.p.rows) - tile.first_token, a.policy.tokens);
    column_ = thread_index() % token_threads * 4;
    token_ = own * a.policy.splits + tile.split;
    stride_ = pass_tokens * a.policy.splits;
    end_ = own < pass_tokens && live(0) > 0 ? tokens : 0;
    is_whole() ? load_first_addends<true>() : load_first_addends<false>();
  }

  HOTOPS_DEVICE void run(const float* sums) {
    is_whole() ? finish<true>(sums) : finish<false>(sums);
  }

 private:
  HOTOPS_DEVICE int half_rows() const { return a_.policy.tile_rows / 2; }
  HOTOPS_DEVICE int live(int half) const { return tile_.halves[half].live_rows - column_; }
  HOTOPS_DEVICE bool is_whole() const { return a_.aligned_results && live(1) >= 4; }

  HOTOPS_DEVICE T* first_in(const View<1>& matrix) const {
    return matrix.at<T>(tile_.first_token + token_) + tile_.first_column + column_;
  }

  template <bool Whole>
  HOTOPS_DEVICE void load_residuals(const T* from) {
    residuals_[0] = Quad<T>::template load<Whole>(from, live(0));
    residuals_[1] = Quad<T>::template load<Whole>(from + half_rows(), live(1));
  }

  template <bool Whole>
  HOTOPS_DEVICE void load_first_addends() {
    if (a_.p.residual && token_ < end_) load_residuals<Whole>(first_in(a_.p.residual));
    if (!a_.p.biased) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Half& half = tile_.halves[i];
      const auto* bias = static_cast<const T*>(a_.p.weights.parts[half.part].bias);
      biases_[i] = Quad<T>::template load<Whole>(bias + half.row + column_, live(i));
    }
  }

  HOTOPS_DEVICE void add_up(const float* own, Floats<4> (&totals)[2]) const {
    const auto load = [&](int split, Floats<4>(&to)[2]) {
      to[0] = bit_cast<Floats<4>>(load_from_block(own, split));
      to[1] = bit_cast<Floats<4>>(load_from_block(own + half_rows(), split));
    };
    if (a_.policy.splits == 1) {
      totals[0] = Pack<float>::load(own).values();
      totals[1] = Pack<float>::load(own + half_rows()).values();
      return;
    }
    Floats<4> others[Layout::kMaxSplits - 1][2];
    load(0, totals);
#pragma unroll
    for (int split = 1; split < Layout::kMaxSplits && split < a_.policy.splits; ++split)
      load(split, others[split - 1]);
#pragma unroll
    for (int split = 1; split < Layout::kMaxSplits && split < a_.policy.splits; ++split) {
#pragma unroll
      for (int i = 0; i < 8; ++i) totals[i / 4][i % 4] += others[split - 1][i / 4][i % 4];
    }
  }

  template <bool Whole>
  HOTOPS_DEVICE void finish(const float* sums) {
    const LinearProblem& p = a_.p;
    const int pitch = a_.policy.tile_rows + Layout::kSumPadding;
    const T* residual = first_in(p.residual);
    T* out = first_in(p.out);
#pragma unroll 1
    for (int token = token_; token < end_; token += stride_, out += stride_ * p.out.stride[0]) {
      Floats<4> totals[2];
      add_up(sums + token * pitch + column_, totals);
      // In the order of the other tiers.
#pragma unroll
      for (int half = 0; half < 2 && (p.biased || p.residual); ++half) {
        const Floats<4> bias = biases_[half].values(), rest = residuals_[half].values();
#pragma unroll
        for (int i = 0; i < 4; ++i) totals[half][i] += bias[i] + rest[i];
      }
      if (p.residual) {
        residual += stride_ * p.residual.stride[0];
        if (token + stride_ < end_) load_residuals<Whole>(residual);
      }
      if (p.gated) {
        totals[0] = gated(p.activation, totals[0], totals[1]);
      } else {
        Quad<T>::template store<Whole>(out + half_rows(), live(1), totals[1]);
      }
      Quad<T>::template store<Whole>(out, live(0), totals[0]);
    }
  }

  // The other activations are long, and so stay out of line.
  HOTOPS_DEVICE static Floats<4> gated(Activation activation, Floats<4> gates, Floats<4> x) {
    if (activation != Activation::silu) return gated_by_any(activation, gates, x);
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] *= silu(gates[i]);
    return x;
  }
  __noinline__ __device__ static Floats<4> gated_by_any(Activation activation, Floats<4> gates,
                                                        Floats<4> x) {
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] *= activate(activation, gates[i]);
    return x;
  }

  const Arguments& a_;
  const Tile& tile_;
  int column_;  // within a half
  int token_, stride_, end_;
  Quad<T> biases_[2], residuals_[2];
};

template <class T, int Tokens>
__global__ void __launch_bounds__(Layout::threads(Layout::most_warpgroups(Tokens)), 1)
    multiply_splits(const __grid_constant__ Arguments a) {
  const ProductPolicy& policy = a.policy;
  Storage& s = shared_storage<Storage>();
  const Tile tile(a);
  const int warpgroups = ceil_div(policy.tile_rows, Layout::kWarpgroupRows);
  const int warp = shuffle(group_index(), 0);
  const int loader = warp - warpgroups * kWarpgroupWarps;  // negative in the warps that multiply
  const bool clustered = policy.splits > 1;
  if (loader == 0 && elect_one()) {
    prefetch_map(a.x);
    for (const Half& half : tile.halves) prefetch_map(a.weights[half.part]);
#pragma unroll 1
    for (int stage = 0; stage < policy.stages; ++stage) {
      s.full[stage].init(1);
      s.empty[stage].init(warpgroups * kWarpgroupWarps);
    }
    publish_barriers();
  }
  block_barrier();
  if (a.early_steps == 0) prefetch_weights<T>(a, tile);
  if (loader >= 0 && loader < kLoaders) load_stages(a, tile, s, loader);
  await_previous_kernel();

  Finisher<T> finisher(a, tile);
  float sums[Tokens / 2] = {};
  if (loader < 0) multiply_stages<T>(a, tile, s, warp / kWarpgroupWarps, sums);
  block_barrier();

  auto* shared_sums = reinterpret_cast<float*>(s.stages);
  share_sums(sums, policy.tile_rows, shared_sums);
  if (clustered) {
    cluster_arrive_sharing();
    cluster_wait();
  } else {
    block_barrier();
  }
  finisher.run(shared_sums);
  // Until here the other blocks may still read this one's sums.
  if (clustered) {
    cluster_arrive_relaxed();
    cluster_wait();
  }
}

// Whether the results and their addends can move four values at a time.
bool has_aligned_results(const LinearProblem& p, const TileRun (&runs)[kMaxParts]) {
  const auto bits = [](const void* data) { return reinterpret_cast<uintptr_t>(data) / 2; };
  uintptr_t offsets = bits(p.out.data) | p.out.stride[0];
  if (p.residual) offsets |= bits(p.residual.data) | p.residual.stride[0];
  for (int i = 0; i < p.parts; ++i)
    offsets |= bits(p.weights.parts[i].bias) | p.weights.parts[i].first_row;
  return (offsets | (p.gated ? runs[0].rows : 0)) % 4 == 0;
}

void run(Call& call, const LinearProblem& p, const ProductPolicy& policy) {
  if (policy.ring) return run_ring(call, p, policy);
  const auto map_of = [&](const void* data, int64_t rows, int64_t stride, int box_rows) {
    return tensor_map(call, p.dtype, data,
                      {{p.depth, 1, Layout::kDepth}, {rows, stride, box_rows}});
  };
  Arguments a{{}, map_of(p.x.data, p.rows, p.x.stride[0], policy.tokens), p, policy};
  const int tile_columns = p.gated ? policy.tile_rows / 2 : policy.tile_rows;
  int tiles = 0;
  for (int i = 0; i < p.parts; ++i) {
    const StackedWeights::Part& part = p.weights.parts[i];
    const int64_t end = i + 1 < p.parts ? p.weights.parts[i + 1].first_row : p.weight_rows;
    a.weights[i] = map_of(part.weight, end - part.first_row, part.stride, tile_columns);
    if (p.gated && i > 0) break;
    a.runs[i] = {tiles, static_cast<int>(p.gated ? p.pairs() : end - part.first_row)};
    tiles += ceil_div(a.runs[i].rows, tile_columns);
  }
  a.token_tiles = static_cast<int>(ceil_div(p.rows, policy.tokens));
  // L2 fetches the rows of two steps at once.
  a.split_steps = static_cast<int>(round_up(ceil_div(p.depth, Layout::kDepth * policy.splits), 2));
  a.aligned_results = has_aligned_results(p, a.runs);

  const int64_t blocks = int64_t{tiles} * a.token_tiles * policy.splits;
  const Hardware& hardware = call.hardware();
  // At 128 rows, a layer of Llama-3.1-8B lost 2% on an H200 with more than four.
  const int most_early = policy.tokens > 64 ? lesser(policy.stages, 4) : policy.stages;
  a.early_steps = p.settled && blocks <= hardware.sms ? most_early : 0;
  a.prefetching_blocks =
      static_cast<int>(lesser(blocks, hardware.sms * resident_blocks(policy, hardware)));
  const int share = policy.prefetch_kib * 1024 / (a.prefetching_blocks * policy.tile_rows);
  a.prefetch_bytes = lesser(round_up(share, 2 * kLineBytes), a.split_steps * kLineBytes);
  with_half_type(p.dtype, [&](auto element) {
    with_constant<16, 32, 64, 96, 128, 192, 256>(policy.tokens, [&](auto tokens) {
      launch_clusters(call, multiply_splits<decltype(element), decltype(tokens)::value>, blocks,
                      policy.splits, policy, a);
    });
  });
}

HOTOPS_PROVIDE(linear_kernel, GpuTier::sm90, run);

}  // namespace
}  // namespace hotops::gpu
