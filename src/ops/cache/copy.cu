#include "gpu/row_grid.h"
#include "ops/cache/fp8.h"
#include "ops/cache/kernels.h"

namespace hotops::gpu {
namespace {

// What moves an FP8 cache's blocks.
template <int N>
struct alignas(N) Bytes {
  using Element = Float8;

  std::conditional_t<N == 1, uint8_t, uint4> bits;

  HOTOPS_DEVICE static Bytes load(const Float8* from) {
    return *reinterpret_cast<const Bytes*>(from);
  }
  HOTOPS_DEVICE void store(Float8* to) const { *reinterpret_cast<Bytes*>(to) = *this; }
};

template <class P>
__global__ void __launch_bounds__(RowPolicy::kMaxThreads) copy_rows(CopyProblem p, RowGrid grid) {
  using T = typename P::Element;
  const auto [row, column, inside] = grid.place();
  await_previous_kernel();
  if (!inside) return;

  const int64_t item = row / p.heads;
  const int64_t head = row % p.heads;
  const int64_t from = p.from.slot(item, p.run);
  const int64_t to = p.to.slot(item, p.run);
  if (from < 0 || to < 0) return;
  const P pack = P::load(p.from.at<T>(from, head) + column);
  if constexpr (!std::is_same_v<T, Float8>) {
    if (p.fp8_scale > 0)
      return store_codes(p.to.at<Float8>(to, head) + column, pack.values(), p.fp8_scale);
  }
  pack.store(p.to.at<T>(to, head) + column);
}

void run(Call& call, const CopyProblem& problem, const RowPolicy& policy) {
  const RowGrid grid(problem, policy);
  const auto copy = [&](auto pack) {
    launch(call, copy_rows<decltype(pack)>, grid.blocks(), policy, problem, grid);
  };
  if (problem.dtype != DType::float8_e4m3) return with_pack(problem.dtype, policy.pack, copy);
  policy.pack == 1 ? copy(Bytes<1>{}) : copy(Bytes<kPackBytes>{});
}

HOTOPS_PROVIDE(copy_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
