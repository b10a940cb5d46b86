// The gated product of one token with one of its experts, a tile of rows a block.
//
// Each block repeats the routing as far as its own choice, which is quicker than a kernel for it.
// The shared expert needs none, so its blocks come first and keep the memory busy meanwhile.
// Before even those come the blocks of a folded router.
#include "gpu/lookahead.h"
#include "ops/linear/pair_slice.h"
#include "ops/moe/few_tokens.h"
#include "ops/moe/router_letters.h"

namespace hotops::gpu {
namespace {

using Problem = TokenProblem<TokenUpShape>;

template <class P, bool Plain, bool Folded>
__global__ void __launch_bounds__(ProductPolicy::kMaxThreads, 2)
    token_up(Problem p, int group_pairs, unsigned tiles, int prefetched_rows, Lookahead ahead) {
  using T = typename P::Element;
  const int depth = static_cast<int>(p.hidden);
  auto* words = shared_memory<uint32_t>();
  prefetch_ahead(ahead);
  if constexpr (Folded) {
    if (blockIdx.x < p.router.blocks) return post_logits<T>(p.router);
    if (blockIdx.x == p.router.blocks) {
      await_previous_kernel_and_hold_next();
      choose_expert(receive_logits<T>(p.router, p.routing), 0, p.topk - 1, words,
                    /*publishes=*/true);
      return;
    }
  } else if (blockIdx.x < publishing_blocks(p.routing)) {
    return publish_routing(p, words);
  }
  const unsigned block = blockIdx.x - p.router.blocks - publishing_blocks(p.routing);
  const int tile = static_cast<int>(block % tiles);
  const int64_t token = block / tiles / p.slots();
  const int k = static_cast<int>(block / tiles % p.slots()) - (p.shared ? 1 : 0);
  int pair = (tile * group_count() + group_index()) * group_pairs;
  const int end = static_cast<int>(lesser(pair + group_pairs, p.width));
  if (k < 0 && prefetched_rows > 0 && lane_index() < 2 && pair < end) {
    prefetch((lane_index() == 0 ? p.gate.shared : p.up.shared).at<T>(pair), depth * sizeof(T));
  }
  await_previous_kernel();

  int expert = p.experts;
  const T* x = p.x.at<T>(token);
  if constexpr (Folded) {
    x = stage_input<T>(p.router);
    if (k >= 0)
      expert =
          p.expert_of.local(choose_expert(receive_logits<T>(p.router, p.routing), 0, k, words));
    else
      block_barrier();
  } else if (k >= 0) {
    expert = find_expert(p, token, k, words);
  }
  if (expert < 0) return;
  T* hidden = p.hidden_rows.at<T>(p.row_of(token, k));
  for (; pair < end; ++pair) {
    const T* gate = p.gate.row<T>(expert, pair);
    const T* up = p.up.row<T>(expert, pair);
    Floats<2> sums{};
    for (int column = lane_index() * P::kLength; column < depth;
         column += PairSlice<P, 4>::kColumns) {
      PairSlice<P, 4> slice;
      slice.load(gate, up, column, depth);
      slice.accumulate(sums, x, column, depth);
    }
    const float value =
        Plain ? silu(lane_sum(sums[0])) * lane_sum(sums[1])
              : p.epilogue.gated<T>(expert, pair, p.width, lane_sum(sums[0]), lane_sum(sums[1]));
    if (lane_index() == 0) hidden[pair] = from_float<T>(value);
  }

  // The next kernel's blocks start only as these end, so start its reading from here.
  const int64_t row = int64_t{thread_index()} * tiles + tile;
  if (row < prefetched_rows)
    prefetch(p.down.row<T>(expert, row), static_cast<int>(p.width * sizeof(T)));
}

void run(Call& call, const Problem& problem, const ProductPolicy& policy) {
  const int64_t tiles = ceil_div(problem.width, policy.tile_pairs());
  const int64_t experts = problem.tokens * problem.slots();
  const int64_t rows =
      int64_t{policy.prefetch_kib} * 1024 / (experts * problem.width * size_of(problem.dtype));
  const int prefetched_rows = policy.pack > 1 ? static_cast<int>(lesser(rows, problem.hidden)) : 0;
  with_pack(problem.dtype, policy.pack, [&](auto pack) {
    using P = decltype(pack);
    const bool is_plain = problem.epilogue.is_plain;
    auto* kernel = is_plain ? token_up<P, true, false> : token_up<P, false, false>;
    if constexpr (P::kLength == 8) {
      if (problem.router.blocks > 0)
        kernel = is_plain ? token_up<P, true, true> : token_up<P, false, true>;
    }
    const int64_t routing_blocks = problem.router.blocks + publishing_blocks(problem.routing);
    launch_looking_ahead(call, kernel, routing_blocks + experts * tiles, policy, problem,
                         policy.group_pairs, static_cast<unsigned>(tiles), prefetched_rows);
  });
}

HOTOPS_PROVIDE(token_up_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
