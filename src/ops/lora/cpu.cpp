#include "cpu/functions.h"
#include "cpu/threads.h"
#include "ops/lora/kernels.h"

namespace hotops::HOTOPS_ISA {
namespace {

constexpr int kRows = 4;      // of A or B, that are multiplied side by side
constexpr int kColumns = 64;  // of out, that a task finishes for one token

// The products of a vector with kRows rows, of which those past `rows` repeat the last.
template <class T, class W>
HOTOPS_INLINE Floats dots(const T* x, const W* first, int64_t stride, int64_t rows, int64_t depth) {
  Floats sums[kRows] = {};
  for_each_vector(depth, [&](int64_t i, auto count) {
    const Floats values = load(x + i, count);
    for (int row = 0; row < kRows; ++row)
      sums[row] += values * load(first + lesser(row, rows - 1) * stride + i, count);
  });
  return sums_of(sums);
}

// kRows of a token's products with A, from `first` on.
template <class T, class W>
void shrink(const LoraProblem& p, int64_t token, int first, float* low) {
  const int64_t adapter = p.adapter_of(token);
  for (int slice = 0; slice < p.slices && adapter >= 0; ++slice) {
    const LoraProblem::Part& part = p.parts[slice];
    const int row = first - part.first_rank;
    if (row < 0 || row >= part.rank) continue;
    const Floats sums = dots(p.x.at<T>(token), part.a.at<W>(adapter, row), part.a.stride[1],
                             part.rank - row, p.depth);
    for (int i = 0; i < kRows; ++i) low[first + i] = sums[i] * part.scale;
  }
}

// `count` columns of y from `first` on, with the token's adapter added.
template <class T, class W>
void expand(const LoraProblem& p, int64_t token, int64_t first, int64_t count, const float* low,
            float* sums) {
  widen(sums, p.y.at<T>(token) + first, count);
  const int64_t adapter = p.adapter_of(token);
  for (int slice = 0; slice < p.slices && adapter >= 0; ++slice) {
    const LoraProblem::Part& part = p.parts[slice];
    const int64_t end = lesser(first + count, part.start + part.columns);
    for (int64_t column = greater(first, part.start); column < end; column += kRows) {
      const Floats added = dots(low + part.first_rank, part.b.at<W>(adapter, column - part.start),
                                part.b.stride[1], end - column, part.rank);
      for (int i = 0; i < kRows && column + i < end; ++i) sums[column + i - first] += added[i];
    }
  }
}

template <class T, class W>
void finish(const LoraProblem& p, int64_t token, int64_t first, const float* low) {
  const int64_t columns = lesser(kColumns, p.width - first);
  const bool is_gated = p.activation != Activation::none;
  float sums[kColumns], ups[kColumns];
  expand<T, W>(p, token, first, columns, low, sums);
  if (is_gated) expand<T, W>(p, token, p.width + first, columns, low, ups);
  for_each_vector(columns, [&](int64_t i, auto count) {
    Floats result = load(sums + i);
    if (is_gated)
      result =
          activate_and_multiply<T>(p.activation, rounded<T>(result), rounded<T>(load(ups + i)));
    store(p.out.at<T>(token) + first + i, result, count);
  });
}

void run(Call& call, const LoraProblem& p) {
  auto* low = call.scratch<float>(p.tokens * p.ranks);
  with_lora_types(p, [&](auto type, auto weight) {
    using T = decltype(type);
    using W = decltype(weight);
    const int bands = p.ranks / kRows;
    share_evenly(
        call, p.tokens * bands, p.tokens * p.ranks * p.depth, [&](int64_t begin, int64_t end) {
          for (int64_t task = begin; task < end; ++task) {
            const int64_t token = task / bands;
            shrink<T, W>(p, token, static_cast<int>(task % bands) * kRows, low + token * p.ranks);
          }
        });
    const int64_t runs = ceil_div(p.width, kColumns);
    const int64_t work = p.tokens * p.width * p.parts[0].rank;
    share_evenly(call, p.tokens * runs, work, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t token = task / runs;
        finish<T, W>(p, token, task % runs * kColumns, low + token * p.ranks);
      }
    });
  });
}

HOTOPS_PROVIDE(lora_kernel, CpuIsa::HOTOPS_ISA, run);

}  // namespace
}  // namespace hotops::HOTOPS_ISA
