// A thread dequantises one segment of one row. Neighbouring threads take neighbouring rows, which
// read whole lines of a slab when the rows are taken in order.
#include "gpu/pack.h"
#include "ops/matmul/kernels.h"

namespace hotops::gpu {
namespace {

template <class P>
__global__ void __launch_bounds__(RowPolicy::kMaxThreads)
    dequantise_rows(EmbeddingProblem p, unsigned segment_blocks) {
  const int64_t token = int64_t{blockIdx.x / segment_blocks} * kSlabRows + threadIdx.x % kSlabRows;
  const auto segment = static_cast<int>(blockIdx.x % segment_blocks * (blockDim.x / kSlabRows) +
                                        threadIdx.x / kSlabRows);
  await_previous_kernel();
  if (token >= p.rows || segment >= p.width) return;
  float values[kSegmentColumns];
  p.read_segment(token, segment, values);
  const int first = segment * kSegmentColumns;
#pragma unroll
  for (int column = 0; column < kSegmentColumns; column += P::kLength) {
    typename P::Values some;
#pragma unroll
    for (int i = 0; i < P::kLength; ++i) some[i] = values[column + i];
    if (first + column < p.depth) {
      P::round(some).store(p.out.at<typename P::Element>(token) + first + column);
    }
  }
}

void run(Call& call, const EmbeddingProblem& problem, const RowPolicy& policy) {
  const int64_t segment_blocks = ceil_div(problem.width, policy.threads / kSlabRows);
  with_pack(problem.dtype, policy.pack, [&](auto pack) {
    launch(call, dequantise_rows<decltype(pack)>,
           ceil_div(problem.rows, kSlabRows) * segment_blocks, policy, problem,
           static_cast<unsigned>(segment_blocks));
  });
}

HOTOPS_PROVIDE(embedding_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
