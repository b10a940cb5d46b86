#include "cpu/simd.h"
#include "cpu/threads.h"
#include "ops/cache/kernels.h"

namespace hotops::HOTOPS_ISA {
namespace {

template <class T>
void copy_item(const CopyProblem& p, int64_t item) {
  const int64_t source = p.from.slot(item, p.run);
  const int64_t target = p.to.slot(item, p.run);
  if (source < 0 || target < 0) return;
  const T* from = p.from.at<T>(source, 0);
  if (p.fp8_scale > 0) {
    for (int64_t head = 0; head < p.heads; ++head) {
      quantise(p.to.at<Float8>(target, head), from + head * p.from.slots.stride[2], p.width,
               p.fp8_scale);
    }
    return;
  }
  T* to = p.to.at<T>(target, 0);
  for (int64_t head = 0; head < p.heads; ++head) {
    memmove(to + head * p.to.slots.stride[2], from + head * p.from.slots.stride[2],
            p.width * sizeof(T));
  }
}

void run(Call& call, const CopyProblem& p) {
  auto* copy = copy_item<Float8>;
  if (p.dtype != DType::float8_e4m3) {
    with_float_type(p.dtype, [&](auto type) { copy = copy_item<decltype(type)>; });
  }
  share_evenly(call, p.rows / p.heads, p.rows * p.width, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) copy(p, item);
  });
}

HOTOPS_PROVIDE(copy_kernel, CpuIsa::HOTOPS_ISA, run);

}  // namespace
}  // namespace hotops::HOTOPS_ISA
