#pragma once

#include <type_traits>

#include "core/kernel.h"
#include "gpu/intrinsics.h"

namespace hotops::gpu {

// For a helper kernel, whose launch has no candidates.
inline Policy block_of(int threads, int shared_bytes = 0) {
  Policy policy;
  policy.threads = threads;
  policy.shared_bytes = shared_bytes;
  return policy;
}

// Grids have one axis, the only one that is long enough for any batch.
template <class... Parameters>
void launch_clusters(const Call& call, void (*kernel)(Parameters...), int64_t blocks, int cluster,
                     const Policy& policy, const std::decay_t<Parameters>&... parameters) {
  call.require(blocks <= INT32_MAX, "the input needs ", blocks, " blocks, over a launch's 2^31");
  if (blocks == 0) return;
  const Grid grid{static_cast<unsigned>(blocks), policy.threads, policy.shared_bytes, cluster,
                  policy.leading_blocks};
  if (const char* refusal = start_kernel(call, kernel, grid, parameters...)) {
    throw DeviceError(text(call.op(), ": a launch of ", grid.threads, " threads and ",
                           grid.shared_bytes, " bytes of shared memory failed: ", refusal));
  }
  call.note_launch();
}

template <class... Parameters>
void launch(const Call& call, void (*kernel)(Parameters...), int64_t blocks, const Policy& policy,
            const std::decay_t<Parameters>&... parameters) {
  launch_clusters(call, kernel, blocks, 1, policy, parameters...);
}

// Calls body(T{}) for a dtype that tensor cores take.
template <class Body>
void with_half_type(DType dtype, Body&& body) {
  dtype == DType::bfloat16 ? body(BFloat16{}) : body(Float16{});
}

// Calls body(constant) for whichever of the Values equals `value`, or for the last.
template <int First, int... Rest, class Body>
void with_constant(int value, Body&& body) {
  if constexpr (sizeof...(Rest) > 0) {
    if (value != First) return with_constant<Rest...>(value, body);
  }
  body(std::integral_constant<int, First>{});
}

}  // namespace hotops::gpu
