// The shared memory of Hopper's scan, and the warps that carry its results off from there.
#pragma once

#include "ops/delta_net/chunk_stage.h"
#include "ops/norm/normalise.h"

namespace hotops::gpu {

constexpr int kStages = HopperScan::kStages;
constexpr int kWriters = kWarpgroupThreads - kGroupLanes;
constexpr int kNormingWriters = HopperScan::kNormingThreads;

template <class T, int Consumers>
struct ScanStorage {
  struct Stage {
    ChunkStage<T> chunk;
    Tile values[Consumers];
  } stages[kStages];

  // Keys and queries are finished with early, so they have barriers of their own.
  Barrier keys_full[kStages], keys_free[kStages];
  Barrier rest_full[kStages], results_ready[kStages], rest_free[kStages];
  Barrier terms_found[kStages];

  // For the norm: each token's sum of squares, from the block with the head's other rows.
  Barrier squares_full[kStages];
  float squares[kStages][kTokens];
};

// Not through the copy engine, whose last box would reach into the next sequence.
template <class T, int Consumers>
HOTOPS_DEVICE void write_results(ScanStorage<T, Consumers>& shared, const DeltaRuleProblem& p,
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
HOTOPS_DEVICE void write_normed_results(ScanStorage<T, 1>& shared, const DeltaRuleProblem& p,
                                        const Slab& slab, int writer) {
  using P = Pack<T>;
  constexpr int kRowPacks = kTileRowBytes / kPackBytes;
  constexpr int kStep = kNormingWriters / kRowPacks;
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
      if (pack == 0 && first + kTokens + token_of(i) < slab.end)
        prefetch_line(z + kTokens * p.z.stride[0]);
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

}  // namespace hotops::gpu
