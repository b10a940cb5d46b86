// The scan of chunk.h with wgmma. Each consumer warpgroup carries 64 rows of the state, and one
// warp feeds them through the copy engine. Results take the place of the values they came from.
//
// Two of a chunk's four products wait for each other (S k, then the next S). The two that make the
// output fill the gaps in which the consumer works on registers.
#include "gpu/hopper_mma.h"
#include "gpu/hopper_tensor_map.h"
#include "ops/delta_net/chunk.h"

namespace hotops::gpu {
namespace {

constexpr int kTokens = Chunks::kTokens;
constexpr int kBlocks = Chunks::kBlocks;
constexpr int kWidth = HopperScan::kWidth;
constexpr int kStages = HopperScan::kStages;
constexpr int kTileColumns = kTileRowBytes / 2;
constexpr int kWarpsPerConsumer = kWarpgroupThreads / kGroupLanes;

using Tile = char[kTokens * kTileRowBytes];

struct Maps {
  CUtensorMap q, k, v, out;
};

template <class T, int Consumers>
struct Storage {
  using Terms = ChunkTerms<T, kWidth>;

  struct alignas(1024) Stage {
    Tile keys[kWidth / kTileColumns];
    Tile queries[kWidth / kTileColumns];
    Tile values[Consumers];
    typename Terms::Scales scales;
    decltype(Terms::writes) writes;
    typename Terms::Stored reads[kBlocks][kBlocks];  // [j][i]; those with i < j stay zero
  } stages[kStages];

  // Keys and queries are finished with early, so they have barriers of their own.
  Barrier keys_full[kStages], keys_free[kStages], rest_full[kStages], results_ready[kStages];
};

template <class T, int Consumers>
HOTOPS_DEVICE void produce(Storage<T, Consumers>& shared, const DeltaRuleProblem& p,
                           const Maps& maps, const Slab& slab, const ChunkTerms<T, kWidth>* terms) {
  const int key_head = slab.head / p.heads_per_key();
  const int begin = static_cast<int>(slab.begin);
  const int end = static_cast<int>(slab.end);
  const bool leads = elect_one();

  // A stage gives up the chunk at `leaving` and takes the one at `arriving`, where these exist.
  Ring<kStages> ring;
  for (int arriving = begin; arriving - kStages * kTokens < end; arriving += kTokens) {
    const int leaving = arriving - kStages * kTokens;
    const bool loads = leads && arriving < end;
    auto& stage = shared.stages[ring.stage];

    shared.keys_free[ring.stage].wait(ring.parity ^ 1);
    if (loads) {
      Barrier& full = shared.keys_full[ring.stage];
      full.arrive_expecting(sizeof(stage.keys) + sizeof(stage.queries));
      for (int i = 0; i < kWidth / kTileColumns; ++i) {
        load_box(stage.keys[i], maps.k, full, i * kTileColumns, key_head, arriving);
        load_box(stage.queries[i], maps.q, full, i * kTileColumns, key_head, arriving);
      }
    }

    shared.results_ready[ring.stage].wait(ring.parity ^ 1);
    if (leaving + kTokens > end && leaving >= begin) {
      // A box would reach into the next sequence.
      constexpr int kPacks = kTileRowBytes / kPackBytes;
      const int pack = lane_index() % (Consumers * kPacks);
      const int column = slab.first_row + pack * Pack<T>::kLength;
      const int tokens = column < p.value_size ? end - leaving : 0;
      for (int t = lane_index() / (Consumers * kPacks); t < tokens;
           t += kGroupLanes / (Consumers * kPacks)) {
        const char* from = stage.values[pack / kPacks] + swizzled_offset(t, pack % kPacks);
        Pack<T>::load(reinterpret_cast<const T*>(from))
            .store(p.out.at<T>(leaving + t, slab.head) + column);
      }
    } else if (leads && leaving >= begin) {
      for (int i = 0; i < Consumers; ++i)
        store_box(maps.out, stage.values[i], slab.first_row + i * kTileColumns, slab.head, leaving);
      commit_stores();
    }

    if (loads) {
      Barrier& full = shared.rest_full[ring.stage];
      full.arrive_expecting(sizeof(stage.values) + sizeof(*terms));
      load_bytes(&stage.scales, terms, sizeof(stage.scales) + sizeof(stage.writes), full);
      for (int j = 0; j < kBlocks; ++j) {
        load_bytes(stage.reads[j][j], terms->reads[terms->read_index(j, j)],
                   (kBlocks - j) * sizeof(terms->reads[0]), full);
      }
      await_stores<0>();
      for (int i = 0; i < Consumers; ++i) {
        load_box(stage.values[i], maps.v, full, slab.first_row + i * kTileColumns, slab.head,
                 arriving);
      }
    }
    terms += p.value_heads;
    ring.advance();
    __syncwarp();
  }
  await_stores<0>();
}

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
  const int my_values =
      swizzled_offset(lane_index() / 16 * 8 + lane_index() % 8, 2 * warp + lane_index() / 8 % 2);

  Block state[kColumnBlocks];
  Factor<T> memory[kColumnBlocks];
  Block recalled[kBlocks];  // these four have a column for each token
  Factor<T> lacking[kBlocks];
  Block out[kBlocks];
  Factor<T> results[kBlocks];
  const auto round_state = [&] {
#pragma unroll
    for (int n = 0; n < kColumnBlocks; ++n) {
      memory[n] = Factor<T>::round(state[n]);
      pin(memory[n].quarters);
    }
  };
  const auto start_recall = [&](Block(&sum)[kBlocks], const Tile* tiles) {
    constexpr int kSteps = kTileColumns / kSide;
    const Operand y = Operand::at(tiles);
    start_product(
        sum, memory,
        [&](int n) { return y + (n / kSteps * sizeof(Tile) + n % kSteps * kSide * 2); }, false);
  };
  const auto start_adding = [&](auto& sum, const auto& blocks) {
    const Operand y = stored_operand(blocks);
    start_product(
        sum, lacking, [&](int j) { return y + j * sizeof(blocks[0]); }, true);
  };

  const auto hand_over = [&](int index) {
    char* values = shared.stages[index].values[consumer] + my_values;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      store_matrices_transposed(values + i * kSide * kTileRowBytes,
                                results[i].quarters);
    }
    publish_shared_writes();
    shared.results_ready[index].arrive();
  };

  slab.load(p, my_row, state);
  round_state();
  Ring<kStages> ring;
  int previous = -1;  // the stage that `results` belong to
  for (int left = static_cast<int>(slab.end - slab.begin); left > 0; left -= kTokens) {
    const int index = ring.stage;
    const auto& stage = shared.stages[index];
    const char* values = stage.values[consumer] + my_values;
    shared.keys_full[index].wait(ring.parity);
    start_recall(recalled, stage.keys);
    if (previous >= 0) hand_over(previous);
    start_recall(out, stage.queries);

    shared.rest_full[index].wait(ring.parity);
    const float decay = stage.scales.state;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
      load_matrices_transposed(lacking[i].quarters, values + i * kSide * kTileRowBytes);
    finish_product<1>(recalled);
    pin(flat(state));
#pragma unroll
    for (float& x : flat(state)) x *= decay;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const Factor<T> v = lacking[i];
      lacking[i] = Factor<T>::round(make_block([&](int q, int e) {
        return v.at(q, e) - recalled[i].at(q, e) * for_column(stage.scales.keys + i * kSide, q, e);
      }));
    }
    if (left < kTokens) {
      // The tokens past the end are another sequence's, and may hold NaN.
#pragma unroll
      for (int q = 0; q < 4 * kBlocks; ++q) {
        const int live = left - q / 4 * kSide - column_of(q % 4);
        lacking[q / 4].quarters[q % 4] &= live > 1 ? ~0U : live == 1 ? 0xffffU : 0;
      }
    }
    start_adding(state, stage.writes);

    finish_product<1>(out);
    if (lane_index() == 0) shared.keys_free[index].arrive();
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      out[i] = make_block([&](int q, int e) {
        return out[i].at(q, e) * for_column(stage.scales.queries + i * kSide, q, e);
      });
    }
    start_adding(out, stage.reads);

    finish_product<1>(state);
    round_state();
    finish_product<0>(out);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) results[i] = Factor<T>::round(out[i]);
    previous = index;
    ring.advance();
  }
  hand_over(previous);
  slab.store(p, my_row, state);
}

template <class T, int Consumers>
__global__ void __launch_bounds__((Consumers + 1) * kWarpgroupThreads, 1)
    scan(const __grid_constant__ DeltaRuleProblem p, const __grid_constant__ Maps maps,
         const ChunkTerms<T, kWidth>* terms) {
  constexpr int kRows = Consumers * kTileColumns;
  static_assert(sizeof(Storage<T, Consumers>) == HopperScan::shared_bytes(kRows));
  auto& shared = shared_storage<Storage<T, Consumers>>();
  if (thread_index() == 0) {
    for (int i = 0; i < kStages; ++i) {
      shared.keys_full[i].init(1);
      shared.rest_full[i].init(1);
      shared.keys_free[i].init(Consumers * kWarpsPerConsumer);
      shared.results_ready[i].init(Consumers * kWarpgroupThreads);
    }
    publish_barriers();
    for (const CUtensorMap* map : {&maps.q, &maps.k, &maps.v, &maps.out}) prefetch_map(*map);
  }
  for (auto& stage : shared.stages) {
    for (int i = thread_index(); i < sizeof(stage.reads) / kPackBytes; i += thread_count())
      reinterpret_cast<uint4*>(stage.reads)[i] = {};
  }
  publish_shared_writes();
  block_barrier();
  await_previous_kernel();

  const Slab slab(p, kRows);
  if (slab.slot < 0) return slab.write_zeros<T>(p, kRows);
  if (slab.begin >= slab.end) return;
  if (const int warpgroup = warpgroup_index(); warpgroup == 0) {
    if constexpr (Consumers > 1) shrink_registers<40>();
    if (group_index() == 0) produce(shared, p, maps, slab, terms + slab.first_terms);
  } else {
    if constexpr (Consumers > 1) grow_registers<232>();
    consume(shared, p, slab, warpgroup - 1);
  }
}

void run(Call& call, const DeltaRuleProblem& p, const DeltaRulePolicy& policy) {
  const auto map = [&](const View<2>& x, int heads, int size) {
    return tensor_map(
        call, p.dtype, x.data,
        {{size, 1, kTileColumns}, {heads, x.stride[1], 1}, {p.tokens, x.stride[0], kTokens}});
  };
  const Maps maps{map(p.q, p.key_heads, p.key_size), map(p.k, p.key_heads, p.key_size),
                  map(p.v, p.value_heads, p.value_size), map(p.out, p.value_heads, p.value_size)};
  const void* terms = compute_chunk_terms(call, p);
  with_half_type(p.dtype, [&](auto element) {
    with_constant<1, 2>(policy.rows / kTileColumns, [&](auto consumers) {
      using T = decltype(element);
      launch(call, scan<T, decltype(consumers)::value>, Slab::count(p, policy.rows), policy, p,
             maps, static_cast<const ChunkTerms<T, kWidth>*>(terms));
    });
  });
}

HOTOPS_PROVIDE(delta_rule_kernel, GpuTier::sm90, run);

}  // namespace
}  // namespace hotops::gpu
