// Both products of each token with its packed experts, for tokens that hardly share any.
#include "gpu/divisor.h"
#include "gpu/lookahead.h"
#include "ops/matmul/lone_row.h"
#include "ops/moe/few_tokens.h"
#include "ops/moe/router.h"

namespace hotops::gpu {
namespace {

using UpProblem = PackedExpertsProblem<PackedExpertsShape>;
using DownProblem = PackedExpertsProblem<PackedTokenDownShape>;

// What the memory can bring while the second product runs. On an H200, 6 MiB gained less.
constexpr int kIdleMemoryBytes = 4 << 20;

// A block takes a tile of one choice, and the first half of its bands are gates. The shared expert
// needs no routing, so its blocks keep the memory busy meanwhile.
template <class T, Encoding Kind, bool Plain>
__global__ void __launch_bounds__(LoneRowTile::kMostThreads, 1)
    lone_row_up(const __grid_constant__ LoneRowLaunch plan, Divisor tiles, Divisor slots,
                int tile_slabs, const __grid_constant__ UpProblem p) {
  auto* words = reinterpret_cast<uint32_t*>(plan.after_rows(1));
  const unsigned publishers = publishing_blocks(p.routing);
  if (blockIdx.x < publishers) return publish_routing(p, words);
  const auto [unit, tile] = tiles.split(blockIdx.x - publishers);
  const auto [token, slot] = slots.split(unit);
  const int k = slot - (p.shared ? 1 : 0);
  const T* input = p.x.at<T>(token);

  const bool is_up = plan.band() >= tile_slabs;
  const int first_column = tile * tile_slabs * kSlabRows;
  const int band_column = first_column + (plan.band() - (is_up ? tile_slabs : 0)) * kSlabRows;
  const WeightView& view = k < 0 ? p.shared_views[is_up ? 1 : 0] : p.routed_view;
  // Where gate and up rows alternate, the bands simply follow each other.
  const bool alternate = !Plain && p.epilogue.interleaved;
  const auto row = static_cast<uint32_t>(alternate ? 2 * first_column + plan.band() * kSlabRows
                                                   : band_column + (is_up && k >= 0 ? p.width : 0));
  const bool has_rows = alternate ? row < 2 * p.width : band_column < p.width;
  const char* const first_slab = has_rows ? view.slab(0, row) : nullptr;  // of expert 0
  const int64_t expert_bytes = has_rows ? view.expert_bytes : 0;
  LoneRowSlab<Kind> slab(plan);
  if (k < 0) slab.start(first_slab);
  await_previous_kernel();

  // While the first group routes, the others stage x.
  const StagedRow x = plan.staged_row();
  const int routing_threads = k >= 0 && p.routing.logits ? kGroupLanes : 0;
  if (const int thread = thread_index() - routing_threads; thread >= 0) {
    x.copy<Kind>(StagedRow::pack_of(input, plan.depth, 8 * thread), input, plan.depth, thread,
                 thread_count() - routing_threads);
  }
  const int expert = k < 0 ? 0 : find_expert(p, token, k, words);
  if (expert < 0) return;
  if (k >= 0) slab.start(first_slab + expert * expert_bytes);
  if (routing_threads == 0) block_barrier();  // Otherwise the routing had one.
  slab.multiply(x);
  block_barrier();

  const int column = first_column + thread_index();
  if (thread_index() >= tile_slabs * kSlabRows || column >= p.width) return;
  const auto total = [&](int half) {
    const int place = alternate ? 2 * thread_index() + half : thread_index();
    return plan.total_of_band((alternate ? 0 : half * tile_slabs) + place / kSlabRows,
                              place % kSlabRows);
  };
  p.hidden_rows.at<T>(p.row_of(token, k))[column] =
      from_float<T>(Plain ? silu(total(0)) * total(1)
                          : p.epilogue.gated<T>(expert, column, p.width, total(0), total(1)));
}

// A block takes 16 columns of a token's result, with a band for each of its experts. Their weights
// need not wait for the up kernel.
template <class T, Encoding Kind, bool Biased, bool Lean>
__global__ void __launch_bounds__(Lean ? LoneRowTile::kLeanThreads : LoneRowTile::kMostThreads,
                                  Lean ? 2 : 1)
    lone_row_down(const __grid_constant__ LoneRowLaunch plan, Divisor tiles,
                  const __grid_constant__ DownProblem p, Lookahead ahead) {
  const auto [token, tile] = tiles.split(blockIdx.x);
  const int k = plan.band() < p.topk ? plan.band() : -1;
  const int expert = k < 0 ? 0 : published_expert(p, token, k);
  const WeightView& view = k < 0 ? p.shared_views[0] : p.routed_view;
  LoneRowSlab<Kind> slab(plan);
  slab.start(expert >= 0 ? view.slab(expert, tile * kSlabRows) : nullptr);
  // The residual is older than the up kernel, and the product leaves it no register.
  const int column = tile * kSlabRows + thread_index();
  const bool stores = thread_index() < kSlabRows && column < p.hidden;
  float* const addend = sums_of_group(group_count()) + thread_index();
  if (stores) *addend = p.residual ? to_float(p.residual.at<T>(token)[column]) : 0;
  const float share = k >= 0            ? published_weight(p, token, k)
                      : p.shared_logits ? sigmoid(p.shared_logits.load(token))
                                        : 1;
  await_previous_kernel();

  if (Biased && stores) *addend += p.weighted_bias<T>(token, column);
  const StagedRow x = plan.staged_row(plan.band());
  const int band_threads = kGroupLanes << plan.split_shift;
  if (expert >= 0) {
    const T* input = p.hidden_rows.at<T>(p.row_of(token, k));
    const int thread = thread_index() & (band_threads - 1);
    x.copy<Kind>(StagedRow::pack_of(input, plan.depth, 8 * thread), input, plan.depth, thread,
                 band_threads);
  }
  block_barrier();
  prefetch_ahead(ahead);  // All that this kernel reads has arrived, or nearly.
  slab.multiply(x, expert < 0 ? 0 : share);
  block_barrier();
  if (!stores) return;
  const float total = total_of_groups(0, group_count() + 1, thread_index());
  p.out.at<T>(token)[column] = from_float<T>(total);
}

}  // namespace

void run_lone_rows(Call& call, const UpProblem& p, const SlabPolicy& policy) {
  const int tile_slabs = policy.bands / 2;
  const int64_t tiles = ceil_div(p.width, tile_slabs * kSlabRows);
  const int64_t blocks = p.tokens * p.slots() * tiles;
  const LoneRowLaunch plan(p.needs, policy);
  with_lone_row_types(p.dtype, plan.format.encoding, [&](auto element, auto kind) {
    using T = decltype(element);
    constexpr Encoding kKind = decltype(kind)::value;
    auto* kernel = p.epilogue.is_plain ? lone_row_up<T, kKind, true> : lone_row_up<T, kKind, false>;
    launch(call, kernel, publishing_blocks(p.routing) + blocks, policy, plan, Divisor(tiles),
           Divisor(p.slots()), tile_slabs, p);
  });
}

void run_lone_rows(Call& call, const DownProblem& p, const SlabPolicy& policy) {
  const int64_t tiles = ceil_div(p.hidden, kSlabRows);
  const LoneRowLaunch plan(p.needs, policy);
  with_lone_row_types(p.dtype, plan.format.encoding, [&](auto element, auto kind) {
    using T = decltype(element);
    constexpr Encoding kKind = decltype(kind)::value;
    auto* kernel = p.epilogue.down_bias ? lone_row_down<T, kKind, true, false>
                                        : lone_row_down<T, kKind, false, false>;
    if (policy.registers == LoneRowTile::kLeanRegisters)
      kernel = p.epilogue.down_bias ? lone_row_down<T, kKind, true, true>
                                    : lone_row_down<T, kKind, false, true>;
    launch_looking_ahead<kIdleMemoryBytes>(call, kernel, p.tokens * tiles, policy, plan,
                                           Divisor(tiles), p);
  });
}

}  // namespace hotops::gpu
