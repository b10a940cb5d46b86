// The convolution of one channel in a decode step.
#pragma once

#include "gpu/intrinsics.h"
#include "ops/delta_net/kernels.h"

namespace hotops::gpu {

// A channel's latest inputs and those of a tile's tokens, oldest first, until they may be written.
template <class T, int Tile>
class Window {
 public:
  HOTOPS_DEVICE void recall(const DeltaStepProblem& p, const Origin& origin, bool resumes,
                            int channel) {
    const auto load = [](bool exists, const T* from, int64_t index) {
      return exists ? from[index] : T{};
    };
    const int unused = unused_taps(p);
    const T* weights = p.conv.weight.at<T>(channel);
    const T* past = p.conv.state.at<T>(origin.window_slot, channel, origin.window_column);
    bias_ = p.conv.bias ? *p.conv.bias.at<T>(channel) : T{};
#pragma unroll
    for (int i = 0; i <= kPast; ++i)
      weights_[i] = load(i >= unused, weights, (i - unused) * p.conv.weight.stride[1]);
#pragma unroll
    for (int i = 0; i < kPast; ++i)
      inputs_[i] = load(i >= unused && resumes, past, (i - unused) * p.conv.state.stride[2]);
  }

  // Calls put(token, value) with the convolution of each of the tokens from `first` on.
  template <class Put>
  HOTOPS_DEVICE void advance(const DeltaStepProblem& p, int64_t first, int tokens, int channel,
                             Put put) {
#pragma unroll
    for (int t = 0; t < Tile; ++t)
      inputs_[kPast + t] = p.qkv.at<T>(first + lesser(t, tokens - 1))[channel];
#pragma unroll
    for (int t = 0; t < Tile; ++t) {
      float sum = to_float(bias_);
#pragma unroll
      for (int i = 0; i <= kPast; ++i) {
        if (i >= unused_taps(p)) sum += to_float(weights_[i]) * to_float(inputs_[t + i]);
      }
      put(t, rounded<T>(silu(sum)));
    }
  }

  // The window after the tile's first token then starts at `column`.
  HOTOPS_DEVICE void store(const DeltaStepProblem& p, int64_t slot, int column, int tokens,
                           int channel) const {
#pragma unroll
    for (int i = 1; i < kPast + Tile; ++i) {
      const int place = column + i - 1 - unused_taps(p);
      if (place >= 0 && i < kPast + tokens && (i >= kPast || place >= column))
        *p.conv.state.at<T>(slot, channel, place) = inputs_[i];
    }
  }

 private:
  static constexpr int kPast = DeltaStepPolicy::kMaxTaps - 1;

  HOTOPS_DEVICE static int unused_taps(const DeltaStepProblem& p) { return kPast + 1 - p.taps; }

  T bias_;
  T weights_[kPast + 1];
  T inputs_[kPast + Tile];
};

}  // namespace hotops::gpu
