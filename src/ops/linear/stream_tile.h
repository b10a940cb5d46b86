// A block's product of a tile of weight pairs with a few tokens, on tensor cores.
//
// Weights take the instruction's M side and tokens its N side. A dot product does not care for the
// order of its terms, so each lane feeds the instruction the 16 bytes that it loaded, as they are:
// nothing passes through shared memory but the sums.
#pragma once

#include "gpu/mma.h"
#include "gpu/pack.h"
#include "gpu/reduce.h"
#include "ops/linear/policy.h"

namespace hotops::gpu {

// weight_row(pair, half) and input_row(token) give rows of the tile, and must accept any index in
// it. store(token, pair, first, second) is called once for each pair and each of the first
// `tokens`. Shared memory is free again after the next barrier.
template <class T, int Tokens, int GroupPairs, class WeightRow, class InputRow, class Store>
HOTOPS_DEVICE void stream_tile(int depth, int depth_groups, int tokens, WeightRow weight_row,
                               InputRow input_row, Store store) {
  constexpr int kTokenTiles = Tokens / 8;
  constexpr int kPairTiles = GroupPairs / 8;
  constexpr int kStep = 32;  // columns: a pack from each of four lanes
  constexpr int kSteps = kPairTiles > 1 ? 2 : Tokens == 8 ? 8 : 4;  // in flight
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  const int first_pair = group_index() / depth_groups * GroupPairs;

  const T* weights[kPairTiles][2];
  const T* inputs[kTokenTiles];
#pragma unroll
  for (int m = 0; m < kPairTiles; ++m) {
    weights[m][0] = weight_row(first_pair + 8 * m + g, 0) + 8 * t;
    weights[m][1] = weight_row(first_pair + 8 * m + g, 1) + 8 * t;
  }
#pragma unroll
  for (int n = 0; n < kTokenTiles; ++n)
    inputs[n] = input_row(lesser(8 * n + g, tokens - 1)) + 8 * t;

  // The groups that share the depth take turns along it.
  float sums[kPairTiles][kTokenTiles][4] = {};
  const int lane_depth = depth - 8 * t;
  const int turn = kSteps * kStep;
  Pack<T> w[kSteps][kPairTiles][2];
  const auto load_weights = [&](int start) {
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
#pragma unroll
      for (int i = 0; i < 2 * kPairTiles; ++i) {
        const T* from = weights[i / 2][i % 2] + start + s * kStep;
        w[s][i / 2][i % 2] = start + s * kStep < lane_depth ? Pack<T>::stream(from) : Pack<T>{};
      }
    }
  };
  // Loading at the loop's end keeps the compiler from spreading the loads out among the products.
  int start = group_index() % depth_groups * turn;
  for (load_weights(start); start < depth; load_weights(start += depth_groups * turn)) {
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
#pragma unroll
      for (int n = 0; n < kTokenTiles; ++n) {
        const bool live = start + s * kStep < lane_depth && 8 * n + g < tokens;
        const uint4 x = (live ? Pack<T>::load(inputs[n] + start + s * kStep) : Pack<T>{}).bits;
#pragma unroll
        for (int m = 0; m < kPairTiles; ++m) {
          const uint4 a = w[s][m][0].bits;
          const uint4 b = w[s][m][1].bits;
          mma<T>(sums[m][n], {a.x, b.x, a.y, b.y}, x.x, x.y);
          mma<T>(sums[m][n], {a.z, b.z, a.w, b.w}, x.z, x.w);
        }
      }
    }
  }

  // Add up across those groups, in their order.
  constexpr int kRow = GroupPairs + kSumPadding;
  auto* partial = shared_memory<Floats<2>>();  // [groups][Tokens][kRow]
#pragma unroll
  for (int m = 0; m < kPairTiles; ++m) {
#pragma unroll
    for (int n = 0; n < kTokenTiles; ++n) {
      Floats<2>* place = partial + (group_index() * Tokens + 8 * n + 2 * t) * kRow + 8 * m + g;
      place[0] = {{sums[m][n][0], sums[m][n][2]}};
      place[kRow] = {{sums[m][n][1], sums[m][n][3]}};
    }
  }
  block_barrier();
  const int tile_pairs = group_count() / depth_groups * GroupPairs;
  for (int item = thread_index(); item < tokens * tile_pairs; item += thread_count()) {
    const int token = item / tile_pairs;
    const int pair = item - token * tile_pairs;
    const Floats<2>* place =
        partial + (pair / GroupPairs * depth_groups * Tokens + token) * kRow + pair % GroupPairs;
    Floats<2> total{};
#pragma unroll 4
    for (int group = 0; group < depth_groups; ++group) {
      total[0] += place[group * Tokens * kRow][0];
      total[1] += place[group * Tokens * kRow][1];
    }
    store(token, pair, total[0], total[1]);
  }
}

}  // namespace hotops::gpu
