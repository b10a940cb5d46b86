// The product of each head on tensor cores. A head's depth is short, so a block copies its whole
// tile at once, and the weights can arrive while the kernel before still runs. The four warps are
// two halves of the columns by two of the tokens. None splits the depth, so every number of tokens
// adds up in one order.
#include "gpu/divisor.h"
#include "gpu/launch.h"
#include "gpu/mma.h"
#include "gpu/reduce.h"
#include "ops/latent/kernels.h"

namespace hotops::gpu {
namespace {

constexpr int kPack = 8;

struct Extent {
  int rows;
  int columns;
};

// `Lanes` threads take a row. What lies outside `live` becomes zeros.
template <int Lanes, class T>
HOTOPS_DEVICE void start_copy_of(T* to, int pitch, Extent whole, const T* from, int64_t stride,
                                 Extent live) {
  for (int column = thread_index() % Lanes * kPack; column < whole.columns;
       column += Lanes * kPack) {
    for (int row = thread_index() / Lanes; row < whole.rows; row += HeadTile::kThreads / Lanes) {
      const bool is_live = row < live.rows && column < live.columns;
      copy_async(to + row * pitch + column, is_live ? from + row * stride + column : from, is_live);
    }
  }
}

// A warp takes `Octets` times eight tokens.
template <class T, bool Transposed, int Octets>
__global__ void __launch_bounds__(HeadTile::kThreads, 4)
    multiply_heads(HeadLinearProblem p, Divisor tiles, Divisor heads) {
  constexpr int kColumns = HeadTile::kColumns;
  constexpr int kTokens = 16 * Octets;
  const HeadTile tile(p.depth, Transposed);
  const Divisor::Parts by_tile = tiles.split(blockIdx.x);
  const Divisor::Parts by_head = heads.split(by_tile.quotient);
  const int head = by_head.remainder;
  const int64_t first_column = int64_t{by_tile.remainder} * kColumns;
  const int64_t first_token = int64_t{by_head.quotient} * kTokens;
  const int columns = static_cast<int>(lesser(p.columns - first_column, kColumns));
  const int tokens = static_cast<int>(lesser(p.tokens - first_token, kTokens));
  const int depth = static_cast<int>(p.depth);
  T* weights = shared_memory<T>();
  T* x = weights + tile.weight_elements;

  if (!p.settled) await_previous_kernel();
  if constexpr (Transposed) {
    start_copy_of<kColumns / kPack>(weights, tile.weight_pitch, {tile.depth, kColumns},
                                    p.weights.at<T>(head) + first_column, p.weights.stride[1],
                                    {depth, columns});
  } else {
    start_copy_of<kGroupLanes>(weights, tile.weight_pitch, {kColumns, tile.depth},
                               p.weights.at<T>(head, first_column), p.weights.stride[1],
                               {columns, depth});
  }
  await_previous_kernel();
  start_copy_of<kGroupLanes>(x, tile.token_pitch, {tokens, tile.depth},
                             p.x.at<T>(first_token, head), p.x.stride[0], {tokens, depth});
  commit_copies();
  await_copies<0>();
  block_barrier();

  // The weights are the A of the instruction. Tokens past the end repeat the last one.
  const int lane = lane_index();
  const int warp_column = group_index() % 2 * 16;
  const int warp_token = group_index() / 2 * 8 * Octets;
  if (warp_token >= tokens) return;
  const T* own_weights =
      Transposed
          ? weights + (lane % 8 + lane / 16 * 8) * tile.weight_pitch + warp_column + (lane & 8)
          : weights + (warp_column + lane % 16) * tile.weight_pitch + lane / 16 * 8;
  float sums[Octets][2][4] = {};  // of even and odd steps, so that neither waits for the other
#pragma unroll 2
  for (int k = 0; k < tile.depth; k += HeadTile::kDepthStep) {
    uint32_t a[2][4];
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      if constexpr (Transposed) {
        load_matrices_transposed(a[step], own_weights + (k + 16 * step) * tile.weight_pitch);
      } else {
        load_matrices(a[step], own_weights + k + 16 * step);
      }
    }
#pragma unroll
    for (int octet = 0; octet < Octets; ++octet) {
      const int token = lesser(warp_token + 8 * octet + lane % 8, tokens - 1);
      uint32_t b[4];
      load_matrices(b, x + token * tile.token_pitch + k + lane / 8 * 8);
      mma<T>(sums[octet][0], a[0], b[0], b[1]);
      mma<T>(sums[octet][1], a[1], b[2], b[3]);
    }
  }

  T* out = p.out.at<T>(first_token, head) + first_column;
#pragma unroll
  for (int octet = 0; octet < Octets; ++octet) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = warp_token + 8 * octet + lane % 4 * 2 + i % 2;
      const int column = warp_column + lane / 4 + i / 2 * 8;
      if (token >= tokens || column >= columns) continue;
      out[token * p.out.stride[0] + column] = from_float<T>(sums[octet][0][i] + sums[octet][1][i]);
    }
  }
}

void run(Call& call, const HeadLinearProblem& p, const HeadLinearPolicy& policy) {
  const int64_t tiles = ceil_div(p.columns, HeadTile::kColumns);
  const int64_t blocks = tiles * p.heads * ceil_div(p.tokens, policy.tokens);
  with_half_type(p.dtype, [&](auto element) {
    with_constant<1, 2, 4>(policy.tokens / 16, [&](auto octets) {
      using T = decltype(element);
      constexpr int kOctets = decltype(octets)::value;
      auto* kernel =
          p.transposed ? multiply_heads<T, true, kOctets> : multiply_heads<T, false, kOctets>;
      launch(call, kernel, blocks, policy, p, Divisor(tiles), Divisor(p.heads));
    });
  });
}

HOTOPS_PROVIDE(head_linear_kernel, GpuTier::sm80, run);

}  // namespace
}  // namespace hotops::gpu
