// A thread walks one pack of channels through a tile of tokens, with the last inputs in registers.
// Only a sequence's first tile reaches back into its state, so that tile also writes new ones.
#include "gpu/pack.h"
#include "gpu/ragged_tiles.h"
#include "gpu/reduce.h"
#include "ops/delta_net/kernels.h"

namespace hotops::gpu {
namespace {

// Entry i of a window, or of its weights, belongs to the token that is i steps back.
template <class P>
using Window = typename P::Values[P::kLength == 1 ? kMaxTaps : ConvPolicy::kMostTapsInPacks];

// Fills entries `nearest` to `taps - 1` from [channels, oldest first], with all loads in flight.
template <class Stored, int Taps, int N>
HOTOPS_DEVICE void load_window(Floats<N> (&window)[Taps], const Stored* from,
                               int64_t channel_stride, int64_t tap_stride, int nearest, int taps) {
  Stored stored[Taps][N] = {};
#pragma unroll
  for (int back = nearest; back < Taps; ++back) {
#pragma unroll
    for (int j = 0; j < N; ++j) {
      if (back < taps) stored[back][j] = from[j * channel_stride + (taps - 1 - back) * tap_stride];
    }
  }
#pragma unroll
  for (int i = nearest * N; i < Taps * N; ++i)
    window[i / N][i % N] = to_float(stored[i / N][i % N]);
}

template <class T, int Taps, int N>
HOTOPS_DEVICE void load_parameters(Floats<N> (&window)[Taps], const void* data, DType dtype,
                                   int64_t first, int64_t channel_stride, int64_t tap_stride,
                                   int taps) {
  // The usual layout has a pack's taps in whole packs.
  if constexpr (N > 1 && Taps > 1) {
    using P = Pack<T>;
    const T* from = static_cast<const T*>(data) + first * Taps;
    if (size_of(dtype) == sizeof(T) && taps == Taps && channel_stride == Taps && tap_stride == 1 &&
        reinterpret_cast<uintptr_t>(from) % kPackBytes == 0) {
#pragma unroll
      for (int i = 0; i < Taps * N; ++i)
        window[Taps - 1 - i % Taps][i / Taps] = P::load(from + i / N * N).values()[i % N];
      return;
    }
  }
  const auto load = [&](auto* from) {
    load_window(window, from + first * channel_stride, channel_stride, tap_stride, 0, taps);
  };
  dtype == DType::float32 ? load(static_cast<const float*>(data))
                          : load(static_cast<const T*>(data));
}

// Each entry of the new state is one of the sequence's last inputs, or moves up in the old state.
template <class P>
HOTOPS_DEVICE void store_state(const ConvProblem& p, typename P::Element* state,
                               const typename P::Element* x, int64_t length, const Window<P>& old) {
  constexpr int kTaps = std::extent_v<Window<P>>;
  Window<P> kept = {};
#pragma unroll
  for (int back = 1; back < kTaps; ++back) {
    if (back < p.taps && back <= length)
      kept[back] = P::load(x + (length - back) * p.x.stride[0]).values();
#pragma unroll
    for (int before = 1; before < back; ++before) {
      if (back - before == length) kept[back] = old[before];
    }
  }
#pragma unroll
  for (int back = 1; back < kTaps; ++back) {
#pragma unroll
    for (int j = 0; j < P::kLength; ++j) {
      const int64_t at = j * p.state.stride[1] + (p.taps - 1 - back) * p.state.stride[2];
      if (back < p.taps) state[at] = from_float<typename P::Element>(kept[back][j]);
    }
  }
}

template <class P>
__global__ void __launch_bounds__(ConvPolicy::kThreads, ConvPolicy::kResidentBlocks)
    convolve(ConvProblem p, int tile_tokens, unsigned blocks_per_tile) {
  using T = typename P::Element;
  constexpr int kTaps = std::extent_v<Window<P>>;
  constexpr int kBatch = 4;  // tokens that load while as many are computed
  const int64_t channel =
      (int64_t{blockIdx.x % blocks_per_tile} * thread_count() + thread_index()) * P::kLength;
  if (channel < p.channels)
    prefetch_line(static_cast<const char*>(p.weight.data) +
                  channel * p.weight.stride[0] * size_of(p.weight.dtype));
  await_previous_kernel();

  const auto start = [&](int64_t s) { return p.sequences.start(s); };
  const auto [sequence, first] =
      find_ragged_tile(blockIdx.x / blocks_per_tile, p.sequences.count, tile_tokens, start);
  const int64_t length = start(sequence + 1) - start(sequence);
  const int64_t slot = p.sequences.slot(sequence);
  if (first >= length || channel >= p.channels) return;
  const int tokens = static_cast<int>(lesser(length - first, tile_tokens));
  const T* x = p.x.at<T>(start(sequence) + first) + channel;
  T* out = p.out.at<T>(start(sequence) + first) + channel;
  if (slot < 0) {
    for (int t = 0; t < tokens; ++t) P{}.store(out + t * p.out.stride[0]);
    return;
  }

  P ahead[kBatch];
  const T* next = x;
  const auto load_ahead = [&](int left) {
#pragma unroll
    for (int t = 0; t < kBatch; ++t, next += p.x.stride[0]) {
      if (t < left) ahead[t] = P::load(next);
    }
  };
  load_ahead(tokens);

  Window<P> window = {};
  if (first > 0) {
#pragma unroll
    for (int back = 1; back < kTaps; ++back)
      window[back] = P::load(x - back * p.x.stride[0]).values();
  } else {
    T* state = p.state.at<T>(slot, channel);
    if (p.sequences.resumes(sequence))
      load_window(window, state, p.state.stride[1], p.state.stride[2], 1, p.taps);
    store_state<P>(p, state, x, length, window);
    if (const auto [end, copy] = p.sequences.checkpoint(sequence); copy >= 0)
      store_state<P>(p, p.state.at<T>(copy, channel), x, end - start(sequence), window);
  }
  Window<P> weights;
  typename P::Values bias[1] = {};
  load_parameters<T>(weights, p.weight.data, p.weight.dtype, channel, p.weight.stride[0],
                     p.weight.stride[1], p.taps);
  if (p.bias) load_parameters<T>(bias, p.bias.data, p.bias.dtype, channel, p.bias.stride[0], 0, 1);

  for (int left = tokens; left > 0; left -= kBatch) {
    P inputs[kBatch];
#pragma unroll
    for (int t = 0; t < kBatch; ++t) inputs[t] = ahead[t];
    load_ahead(left - kBatch);
#pragma unroll
    for (int t = 0; t < kBatch; ++t, out += p.out.stride[0]) {
      window[0] = inputs[t].values();
      auto y = bias[0];
#pragma unroll
      for (int back = kTaps - 1; back >= 0; --back) {
        if (back == 0 || back < p.taps) {
#pragma unroll
          for (int j = 0; j < P::kLength; ++j) y[j] += weights[back][j] * window[back][j];
        }
        if (back > 0) window[back] = window[back - 1];
      }
      if (p.silu) {
#pragma unroll
        for (int j = 0; j < P::kLength; ++j) y[j] = silu(y[j]);
      }
      if (t < left) P::round(y).store(out);
    }
  }
}

void run(Call& call, const ConvProblem& problem, const ConvPolicy& policy) {
  const int64_t tiles = ragged_tile_count(problem.tokens, problem.sequences.count, policy.tokens);
  const int64_t blocks_per_tile = ceil_div(problem.channels, policy.threads * policy.pack);
  with_pack(problem.dtype, policy.pack, [&](auto pack) {
    launch(call, convolve<decltype(pack)>, tiles * blocks_per_tile, policy, problem, policy.tokens,
           static_cast<unsigned>(blocks_per_tile));
  });
}

HOTOPS_PROVIDE(conv_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
