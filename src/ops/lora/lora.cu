// Two launches. `shrink` multiplies x by A in pieces of the depth; `expand` adds the pieces up,
// multiplies them by B and finishes the output. Between them lies `low`, [tokens, pieces, ranks].
#include "gpu/reduce.h"
#include "gpu/slice.h"
#include "ops/lora/kernels.h"

namespace hotops::gpu {
namespace {

constexpr int kRows = LoraPolicy::kRows;
static_assert(LoraPolicy::kThreadDepth == kSliceLength && LoraShape::kRankStep == kSliceLength);

struct Plan {
  float* low;
  int pieces;
  int spans;
  unsigned column_blocks;
  bool packs_of_b;
};

HOTOPS_DEVICE int slice_of_rank(const LoraProblem& p, int rank) {
  int slice = 0;
  while (slice + 1 < p.slices && p.parts[slice + 1].first_rank <= rank) ++slice;
  return slice;
}

// Blocks go by piece, then by kRows of the ranks, then by tile. Pieces take turns along the depth.
template <class T, class W, int Tile, bool Packs>
__global__ void __launch_bounds__(LoraPolicy::kMaxThreads,
                                  Tile == 1 && Packs && sizeof(W) == 2 ? 3 : 1)
    shrink(const LoraProblem p, Plan plan) {
  const unsigned bands = p.ranks / kRows;
  const unsigned band = blockIdx.x / plan.pieces;
  const int piece = static_cast<int>(blockIdx.x % plan.pieces);
  const int first_rank = static_cast<int>(band % bands) * kRows;
  const int64_t first = int64_t{band / bands} * Tile;
  const int64_t end = lesser(first + Tile, p.tokens);
  const LoraProblem::Part part = p.parts[slice_of_rank(p, first_rank)];
  const int first_row = first_rank - part.first_rank;
  const int rows = part.rank - first_row;  // none in a slice's padding
  const int start = (piece * thread_count() + thread_index()) * kSliceLength;
  const int step = plan.pieces * thread_count() * kSliceLength;

  if (const int64_t guess = Tile == 1 ? p.adapter_of(first) : -1; guess >= 0) {
    for (int64_t at = start; at < p.depth; at += step) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (row < rows) prefetch_line(part.a.at<W>(guess, first_row + row) + at);
      }
    }
  }
  await_previous_kernel();

  float* exchange = shared_memory<float>();
  for (int64_t run = first, run_end = 0; run < end; run = run_end) {
    const int64_t adapter = p.adapter_of(run);
    run_end = Tile == 1 ? end : p.end_of_run(run, end);

    float sums[Tile][kRows] = {};
#pragma unroll Tile == 1 ? 2 : 1
    for (int64_t at = start; at < p.depth && rows > 0 && adapter >= 0; at += step) {
      // Rows and tokens past the end repeat the last one, so that no load needs a branch.
      Slice<W> weights[kRows];
      Slice<T> inputs[Tile];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const W* from = part.a.at<W>(adapter, first_row + lesser(row, rows - 1));
        weights[row] = Slice<W>::load(from, at, p.depth, Packs);
      }
#pragma unroll
      for (int i = 0; i < Tile; ++i)
        inputs[i] = Slice<T>::load(p.x.at<T>(lesser(run + i, run_end - 1)), at, p.depth, Packs);
#pragma unroll
      for (int i = 0; i < Tile; ++i) {
#pragma unroll
        for (int row = 0; row < kRows; ++row)
          sums[i][row] = dot(inputs[i].values(), weights[row].values(), sums[i][row]);
      }
    }

#pragma unroll
    for (int i = 0; i < Tile * kRows; ++i) {
      const float sum = lane_sum(sums[i / kRows][i % kRows]);
      if (lane_index() == 0) exchange[group_index() * Tile * kRows + i] = sum;
    }
    block_barrier();
    const int64_t token = run + thread_index() / kRows;
    if (const int row = thread_index() % kRows; token < run_end) {
      float sum = 0;
      for (int group = 0; group < group_count(); ++group)
        sum += exchange[group * Tile * kRows + thread_index()];
      const int64_t place = (token * plan.pieces + piece) * p.ranks + first_rank + row;
      plan.low[place] = row < rows ? sum * part.scale : 0;
    }
    if (run_end < end) block_barrier();
  }
}

// One row of one adapter's B. Its head is loaded at once, and is all of it up to rank 16.
template <class W>
struct RowOfB {
  static constexpr int kHead = 2;

  const W* row = nullptr;  // null where nothing is added
  int rank = 0;
  int first_rank = 0;
  int64_t rows_left = 0;  // in its slice, this one included
  int64_t stride = 0;
  Slice<W> head[kHead];

  HOTOPS_DEVICE static RowOfB of(const LoraProblem& p, int64_t adapter, int64_t column,
                                 bool packs) {
    RowOfB b;
    for (int slice = 0; slice < p.slices && adapter >= 0; ++slice) {
      const int64_t own = column - p.parts[slice].start;
      if (own < 0 || own >= p.parts[slice].columns) continue;
      b.row = p.parts[slice].b.at<W>(adapter, own);
      b.rank = p.parts[slice].rank;
      b.first_rank = p.parts[slice].first_rank;
      b.rows_left = p.parts[slice].columns - own;
      b.stride = p.parts[slice].b.stride[1];
    }
    b.load_head(packs);
    return b;
  }

  HOTOPS_DEVICE void load_head(bool packs) {
#pragma unroll
    for (int i = 0; i < kHead; ++i) head[i] = Slice<W>::load(row, i * kSliceLength, rank, packs);
  }

  // The row of `column`, which lies a span further on.
  HOTOPS_DEVICE void move_on(const LoraProblem& p, int64_t adapter, int64_t column, bool packs) {
    if (rows_left <= thread_count()) {
      *this = of(p, adapter, column, packs);
      return;
    }
    rows_left -= thread_count();
    row += thread_count() * stride;
    load_head(packs);
  }

  HOTOPS_DEVICE void prefetch_spans(int spans) const {
#pragma unroll 1
    for (int ahead = thread_count(); ahead < lesser(spans * thread_count(), rows_left);
         ahead += thread_count())
      prefetch_line(row + ahead * stride);
  }

  // Adds its products with `low` to the sums of the tile's tokens from `begin` to `end`.
  template <int Tile>
  HOTOPS_DEVICE void add_to(float (&sums)[Tile], const float* low, int ranks, int begin, int end,
                            bool packs) const {
    const auto add = [&](const Slice<W>& slice, int at) {
      const auto weights = slice.values();
#pragma unroll
      for (int i = 0; i < Tile; ++i) {
        if (i < begin || i >= end) continue;
        sums[i] += dot(weights, load_floats<kSliceLength>(low + i * ranks + first_rank + at));
      }
    };
#pragma unroll
    for (int i = 0; i < kHead; ++i) {
      if (i * kSliceLength < rank) add(head[i], i * kSliceLength);
    }
    for (int at = kHead * kSliceLength; at < rank; at += kSliceLength)
      add(Slice<W>::load(row, at, rank, packs), at);
  }
};

// Adds up the pieces of a tile's tokens, into shared memory.
template <int Tile>
HOTOPS_DEVICE const float* stage_low(const LoraProblem& p, const Plan& plan, int64_t first,
                                     int count) {
  float* low = shared_memory<float>();
  for (int i = thread_index(); i < count * p.ranks; i += thread_count()) {
    const int token = Tile == 1 ? 0 : i / p.ranks;
    const float* own = plan.low + (first + token) * plan.pieces * p.ranks + (i - token * p.ranks);
    float pieces[LoraPolicy::kMaxPieces];
#pragma unroll
    for (int j = 0; j < LoraPolicy::kMaxPieces; ++j)
      pieces[j] = j < plan.pieces ? own[j * p.ranks] : 0;
    float sum = 0;
#pragma unroll
    for (const float piece : pieces) sum += piece;
    low[i] = sum;
  }
  block_barrier();
  return low;
}

// A thread finishes a column in each of its block's spans, for a tile of tokens.
template <class T, class W, int Tile>
__global__ void __launch_bounds__(LoraPolicy::kMaxThreads, Tile == 1 && sizeof(W) == 2 ? 4 : 2)
    expand(const LoraProblem p, Plan plan) {
  const int64_t first = int64_t{blockIdx.x / plan.column_blocks} * Tile;
  const int count = static_cast<int>(lesser(Tile, p.tokens - first));
  const int block_columns = plan.spans * thread_count();
  const int64_t start = int64_t{blockIdx.x % plan.column_blocks} * block_columns;
  const int64_t end = lesser(start + block_columns, p.width);
  int64_t column = start + thread_index();
  const bool is_gated = p.activation != Activation::none;

  RowOfB<W> b, up_b;
  int64_t adapter = -1;
  const auto load_rows = [&](int token) {
    adapter = column < end ? p.adapter_of(first + token) : -1;
    b = RowOfB<W>::of(p, adapter, column, plan.packs_of_b);
    if (is_gated) up_b = RowOfB<W>::of(p, adapter, p.width + column, plan.packs_of_b);
  };
  T base[Tile] = {}, up_base[Tile] = {};
  const auto load_bases = [&] {
#pragma unroll
    for (int i = 0; i < Tile; ++i) {
      if (column >= end || i >= count) continue;
      base[i] = p.y.at<T>(first + i)[column];
      if (is_gated) up_base[i] = p.y.at<T>(first + i)[p.width + column];
    }
  };
  load_rows(0);  // `shrink` came before, and wrote neither the indices nor B.
  b.prefetch_spans(plan.spans);
  up_b.prefetch_spans(plan.spans);
  await_previous_kernel();
  load_bases();
  const float* low = stage_low<Tile>(p, plan, first, count);

#pragma unroll 1
  while (column < end) {
    float sums[Tile], ups[Tile];
#pragma unroll
    for (int i = 0; i < Tile; ++i) sums[i] = to_float(base[i]), ups[i] = to_float(up_base[i]);
    for (int run = 0, run_end = 0; run < count; run = run_end) {
      run_end =
          Tile == 1 ? count : static_cast<int>(p.end_of_run(first + run, first + count) - first);
      if (run > 0) load_rows(run);
      b.add_to(sums, low, p.ranks, run, run_end, plan.packs_of_b);
      up_b.add_to(ups, low, p.ranks, run, run_end, plan.packs_of_b);
    }

    // A wide tile has only one span.
    const int64_t done = column;
    column = Tile == 1 ? column + thread_count() : end;
    if (column < end) {
      b.move_on(p, adapter, column, plan.packs_of_b);
      if (is_gated) up_b.move_on(p, adapter, p.width + column, plan.packs_of_b);
      load_bases();
    }
    const auto rounded = [](float x) { return to_float(from_float<T>(x)); };
#pragma unroll
    for (int i = 0; i < Tile; ++i) {
      if (i >= count) continue;
      if (is_gated) sums[i] = rounded(activate(p.activation, rounded(sums[i]))) * rounded(ups[i]);
      p.out.at<T>(first + i)[done] = from_float<T>(sums[i]);
    }
  }
}

void run(Call& call, const LoraProblem& p, const LoraPolicy& policy) {
  const int64_t tiles = ceil_div(p.tokens, policy.tile);
  const int64_t column_blocks = ceil_div(p.width, policy.threads * policy.spans);
  const Plan plan{call.scratch<float>(p.tokens * policy.pieces * p.ranks), policy.pieces,
                  policy.spans, static_cast<unsigned>(column_blocks), policy.packs && p.aligned_b};
  with_lora_types(p, [&](auto type, auto weight) {
    with_constant<1, LoraPolicy::kWideTile>(policy.tile, [&](auto tile) {
      using T = decltype(type);
      using W = decltype(weight);
      constexpr int kTile = decltype(tile)::value;
      auto* by_a = shrink<T, W, kTile, false>;
      if (policy.packs && p.aligned_a) by_a = shrink<T, W, kTile, true>;
      launch(call, by_a, tiles * (p.ranks / kRows) * policy.pieces, policy, p, plan);
      launch(call, expand<T, W, kTile>, tiles * column_blocks, policy, p, plan);
    });
  });
}

HOTOPS_PROVIDE(lora_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
