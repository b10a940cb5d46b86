// The tiles of Hopper's product of up to a few hundred rows, and what becomes of their sums.
#pragma once

#include "gpu/hopper_mma.h"
#include "gpu/pack.h"
#include "gpu/reduce.h"
#include "ops/linear/kernels.h"
#include "ops/linear/sm90_policy.h"

namespace hotops::gpu::split {

using Layout = Sm90LinearTile;
constexpr int kMaxParts = StackedWeights::kMaxParts;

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
  int64_t blocks;
  int token_tiles;
  int split_steps;
  int early_steps;  // whose weights are loaded before the wait
  int box_pitch;    // from the first of a stage's boxes to the second, if the product is gated
  int tokens_at;    // in a stage
  int stage_bytes;
  int step_bytes;  // that all copies of a step move
  int sum_pitch;
  bool aligned_results;
  bool gates_in_registers;  // of a turned tile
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
    const T* residual = first_in(p.residual);
    T* out = first_in(p.out);
#pragma unroll 1
    for (int token = token_; token < end_; token += stride_, out += stride_ * p.out.stride[0]) {
      Floats<4> totals[2];
      add_up(sums + token * a_.sum_pitch + column_, totals);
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

}  // namespace hotops::gpu::split
