// The scan of chunk.h with wgmma. Each consumer warpgroup carries 64 rows of the state. One more
// warp feeds them through the copy engine, and three carry off the results, which consumers leave
// in the place of the values. If the gated norm is part of that, two warpgroups do it instead.
//
// Where there are two consumers, a short sequence's terms never leave the SM: each consumer finds
// those of one chunk, and then both scan the two chunks.
#include "gpu/hopper_tensor_map.h"
#include "ops/delta_net/scan_results.h"

namespace hotops::gpu {
namespace {

constexpr int kWarpsPerConsumer = kWarpgroupThreads / kGroupLanes;

struct Maps : ProbeMaps {
  CUtensorMap v;
};

// One warp.
template <class T, int Consumers>
HOTOPS_DEVICE void produce(ScanStorage<T, Consumers>& shared, const DeltaRuleProblem& p,
                           const Maps& maps, const Slab& slab, const PendingTerms& pending,
                           bool finds_terms) {
  const int key_head = slab.head / p.heads_per_key();
  const bool leads = elect_one();
  int64_t item = slab.first_terms;
  int ready = 0;  // chunks from this one on, whose terms are known to be there
  Ring<kStages> ring;
  for (int first = static_cast<int>(slab.begin); first < slab.end; first += kTokens) {
    auto& stage = shared.stages[ring.stage];
    Barrier& keys_full = shared.keys_full[ring.stage];
    const auto left = static_cast<int>(slab.end - first);
    LaneGates gates{};
    if (finds_terms) {
      if (leads) prefetch_probes(maps, key_head, first);
      gates = load_gates(p.gates, first, lesser(left, kTokens), slab.head);
    }
    shared.keys_free[ring.stage].wait(ring.parity ^ 1);
    if (leads) stage.chunk.fetch_probes(maps, key_head, first, keys_full);
    if (finds_terms) stage.chunk.gates.set(gates);
    leads ? keys_full.arrive_expecting(sizeof(stage.chunk.probes)) : keys_full.arrive();

    while (!finds_terms && ready == 0) {
      const bool exists = lane_index() * kTokens < left;
      ready =
          count_raised(exists ? pending.are_ready + item + lane_index() * p.value_heads : nullptr);
    }
    Barrier& rest_full = shared.rest_full[ring.stage];
    shared.rest_free[ring.stage].wait(ring.parity ^ 1);
    warp_barrier();
    if (leads) {
      using Terms = ChunkTerms<T, kWidth>;
      publish_shared_writes();  // the results, which the copy engine now overwrites
      rest_full.arrive_expecting(sizeof(stage.values) + (finds_terms ? 0 : sizeof(Terms)));
      for (int i = 0; i < Consumers; ++i) {
        load_box<Eviction::EVICT_FIRST>(stage.values[i], maps.v, rest_full,
                                        slab.first_row + i * kTileColumns, slab.head, first);
      }
      if (!finds_terms) {
        stage.chunk.for_each_run(static_cast<const Terms*>(pending.terms)[item],
                                 [&](void* here, const void* there, int bytes) {
                                   load_bytes(here, there, bytes, rest_full);
                                 });
      }
    }
    item += p.value_heads;
    --ready;
    ring.advance();
  }
}

// The compiler would read special registers again in the loop, and such reads queue behind
// products.
HOTOPS_DEVICE uint32_t opaque(uint32_t value, int from_lane) { return shuffle(value, from_lane); }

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

template <class T, int Consumers>
HOTOPS_DEVICE void consume(ScanStorage<T, Consumers>& shared, const DeltaRuleProblem& p,
                           const Slab& slab, int consumer, bool finds_terms) {
  constexpr int kColumnBlocks = kWidth / kSide;
  const int warp = group_index() % kWarpsPerConsumer;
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
  float decay;
  const auto round_state = [&] {
#pragma unroll
    for (int n = 0; n < kColumnBlocks; ++n) {
      memory[n] = Factor<T>::round(state[n]);
      pin(memory[n].quarters);
    }
  };
  const auto start_recall = [&](const auto& probes) {
    const Operand y = Operand::at(probes);
    const auto step = [&](int n) { return y + ChunkStage<T>::probe_offset(n); };
    start_product(recalled, memory, step, false);
  };
  const auto start_adding = [&](auto& sum, const auto& blocks) {
    const Operand y = stored_operand(blocks);
    start_product(
        sum, lacking, [&](int j) { return y + j * sizeof(blocks[0]); }, true);
  };

  // Called while the chunk before is still at work, which hides the wait for these reads.
  Ring<kStages> ring;
  const auto open_stage = [&] {
    const auto& stage = shared.stages[ring.stage];
    shared.keys_full[ring.stage].wait(ring.parity);
    shared.rest_full[ring.stage].wait(ring.parity);
    if (finds_terms) shared.terms_found[ring.stage].wait(ring.parity);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      load_matrices_transposed(values[i].quarters,
                               stage.values[consumer] + my_values + i * kSide * kTileRowBytes);
    }
    key_scales.load(stage.chunk.scales.keys + my_column);
    decay = stage.chunk.scales.state[0];
  };

  const auto left_at_checkpoint = static_cast<int>(slab.end - slab.checkpoint.end + kTokens);
  // `left` counts the tokens from this chunk on.
  const auto scan_chunk = [&](int left, bool opens_next) {
    const int index = ring.stage;
    auto& stage = shared.stages[index];
    query_scales.load(stage.chunk.scales.queries + my_column);
    start_recall(stage.chunk.probes);
    finish_product<0>(recalled);
    pin(flat(state));
#pragma unroll
    for (float& x : flat(state)) x *= decay;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      lacking[i] = Factor<T>::round(make_block([&](int q, int e) {
        return values[i].at(q, e) / kHeadroom<T> - recalled[i].at(q, e) * key_scales.at(i, q, e);
      }));
    }
    if (left < kTokens) {
      // The tokens past the end are another sequence's, and may hold NaN.
#pragma unroll
      for (int q = 0; q < 4 * kBlocks; ++q) {
        const int live = left - q / 4 * kSide - q % 4 / 2 * 8 - my_column;
        lacking[q / 4].quarters[q % 4] &= live > 1 ? ~0U : live == 1 ? 0xffffU : 0;
      }
    }
    start_adding(state, stage.chunk.writes);

#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      out[i] = make_block(
          [&](int q, int e) { return recalled[kBlocks + i].at(q, e) * query_scales.at(i, q, e); });
    }
    ring.advance();
    if (opens_next) open_stage();
    start_adding(out, stage.chunk.reads);
    if (elect_one()) shared.keys_free[index].arrive();

    finish_product<1>(state);
    round_state();

    finish_product<0>(out);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      store_matrices_transposed(stage.values[consumer] + my_values + i * kSide * kTileRowBytes,
                                round_result<T>(out[i]).quarters);
    }
    shared.results_ready[index].arrive();
    if (left == left_at_checkpoint) slab.store<T>(p, slab.checkpoint.slot, my_row, state);
  };

  slab.load<T>(p, my_row, state);
  for (int left = static_cast<int>(slab.end - slab.begin); left > 0;) {
    if (const int tokens = left - consumer * kTokens; finds_terms && tokens > 0) {
      Ring<kStages> own = ring;
      if (consumer > 0) own.advance();
      shared.keys_full[own.stage].wait(own.parity);
      shared.rest_free[own.stage].wait(own.parity ^ 1);
      shared.stages[own.stage].chunk.find_terms(p, tokens, 1 + consumer);
      shared.terms_found[own.stage].arrive();
    }
    round_state();
    open_stage();
    const int stop = finds_terms ? greater(left - Consumers * kTokens, 0) : 0;
#pragma unroll 1
    for (; left > stop; left -= kTokens) scan_chunk(left, left - kTokens > stop);
  }
  slab.store<T>(p, slab.slot, my_row, state);
}

template <class T, int Consumers, bool Normed>
HOTOPS_DEVICE void take_role(ScanStorage<T, Consumers>& shared, const DeltaRuleProblem& p,
                             const Maps& maps, const Slab& slab, const PendingTerms& pending) {
  const bool finds_terms = Consumers > 1 && slab.end - slab.begin <= pending.most_own_tokens;
  if (const int warpgroup = warpgroup_index(); warpgroup == 0) {
    if constexpr (Consumers > 1 || Normed) shrink_registers<56>();
    if (group_index() > 0) {
      if constexpr (!Normed) write_results(shared, p, slab, thread_index() - kGroupLanes);
    } else {
      produce(shared, p, maps, slab, pending, finds_terms);
    }
  } else if (!Normed || warpgroup == 1) {
    if constexpr (Consumers > 1 || Normed) grow_registers<Normed ? 240 : 224>();
    consume(shared, p, slab, warpgroup - 1, finds_terms);
  } else if constexpr (Normed) {
    shrink_registers<104>();
    write_normed_results(shared, p, slab, thread_index() - 2 * kWarpgroupThreads);
  }
}

template <class T, int Consumers, bool Normed = false>
__global__ void __launch_bounds__((Consumers + 1) * kWarpgroupThreads + (Normed ? kNormingWriters : 0), 1)
    scan(const __grid_constant__ DeltaRuleProblem p, const __grid_constant__ Maps maps,
         const __grid_constant__ PendingTerms pending) {
  constexpr int kRows = Consumers * kTileColumns;
  static_assert(sizeof(ScanStorage<T, Consumers>) == HopperScan::shared_bytes(kRows));
  const uint32_t address = opaque(shared_address(&shared_storage<ScanStorage<T, Consumers>>()), 0);
  auto& shared = *static_cast<ScanStorage<T, Consumers>*>(__cvta_shared_to_generic(address));
  if (thread_index() == 0) {
    for (int i = 0; i < kStages; ++i) {
      shared.keys_full[i].init(kGroupLanes);
      shared.rest_full[i].init(1);
      shared.keys_free[i].init(Consumers * kWarpsPerConsumer);
      shared.rest_free[i].init(Normed ? kNormingWriters : kWriters);
      shared.results_ready[i].init(Consumers * kWarpgroupThreads);
      shared.squares_full[i].init(1);
      shared.terms_found[i].init(kWarpgroupThreads);
    }
    publish_barriers();
    for (const CUtensorMap* map : {&maps.q, &maps.k, &maps.v}) prefetch_map(*map);
  }
  for (auto& stage : shared.stages) {
    for (int i = thread_index(); i < sizeof(stage.chunk.reads) / kPackBytes; i += thread_count())
      reinterpret_cast<uint4*>(stage.chunk.reads)[i] = {};
  }
  publish_shared_writes();
  block_barrier();
  if constexpr (Normed) {
    cluster_arrive_relaxed();
    cluster_wait();
  }
  // The terms' kernel starts this one after its own wait, and its flags tell of all that it writes.
  pending.terms == nullptr ? await_previous_kernel() : let_next_kernel_start();

  const Slab slab(p, kRows);
  if (slab.slot < 0) {
    slab.write_zeros<T>(p, kRows);
  } else if (slab.begin < slab.end) {
    take_role<T, Consumers, Normed>(shared, p, maps, slab, pending);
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
  const Maps maps{{map(p.q, p.key_heads, p.key_size), map(p.k, p.key_heads, p.key_size)},
                  map(p.v, p.value_heads, p.value_size)};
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
