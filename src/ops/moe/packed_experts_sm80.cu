// The experts' products with packed weights, for a decode batch.
#include "ops/matmul/slab_tile.h"
#include "ops/moe/expert_units.h"

namespace hotops::gpu {
namespace {

using Problem = PackedExpertsProblem<PackedExpertsShape>;
using TokenProblem = PackedExpertsProblem<PackedTokenDownShape>;

// As expert_product in by_expert_sm80.cu. In the up product, the first half of the bands are gates,
// unless gate and up rows alternate.
template <class Tile, bool Plain>
__global__ void __launch_bounds__(Tile::kMostThreads, 1)
    multiply_expert(const __grid_constant__ Problem p, Units units, Divisor tile_columns,
                    const __grid_constant__ SlabLaunch plan) {
  using T = typename Tile::Element;
  const Divisor::Parts block = units.tiles.split(blockIdx.x);
  const int unit = block.quotient - units.shared;
  const bool shared = unit < 0;
  const int first_column = block.remainder * tile_columns.value();
  const int columns = static_cast<int>(p.is_up ? p.width : p.hidden) - first_column;
  Members& members = *shared_memory<Members>();
  Tile tile(shared_memory<char>() + p.other_bytes(), plan);
  if (thread_index() == 0) members = {};
  block_barrier();

  // The down kernel starts only once the up kernel is past its own wait, so its ids are final.
  const bool knows_expert = !p.is_up || shared;
  if (!knows_expert && !p.by_token) await_previous_kernel();
  const int expert = shared       ? 0
                     : p.by_token ? take_choice(p, units, unit, block.remainder == 0, members)
                     : units.choices <= thread_count() ? list_members<1>(p, units, unit, members)
                                                       : list_members(p, units, unit, members);
  if (expert < 0) {
    if (knows_expert) await_previous_kernel();
    return;
  }
  const auto [half, offset] = tile_columns.split(tile.band() * Tile::kBandRows);
  const bool alternate = !Plain && p.is_up && p.epilogue.interleaved;
  if (alternate) {
    const int row = tile.band() * Tile::kBandRows;
    tile.aim_at_weights(p.routed_view, expert, 2 * first_column + row, 2 * columns - row);
  } else {
    tile.aim_at_weights(shared ? p.shared_views[half] : p.routed_view, expert,
                        first_column + offset + (shared ? 0 : half * static_cast<int>(p.width)),
                        columns - offset);
  }

  const int pass_tokens = plan.token_rows;
  const int first_token = block.quotient * pass_tokens;  // of the shared expert
  const int count =
      shared ? static_cast<int>(lesser(p.tokens - first_token, pass_tokens)) : members.count;
#pragma unroll 1
  for (int done = 0; done < count; done += pass_tokens) {
    const int tokens = lesser(count - done, pass_tokens);
    const auto row_of = [&](int member) {
      return shared ? units.choices + first_token + member : members.choices()[done + member];
    };
    tile.aim_at_tokens(tokens, [&](int member) {
      if (!p.is_up) return p.hidden_rows.at<T>(row_of(member));
      return p.x.at<T>(shared ? first_token + member : units.topk.split(row_of(member)).quotient);
    });
    // Whichever of the two fetches needs no wait comes first.
    const bool waits = knows_expert && done == 0;
    if (!waits) {
      block_barrier();
      tile.fetch_tokens();
    }
    tile.fetch_weights();
    if (waits) {
      await_previous_kernel();
      tile.fetch_tokens();
      commit_copies();
      await_copies<0>();
    }
    tile.multiply();
#pragma unroll 1
    for (int i = thread_index(); i < tokens * tile_columns.value(); i += thread_count()) {
      const auto [member, column] = tile_columns.split(i);
      if (column >= columns) continue;
      float y = tile.sum(alternate ? 2 * column : column, member);
      if (p.is_up) {
        const float up =
            tile.sum(alternate ? 2 * column + 1 : column + tile_columns.value(), member);
        y = Plain ? silu(y) * up
                  : p.epilogue.gated<T>(expert, first_column + column, p.width, y, up);
      } else if (!Plain) {
        y += p.epilogue.bias_of<T>(expert, first_column + column);
      }
      (p.is_up ? p.hidden_rows : p.y).at<T>(row_of(member))[first_column + column] =
          from_float<T>(y);
    }
  }
}

// A few columns of one token's result: a band of each of its experts, their weighted sum and the
// residual. The weights need not wait for the up kernel.
template <class Tile, bool Biased>
__global__ void __launch_bounds__(Tile::kMostThreads, 1)
    multiply_token_down(const __grid_constant__ TokenProblem p, Divisor tiles,
                        const __grid_constant__ SlabLaunch plan) {
  using T = typename Tile::Element;
  const Divisor::Parts block = tiles.split(blockIdx.x);
  const int token = block.quotient;
  const int first_column = block.remainder * Tile::kBandRows;
  // The shared expert has the last slot.
  const auto k_of = [&](int slot) { return slot < p.topk ? slot : -1; };
  const auto expert_of = [&](int k) { return k < 0 ? 0 : published_expert(p, token, k); };

  Tile tile(shared_memory<char>(), plan);
  const int k = k_of(tile.band());
  const int expert = expert_of(k);
  tile.aim_at_weights(k < 0 ? p.shared_views[0] : p.routed_view, greater(expert, 0), first_column,
                      expert < 0 ? 0 : static_cast<int>(p.hidden) - first_column);
  tile.aim_at_tokens(p.slots(), [&](int slot) {
    return expert_of(k_of(slot)) < 0 ? nullptr : p.hidden_rows.at<T>(p.row_of(token, k_of(slot)));
  });
  tile.fetch_weights();
  await_previous_kernel();

  tile.fetch_tokens();
  const int column = first_column + thread_index();
  const bool stores = thread_index() < Tile::kBandRows && column < p.hidden;
  const T residual = stores && p.residual ? p.residual.at<T>(token)[column] : T{};
  const float share = expert < 0        ? 0
                      : k >= 0          ? p.weights.load(token, k)
                      : p.shared_logits ? sigmoid(p.shared_logits.load(token))
                                        : 1;
  commit_copies();
  const float bias = Biased && stores ? p.weighted_bias<T>(token, column) : 0;
  await_copies<0>();
  tile.multiply(share, /*own_token=*/true);
  if (!stores) return;
  const float sum = tile.sum(thread_index(), 0, p.slots());
  p.out.at<T>(token)[column] = from_float<T>((Biased ? sum + bias : sum) + to_float(residual));
}

void run(Call& call, const Problem& p, const SlabPolicy& policy) {
  if (policy.lone_row) return run_lone_rows(call, p, policy);
  const SlabTileShape& shape = kSlabTiles[policy.tile];
  const int tile_columns = policy.bands * shape.band_rows() / (p.is_up ? 2 : 1);
  Units units(p, ceil_div(p.is_up ? p.width : p.hidden, tile_columns), policy.token_rows);
  units.by_choice |= p.by_token;
  const int64_t blocks = units.blocks(p.experts);
  const SlabLaunch plan(p.needs, policy);
  with_slab_tile<0, kManyTokensTile + 1>(p.dtype, policy.tile, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    auto* kernel = p.epilogue.is_plain ? multiply_expert<Tile, true> : multiply_expert<Tile, false>;
    launch(call, kernel, blocks, policy, p, units, Divisor(tile_columns), plan);
  });
}

void run_token_down(Call& call, const TokenProblem& p, const SlabPolicy& policy) {
  if (policy.lone_row) return run_lone_rows(call, p, policy);
  const int64_t tiles = ceil_div(p.hidden, kSlabTiles[kOneSlabTile].band_rows());
  const SlabLaunch plan(p.needs, policy);
  with_slab_tile<kOneSlabTile, kOneSlabTile + 1>(p.dtype, policy.tile, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    auto* kernel =
        p.epilogue.down_bias ? multiply_token_down<Tile, true> : multiply_token_down<Tile, false>;
    launch(call, kernel, p.tokens * tiles, policy, p, Divisor(tiles), plan);
  });
}

HOTOPS_PROVIDE(packed_up_kernel, GpuTier::sm80, run);
HOTOPS_PROVIDE(packed_down_kernel, GpuTier::sm80, run);
HOTOPS_PROVIDE(packed_token_down_kernel, GpuTier::sm80, run_token_down);

}  // namespace
}  // namespace hotops::gpu
