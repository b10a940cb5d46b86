#include "cpu/functions.h"
#include "cpu/threads.h"
#include "ops/activation/kernels.h"

namespace hotops::HOTOPS_ISA {
namespace {

template <class T>
void activate_row(const ActivationProblem& p, int64_t row) {
  const T* gate = p.x.at<T>(row);
  const T* up = gate + p.width;
  T* out = p.out.at<T>(row);
  for_each_vector(p.width, [=, activation = p.activation](int64_t i, auto count) {
    store(out + i, activate_and_multiply<T>(activation, load(gate + i, count), load(up + i, count)),
          count);
  });
}

void run(Call& call, const ActivationProblem& p) {
  share_evenly(call, p.rows, 3 * p.rows * p.width, [&](int64_t begin, int64_t end) {
    with_float_type(p.dtype, [&](auto type) {
      for (int64_t row = begin; row < end; ++row) activate_row<decltype(type)>(p, row);
    });
  });
}

HOTOPS_PROVIDE(activation_kernel, CpuIsa::HOTOPS_ISA, run);

}  // namespace
}  // namespace hotops::HOTOPS_ISA
