// policy.lanes lanes take a head. A lane owns two packs at a time, chosen so that both columns of
// every angle are its own: rotating in place then needs no exchange.
#include "gpu/divisor.h"
#include "gpu/reduce.h"
#include "ops/cache/fp8.h"
#include "ops/norm/normalise.h"
#include "ops/rope/kernels.h"

namespace hotops::gpu {
namespace {

template <class T, bool Caches>
HOTOPS_DEVICE T* source_of(const RopeProblem& p, int64_t token, int head) {
  if (head < p.query_heads) return p.query.at<T>(token, head);
  head -= p.query_heads;
  if (!Caches || head < p.key_heads) return p.key.at<T>(token, head);
  return p.value.at<T>(token, head - p.key_heads);
}

struct Treatment {
  void* to = nullptr;  // null: nothing to do
  NormFactor norm;
  bool rotates = true;
};

template <class T, bool Caches>
HOTOPS_DEVICE Treatment treatment_of(const RopeProblem& p, int64_t token, int head, T* source) {
  if (!Caches) return {source, {}};
  if (head < p.query_heads) return {source, p.query_norm};
  head -= p.query_heads;

  const int64_t slot = p.slots.integer(token);
  const bool stored = slot >= 0 && slot < p.slot_count;
  const int64_t block = slot / p.block_size;
  const int64_t offset = slot - block * p.block_size;
  const auto row_in = [&](const View<3>& cache) -> void* {
    if (!stored) return nullptr;
    if (p.fp8_cache) return cache.at<Float8>(block, offset, head);
    return cache.at<T>(block, offset, head);
  };
  if (head < p.key_heads) return {row_in(p.key_cache), p.key_norm};
  head -= p.key_heads;
  return {row_in(p.value_cache), p.value_norm, false};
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

// The two packs of a head that turn by the angles from `angle` on.
template <class P>
struct Turn {
  using T = typename P::Element;

  int angle, first, second;
  bool has_first, has_second;
  P a, b;

  HOTOPS_DEVICE Turn(const RopeProblem& p, int width, int angle) : angle(angle) {
    const bool apart = p.is_neox && 2 * angle < p.rotated;
    first = apart ? angle : 2 * angle;
    second = first + (apart ? p.rotated / 2 : P::kLength);
    has_first = 2 * angle < width;
    has_second = has_first && second < width;
  }

  HOTOPS_DEVICE void load(const T* head) {
    if (has_first) a = P::load(head + first);
    if (has_second) b = P::load(head + second);
  }

  HOTOPS_DEVICE float add_squares(float sum) const {
    return dot(b.values(), b.values(), dot(a.values(), a.values(), sum));
  }
};

// Each P::load_either() would wait for its own load.
template <class P>
HOTOPS_DEVICE void load_both(const View<1>& side, int64_t first, int64_t second,
                             typename P::Values& a, typename P::Values& b) {
  if (side.dtype == DType::float32) {
    a = P::load_either(side, first);
    b = P::load_either(side, second);
  } else {
    a = P::load(side.at<typename P::Element>() + first).values();
    b = P::load(side.at<typename P::Element>() + second).values();
  }
}

// What a turn needs beside the head. A position outside the table leaves it unrotated.
template <class P>
struct Factors {
  typename P::Values first_weights{}, second_weights{}, cos{}, sin{};
  bool rotates = false;

  HOTOPS_DEVICE void load_weights(const Treatment& head, const Turn<P>& turn) {
    if (head.norm.weight && turn.has_first)
      load_both<P>(head.norm.weight, turn.first, turn.has_second ? turn.second : turn.first,
                   first_weights, second_weights);
  }

  HOTOPS_DEVICE void load_angles(const RopeProblem& p, const Treatment& head, int64_t position,
                                 const Turn<P>& turn) {
    rotates = turn.has_first && head.rotates && 2 * turn.angle < p.rotated && position >= 0 &&
              position < p.position_count;
    const int64_t angles = position * p.cos_sin.stride[0] + turn.angle;
    if (rotates) load_both<P>(p.cos_sin, angles, angles + p.rotated / 2, cos, sin);
  }
};

constexpr int resident_blocks(bool caches, bool ahead) {
  if (!caches) return 6;
  return ahead ? RopePolicy::kWaveBlocks : 5;
}

// `Ahead` asks for all factors before the norm, which suits a single wave of blocks. Without it, a
// lane takes one turn and loads each factor as it is used, so that more blocks fit on an SM.
template <class P, bool Caches, bool Ahead>
__global__ void __launch_bounds__(RopePolicy::kMaxThreads, resident_blocks(Caches, Ahead))
    rotate_heads(RopeProblem p, int lane_bits, Divisor heads, bool starts_next_early) {
  using T = typename P::Element;
  if (Caches && starts_next_early) let_next_kernel_start();
  const int lanes = 1 << lane_bits;
  const int step = lanes * P::kLength;
  const unsigned row = blockIdx.x * (blockDim.x >> lane_bits) + (threadIdx.x >> lane_bits);
  const Divisor::Parts place = heads.split(lesser(row, static_cast<unsigned>(p.rows - 1)));
  const int token = place.quotient;
  const int width = row < p.rows ? static_cast<int>(p.width) : 0;
  Turn<P> turn(p, width, (thread_index() & (lanes - 1)) * P::kLength);

  // Whichever of the head and its factors can be had first is asked for first.
  const bool factors_first = Caches && Ahead && p.settled;
  T* const source = source_of<T, Caches>(p, token, place.remainder);
  if (!factors_first) {
    await_previous_kernel();
    turn.load(source);
  }
  const int64_t position = p.positions.integer(token);
  const Treatment head = treatment_of<T, Caches>(p, token, place.remainder, source);
  const auto factors_ahead = [&] {
    Factors<P> factors;
    if (Ahead) {
      factors.load_weights(head, turn);
      factors.load_angles(p, head, position, turn);
    }
    return factors;
  };
  Factors<P> factors = factors_ahead();
  if (factors_first) {
    await_previous_kernel();
    turn.load(source);
  }

  float scale = 1;
  if (Caches && (p.query_norm.weight || p.key_norm.weight || p.value_norm.weight)) {
    float squares = turn.add_squares(0);
#pragma unroll 1
    for (int angle = turn.angle + step; Ahead && 2 * angle < width; angle += step) {
      Turn<P> later(p, width, angle);
      later.load(source);
      squares = later.add_squares(squares);
    }
    scale = inverse_rms(lane_sum(squares, lanes), p.head_size, head.norm.eps);
  }
  if (head.to == nullptr || !turn.has_first) return;

#pragma unroll 1
  for (;;) {
    P a = turn.a;
    P b = turn.b;
    if (Caches && head.norm.weight) {
      if (!Ahead) factors.load_weights(head, turn);
      a = P::round(normalised(a.values(), scale, factors.first_weights, head.norm.offset));
      b = P::round(normalised(b.values(), scale, factors.second_weights, head.norm.offset));
    }
    if (!Ahead) factors.load_angles(p, head, position, turn);
    if (factors.rotates) {
      auto x = a.values();
      auto y = b.values();
      rotate(x, y, factors.cos, factors.sin, p.is_neox);
      a = P::round(x);
      b = P::round(y);
    }
    if (Caches && p.fp8_cache && place.remainder >= p.query_heads) {
      const float cache_scale = head.rotates ? p.key_scale : p.value_scale;
      store_codes(static_cast<Float8*>(head.to) + turn.first, a.values(), cache_scale);
      if (turn.has_second)
        store_codes(static_cast<Float8*>(head.to) + turn.second, b.values(), cache_scale);
    } else {
      a.store(static_cast<T*>(head.to) + turn.first);
      if (turn.has_second) b.store(static_cast<T*>(head.to) + turn.second);
    }
    if (!Ahead || 2 * (turn.angle + step) >= width) return;
    turn = Turn<P>(p, width, turn.angle + step);
    turn.load(source);
    factors = factors_ahead();
  }
}

void run(Call& call, const RopeProblem& problem, const RopePolicy& policy) {
  const bool is_crowded = !fits_one_wave(call.hardware(), problem, policy.lanes) &&
                          problem.width <= 2 * policy.lanes * policy.pack;
  with_pack(problem.dtype, policy.pack, [&](auto pack) {
    const int64_t blocks = ceil_div(problem.rows, policy.threads / policy.lanes);
    using P = decltype(pack);
    auto kernel = is_crowded ? rotate_heads<P, true, false> : rotate_heads<P, true, true>;
    if (!problem.slots) kernel = rotate_heads<P, false, true>;
    launch(call, kernel, blocks, policy, problem, __builtin_ctz(policy.lanes),
           Divisor(problem.heads()), problem.slots && call.lets_next_start_early());
  });
}

HOTOPS_PROVIDE(rope_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
