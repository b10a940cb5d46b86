#include "cpu/threads.h"
#include "ops/cache/kernels.h"

namespace hotops::HOTOPS_ISA {
namespace {

template <class Bits>
void copy_item(const CopyProblem& p, int64_t item) {
  const int64_t source = p.from.slot(item, p.run);
  const int64_t target = p.to.slot(item, p.run);
  if (source < 0 || target < 0) return;
  const Bits* from = p.from.at<Bits>(source, 0);
  Bits* to = p.to.at<Bits>(target, 0);
  for (int64_t head = 0; head < p.heads; ++head) {
    memmove(to + head * p.to.slots.stride[2], from + head * p.from.slots.stride[2],
            p.width * sizeof(Bits));
  }
}

void run(Call& call, const CopyProblem& p) {
  const auto copy = p.dtype == DType::float32 ? copy_item<uint32_t> : copy_item<uint16_t>;
  share_evenly(call, p.rows / p.heads, p.rows * p.width, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) copy(p, item);
  });
}

HOTOPS_PROVIDE(copy_kernel, CpuIsa::HOTOPS_ISA, run);

}  // namespace
}  // namespace hotops::HOTOPS_ISA
