// A kernel's side of core/lookahead.h.
#pragma once

#include "core/lookahead.h"
#include "gpu/launch.h"
#include "gpu/reduce.h"

namespace hotops::gpu {

HOTOPS_DEVICE void prefetch_ahead(const Lookahead& ahead) {
  if (thread_index() != thread_count() - 1 || blockIdx.x >= ahead.blocks) return;
#pragma unroll
  for (int range = 0; range < Lookahead::kRanges; ++range) {
#pragma unroll 1
    for (int piece = blockIdx.x; piece < ahead.pieces[range]; piece += ahead.blocks)
      prefetch(ahead.starts[range] + piece * Lookahead::kPieceBytes, Lookahead::kPieceBytes);
  }
}

// For a kernel whose last parameter is a Lookahead, which follows those that are given.
template <int Bytes = Lookahead::kUsualBytes, class... Parameters, class... Given>
void launch_looking_ahead(const Call& call, void (*kernel)(Parameters...), int64_t blocks,
                          const Policy& policy, const Given&... given) {
  launch(call, kernel, blocks, policy, given..., Lookahead{});
  offer_lookahead(call, sizeof...(Parameters), blocks, Bytes);
}

}  // namespace hotops::gpu
