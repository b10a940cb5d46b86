// The terms of long sequences with wgmma. The blocks are persistent, and take the chunks in the
// scan's order, so the scan can follow them on the SMs that they leave free.
#include "ops/delta_net/chunk_stage.h"

namespace hotops::gpu {
namespace {

constexpr int kTeams = HopperScan::kTermsTeams;

template <class T>
struct Storage {
  // A warpgroup that finds terms, and a warp that serves it.
  struct Team {
    ChunkStage<T> stage;
    int tokens;  // of the stage, or 0 at the end
    Barrier full, found;
  } teams[kTeams];
};

// The team takes every `stride`-th item from `first` on, unless the scan does.
template <class T>
HOTOPS_DEVICE void serve(typename Storage<T>::Team& team, const DeltaRuleProblem& p,
                         const ProbeMaps& maps, const PendingTerms& pending, int first, int stride,
                         int items) {
  const bool leads = elect_one();
  int current = -1;  // the item in the stage
  int parity = 0;
  // Stores the stage's terms, and has `refill` start on the next chunk meanwhile.
  const auto turn_over = [&](int tokens, auto refill) {
    if (current >= 0) {
      team.found.wait(parity);
      parity ^= 1;
    }
    refill();
    if (!leads) return team.full.arrive();
    if (current >= 0) {
      team.stage.for_each_run(
          static_cast<ChunkTerms<T, kWidth>*>(pending.terms)[current],
          [](const void* here, void* there, int bytes) { store_bytes(there, here, bytes); });
      await_stores_read();
    }
    team.tokens = tokens;
    team.full.arrive_expecting(tokens > 0 ? sizeof(team.stage.probes) : 0);
    if (current >= 0) raise_flag_after_stores(pending.are_ready + current);
  };

  // The lanes look up an item each.
  for (int64_t base = first; base < items; base += kGroupLanes * stride) {
    const int64_t own = base + lane_index() * stride;
    const ChunkSpan span(p.sequences, static_cast<int>(lesser(own, items - 1)) / p.value_heads);
    const bool is_due =
        own < items && span.tokens > 0 && span.sequence_tokens > pending.most_own_tokens;
    const auto own_first = static_cast<int>(span.first);
    for (uint32_t due = __ballot_sync(~0U, is_due); due != 0; due &= due - 1) {
      const int lane = __ffs(due) - 1;
      const int item = static_cast<int>(base) + lane * stride, head = item % p.value_heads;
      const int token = shuffle(own_first, lane), tokens = shuffle(span.tokens, lane);
      if (leads) prefetch_probes(maps, head / p.heads_per_key(), token);
      const LaneGates gates = load_gates(p.gates, token, tokens, head);
      turn_over(tokens, [&] {
        if (leads) team.stage.fetch_probes(maps, head / p.heads_per_key(), token, team.full);
        team.stage.gates.set(gates);
      });
      current = item;
    }
  }
  turn_over(0, [] {});
}

template <class T>
__global__ void __launch_bounds__((kTeams + 1) * kWarpgroupThreads, 1)
    find_terms(const __grid_constant__ DeltaRuleProblem p, const __grid_constant__ ProbeMaps maps,
               const __grid_constant__ PendingTerms pending, int items) {
  auto& shared = shared_storage<Storage<T>>();
  if (thread_index() < kTeams) {
    shared.teams[thread_index()].full.init(kGroupLanes);
    shared.teams[thread_index()].found.init(kWarpgroupThreads);
    publish_barriers();
    prefetch_map(thread_index() == 0 ? maps.q : maps.k);
  }
  await_previous_kernel_and_hold_next();
  // A block clears the flags that it will raise.
  for (int64_t i = threadIdx.x * gridDim.x + blockIdx.x; i < items; i += gridDim.x * blockDim.x)
    pending.are_ready[i] = 0;
  hand_over();
  block_barrier();
  let_next_kernel_start();

  if (const int warpgroup = warpgroup_index(); warpgroup == kTeams) {
    shrink_registers<56>();
    if (const int team = shuffle(group_index() % 4, 0); team < kTeams)
      serve<T>(shared.teams[team], p, maps, pending, team * gridDim.x + blockIdx.x,
               kTeams * gridDim.x, items);
  } else {
    grow_registers<152>();
    auto& team = shared.teams[warpgroup];
    for (int parity = 0;; parity ^= 1) {
      team.full.wait(parity);
      if (team.tokens == 0) break;
      team.stage.find_terms(p, team.tokens, 1 + warpgroup);
      team.found.arrive();
    }
  }
}

}  // namespace

PendingTerms start_chunk_terms(Call& call, const DeltaRuleProblem& p, const DeltaRulePolicy& policy,
                               const ProbeMaps& maps) {
  PendingTerms pending;
  if (policy.terms_blocks == 0) return pending;
  const int64_t items = ragged_tile_count(p.tokens, p.sequence_count, kTokens) * p.value_heads;
  pending.are_ready = call.scratch<int32_t>(items);
  pending.most_own_tokens = policy.most_own_tokens;
  with_half_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    pending.terms = call.scratch<ChunkTerms<T, kWidth>>(items);
    // In pairs if the scan is, so that the SMs which are left can form its clusters.
    const int cluster = policy.takes_norm ? 2 : 1;
    launch_clusters(call, find_terms<T>, round_up(lesser(items, policy.terms_blocks), cluster),
                    cluster, block_of((kTeams + 1) * kWarpgroupThreads, sizeof(Storage<T>)), p,
                    maps, pending, static_cast<int>(items));
  });
  return pending;
}

}  // namespace hotops::gpu
