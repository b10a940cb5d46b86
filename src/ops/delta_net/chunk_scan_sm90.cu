// The scan of chunk.h with wgmma. Each consumer warpgroup carries 64 rows of the state, and the
// first warpgroup moves their data.
//
// A block with two consumers has one more warpgroup, whose warps find the terms of a chunk each. A
// block with one gets its terms from another kernel, and may have two warpgroups for the gated
// norm.
#include "gpu/hopper_tensor_map.h"
#include "ops/delta_net/scan_moves.h"

namespace hotops::gpu {
namespace {

// The compiler would read special registers again in the loop, and such reads queue behind
// products.
HOTOPS_DEVICE uint32_t opaque(uint32_t value, int from_lane) { return shuffle(value, from_lane); }

template <int N>
HOTOPS_DEVICE auto& flat(Block (&blocks)[N]) {
  return reinterpret_cast<float(&)[N * sizeof(Block) / sizeof(float)]>(blocks);
}

// A lane's share of a value for each token.
struct TokenScales {
  float2 neighbours[kBlocks][2];

  HOTOPS_DEVICE void load(const float* mine) {
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i)
      neighbours[i / 2][i % 2] = *reinterpret_cast<const float2*>(mine + 8 * i);
  }
  HOTOPS_DEVICE float at(int block, int quarter, int i) const {
    return i == 0 ? neighbours[block][quarter / 2].x : neighbours[block][quarter / 2].y;
  }
};

// Stored blocks, one below the other.
HOTOPS_DEVICE Operand stored_operand(const void* first) {
  constexpr int kQuarterBytes = 128;
  return Operand::unswizzled(first, kQuarterBytes, 2 * kQuarterBytes);
}

// Starts sum (+)= x yᵀ, where y_block(n) has the nth 16 columns of y.
template <class T, int N, int Depth, class Y>
HOTOPS_DEVICE void start_product(Block (&sum)[N], Factor<T> (&x)[Depth], Y y_block, bool add) {
  pin(flat(sum));
#pragma unroll
  for (int n = 0; n < Depth; ++n) pin(x[n].quarters);
  begin_products();
#pragma unroll
  for (int n = 0; n < Depth; ++n) wgmma<T>(flat(sum), x[n].quarters, y_block(n), add || n > 0);
  commit_products();
}

// Waits for a product, since which `Later` others were started.
template <int Later, int N>
HOTOPS_DEVICE void finish_product(Block (&sum)[N]) {
  await_products<Later>();
  pin(flat(sum));
}

template <class T, int Consumers>
HOTOPS_DEVICE void consume(ScanStorage<T, Consumers>& s, const DeltaRuleProblem& p,
                           const Slab& slab, int consumer) {
  const int warp = group_index() % kWarpgroupWarps;
  const int my_row = slab.first_row + consumer * kTileColumns + warp * kSide;
  const int my_column = opaque(column_of(0), lane_index());
  const int my_values = opaque(
      swizzled_offset(lane_index() / 16 * 8 + lane_index() % 8, 2 * warp + lane_index() / 8 % 2),
      lane_index());

  Block state[kColumnBlocks];
  Factor<T> memory[kColumnBlocks];
  Block recalled[2 * kBlocks];  // these four have a column for each token: here keys, then queries
  Factor<T> lacking[kBlocks];
  Block out[kBlocks];
  Factor<T> values[kBlocks];
  TokenScales key_scales, query_scales;
  const auto round_state = [&] {
#pragma unroll
    for (int n = 0; n < kColumnBlocks; ++n) {
      memory[n] = Factor<T>::round(state[n]);
      pin(memory[n].quarters);
    }
  };
  const auto start_adding = [&](auto& sum, const auto& blocks) {
    const Operand y = stored_operand(blocks);
    start_product(
        sum, lacking, [&](int j) { return y + j * sizeof(blocks[0]); }, true);
  };

  // Called while the chunk before is still at work, which hides the wait for these reads.
  int chunk = 0;
  Ring<ScanStorage<T, Consumers>::kStages> ring;
  const auto open_stage = [&] {
    s.full.await(chunk);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      load_matrices_transposed(values[i].quarters, s.values[ring.stage][consumer] + my_values +
                                                       i * kSide * kTileRowBytes);
    }
    key_scales.load(s.terms[ring.stage].key_scales + my_column);
  };

  // `left` counts the tokens from this chunk on.
  const auto scan_chunk = [&](int left) {
    const Terms<T>& terms = s.terms[ring.stage];
    char* const results = s.values[ring.stage][consumer] + my_values;
    Barrier& scanned = s.scanned.of(chunk);
    const Operand probes = Operand::at(&s.probes[static_cast<unsigned>(chunk) % kProbeStages]);
    query_scales.load(terms.query_scales + my_column);
    start_product(
        recalled, memory, [&](int n) { return probes + Probes::offset(n); }, false);
    const float decay = *static_cast<const volatile float*>(terms.decay);
#pragma unroll
    for (float& x : flat(state)) x *= decay;
    finish_product<0>(recalled);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      lacking[i] = Factor<T>::round(make_block([&](int q, int e) {
        return values[i].at(q, e) / kHeadroom<T> - recalled[i].at(q, e) * key_scales.at(i, q, e);
      }));
    }
    if (__builtin_expect(left < kTokens, 0)) {
      // The tokens past the end are another sequence's, and may hold NaN.
#pragma unroll
      for (int q = 0; q < 4 * kBlocks; ++q) {
        const int live = left - q / 4 * kSide - q % 4 / 2 * 8 - my_column;
        lacking[q / 4].quarters[q % 4] &= live > 1 ? ~0U : live == 1 ? 0xffffU : 0;
      }
    }
    start_adding(state, terms.writes);

#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      out[i] = make_block(
          [&](int q, int e) { return recalled[kBlocks + i].at(q, e) * query_scales.at(i, q, e); });
    }
    start_adding(out, terms.reads);
    ++chunk;
    ring.advance();
    if (left > kTokens) open_stage();

    finish_product<0>(state);
    pin(flat(out));
    round_state();
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
      store_matrices_transposed(results + i * kSide * kTileRowBytes,
                                round_result<T>(out[i]).quarters);
    scanned.arrive();
  };

  // The first gates would queue behind the state, which has until their terms are found.
  if constexpr (ScanStorage<T, Consumers>::kFindsTerms) {
    slab.prefetch_state(p, my_row);
    s.probes_full.await(0);
  }
  slab.load<T>(p, my_row, state);
  round_state();
  open_stage();
  auto left = static_cast<int>(slab.end - slab.begin);
#pragma unroll 1
  for (bool is_checkpoint = slab.checkpoint.end > slab.begin;; is_checkpoint = false) {
    const int stop = is_checkpoint ? static_cast<int>(slab.end - slab.checkpoint.end) : 0;
#pragma unroll 1
    for (; left > stop; left -= kTokens) scan_chunk(left);
    slab.store<T>(p, is_checkpoint ? slab.checkpoint.slot : slab.slot, my_row, state);
    if (!is_checkpoint) return;
  }
}

template <class T>
HOTOPS_DEVICE void find_own_terms(ScanStorage<T, 2>& s, const DeltaRuleProblem& p, const Slab& slab,
                                  int warp) {
  constexpr int kStages = ScanStorage<T, 2>::kStages;
  const SlabChunks chunks(slab);
#pragma unroll 1
  for (int chunk = warp; chunk < chunks.count; chunk += kStages) {
    const unsigned stage = static_cast<unsigned>(chunk) % kProbeStages;
    s.probes_full.await(chunk);
    s.finders[warp].find(p, s.probes[stage], s.gates[stage], chunks.length(chunk), s.terms[warp],
                         [&] { s.scanned.await_before(chunk, kStages); });
    s.full.of(chunk).arrive();
  }
}

template <class T, int Consumers, bool Normed>
HOTOPS_DEVICE void take_role(ScanStorage<T, Consumers>& s, const DeltaRuleProblem& p,
                             const ScanMaps& maps, const Slab& slab, const PendingTerms& pending) {
  constexpr bool kFindsTerms = ScanStorage<T, Consumers>::kFindsTerms;
  constexpr bool kSharesRegisters = kFindsTerms || Normed;
  const int warpgroup = warpgroup_index(), warp = shuffle(group_index(), 0) % kWarpgroupWarps;
  if (warpgroup == 0) {
    if constexpr (kSharesRegisters) shrink_registers<48>();
    if (warp == 0) {
      move_values<Normed>(s, p, maps, slab);
    } else if constexpr (kFindsTerms) {
      load_probes(s, p, maps, slab, warp - 1, kWarpgroupWarps - 1);
    } else if (warp == 1) {
      load_probes(s, p, maps, slab, 0, 1);
    } else if (warp == 2) {
      load_terms(s, p, slab, pending);
    }
  } else if (!kSharesRegisters || warpgroup <= Consumers) {
    if constexpr (kSharesRegisters) grow_registers<Normed ? 208 : 168>();
    consume(s, p, slab, warpgroup - 1);
  } else if constexpr (kFindsTerms) {
    find_own_terms(s, p, slab, warp);
  } else if constexpr (Normed) {
    store_normed_results(s, p, slab, warpgroup - 2);
  }
}

template <class T, int Consumers, bool Normed = false>
__global__ void __launch_bounds__(HopperScan::threads(Consumers* kTileColumns, Normed), 1)
    scan(const __grid_constant__ DeltaRuleProblem p, const __grid_constant__ ScanMaps maps,
         const __grid_constant__ PendingTerms pending) {
  using Storage = ScanStorage<T, Consumers>;
  constexpr int kRows = Consumers * kTileColumns;
  static_assert(sizeof(Storage) <= HopperScan::kSharedBytes);
  const uint32_t address = opaque(shared_address(&shared_storage<Storage>()), 0);
  auto& s = *static_cast<Storage*>(__cvta_shared_to_generic(address));
  if (const int i = thread_index(); i < kProbeStages) {
    s.probes_full.of(i).init(kGroupLanes);
    s.full.of(i).init(1 + kGroupLanes + (Storage::kFindsTerms ? 0 : 1));
    s.scanned.of(i).init(Consumers * kWarpgroupThreads);
    s.results_taken.of(i).init(kWarpgroupThreads);
    s.squares_full.of(i).init(1);
    publish_barriers();
  } else if (i == kGroupLanes) {
    for (const CUtensorMap* map : {&maps.q, &maps.k, &maps.v, &maps.out}) prefetch_map(*map);
  }
  block_barrier();
  if constexpr (Normed) {
    cluster_arrive_relaxed();
    cluster_wait();
  }
  // The terms' kernel starts this one after its own wait, and its flags tell of all that it writes.
  Storage::kFindsTerms ? await_previous_kernel() : let_next_kernel_start();

  const Slab slab(p, kRows);
  if (slab.slot < 0) {
    slab.write_zeros<T>(p, kRows);
  } else if (slab.begin < slab.end) {
    take_role<T, Consumers, Normed>(s, p, maps, slab, pending);
  }
  // So that this kernel does not end before that one.
  if (blockIdx.x == gridDim.x - 1) await_previous_kernel();
}

void run(Call& call, const DeltaRuleProblem& p, const DeltaRulePolicy& policy) {
  const auto map = [&](const View<2>& x, int heads, int size) {
    return tensor_map(
        call, p.dtype, x.data,
        {{size, 1, kTileColumns}, {heads, x.stride[1], 1}, {p.tokens, x.stride[0], kTokens}});
  };
  const ScanMaps maps{{map(p.q, p.key_heads, p.key_size), map(p.k, p.key_heads, p.key_size)},
                      map(p.v, p.value_heads, p.value_size),
                      map(p.out, p.value_heads, p.value_size)};
  const PendingTerms pending = start_chunk_terms(call, p, policy, maps);
  with_half_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    auto* kernel = policy.takes_norm             ? scan<T, 1, true>
                   : policy.rows == kTileColumns ? scan<T, 1>
                                                 : scan<T, 2>;
    launch_clusters(call, kernel, Slab::count(p, policy.rows), policy.takes_norm ? 2 : 1, policy, p,
                    maps, pending);
  });
}

HOTOPS_PROVIDE(delta_rule_kernel, GpuTier::sm90, run);

}  // namespace
}  // namespace hotops::gpu
