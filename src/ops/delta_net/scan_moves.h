// The warps that bring Hopper's scan its inputs, and carry its results off.
#pragma once

#include "ops/delta_net/scan_storage.h"
#include "ops/norm/normalise.h"

namespace hotops::gpu {

struct ScanMaps : ProbeMaps {
  CUtensorMap v, out;
};

// A warp takes every `step`-th chunk, since it waits for each one's gates.
template <class Storage>
HOTOPS_DEVICE void load_probes(Storage& s, const DeltaRuleProblem& p, const ScanMaps& maps,
                               const Slab& slab, int first, int step) {
  const SlabChunks chunks(slab);
  const int key_head = slab.head / p.heads_per_key();
  const bool leads = elect_one();
  for (int chunk = first; chunk < chunks.count; chunk += step) {
    Barrier& full = (Storage::kFindsTerms ? s.probes_full : s.full).of(chunk);
    s.scanned.await_before(chunk, kProbeStages);
    if (leads) s.probes[chunk % kProbeStages].fetch(maps, key_head, chunks.first(chunk), full);
    if constexpr (Storage::kFindsTerms) {
      s.gates[chunk % kProbeStages].set(
          load_gates(p.gates, chunks.first(chunk), chunks.length(chunk), slab.head));
    }
    leads ? full.arrive_expecting(sizeof(Probes)) : full.arrive();
  }
}

// One warp, which follows the flags of the terms' kernel.
template <class T>
HOTOPS_DEVICE void load_terms(ScanStorage<T, 1>& s, const DeltaRuleProblem& p, const Slab& slab,
                              const PendingTerms& pending) {
  constexpr int kStages = ScanStorage<T, 1>::kStages;
  const SlabChunks chunks(slab);
  int64_t item = slab.first_terms(p, kTokens);
  int ready = 0;  // chunks from this one on, whose terms are known to be there
  for (int chunk = 0; chunk < chunks.count; ++chunk, --ready, item += p.value_heads) {
    while (ready == 0) {
      const bool exists = chunk + lane_index() < chunks.count;
      ready =
          count_raised(exists ? pending.are_ready + item + lane_index() * p.value_heads : nullptr);
    }
    s.scanned.await_before(chunk, kStages);
    if (!elect_one()) continue;
    s.full.of(chunk).arrive_expecting(sizeof(Terms<T>));
    load_bytes(&s.terms[chunk % kStages], static_cast<const Terms<T>*>(pending.terms) + item,
               sizeof(Terms<T>), s.full.of(chunk));
  }
}

// One warp. The copy engine's box would reach past a short chunk, into the next sequence.
template <class T, int Consumers>
HOTOPS_DEVICE void store_short_chunk(const Tile (&results)[Consumers], const DeltaRuleProblem& p,
                                     const Slab& slab, int first, int tokens) {
  constexpr int kTilePacks = kTileRowBytes / kPackBytes;
  constexpr int kRowPacks = Consumers * kTilePacks;
  const int pack = lane_index() % kRowPacks;
  const int column = slab.first_row + pack * Pack<T>::kLength;
  if (column >= p.value_size) return;
#pragma unroll 2
  for (int token = lane_index() / kRowPacks; token < tokens; token += kGroupLanes / kRowPacks) {
    const char* from = results[pack / kTilePacks] + swizzled_offset(token, pack % kTilePacks);
    Pack<T>::load(reinterpret_cast<const T*>(from))
        .store(p.out.at<T>(first + token, slab.head) + column);
  }
}

// One warp. Unless others norm the results, it stores them before it reuses their stage.
template <bool Normed, class T, int Consumers>
HOTOPS_DEVICE void move_values(ScanStorage<T, Consumers>& s, const DeltaRuleProblem& p,
                               const ScanMaps& maps, const Slab& slab) {
  constexpr int kStages = ScanStorage<T, Consumers>::kStages;
  const SlabChunks chunks(slab);
  const bool leads = elect_one();
  const auto column = [&](int tile) { return slab.first_row + tile * kTileColumns; };
  const auto load = [&](int chunk) {
    if (!leads || chunk >= chunks.count) return;
    Barrier& full = s.full.of(chunk);
    full.arrive_expecting(sizeof(s.values[0]));
    for (int i = 0; i < Consumers; ++i) {
      load_box<Eviction::EVICT_FIRST>(s.values[chunk % kStages][i], maps.v, full, column(i),
                                      slab.head, chunks.first(chunk));
      if (chunk + 2 < chunks.count)
        prefetch_box(maps.v, column(i), slab.head, chunks.first(chunk + 2));
    }
  };
  for (int chunk = 0; chunk < kStages; ++chunk) load(chunk);
  for (int chunk = 0; chunk < chunks.count; ++chunk) {
    (Normed ? s.results_taken : s.scanned).await(chunk);
    publish_shared_writes();
    const auto& results = s.values[chunk % kStages];
    if (!Normed && chunks.length(chunk) < kTokens) {
      store_short_chunk<T>(results, p, slab, chunks.first(chunk), chunks.length(chunk));
    } else if (!Normed && leads) {
      for (int i = 0; i < Consumers; ++i)
        store_box(maps.out, results[i], column(i), slab.head, chunks.first(chunk));
      await_stores_read();
    }
    load(chunk + kStages);
    warp_barrier();
  }
}

// A warpgroup takes every second chunk from `first` on, in a cluster of the two blocks that share a
// head. Neither block can be far ahead, since each waits for the other's sums.
template <class T>
HOTOPS_DEVICE void store_normed_results(ScanStorage<T, 1>& s, const DeltaRuleProblem& p,
                                        const Slab& slab, int first) {
  using P = Pack<T>;
  constexpr int kTeams = HopperScan::kNormingWarpgroups;
  constexpr int kRowPacks = kTileRowBytes / kPackBytes;
  constexpr int kStep = kWarpgroupThreads / kRowPacks;
  constexpr int kTurns = kTokens / kStep;
  const SlabChunks chunks(slab);
  const int member = thread_index() % kWarpgroupThreads, pack = member % kRowPacks;
  const int column = slab.first_row + pack * P::kLength;
  const auto token_of = [&](int turn) { return member / kRowPacks + turn * kStep; };
  auto weight = P::load_either(p.norm.weight, column);
#pragma unroll
  for (int j = 0; j < P::kLength; ++j) weight[j] += p.norm.offset;

  P next_gates[kTurns];
  const auto load_gates = [&](int chunk) {
    const T* z = p.z.at<T>(chunks.first(chunk) + token_of(0), slab.head) + column;
#pragma unroll
    for (int i = 0; i < kTurns; ++i, z += kStep * p.z.stride[0]) {
      if (token_of(i) < chunks.length(chunk)) next_gates[i] = P::stream(z);
      if (pack == 0 && token_of(i) < chunks.length(chunk + kTeams))
        prefetch_line(z + kTeams * kTokens * p.z.stride[0]);
    }
  };
  load_gates(first);
  for (int chunk = first; chunk < chunks.count; chunk += kTeams) {
    Barrier& squares_full = s.squares_full.of(chunk);
    float* const others = s.squares[chunk % kProbeStages];
    if (member == 0) squares_full.arrive_expecting(sizeof(s.squares[0]));
    P gates[kTurns], results[kTurns];
#pragma unroll
    for (int i = 0; i < kTurns; ++i) gates[i] = next_gates[i];
    load_gates(chunk + kTeams);

    const char* tile = s.values[chunk % ScanStorage<T, 1>::kStages][0];
    s.scanned.await(chunk);
    float squares[kTurns];
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      const int offset = swizzled_offset(token_of(i), pack);
      results[i] = P::load(reinterpret_cast<const T*>(tile + offset));
      squares[i] = lane_sum(dot(results[i].values(), results[i].values()), kRowPacks);
    }
    s.results_taken.of(chunk).arrive();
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
    s.squares_full.await(chunk);
    T* out = p.out.at<T>(chunks.first(chunk) + token_of(0), slab.head) + column;
#pragma unroll
    for (int i = 0; i < kTurns; ++i, out += kStep * p.out.stride[0]) {
      const float total = squares[i] + others[token_of(i)];
      const float scale = inverse_rms(total, 2 * kTileColumns, p.norm.eps);
      auto y = results[i].values();
#pragma unroll
      for (int j = 0; j < P::kLength; ++j) y[j] = y[j] * scale * factors[i][j];
      // Pack::store compiles to four narrow stores here.
      if (token_of(i) < chunks.length(chunk))
        __stwb(reinterpret_cast<uint4*>(out), P::round(y).bits);
    }
  }
}

}  // namespace hotops::gpu
