#include "ops/norm/cpu.h"

#include "cpu/threads.h"

namespace hotops::HOTOPS_ISA {
namespace {

template <class T>
void norm_row(const NormProblem& p, int64_t row) {
  const T* x = p.x.at<T>(row);
  if (p.residual) {
    T* sum = p.residual.at<T>(row);
    for_each_vector(p.width, [=](int64_t i, auto count) {
      store(sum + i, load(sum + i, count) + load(x + i, count), count);
    });
    x = sum;
  }
  T* out = p.out.at<T>(row);
  const auto is_zero = [](T value) { return to_float(value) == 0; };
  if (p.addend) {
    const T* addend = p.addend.at<T>(row);
    const float scale = p.sum_scale ? p.sum_scale.load(0) : 1;
    normalize_row(out, x, p.width, p.factor, [=](Floats y, int64_t i, auto count) {
      return rounded<T>(rounded<T>(y) + load(addend + i, count)) * scale;
    });
  } else if (p.gate && !(p.keeps_zero_rows && std::all_of(x, x + p.width, is_zero))) {
    const T* gate = p.gate.at<T>(row);
    normalize_row(out, x, p.width, p.factor,
                  [=](Floats y, int64_t i, auto count) { return y * silu(load(gate + i, count)); });
  } else {
    normalize_row(out, x, p.width, p.factor);
  }
}

void run(Call& call, const NormProblem& p) {
  const int64_t rows = p.live_rows();
  share_evenly(call, rows, 2 * rows * p.width, [&](int64_t begin, int64_t end) {
    with_float_type(p.dtype, [&](auto type) {
      for (int64_t row = begin; row < end; ++row) norm_row<decltype(type)>(p, row);
    });
  });
}

HOTOPS_PROVIDE(norm_kernel, CpuIsa::HOTOPS_ISA, run);

}  // namespace
}  // namespace hotops::HOTOPS_ISA
