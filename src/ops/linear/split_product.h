// The product of up to a few hundred rows on Hopper.
//
// The weights are the products' M side and the tokens their N side. Two warps stream both through a
// ring of stages, and each warpgroup multiplies 64 of the weight rows. A tile may have any multiple
// of 8 rows, so that one wave of blocks fills the card.
//
// Every block reads its tokens afresh, which would outweigh a low tile's weights. So the blocks of
// a cluster may split the depth of a higher tile. They then add up each other's sums, always in the
// same order.
//
// A `Weights` class knows how they are stored: linear_sm90.cu has the plain ones, and
// matmul/split_sm90.cu the packed ones.
#pragma once

#include "gpu/hopper_tensor_map.h"
#include "ops/linear/split_tile.h"

namespace hotops::gpu::split {

constexpr int kWarpgroupWarps = kWarpgroupThreads / kGroupLanes;
constexpr int kLoaders = 2;  // warps, which take the steps in turns

struct Storage {
  Barrier full[Layout::kMaxStages], empty[Layout::kMaxStages];
  Barrier turns[2];  // of a turned tile's warpgroups
  // Each stage has the weights' rows and then the tokens'. In the end the sums take their place.
  alignas(Layout::kBarrierBytes) char stages[Layout::kBarrierBytes];
};

// Starts the copies of a step's weights, whose stage then waits for its tokens too.
template <class Weights>
HOTOPS_DEVICE void load_weights(const Arguments& a, const Tile& tile, const Weights& weights,
                                Storage& s, int step, int stage) {
  char* const to = s.stages + stage * a.stage_bytes;
  s.full[stage].arrive_expecting(a.step_bytes);
  weights.load(to, tile.halves[0], tile.first_step + step, s.full[stage]);
  if (a.p.gated)
    weights.load(to + a.box_pitch, tile.halves[1], tile.first_step + step, s.full[stage]);
  if constexpr (Weights::kForm == TileForm::turned) {
    if (a.p.normed) weights.load_norm_weight(tile.first_step + step, stage);
  }
}

// One warp alone would take longer to start a low tile's copies than they take to arrive.
template <class Weights>
HOTOPS_DEVICE void load_stages(const Arguments& a, const Tile& tile, const Weights& weights,
                               Storage& s, int loader) {
  const ProductPolicy& policy = a.policy;
  const int early_steps = lesser(a.early_steps, tile.steps);
#pragma unroll 1
  for (int step = loader; step < early_steps; step += kLoaders) {
    if (elect_one()) load_weights(a, tile, weights, s, step, step);
  }
  await_previous_kernel();
  Ring<Layout::kMaxStages> ring{loader};
#pragma unroll 1
  for (int step = loader; step < tile.steps; step += kLoaders) {
    const int stage = ring.stage;
    s.empty[stage].wait(ring.parity ^ 1);
    for (int i = 0; i < kLoaders; ++i) ring.advance(policy.stages);
    if (!elect_one()) continue;
    if (step >= early_steps) load_weights(a, tile, weights, s, step, stage);
    load_box(s.stages + stage * a.stage_bytes + a.tokens_at, a.x, s.full[stage],
             (tile.first_step + step) * Layout::kDepth, tile.first_token);
  }
}

// As [tokens][weight rows], which is the order of the results.
template <class Weights, int Count>
HOTOPS_DEVICE void share_sums(const Arguments& a, const float (&sums)[Count], float* shared) {
  const int pitch = a.sum_pitch;
#pragma unroll
  for (int eight = 0; eight < 2; ++eight) {
    const int row = group_index() * 16 + Weights::own_row(eight);
    if (row >= a.policy.tile_rows) return;
    float* to = shared + lane_index() % 4 * 2 * pitch + row;
#pragma unroll
    for (int i = 0; i < Count; i += 4, to += 8 * pitch) {
      to[0] = sums[i + 2 * eight];
      to[pitch] = sums[i + 2 * eight + 1];
    }
  }
}

// `Width` is the products' N.
template <class T, int Width, class Weights>
__global__ void __launch_bounds__(Layout::threads(Layout::most_warpgroups(Width, Weights::kForm)),
                                  1)
    multiply_splits(const __grid_constant__ Arguments a,
                    const __grid_constant__ typename Weights::Source source) {
  constexpr bool kTurned = Weights::kForm == TileForm::turned;
  const ProductPolicy& policy = a.policy;
  Storage& s = shared_storage<Storage>();
  const Tile tile(a);
  const int warpgroups = Layout::warpgroups(policy.tile_rows, kTurned);
  const int warp = shuffle(group_index(), 0);
  const int loader = warp - warpgroups * kWarpgroupWarps;  // negative in the warps that multiply
  const bool clustered = policy.splits > 1;
  if (loader == 0 && elect_one()) {
    prefetch_map(a.x);
    for (const Half& half : tile.halves) prefetch_map(a.weights[half.part]);
    // For a norm, each thread reads a stage itself, and so frees it itself.
    const int readers = warpgroups * (kTurned && a.p.normed ? kWarpgroupThreads : kWarpgroupWarps);
#pragma unroll 1
    for (int stage = 0; stage < policy.stages; ++stage) {
      s.full[stage].init(1);
      s.empty[stage].init(readers);
    }
    for (int i = 0; kTurned && i < 2; ++i) s.turns[i].init(kWarpgroupWarps);
    publish_barriers();
  }
  block_barrier();
  const Weights weights(a, source, tile, s);
  weights.prepare(/*multiplies=*/loader < 0);
  if (loader >= 0 && loader < kLoaders) load_stages(a, tile, weights, s, loader);
  await_previous_kernel();

  Finisher<T> finisher(a, tile);
  float sums[Width / 2] = {};
  if (loader < 0) weights.multiply(warp, sums);
  block_barrier();

  auto* shared_sums = reinterpret_cast<float*>(s.stages);
  if constexpr (kTurned) {
    if (a.gates_in_registers) {
      if (loader < 0) weights.finish_gated(sums);
      return;
    }
    if (loader < 0) weights.share(sums, shared_sums);
  } else {
    share_sums<Weights>(a, sums, shared_sums);
  }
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

// Whether the results and their addends can move so many `values` at a time.
inline bool has_aligned_results(const LinearProblem& p, const TileRun (&runs)[kMaxParts],
                                int values) {
  const auto bits = [](const void* data) { return reinterpret_cast<uintptr_t>(data) / 2; };
  uintptr_t offsets = bits(p.out.data) | p.out.stride[0];
  if (p.residual) offsets |= bits(p.residual.data) | p.residual.stride[0];
  for (int i = 0; i < p.parts; ++i)
    offsets |= bits(p.weights.parts[i].bias) | p.weights.parts[i].first_row;
  return (offsets | (p.gated ? runs[0].rows : 0)) % values == 0;
}

// All but the maps of the weights, whose codes have `bits` each.
inline Arguments arguments_of(const Call& call, const LinearProblem& p, const ProductPolicy& policy,
                              int bits) {
  const CUtensorMap x =
      tensor_map(call, p.dtype, p.x.data,
                 {{p.depth, 1, Layout::kDepth}, {p.rows, p.x.stride[0], policy.tokens}});
  Arguments a{{}, x, p, policy};
  const int box_rows = Layout::box_rows(policy.tile_rows, p.gated);
  int tiles = 0;
  for (int i = 0; i < (p.gated ? 1 : p.parts); ++i) {
    a.runs[i] = {tiles, static_cast<int>(p.gated ? p.pairs() : p.rows_of_part(i))};
    tiles += ceil_div(a.runs[i].rows, box_rows);
  }
  a.token_tiles = static_cast<int>(ceil_div(p.rows, policy.tokens));
  a.blocks = int64_t{tiles} * a.token_tiles * policy.splits;
  // L2 fetches the rows of two steps at once.
  a.split_steps = static_cast<int>(round_up(ceil_div(p.depth, Layout::kDepth * policy.splits), 2));
  // At 128 rows, a layer of Llama-3.1-8B lost 2% on an H200 with more than four.
  const int most_early = policy.tokens > 64 ? lesser(policy.stages, 4) : policy.stages;
  a.early_steps = p.settled && a.blocks <= call.hardware().sms ? most_early : 0;
  a.box_pitch = Layout::box_pitch(box_rows, bits);
  a.tokens_at = (p.gated ? 2 : 1) * a.box_pitch;
  a.stage_bytes = a.tokens_at + policy.tokens * kTileRowBytes;
  a.step_bytes = (p.gated ? 2 : 1) * Layout::box_bytes(box_rows, bits) +
                 (policy.tokens + (p.normed ? 1 : 0)) * kTileRowBytes;
  a.sum_pitch = Layout::sum_pitch(policy.tile_rows, policy.turned);
  a.aligned_results = has_aligned_results(p, a.runs, /*values=*/4);
  a.gates_in_registers = p.activation == Activation::silu && policy.splits == 1 && !p.biased &&
                         has_aligned_results(p, a.runs, /*values=*/8);
  return a;
}

}  // namespace hotops::gpu::split
