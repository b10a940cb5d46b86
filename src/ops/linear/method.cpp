#include "ops/linear/method.h"

#include "core/invariance.h"
#include "ops/linear/ring_policy.h"
#include "ops/linear/sm90_policy.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace hotops {
namespace {

using M = Method<LinearMethod>;
constexpr M kFusedNorm{LinearMethod::fused_norm, "fused_norm",
                       "repeating the norm in every block is cheaper than one more kernel"};
constexpr M kKernel{LinearMethod::kernel, "kernel", "bound by reading the weights"};
constexpr M kBlas{LinearMethod::blas, "blas", "bound by arithmetic"};

// Intel's AMX, which the caller's BLAS uses and our kernels do not.
bool has_matrix_unit() {
#ifdef __x86_64__
  constexpr unsigned kAmxBf16 = 1U << 22;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  static const bool found = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kAmxBf16);
  return found;
#else
  return false;
#endif
}

}  // namespace

std::vector<Method<LinearMethod>> candidates(const Hardware& hardware,
                                             const LinearMethodShape& shape) {
  const bool ring_takes_norm = shape.normed && ring_policy(hardware, shape);
  if (hardware.batch_invariant && !ring_takes_norm) return {kKernel};
  if (ring_takes_norm) return {kFusedNorm, kKernel};
  const bool tensor_cores = has_tensor_cores(hardware, shape.dtype, shape.aligned);
  const int most_fused_rows = tensor_cores ? 1 : kScalarTokens;
  const int most_streamed_rows = tensor_cores ? 64 : 8;
  const int most_kernel_rows = suits_sm90(hardware, shape) ? 256 : most_streamed_rows;
  const bool can_fuse_norm = shape.normed && shape.rows <= kScalarTokens &&
                             staged_bytes(shape) <= hardware.shared_bytes_per_block / 2;

  if (shape.normed && shape.rows <= most_kernel_rows && turned_tile_takes_norm(hardware, shape)) {
    if (shape.has_blas) return {kFusedNorm, kKernel, kBlas};
    return {kFusedNorm, kKernel};
  }
  // The BLAS would read x again for each of a router's few rows of weights, and would leave a
  // narrow expert's activation to one more kernel.
  const bool is_narrow = shape.parts > 1 && shape.weight_rows <= (shape.gated ? 1024 : 512) &&
                         suits_sm90(hardware, shape);
  if (shape.has_blas && is_narrow && shape.rows > most_kernel_rows) return {kKernel, kBlas};

  // A rival is listed only within a factor of two of its threshold, where it may win.
  if (shape.has_blas && shape.rows > 2 * most_kernel_rows) return {kBlas};
  if (shape.has_blas && shape.rows > most_kernel_rows) return {kBlas, kKernel};
  if (shape.has_blas && shape.rows > most_streamed_rows / 2) return {kKernel, kBlas};
  if (can_fuse_norm && shape.rows <= most_fused_rows) return {kFusedNorm, kKernel};
  if (can_fuse_norm && shape.rows <= 2 * most_fused_rows) return {kKernel, kFusedNorm};
  return {kKernel};
}

std::vector<Method<LinearMethod>> candidates(CpuIsa isa, const LinearMethodShape& shape) {
  constexpr int kMostKernelRows = 64;
  if (!shape.has_blas || shape.rows <= kMostKernelRows || is_batch_invariant()) return {kKernel};
  // In a partial last tile oneDNN reads on into the next row, whose NaN would then reach this one.
  constexpr int kTileDepth = 32;
  const bool suits_matrix_unit = shape.dtype == DType::bfloat16 && shape.depth % kTileDepth == 0 &&
                                 isa == CpuIsa::avx512_bf16 && has_matrix_unit();
  if (shape.dtype == DType::float32 || suits_matrix_unit) return {kBlas, kKernel};
  return {kKernel};
}

}  // namespace hotops
