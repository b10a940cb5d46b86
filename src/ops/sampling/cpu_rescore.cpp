#include <array>

#include "cpu/simd.h"
#include "cpu/threads.h"
#include "ops/sampling/kernels.h"

namespace hotops::HOTOPS_ISA {
namespace {

template <class T>
void rescore_row(const RescoreProblem& p, int64_t row) {
  T* logits = p.logits.at<T>(row);
  std::array<uint64_t, kRescoredClasses> winners{};
  for (int token = 0; token < p.vocabulary; ++token) {
    uint64_t& winner = winners[token % kRescoredClasses];
    winner = greater(winner, rank_of(to_float(logits[token]), token));
  }
  const T* x = p.x.at<T>(row);
  for (const uint64_t winner : winners) {
    if (winner == 0) continue;
    const int token = token_of(winner);
    const T* weights = p.weight.at<T>(token);
    Floats sums{};
    for_each_vector(p.depth, [&](int64_t i, auto count) {
      sums += load(weights + i, count) * load(x + i, count);
    });
    logits[token] = from_float<T>(sum_of(sums) + (p.bias ? p.bias.load(token) : 0));
  }
}

void run(Call& call, const RescoreProblem& p) {
  const int64_t work = p.rows * (p.vocabulary + kRescoredClasses * p.depth);
  share_evenly(call, p.rows, work, [&](int64_t begin, int64_t end) {
    with_float_type(p.dtype, [&](auto type) {
      for (int64_t row = begin; row < end; ++row) rescore_row<decltype(type)>(p, row);
    });
  });
}

HOTOPS_PROVIDE(rescore_kernel, CpuIsa::HOTOPS_ISA, run);

}  // namespace
}  // namespace hotops::HOTOPS_ISA
