// How the tensor-core kernels for few tokens find a block's expert and its tokens, with no sort.
#pragma once

#include "gpu/divisor.h"
#include "ops/moe/router.h"

namespace hotops::gpu {

// Blocks come in runs of `tiles`, a run to a unit. The shared expert has the first units, each with
// one pass's tokens. Then comes a unit for each expert or, if choices are fewer, for each choice:
// that serves the choice's expert, unless an earlier choice does.
struct Units {
  Divisor tiles;
  Divisor topk;
  int shared;
  int choices;
  bool by_choice;

  Units(const ExpertsShape& shape, int64_t tile_count, int pass_tokens)
      : tiles(tile_count),
        topk(shape.topk),
        shared(shape.shared ? static_cast<int>(ceil_div(shape.tokens, pass_tokens)) : 0),
        choices(static_cast<int>(shape.tokens * shape.topk)),
        by_choice(choices < shape.experts) {}

  int64_t blocks(int experts) const {
    return int64_t{tiles.value()} * (shared + (by_choice ? choices : experts));
  }
};

// Heads a list of choices in shared memory.
struct Members {
  int count;
  int taken;  // by an earlier unit

  HOTOPS_DEVICE uint16_t* choices() { return reinterpret_cast<uint16_t*>(this + 1); }
};

// Returns the unit's expert, or -1 if it has nothing to do. A token's result does not depend on its
// place in the list, so any order will do.
// A thread has `Batch` loads in flight.
template <int Batch = 4>
HOTOPS_DEVICE int list_members(const FewTokenArguments& p, const Units& units, int unit,
                               Members& members) {
  const auto expert_of = [&](int choice) {
    const Divisor::Parts parts = units.topk.split(lesser(choice, units.choices - 1));
    return p.expert_of(parts.quotient, parts.remainder);
  };
  const int of_own_choice = Batch > 1 || units.by_choice ? expert_of(unit) : 0;
  const int expert = units.by_choice ? of_own_choice : unit;
#pragma unroll 1
  for (int first = thread_index(); first < units.choices; first += Batch * thread_count()) {
    int experts[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) experts[i] = expert_of(first + i * thread_count());
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const int choice = first + i * thread_count();
      if (choice >= units.choices || experts[i] != expert) continue;
      if (units.by_choice && choice < unit) atomic_add(&members.taken, 1);
      members.choices()[atomic_add(&members.count, 1)] = static_cast<uint16_t>(choice);
    }
  }
  block_barrier();
  return members.count > 0 && members.taken == 0 ? expert : -1;
}

HOTOPS_DEVICE void list_only(int choice, Members& members) {
  if (thread_index() == 0) {
    members.count = 1;
    members.choices()[0] = static_cast<uint16_t>(choice);
  }
  block_barrier();
}

// Waits, and makes the choice its unit's only member. Returns its expert, or -1. The router's words
// follow the list.
HOTOPS_DEVICE int take_choice(const FewTokenArguments& p, const Units& units, int choice,
                              bool is_first_tile, Members& members) {
  const auto [token, k] = units.topk.split(choice);
  list_only(choice, members);
  const bool publishes = p.routing.logits && is_first_tile && k == units.topk.value() - 1;
  publishes ? await_previous_kernel_and_hold_next() : await_previous_kernel();
  auto* words = reinterpret_cast<uint32_t*>(&members) + member_list_bytes(units.choices) / 4;
  return find_expert(p, token, k, words, publishes);
}

}  // namespace hotops::gpu
