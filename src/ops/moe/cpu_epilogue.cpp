// The experts' biases and activation, where the products do not apply them.
#include "cpu/functions.h"
#include "cpu/threads.h"
#include "ops/moe/kernels.h"

namespace hotops::HOTOPS_ISA {
namespace {

// Some columns of the gates (half 0) or of what they multiply.
template <class T, class Count>
Floats load_half(const EpilogueProblem& p, const T* row, int half, int64_t column, Count count) {
  if (!p.epilogue.interleaved) return load(row + half * p.width + column, count);
  T gathered[kLanes] = {};
  for (int i = 0; i < static_cast<int>(count); ++i) gathered[i] = row[2 * (column + i) + half];
  return load(gathered);
}

template <class T>
void finish_row(const EpilogueProblem& p, int64_t row, int expert) {
  const ExpertEpilogue& epilogue = p.epilogue;
  T* out = p.out.at<T>(row);
  for_each_vector(p.width, [&](int64_t i, auto count) {
    if (!p.products) {
      const Floats bias = load(epilogue.down_bias.at<T>(expert) + i, count);
      return store(out + i, load(out + i, count) + bias, count);
    }
    const auto biased = [&](int half) {
      const Floats sums = load_half(p, p.products.at<T>(row), half, i, count);
      if (!epilogue.gate_up_bias) return sums;
      return sums + load_half(p, epilogue.gate_up_bias.at<T>(expert), half, i, count);
    };
    store(out + i, epilogue.gating.of(biased(0), biased(1), [](Floats x) { return sigmoid(x); }),
          count);
  });
}

void run(Call& call, const EpilogueProblem& p) {
  share_evenly(call, p.rows, 3 * p.rows * p.width, [&](int64_t begin, int64_t end) {
    with_float_type(p.dtype, [&](auto type) {
      for (int64_t row = begin; row < end; ++row) {
        const int expert = p.expert_of_row(row);
        if (expert >= 0) finish_row<decltype(type)>(p, row, expert);
      }
    });
  });
}

HOTOPS_PROVIDE(epilogue_kernel, CpuIsa::HOTOPS_ISA, run);

}  // namespace
}  // namespace hotops::HOTOPS_ISA
