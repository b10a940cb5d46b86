// The terms of a few long sequences. The warps are persistent, and take the chunks in the scan's
// order, so the scan can follow them on the SMs that they leave free.
#include "ops/delta_net/chunk_stage.h"

namespace hotops::gpu {
namespace {

constexpr int kWarps = 7;

template <class T>
struct Desk {
  Probes probes;
  Terms<T> terms;
  TermsFinder finder;
  ChunkGates gates;
  Barrier full;
};

template <class T>
__global__ void __launch_bounds__(kWarps* kGroupLanes, 1)
    find_terms(const __grid_constant__ DeltaRuleProblem p, const __grid_constant__ ProbeMaps maps,
               const __grid_constant__ PendingTerms pending, int items) {
  const int warp = shuffle(group_index(), 0);
  Desk<T>& desk = shared_storage<Desk<T>[kWarps]>()[warp];
  const bool leads = elect_one();
  if (leads) {
    desk.full.init(1);
    publish_barriers();
    prefetch_map(warp % 2 == 0 ? maps.q : maps.k);
  }
  await_previous_kernel_and_hold_next();
  // A block clears the flags that it will raise.
  for (int64_t i = threadIdx.x * gridDim.x + blockIdx.x; i < items; i += gridDim.x * blockDim.x)
    pending.are_ready[i] = 0;
  hand_over();
  block_barrier();
  let_next_kernel_start();

  // A chunk's terms leave while the next one's inputs arrive.
  int held = -1;  // the item whose terms are on the desk
  const auto send_terms = [&](auto meanwhile) {
    if (leads && held >= 0)
      store_bytes(static_cast<Terms<T>*>(pending.terms) + held, &desk.terms, sizeof(Terms<T>));
    meanwhile();
    if (leads && held >= 0) {
      await_stores_read();
      raise_flag_after_stores(pending.are_ready + held);
    }
    warp_barrier();
  };
  const int stride = kWarps * gridDim.x;
  int parity = 0;
  // The lanes look up an item each.
  for (int64_t base = warp * gridDim.x + blockIdx.x; base < items; base += kGroupLanes * stride) {
    const int64_t own = base + lane_index() * stride;
    const ChunkSpan span(p.sequences, static_cast<int>(lesser(own, items - 1)) / p.value_heads,
                         kTokens);
    const auto own_first = static_cast<int>(span.first);
    for (uint32_t due = __ballot_sync(~0U, own < items && span.tokens > 0); due != 0;
         due &= due - 1) {
      const int lane = __ffs(due) - 1;
      const int item = static_cast<int>(base) + lane * stride, head = item % p.value_heads;
      const int first = shuffle(own_first, lane), tokens = shuffle(span.tokens, lane);
      if (leads) {
        desk.full.arrive_expecting(sizeof(Probes));
        desk.probes.fetch(maps, head / p.heads_per_key(), first, desk.full);
      }
      send_terms([&] { desk.gates.set(load_gates(p.gates, first, tokens, head)); });
      desk.full.wait(parity);
      parity ^= 1;
      desk.finder.find(p, desk.probes, desk.gates, tokens, desk.terms, [] {});
      warp_barrier();
      held = item;
    }
  }
  send_terms([] {});
}

}  // namespace

PendingTerms start_chunk_terms(Call& call, const DeltaRuleProblem& p, const DeltaRulePolicy& policy,
                               const ProbeMaps& maps) {
  PendingTerms pending;
  if (policy.terms_blocks == 0) return pending;
  const int64_t items = ragged_tile_count(p.tokens, p.sequence_count, kTokens) * p.value_heads;
  pending.are_ready = call.scratch<int32_t>(items);
  with_half_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    pending.terms = call.scratch<Terms<T>>(items);
    // In pairs if the scan is, so that the SMs which are left can form its clusters.
    const int cluster = policy.takes_norm ? 2 : 1;
    launch_clusters(call, find_terms<T>, round_up(lesser(items, policy.terms_blocks), cluster),
                    cluster, block_of(kWarps * kGroupLanes, kWarps * sizeof(Desk<T>)), p, maps,
                    pending, static_cast<int>(items));
  });
  return pending;
}

}  // namespace hotops::gpu
