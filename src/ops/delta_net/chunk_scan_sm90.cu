// The scan of chunk.h with wgmma. Each consumer warpgroup carries 64 rows of the state. One more
// warp feeds them through the copy engine, and three carry off the results, which consumers leave
// in the place of the values. If the gated norm is part of that, a whole warpgroup does it instead.
#include "gpu/hopper_mma.h"
#include "gpu/hopper_tensor_map.h"
#include "gpu/reduce.h"
#include "ops/delta_net/chunk.h"
#include "ops/norm/normalise.h"

namespace hotops::gpu {
namespace {

constexpr int kTokens = Chunks::kTokens;
constexpr int kBlocks = Chunks::kBlocks;
constexpr int kWidth = HopperScan::kWidth;
constexpr int kStages = HopperScan::kStages;
constexpr int kTileColumns = kTileRowBytes / 2;
constexpr int kWriters = kWarpgroupThreads - kGroupLanes;
constexpr int kWarpsPerConsumer = kWarpgroupThreads / kGroupLanes;

using Tile = char[kTokens * kTileRowBytes];

struct Maps {
  CUtensorMap q, k, v;
};

template <class T, int Consumers>
struct Storage {
  using Terms = ChunkTerms<T, kWidth>;

  struct alignas(1024) Stage {
    struct {
      Tile keys, queries;  // one operand, as the state meets both at once
    } probes[kWidth / kTileColumns];
    Tile values[Consumers];
    typename Terms::Scales scales;
    decltype(Terms::writes) writes;
    typename Terms::Stored reads[kBlocks][kBlocks];  // [j][i]; those with i < j stay zero
  } stages[kStages];

  // Keys and queries are finished with early, so they have barriers of their own.
  Barrier keys_full[kStages], keys_free[kStages];
  Barrier rest_full[kStages], results_ready[kStages], rest_free[kStages];

  // For the norm: each token's sum of squares, from the block with the head's other rows.
  Barrier squares_full[kStages];
  float squares[kStages][kTokens];
};

// One thread.
template <class T, int Consumers>
HOTOPS_DEVICE void produce(Storage<T, Consumers>& shared, const DeltaRuleProblem& p,
                           const Maps& maps, const Slab& slab, const ChunkTerms<T, kWidth>* terms) {
  const int key_head = slab.head / p.heads_per_key();
  Ring<kStages> ring;
  for (int first = static_cast<int>(slab.begin); first < slab.end; first += kTokens) {
    auto& stage = shared.stages[ring.stage];
    Barrier& keys_full = shared.keys_full[ring.stage];
    shared.keys_free[ring.stage].wait(ring.parity ^ 1);
    keys_full.arrive_expecting(sizeof(stage.probes));
    for (int i = 0; i < kWidth / kTileColumns; ++i) {
      load_box(stage.probes[i].keys, maps.k, keys_full, i * kTileColumns, key_head, first);
      load_box(stage.probes[i].queries, maps.q, keys_full, i * kTileColumns, key_head, first);
    }

    Barrier& rest_full = shared.rest_full[ring.stage];
    shared.rest_free[ring.stage].wait(ring.parity ^ 1);
    publish_shared_writes();  // the results, which the copy engine now overwrites
    rest_full.arrive_expecting(sizeof(stage.values) + sizeof(*terms));
    for (int i = 0; i < Consumers; ++i) {
      load_box<Eviction::EVICT_FIRST>(stage.values[i], maps.v, rest_full,
                                      slab.first_row + i * kTileColumns, slab.head, first);
    }
    load_bytes(&stage.scales, terms, sizeof(stage.scales) + sizeof(stage.writes), rest_full);
    for (int j = 0; j < kBlocks; ++j) {
      load_bytes(stage.reads[j][j], terms->reads[terms->read_index(j, j)],
                 (kBlocks - j) * sizeof(terms->reads[0]), rest_full);
    }
    terms += p.value_heads;
    ring.advance();
  }
}

// Not through the copy engine, whose last box would reach into the next sequence.
template <class T, int Consumers>
HOTOPS_DEVICE void write_results(Storage<T, Consumers>& shared, const DeltaRuleProblem& p,
                                 const Slab& slab, int writer) {
  constexpr int kTilePacks = kTileRowBytes / kPackBytes;
  constexpr int kRowPacks = Consumers * kTilePacks;
  constexpr int kStep = kWriters / kRowPacks;
  constexpr int kBatch = 6;  // loads in flight
  const int pack = writer % kRowPacks;
  const int column = slab.first_row + pack * Pack<T>::kLength;
  Ring<kStages> ring;
  for (int64_t first = slab.begin; first < slab.end; first += kTokens) {
    const char* tile = shared.stages[ring.stage].values[pack / kTilePacks];
    const int tokens =
        column < p.value_size ? static_cast<int>(lesser(slab.end - first, kTokens)) : 0;
    T* out = p.out.at<T>(first + writer / kRowPacks, slab.head) + column;
    shared.results_ready[ring.stage].wait(ring.parity);
    for (int token = writer / kRowPacks; token < tokens; token += kBatch * kStep) {
      Pack<T> results[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int offset =
            swizzled_offset(lesser(token + i * kStep, kTokens - 1), pack % kTilePacks);
        results[i] = Pack<T>::load(reinterpret_cast<const T*>(tile + offset));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i, out += kStep * p.out.stride[0]) {
        // Pack::store compiles to four narrow stores here.
        if (token + i * kStep < tokens) __stwb(reinterpret_cast<uint4*>(out), results[i].bits);
      }
    }
    shared.rest_free[ring.stage].arrive();
    ring.advance();
  }
}

// As write_results(), in a cluster of the two blocks that share a head. Neither can be more than a
// chunk ahead, since each waits for the other's sums.
template <class T>
HOTOPS_DEVICE void write_normed_results(Storage<T, 1>& shared, const DeltaRuleProblem& p,
                                        const Slab& slab, int writer) {
  using P = Pack<T>;
  constexpr int kRowPacks = kTileRowBytes / kPackBytes;
  constexpr int kStep = kWarpgroupThreads / kRowPacks;
  constexpr int kTurns = kTokens / kStep;
  const int pack = writer % kRowPacks;
  const int column = slab.first_row + pack * P::kLength;
  const auto token_of = [&](int turn) { return writer / kRowPacks + turn * kStep; };
  auto weight = P::load_either(p.norm.weight, column);
#pragma unroll
  for (int j = 0; j < P::kLength; ++j) weight[j] += p.norm.offset;

  P next_gates[kTurns];
  const auto load_gates = [&](int64_t first) {
    const auto tokens = static_cast<int>(lesser(slab.end - first, kTokens));
    const T* z = p.z.at<T>(first + token_of(0), slab.head) + column;
#pragma unroll
    for (int i = 0; i < kTurns; ++i, z += kStep * p.z.stride[0]) {
      if (token_of(i) < tokens) next_gates[i] = P::stream(z);
    }
  };
  load_gates(slab.begin);
  Ring<kStages> ring;
  for (int64_t first = slab.begin; first < slab.end; first += kTokens, ring.advance()) {
    Barrier& squares_full = shared.squares_full[ring.stage];
    float* const others = shared.squares[ring.stage];
    if (writer == 0) squares_full.arrive_expecting(sizeof(shared.squares[0]));
    P gates[kTurns], results[kTurns];
#pragma unroll
    for (int i = 0; i < kTurns; ++i) gates[i] = next_gates[i];
    load_gates(first + kTokens);

    const char* tile = shared.stages[ring.stage].values[0];
    shared.results_ready[ring.stage].wait(ring.parity);
    float squares[kTurns];
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      const int offset = swizzled_offset(token_of(i), pack);
      results[i] = P::load(reinterpret_cast<const T*>(tile + offset));
      squares[i] = lane_sum(dot(results[i].values(), results[i].values()), kRowPacks);
    }
    shared.rest_free[ring.stage].arrive();
    float own = 0;
#pragma unroll
    for (int i = 0; i < kTurns; ++i) own = pack == i ? squares[i] : own;
    if (pack < kTurns)
      send_to_block(others + token_of(pack), own, squares_full, slab.first_row == 0 ? 1 : 0);

    typename P::Values factors[kTurns];
#pragma unroll
    for (int i = 0; i < kTurns * P::kLength; ++i) {
      const int turn = i / P::kLength, j = i % P::kLength;
      factors[turn][j] = weight[j] * silu(gates[turn].values()[j]);
    }
    squares_full.wait(ring.parity);
    const auto tokens = static_cast<int>(lesser(slab.end - first, kTokens));
    T* out = p.out.at<T>(first + token_of(0), slab.head) + column;
#pragma unroll
    for (int i = 0; i < kTurns; ++i, out += kStep * p.out.stride[0]) {
      const float total = squares[i] + others[token_of(i)];
      const float scale = inverse_rms(total, 2 * kTileColumns, p.norm.eps);
      auto y = results[i].values();
#pragma unroll
      for (int j = 0; j < P::kLength; ++j) y[j] = y[j] * scale * factors[i][j];
      if (token_of(i) < tokens) __stwb(reinterpret_cast<uint4*>(out), P::round(y).bits);
    }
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

template <int N>
HOTOPS_DEVICE auto& flat(Block (&blocks)[N]) {
  return reinterpret_cast<float(&)[N * sizeof(Block) / sizeof(float)]>(blocks);
}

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
HOTOPS_DEVICE void consume(Storage<T, Consumers>& shared, const DeltaRuleProblem& p,
                           const Slab& slab, int consumer) {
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
    constexpr int kSteps = kTileColumns / kSide;
    const Operand y = Operand::at(probes);
    const auto step = [&](int n) {
      return y + (n / kSteps * sizeof(probes[0]) + n % kSteps * kSide * 2);
    };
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
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      load_matrices_transposed(values[i].quarters,
                               stage.values[consumer] + my_values + i * kSide * kTileRowBytes);
    }
    key_scales.load(stage.scales.keys + my_column);
    decay = stage.scales.state[0];
  };

  slab.load<T>(p, my_row, state);
  round_state();
  open_stage();
  const auto left_at_checkpoint = static_cast<int>(slab.end - slab.checkpoint.end + kTokens);
  for (int left = static_cast<int>(slab.end - slab.begin); left > 0; left -= kTokens) {
    const int index = ring.stage;
    auto& stage = shared.stages[index];
    query_scales.load(stage.scales.queries + my_column);
    start_recall(stage.probes);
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
    start_adding(state, stage.writes);

#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      out[i] = make_block(
          [&](int q, int e) { return recalled[kBlocks + i].at(q, e) * query_scales.at(i, q, e); });
    }
    ring.advance();
    if (left > kTokens) open_stage();
    start_adding(out, stage.reads);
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
  }
  slab.store<T>(p, slab.slot, my_row, state);
}

template <class T, int Consumers, bool Normed = false>
__global__ void __launch_bounds__((Consumers + (Normed ? 2 : 1)) * kWarpgroupThreads, 1)
    scan(const __grid_constant__ DeltaRuleProblem p, const __grid_constant__ Maps maps,
         const ChunkTerms<T, kWidth>* terms) {
  constexpr int kRows = Consumers * kTileColumns;
  static_assert(sizeof(Storage<T, Consumers>) == HopperScan::shared_bytes(kRows));
  const uint32_t address = opaque(shared_address(&shared_storage<Storage<T, Consumers>>()), 0);
  auto& shared = *static_cast<Storage<T, Consumers>*>(__cvta_shared_to_generic(address));
  if (thread_index() == 0) {
    for (int i = 0; i < kStages; ++i) {
      shared.keys_full[i].init(1);
      shared.rest_full[i].init(1);
      shared.keys_free[i].init(Consumers * kWarpsPerConsumer);
      shared.rest_free[i].init(Normed ? kWarpgroupThreads : kWriters);
      shared.results_ready[i].init(Consumers * kWarpgroupThreads);
      shared.squares_full[i].init(1);
    }
    publish_barriers();
    for (const CUtensorMap* map : {&maps.q, &maps.k, &maps.v}) prefetch_map(*map);
  }
  for (auto& stage : shared.stages) {
    for (int i = thread_index(); i < sizeof(stage.reads) / kPackBytes; i += thread_count())
      reinterpret_cast<uint4*>(stage.reads)[i] = {};
  }
  publish_shared_writes();
  block_barrier();
  if constexpr (Normed) {
    cluster_arrive_relaxed();
    cluster_wait();
  }
  await_previous_kernel();

  const Slab slab(p, kRows);
  if (slab.slot < 0) return slab.write_zeros<T>(p, kRows);
  if (slab.begin >= slab.end) return;
  if (const int warpgroup = warpgroup_index(); warpgroup == 0) {
    if constexpr (Consumers > 1 || Normed) shrink_registers<56>();
    if (group_index() > 0) {
      if constexpr (!Normed) write_results(shared, p, slab, thread_index() - kGroupLanes);
    } else if (elect_one()) {
      produce(shared, p, maps, slab, terms + slab.first_terms);
    }
  } else if (!Normed || warpgroup == 1) {
    if constexpr (Consumers > 1 || Normed) grow_registers<Normed ? 240 : 224>();
    consume(shared, p, slab, warpgroup - 1);
  } else if constexpr (Normed) {
    write_normed_results(shared, p, slab, thread_index() % kWarpgroupThreads);
  }
}

void run(Call& call, const DeltaRuleProblem& p, const DeltaRulePolicy& policy) {
  const auto map = [&](const View<2>& x, int heads, int size) {
    return tensor_map(
        call, p.dtype, x.data,
        {{size, 1, kTileColumns}, {heads, x.stride[1], 1}, {p.tokens, x.stride[0], kTokens}});
  };
  const Maps maps{map(p.q, p.key_heads, p.key_size), map(p.k, p.key_heads, p.key_size),
                  map(p.v, p.value_heads, p.value_size)};
  const void* terms = compute_chunk_terms(call, p);
  with_half_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    auto* kernel = policy.takes_norm             ? scan<T, 1, true>
                   : policy.rows == kTileColumns ? scan<T, 1>
                                                 : scan<T, 2>;
    launch_clusters(call, kernel, Slab::count(p, policy.rows), policy.takes_norm ? 2 : 1, policy, p,
                    maps, static_cast<const ChunkTerms<T, kWidth>*>(terms));
  });
}

HOTOPS_PROVIDE(delta_rule_kernel, GpuTier::sm90, run);

}  // namespace
}  // namespace hotops::gpu
