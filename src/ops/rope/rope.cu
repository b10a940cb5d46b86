// policy.lanes lanes take a head. A lane owns two packs at a time, chosen so that both columns of
// every angle are its own: rotating in place then needs no exchange.
#include "gpu/divisor.h"
#include "gpu/reduce.h"
#include "ops/cache/fp8.h"
#include "ops/norm/normalise.h"
#include "ops/rope/kernels.h"

namespace hotops::gpu {
namespace {

template <class T>
struct Head {
  const T* from = nullptr;
  void* to = nullptr;  // null: nothing to do
  NormFactor norm;
  bool rotates = true;
};

template <class T, bool Caches>
HOTOPS_DEVICE Head<T> find_head(const RopeProblem& p, int64_t token, int head) {
  if (head < p.query_heads)
    return {p.query.at<T>(token, head), p.query.at<T>(token, head), p.query_norm};
  head -= p.query_heads;
  if (!Caches) return {p.key.at<T>(token, head), p.key.at<T>(token, head), {}};

  const int64_t slot = p.slots.integer(token);
  const bool stored = slot >= 0 && slot < p.slot_count;
  const int64_t block = slot / p.block_size;
  const int64_t offset = slot - block * p.block_size;
  const auto row_in = [&](const View<3>& cache) -> void* {
    if (!stored) return nullptr;
    if (p.fp8_cache) return cache.at<Float8>(block, offset, head);
    return cache.at<T>(block, offset, head);
  };
  if (head < p.key_heads) return {p.key.at<T>(token, head), row_in(p.key_cache), p.key_norm};
  head -= p.key_heads;
  return {p.value.at<T>(token, head), row_in(p.value_cache), p.value_norm, false};
}

// Angle i turns (a[i], b[i]) in the NeoX layout, and else the i-th two neighbours of a and b in a
// row.
template <int N>
HOTOPS_DEVICE void rotate(Floats<N>& a, Floats<N>& b, const Floats<N>& cos, const Floats<N>& sin,
                          bool is_neox) {
  const auto turn = [&](float& x, float& y, int i) {
    const float turned = x * cos[i] - y * sin[i];
    y = y * cos[i] + x * sin[i];
    x = turned;
  };
  if (is_neox || N == 1) {
#pragma unroll
    for (int i = 0; i < N; ++i) turn(a[i], b[i], i);
  } else {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      turn(a[2 * i], a[2 * i + 1], i);
      turn(b[2 * i], b[2 * i + 1], N / 2 + i);
    }
  }
}

// Each would be a miss of its own, one after the other. The position only steers this.
HOTOPS_DEVICE void prefetch_factors(const RopeProblem& p, int token, int head, int column) {
  const NormFactor& stored = head < p.query_heads + p.key_heads ? p.key_norm : p.value_norm;
  const View<1>& norm = (head < p.query_heads ? p.query_norm : stored).weight;
  for (int half = 0; norm && half < 2 && column < p.head_size / 2; ++half)
    prefetch_element(norm, half * (p.head_size / 2) + column);
  const int64_t position = p.positions.integer(token);
  if (position < 0 || position >= p.position_count || 2 * column >= p.rotated) return;
  prefetch_element(p.cos_sin, position * p.cos_sin.stride[0] + 2 * column);
}

// A position outside the table leaves its heads unrotated.
template <class P, bool Caches>
__global__ void __launch_bounds__(RopePolicy::kMaxThreads, 4)
    rotate_heads(RopeProblem p, int lane_bits, Divisor heads) {
  using T = typename P::Element;
  constexpr int N = P::kLength;
  const int lanes = 1 << lane_bits;
  const int lane = thread_index() & (lanes - 1);
  const unsigned row = blockIdx.x * (blockDim.x >> lane_bits) + (threadIdx.x >> lane_bits);
  const Divisor::Parts place = heads.split(lesser(row, static_cast<unsigned>(p.rows - 1)));
  const int token = place.quotient;
  const int width = row < p.rows ? static_cast<int>(p.width) : 0;
  if (Caches && row < p.rows && p.rows <= RopePolicy::kMostPrefetchingRows)
    prefetch_factors(p, token, place.remainder, lane * N);
  await_previous_kernel();
  const int64_t position = p.positions.integer(token);
  const Head<T> head = find_head<T, Caches>(p, token, place.remainder);

  float scale = 1;
  if (Caches && (p.query_norm.weight || p.key_norm.weight || p.value_norm.weight)) {
    float squares = 0;
#pragma unroll 2
    for (int column = lane * N; column < width; column += lanes * N) {
      const auto x = P::load(head.from + column).values();
      squares = dot(x, x, squares);
    }
    scale = inverse_rms(lane_sum(squares, lanes), p.head_size, head.norm.eps);
  }
  if (head.to == nullptr) return;

  const int half = p.rotated / 2;
#pragma unroll 1
  for (int angle = lane * N; 2 * angle < width; angle += lanes * N) {
    const bool apart = p.is_neox && angle < half;
    const int first = apart ? angle : 2 * angle;
    const int second = first + (apart ? half : N);
    const bool whole = second < width;
    P a = P::load(head.from + first);
    P b = whole ? P::load(head.from + second) : P{};
    if (Caches && head.norm.weight) {
      const auto norm = [&](const P& x, int column) {
        return P::round(normalised(x.values(), scale, P::load_either(head.norm.weight, column),
                                   head.norm.offset));
      };
      a = norm(a, first);
      if (whole) b = norm(b, second);
    }
    if (head.rotates && angle < half && position >= 0 && position < p.position_count) {
      const int64_t angles = position * p.cos_sin.stride[0] + angle;
      auto x = a.values();
      auto y = b.values();
      rotate(x, y, P::load_either(p.cos_sin, angles), P::load_either(p.cos_sin, angles + half),
             p.is_neox);
      a = P::round(x);
      b = P::round(y);
    }
    if (Caches && p.fp8_cache && place.remainder >= p.query_heads) {
      const float cache_scale = head.rotates ? p.key_scale : p.value_scale;
      store_codes(static_cast<Float8*>(head.to) + first, a.values(), cache_scale);
      if (whole) store_codes(static_cast<Float8*>(head.to) + second, b.values(), cache_scale);
    } else {
      a.store(static_cast<T*>(head.to) + first);
      if (whole) b.store(static_cast<T*>(head.to) + second);
    }
  }
}

void run(Call& call, const RopeProblem& problem, const RopePolicy& policy) {
  with_pack(problem.dtype, policy.pack, [&](auto pack) {
    const int64_t blocks = ceil_div(problem.rows, policy.threads / policy.lanes);
    using P = decltype(pack);
    launch(call, problem.slots ? rotate_heads<P, true> : rotate_heads<P, false>, blocks, policy,
           problem, __builtin_ctz(policy.lanes), Divisor(problem.heads()));
  });
}

HOTOPS_PROVIDE(rope_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
