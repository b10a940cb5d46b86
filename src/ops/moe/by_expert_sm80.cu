// Both products for a decode batch. A block takes a tile of one expert's rows, looks through the
// ids for that expert's tokens, and streams the tile against them: nothing is sorted or copied.
// A lone token's choices have only one token each, and its blocks repeat the routing themselves.
#include "gpu/lookahead.h"
#include "ops/linear/stream_tile.h"
#include "ops/moe/expert_units.h"

namespace hotops::gpu {
namespace {

using Problem = FewTokenProblem<ExpertsShape>;

template <class Tile, bool Up, bool Plain>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksPerSm)
    expert_product(Problem p, Units units, int stages, unsigned early_blocks, Lookahead ahead) {
  using T = typename Tile::Element;
  const Divisor::Parts block = units.tiles.split(blockIdx.x);
  const int unit = block.quotient - units.shared;
  const bool shared = unit < 0;
  const int first_pair = block.remainder * Tile::kPairs;
  const int pair_count = static_cast<int>(Up ? p.width : p.hidden / 2);
  const int depth = static_cast<int>(Up ? p.hidden : p.width);
  Members& members = *shared_memory<Members>();
  const bool is_lone = p.tokens == 1;
  const Tile tile(shared_memory<char>() + (is_lone ? p.other_bytes() : p.list_bytes()), stages);
  if (Up) prefetch_ahead(ahead);
  if (thread_index() == 0) members = {};
  block_barrier();

  // The down kernel starts only once the up kernel is past its own wait, so its ids are final, and
  // the shared expert needs none. Such blocks ask for their weights before they wait.
  const auto find_members = [&] {
    if (!is_lone) {
      if (Up) await_previous_kernel();
      return list_members(p, units, unit, members);
    }
    if (Up) return take_choice(p, units, unit, block.remainder == 0, members);
    list_only(unit, members);
    return published_expert(p, 0, unit);
  };
  const int expert = shared ? p.experts : find_members();
  if (expert < 0) return await_previous_kernel();
  tile.aim_at_weights([&](int tile_pair, int half) {
    const int pair = lesser(first_pair + tile_pair, pair_count - 1);
    if (!Up) return p.down.row<T>(expert, 2 * pair + half);
    const T* row = half == 0 ? p.gate.row<T>(expert, pair) : p.up.row<T>(expert, pair);
    if (shared && blockIdx.x < early_blocks) prefetch(row, depth * sizeof(T));
    return row;
  });
  if (Up) await_previous_kernel();

  const int first_token = block.quotient * Tile::kTokens;  // of the shared expert
  const int count =
      shared ? static_cast<int>(lesser(p.tokens - first_token, Tile::kTokens)) : members.count;
  for (int done = 0; done < count; done += Tile::kTokens) {
    const int tokens = lesser(count - done, Tile::kTokens);
    const auto row_of = [&](int member) {
      return shared ? units.choices + first_token + member : members.choices()[done + member];
    };
    tile.aim_at_tokens(tokens, [&](int member) {
      if (!Up) return p.hidden_rows.at<T>(row_of(member));
      return p.x.at<T>(shared ? first_token + member : units.topk.split(row_of(member)).quotient);
    });
    block_barrier();
    const auto store = [&](int tile_pair) {
      return [&, pair = first_pair + tile_pair](int member, float first, float second) {
        if (pair >= pair_count) return;
        if (Up) {
          p.hidden_rows.at<T>(row_of(member))[pair] =
              from_float<T>(Plain ? silu(first) * second
                                  : p.epilogue.gated<T>(expert, pair, p.width, first, second));
        } else {
          if (!Plain) {
            first += p.epilogue.bias_of<T>(expert, 2 * pair);
            second += p.epilogue.bias_of<T>(expert, 2 * pair + 1);
          }
          reinterpret_cast<uint32_t*>(p.y.at<T>(row_of(member)))[pair] =
              round_to_word<T>(first, second);
        }
      };
    };
    tile.multiply(depth, tokens, store, /*waits=*/!Up && done == 0);
  }
}

template <class Shape>
void run(Call& call, const FewTokenProblem<Shape>& problem, const ProductPolicy& policy) {
  constexpr bool kUp = std::is_same_v<Shape, ExpertUpShape>;
  const int64_t tiles = ceil_div(kUp ? problem.width : problem.hidden / 2, policy.tile_pairs());
  Units units(problem, tiles, policy.tokens);
  units.by_choice |= problem.tokens == 1;
  const Problem any{static_cast<const ExpertsShape&>(problem),
                    static_cast<const FewTokenArguments&>(problem)};
  const int64_t blocks = units.blocks(problem.experts);
  const int64_t tile_bytes = 2 * policy.tile_pairs() * problem.hidden * size_of(problem.dtype);
  const auto early =
      static_cast<unsigned>(lesser(int64_t{policy.prefetch_kib} * 1024 / tile_bytes, tiles));
  with_stream_tile<kExpertTileCount>(problem.dtype, policy.tile, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    auto* kernel = problem.epilogue.is_plain ? expert_product<Tile, kUp, true>
                                             : expert_product<Tile, kUp, false>;
    // More tokens' experts would push the next op's weights out of L2 again.
    if (kUp && problem.tokens == 1)
      return launch_looking_ahead(call, kernel, blocks, policy, any, units, policy.stages, early);
    launch(call, kernel, blocks, policy, any, units, policy.stages, early, Lookahead{});
  });
}

HOTOPS_PROVIDE(expert_up_kernel, GpuTier::sm80, run<ExpertUpShape>);
HOTOPS_PROVIDE(expert_down_kernel, GpuTier::sm80, run<ExpertDownShape>);

}  // namespace
}  // namespace hotops::gpu
