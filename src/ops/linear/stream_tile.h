// A block's product of a tile of weight pairs with a few tokens, on tensor cores.
//
// Weights take the instruction's M side and tokens its N side, so 8 tokens fill it. Both stream
// through a ring of stages in shared memory. A table of row addresses lets either lie anywhere.
#pragma once

#include "gpu/pack.h"
#include "gpu/reduce.h"
#include "gpu/stages.h"
#include "ops/linear/policy.h"

namespace hotops::gpu {

template <class T, int Index>
class StreamTile {
  static constexpr StreamShape kShape = kStreamTiles[Index];

 public:
  using Element = T;
  static constexpr int kThreads = kShape.threads();
  static constexpr int kBlocksPerSm = 65536 / kShape.registers() / kThreads;
  static constexpr int kTokens = kShape.tokens;
  static constexpr int kPairs = kShape.weight_rows / 2;

  // `memory` has the shared bytes of a stream_policy().
  HOTOPS_DEVICE StreamTile(void* memory, int stages)
      : addresses_(static_cast<const T**>(memory)),
        ring_(reinterpret_cast<T*>(static_cast<char*>(memory) + kAddressBytes)),
        stages_(stages) {}

  // Eight first rows of pairs, then their second rows: a lane's sums are then one pair's.
  template <class WeightRow>
  HOTOPS_DEVICE void aim_at_weights(WeightRow weight_row) const {
    const int row = thread_index();
    if (row < 2 * kPairs) addresses_[row] = weight_row(row / 16 * 8 + row % 8, row / 8 % 2);
  }

  template <class InputRow>
  HOTOPS_DEVICE void aim_at_tokens(int tokens, InputRow input_row) const {
    const int token = kThreads - 1 - thread_index();
    if (token < tokens) addresses_[2 * kPairs + token] = input_row(token);
  }

  // After both aims and a barrier. store(pair) gives the function to call with (token, first sum,
  // second sum) for each token. If it `waits` for the previous kernel, it asks for weights first.
  template <class Store>
  HOTOPS_DEVICE void multiply(int depth, int tokens, Store store, bool waits = false) const {
    // A thread copies the same pack of several rows in every step.
    constexpr int kRowLanes = kColumns / 8;
    constexpr int kPassRows = kThreads / kRowLanes;
    constexpr int kPasses = ceil_div(kRows, kPassRows);
    static_assert(2 * kPairs % kPassRows == 0);
    const int own_row = static_cast<int>(threadIdx.x / kRowLanes);
    const int own_column = static_cast<int>(threadIdx.x % kRowLanes * 8);
    const auto is_weights = [](int pass) { return pass * kPassRows < 2 * kPairs; };
    const auto is_live = [&](int pass) {
      return is_weights(pass) || own_row + pass * kPassRows < 2 * kPairs + tokens;
    };
    const T* sources[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      sources[pass] = addresses_[is_live(pass) ? own_row + pass * kPassRows : 0] + own_column;
    }

    const auto fetch_rows = [&](int step, int stage, bool of_weights) {
      const int column = step * kColumns;
      const bool inside = column + own_column < depth;
      const auto to = [&](int pass) {
        return ring_ + stage * kStageSize +
               tile_offset<kColumns>(own_row + pass * kPassRows, own_column / 8);
      };
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (is_weights(pass) == of_weights && is_live(pass))
          copy_async(to(pass), sources[pass] + column, inside);
      }
    };
    const int steps = ceil_div(depth, kColumns);
    const int early_steps = waits ? lesser(steps, stages_ - 1) : 0;
#pragma unroll 1
    for (int step = 0; step < early_steps; ++step) fetch_rows(step, step, /*of_weights=*/true);
    if (waits) await_previous_kernel();
    const auto fetch = [&](int step, int stage) {
      if (step >= early_steps) fetch_rows(step, stage, /*of_weights=*/true);
      fetch_rows(step, stage, /*of_weights=*/false);
    };

    // Rows of absent tokens hold whatever was there, which reaches only their own sums.
    float sums[kPairTiles][kTokenTiles][4] = {};
    const int lane = lane_index();
    const int first_pack = group_index() % kDepthGroups * 4;
    const int weight_row = group_index() / kDepthGroups * 2 * kGroupPairs + lane % 16;
    const auto use = [&](int /*step*/, int stage) {
      const T* tile = ring_ + stage * kStageSize;
#pragma unroll
      for (int turn = 0; turn < kColumns / 32 / kDepthGroups; ++turn) {
        const int pack = first_pack + turn * 4 * kDepthGroups;
        uint32_t w[kPairTiles][2][4];
#pragma unroll
        for (int i = 0; i < 2 * kPairTiles; ++i) {
          load_matrices(w[i / 2][i % 2],
                        tile + tile_offset<kColumns>(weight_row, pack + i % 2 * 2 + lane / 16) +
                            i / 2 * 16 * kColumns);
        }
#pragma unroll
        for (int n = 0; n < kTokenTiles; ++n) {
          uint32_t x[4];
          load_matrices(x, tile + tile_offset<kColumns>(lane % 8, pack + lane / 8) +
                               (2 * kPairs + 8 * n) * kColumns);
#pragma unroll
          for (int m = 0; m < kPairTiles; ++m) {
            mma<T>(sums[m][n], w[m][0], x[0], x[1]);
            mma<T>(sums[m][n], w[m][1], x[2], x[3]);
          }
        }
      }
    };
    run_staged(steps, stages_, fetch, use);
    add_up(sums, tokens, store);
  }

 private:
  static constexpr int kRows = kShape.rows();
  static constexpr int kColumns = kShape.columns;
  static constexpr int kAddressBytes = kShape.address_bytes();
  static constexpr int kStageSize = kRows * kColumns;
  static constexpr int kDepthGroups = kShape.depth_groups;
  static constexpr int kGroupPairs = kShape.group_pairs();
  static constexpr int kTokenTiles = kTokens / 8;
  static constexpr int kPairTiles = kGroupPairs / 8;

  // Across the groups that shared the depth, in their order.
  template <class Store>
  HOTOPS_DEVICE void add_up(const float (&sums)[kPairTiles][kTokenTiles][4], int tokens,
                            Store store) const {
    constexpr int kRow = kGroupPairs + StreamShape::kSumPadding;
    auto* partial = reinterpret_cast<Floats<2>*>(ring_);  // [groups][kTokens][kRow]
    Floats<2>* own =
        partial + (group_index() * kTokens + lane_index() % 4 * 2) * kRow + lane_index() / 4;
#pragma unroll
    for (int m = 0; m < kPairTiles; ++m) {
#pragma unroll
      for (int n = 0; n < kTokenTiles; ++n) {
        own[8 * n * kRow + 8 * m] = {{sums[m][n][0], sums[m][n][2]}};
        own[(8 * n + 1) * kRow + 8 * m] = {{sums[m][n][1], sums[m][n][3]}};
      }
    }
    block_barrier();

    const int pair = thread_index() % kPairs;
    partial += pair / kGroupPairs * kDepthGroups * kTokens * kRow + pair % kGroupPairs;
    const auto store_token = store(pair);
#pragma unroll 1
    for (int token = thread_index() / kPairs; token < tokens; token += kThreads / kPairs) {
      Floats<2> total{};
#pragma unroll
      for (int group = 0; group < kDepthGroups; ++group) {
        total[0] += partial[(group * kTokens + token) * kRow][0];
        total[1] += partial[(group * kTokens + token) * kRow][1];
      }
      store_token(token, total[0], total[1]);
    }
  }

  const T** addresses_;  // of the weight rows, then of the tokens
  T* ring_;              // [stages][those rows][kColumns], as tile_offset() orders them
  int stages_;
};

// Calls body(StreamTile*) for a dtype and one of the first `Count` tiles.
template <int Count, class Body>
void with_stream_tile(DType dtype, int tile, Body body) {
  if constexpr (Count > 1) {
    if (tile != Count - 1) return with_stream_tile<Count - 1>(dtype, tile, body);
  }
  with_half_type(dtype, [&](auto element) {
    body(static_cast<StreamTile<decltype(element), Count - 1>*>(nullptr));
  });
}

}  // namespace hotops::gpu
