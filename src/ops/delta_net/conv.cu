// A thread walks one pack of channels through a tile of tokens, with the last inputs in registers.
// Only a sequence's first tile reaches back into its state, so that tile also writes the new one.
#include "gpu/pack.h"
#include "gpu/packed_tiles.h"
#include "gpu/reduce.h"
#include "ops/delta_net/kernels.h"

namespace hotops::gpu {
namespace {

template <class P>
__global__ void __launch_bounds__(ConvPolicy::kThreads, ConvPolicy::kResidentBlocks)
    convolve(ConvProblem p, int tile_tokens, unsigned blocks_per_tile) {
  using T = typename P::Element;
  using Values = typename P::Values;
  constexpr int kTaps = P::kLength == 1 ? kMaxTaps : ConvPolicy::kPackedTaps;
  constexpr int kBatch = 8;  // loads in flight
  const int64_t channel =
      (int64_t{blockIdx.x % blocks_per_tile} * thread_count() + thread_index()) * P::kLength;
  await_previous_kernel();

  const auto start = [&](int64_t s) { return p.sequences.start(s); };
  const auto [sequence, first] =
      find_packed_tile(blockIdx.x / blocks_per_tile, p.sequences.count, tile_tokens, start);
  const int64_t length = start(sequence + 1) - start(sequence);
  if (first >= length || channel >= p.channels) return;
  const int tokens = static_cast<int>(lesser(length - first, tile_tokens));
  const int64_t slot = p.sequences.slot(sequence);
  const T* x = p.x.at<T>(start(sequence) + first) + channel;
  T* out = p.out.at<T>(start(sequence) + first) + channel;
  const int64_t x_stride = p.x.stride[0];
  const int64_t out_stride = p.out.stride[0];
  if (slot < 0) {
    for (int t = 0; t < tokens; ++t) P{}.store(out + t * out_stride);
    return;
  }

  // Entry i of the window and of the weights belongs to the token that is i steps back.
  Values window[kTaps] = {};
  Values weights[kTaps] = {};
  Values bias{};
  const bool resumes = p.sequences.resumes(sequence);
#pragma unroll
  for (int back = 0; back < kTaps; ++back) {
    if (back >= p.taps) break;
    if (back > 0 && first > 0) window[back] = P::load(x - back * x_stride).values();
#pragma unroll
    for (int j = 0; j < P::kLength; ++j) {
      weights[back][j] = p.weight.load(channel + j, p.taps - 1 - back);
      if (back == 0 && p.bias) bias[j] = p.bias.load(channel + j);
      if (back > 0 && first == 0 && resumes)
        window[back][j] = to_float(*p.state.at<T>(slot, channel + j, p.taps - 1 - back));
    }
  }

  // A sequence shorter than the state keeps the state's newer part. Oldest first, so in place.
  for (int i = 0; first == 0 && i < p.taps - 1; ++i) {
    const int64_t token = length - (p.taps - 1) + i;
    for (int j = 0; j < P::kLength; ++j) {
      T& kept = *p.state.at<T>(slot, channel + j, i);
      if (token >= 0) {
        kept = x[token * x_stride + j];
      } else {
        kept = resumes ? *p.state.at<T>(slot, channel + j, i + length) : T{};
      }
    }
  }

  for (int done = 0; done < tokens; done += kBatch) {
    P inputs[kBatch];
#pragma unroll
    for (int t = 0; t < kBatch; ++t) {
      if (done + t < tokens) inputs[t] = P::load(x + (done + t) * x_stride);
    }
#pragma unroll
    for (int t = 0; t < kBatch; ++t) {
      window[0] = inputs[t].values();
      Values y = bias;
#pragma unroll
      for (int back = kTaps - 1; back >= 0; --back) {
#pragma unroll
        for (int j = 0; j < P::kLength; ++j) {
          if (back < p.taps) y[j] += weights[back][j] * window[back][j];
        }
        if (back > 0) window[back] = window[back - 1];
      }
#pragma unroll
      for (int j = 0; j < P::kLength; ++j) y[j] = p.silu ? silu(y[j]) : y[j];
      if (done + t < tokens) P::round(y).store(out + (done + t) * out_stride);
    }
  }
}

void run(Call& call, const ConvProblem& problem, const ConvPolicy& policy) {
  const int64_t tiles = packed_tile_count(problem.tokens, problem.sequences.count, policy.tokens);
  const int64_t blocks_per_tile = ceil_div(problem.channels, policy.threads * policy.pack);
  with_pack(problem.dtype, policy.pack, [&](auto pack) {
    launch(call, convolve<decltype(pack)>, tiles * blocks_per_tile, policy, problem, policy.tokens,
           static_cast<unsigned>(blocks_per_tile));
  });
}

HOTOPS_PROVIDE(conv_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
