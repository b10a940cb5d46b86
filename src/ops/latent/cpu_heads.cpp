// Each task is a strip of one head's columns, whose weights stay in the cache for all the tokens.
#include "cpu/simd.h"
#include "cpu/threads.h"
#include "ops/latent/kernels.h"

namespace hotops::HOTOPS_ISA {
namespace {

constexpr int kSums = 4;  // in flight, so that none waits for its last addition
constexpr int kStripColumns = kSums * kLanes;

template <class T>
void multiply_rows(const HeadLinearProblem& p, const T* x, int64_t head, int64_t first,
                   int64_t columns, float* sums) {
  for (int64_t column = 0; column < columns; column += kSums) {
    const T* rows[kSums];
    for (int r = 0; r < kSums; ++r)
      rows[r] = p.weights.at<T>(head, first + lesser(column + r, columns - 1));
    Floats parts[kSums] = {};
    for_each_vector(p.depth, [&](int64_t i, auto count) {
      const Floats input = load(x + i, count);
      for (int r = 0; r < kSums; ++r) parts[r] += input * load(rows[r] + i, count);
    });
    for (int r = 0; r < kSums; ++r) sums[column + r] = sum_of(parts[r]);
  }
}

template <class T>
void multiply_columns(const HeadLinearProblem& p, const T* x, int64_t head, int64_t first,
                      int64_t columns, float* sums) {
  Floats parts[kSums] = {};
  for (int64_t k = 0; k < p.depth; ++k) {
    const T* row = p.weights.at<T>(head, k) + first;
    const float input = to_float(x[k]);
    const auto add = [&](int64_t i, auto count) {
      parts[i / kLanes] += input * load(row + i, count);
    };
    // With a constant length, the sums stay in registers.
    columns == kStripColumns ? for_each_vector(kStripColumns, add) : for_each_vector(columns, add);
  }
  memcpy(sums, parts, sizeof(parts));
}

template <class T>
void multiply_strip(const HeadLinearProblem& p, int64_t head, int64_t first) {
  const int64_t columns = lesser(p.columns - first, kStripColumns);
  const auto multiply = p.transposed ? multiply_columns<T> : multiply_rows<T>;
  for (int64_t token = 0; token < p.tokens; ++token) {
    float sums[kStripColumns];
    multiply(p, p.x.at<T>(token, head), head, first, columns, sums);
    T* out = p.out.at<T>(token, head) + first;
    for_each_vector(columns,
                    [&](int64_t i, auto count) { store(out + i, load(sums + i, count), count); });
  }
}

void run(Call& call, const HeadLinearProblem& p) {
  const int64_t strips = ceil_div(p.columns, kStripColumns);
  const int64_t work = p.tokens * p.heads * p.columns * p.depth;
  share_evenly(call, p.heads * strips, work, [&](int64_t begin, int64_t end) {
    with_float_type(p.dtype, [&](auto type) {
      for (int64_t task = begin; task < end; ++task)
        multiply_strip<decltype(type)>(p, task / strips, task % strips * kStripColumns);
    });
  });
}

HOTOPS_PROVIDE(head_linear_kernel, CpuIsa::HOTOPS_ISA, run);

}  // namespace
}  // namespace hotops::HOTOPS_ISA
