// Both products for a decode batch. A block takes a tile of one expert's rows, looks through the
// ids for that expert's tokens, and streams the tile against them: nothing is sorted or copied.
#include "ops/linear/stream_tile.h"
#include "ops/moe/few_tokens.h"

namespace hotops::gpu {
namespace {

using Problem = FewTokenProblem<ExpertsShape>;

// Blocks come in runs of `tiles`, a run to a unit. The shared expert has the first units, each with
// one pass's tokens. Then comes a unit for each expert or, if pairs are fewer, for each pair: that
// serves the pair's expert, unless an earlier pair does.
struct Units {
  unsigned tiles;
  int shared;
  int pairs;
  bool by_pair;
};

struct Members {
  int count;
  int taken;  // by an earlier unit

  HOTOPS_DEVICE uint16_t* pairs() { return reinterpret_cast<uint16_t*>(this + 1); }
};

// A token's result does not depend on its place in the list, so any order will do.
HOTOPS_DEVICE int list_members(const Problem& p, const Units& units, int unit, Members& members) {
  if (thread_index() == 0) members.count = members.taken = 0;
  const auto expert_of = [&](int pair) { return p.expert_of(pair / p.topk, pair % p.topk); };
  const int expert = units.by_pair ? expert_of(unit) : unit;
  constexpr int kBatch = 4;  // loads in flight
  int experts[kBatch];
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      experts[i] = expert_of(lesser(first + i * thread_count(), units.pairs - 1));
  };
  load(thread_index());
  block_barrier();
  for (int first = thread_index(); first < units.pairs;) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int pair = first + i * thread_count();
      if (pair >= units.pairs || experts[i] != expert) continue;
      if (units.by_pair && pair < unit) atomic_add(&members.taken, 1);
      members.pairs()[atomic_add(&members.count, 1)] = static_cast<uint16_t>(pair);
    }
    first += kBatch * thread_count();
    if (first < units.pairs) load(first);
  }
  block_barrier();
  return members.count > 0 && members.taken == 0 ? expert : -1;
}

template <class T, int Tokens, bool Up>
__global__ void __launch_bounds__(ProductPolicy::kMaxThreads, 1)
    expert_product(Problem p, Units units, int depth_groups) {
  const int unit = static_cast<int>(blockIdx.x / units.tiles) - units.shared;
  const int first_pair =
      static_cast<int>(blockIdx.x % units.tiles) * (group_count() / depth_groups * 8);
  const int pair_count = static_cast<int>(Up ? p.width : p.hidden / 2);
  auto& members = *reinterpret_cast<Members*>(shared_memory<Floats<2>>() +
                                              group_count() * Tokens * (8 + kSumPadding));
  await_previous_kernel();

  const bool shared = unit < 0;
  const int expert = shared ? p.experts : list_members(p, units, unit, members);
  if (expert < 0) return;
  const int first_token = (unit + units.shared) * Tokens;  // of the shared expert
  const int count =
      shared ? static_cast<int>(lesser(p.tokens - first_token, Tokens)) : members.count;

  for (int done = 0; done < count; done += Tokens) {
    if (done > 0) block_barrier();
    const auto row_of = [&](int member) {
      return shared ? units.pairs + first_token + member : members.pairs()[done + member];
    };
    stream_tile<T, Tokens, 8>(
        static_cast<int>(Up ? p.hidden : p.width), depth_groups, lesser(count - done, Tokens),
        [&](int tile_pair, int half) {
          const int pair = lesser(first_pair + tile_pair, pair_count - 1);
          if constexpr (Up)
            return half == 0 ? p.gate.row<T>(expert, pair) : p.up.row<T>(expert, pair);
          else
            return p.down.row<T>(expert, 2 * pair + half);
        },
        [&](int member) {
          if constexpr (Up)
            return p.x.at<T>(shared ? first_token + member : row_of(member) / p.topk);
          else
            return p.hidden_rows.at<T>(row_of(member));
        },
        [&](int member, int tile_pair, float first, float second) {
          const int pair = first_pair + tile_pair;
          if (pair >= pair_count) return;
          if constexpr (Up)
            p.hidden_rows.at<T>(row_of(member))[pair] = from_float<T>(silu(first) * second);
          else
            reinterpret_cast<uint32_t*>(p.y.at<T>(row_of(member)))[pair] =
                pack_pair<T>(first, second);
        });
  }
}

template <class Shape>
void run(Call& call, const FewTokenProblem<Shape>& problem, const ProductPolicy& policy) {
  constexpr bool kUp = std::is_same_v<Shape, ExpertUpShape>;
  const int pairs = static_cast<int>(problem.tokens * problem.topk);
  const Units units{static_cast<unsigned>(
                        ceil_div(kUp ? problem.width : problem.hidden / 2, policy.tile_pairs())),
                    problem.shared ? static_cast<int>(ceil_div(problem.tokens, policy.tokens)) : 0,
                    pairs, pairs < problem.experts};
  const int64_t blocks = int64_t{units.tiles} * (units.shared + lesser(pairs, problem.experts));
  const Problem any{static_cast<const ExpertsShape&>(problem),
                    static_cast<const FewTokenArguments&>(problem)};
  with_half_type(problem.dtype, [&](auto element) {
    with_constant<8, 16, 32>(policy.tokens, [&](auto tokens) {
      launch(call, expert_product<decltype(element), decltype(tokens)::value, kUp>, blocks, policy,
             any, units, policy.depth_groups);
    });
  });
}

HOTOPS_PROVIDE(expert_up_kernel, GpuTier::sm80, run<ExpertUpShape>);
HOTOPS_PROVIDE(expert_down_kernel, GpuTier::sm80, run<ExpertDownShape>);

}  // namespace
}  // namespace hotops::gpu
