// A task is a run of channels of one sequence, with the channels on the lanes.
#include "cpu/functions.h"
#include "cpu/threads.h"
#include "ops/delta_net/kernels.h"

namespace hotops::HOTOPS_ISA {
namespace {

constexpr int kChannels = 256;

template <class T>
void convolve(const ConvProblem& p, int64_t sequence, int64_t first_channel) {
  const int64_t channels = lesser(p.channels - first_channel, kChannels);
  const int64_t begin = p.sequences.start(sequence);
  const int64_t end = p.sequences.start(sequence + 1);
  const Origin origin = p.sequences.origin(sequence);
  const int64_t slot = origin.window_slot;
  if (slot < 0) {
    for (int64_t t = begin; t < end; ++t)
      std::fill_n(p.out.at<T>(t) + first_channel, channels, T{});
    return;
  }

  const int past = p.taps - 1;
  const bool resumes = p.sequences.resumes(sequence);
  float weights[kMaxTaps][kChannels];
  float bias[kChannels];
  T history[kMaxTaps][kChannels];
  for (int64_t c = 0, channel = first_channel; c < channels; ++c, ++channel) {
    bias[c] = p.bias ? p.bias.load(channel) : 0;
    for (int tap = 0; tap < p.taps; ++tap) weights[tap][c] = p.weight.load(channel, tap);
    for (int tap = 0; tap < past; ++tap) {
      history[tap][c] = resumes ? *p.state.at<T>(slot, channel, origin.window_column + tap) : T{};
    }
  }
  const auto input = [&](int64_t t) -> const T* {
    return t < begin ? history[t - begin + past] : p.x.at<T>(t) + first_channel;
  };

  for (int64_t t = begin; t < end; ++t) {
    const T* window[kMaxTaps];
    for (int tap = 0; tap < p.taps; ++tap) window[tap] = input(t - past + tap);
    T* out = p.out.at<T>(t) + first_channel;
    for_each_vector(channels, [&](int64_t c, auto count) {
      Floats y = load(bias + c, count);
      for (int tap = 0; tap <= past; ++tap) {
        y += load(weights[tap] + c, count) * load(window[tap] + c, count);
      }
      store(out + c, p.silu ? silu(y) : y, count);
    });
  }

  const auto keep = [&](int64_t to_slot, int64_t first, int64_t last) {
    for (int64_t t = first; to_slot >= 0 && t < last; ++t) {
      const T* row = input(t);
      for (int64_t c = 0; c < channels; ++c)
        *p.state.at<T>(to_slot, first_channel + c, t - first) = row[c];
    }
  };
  const Checkpoint checkpoint = p.sequences.checkpoint(sequence);
  keep(checkpoint.slot, checkpoint.end - past, checkpoint.end);
  keep(slot, (p.sequences.has_drafts(sequence) ? begin + 1 : end) - past, end);
}

void run(Call& call, const ConvProblem& p) {
  const int64_t runs = ceil_div(p.channels, kChannels);
  const Workers workers(call, p.sequences.count * runs, 2 * p.tokens * p.channels * p.taps);
  workers.run([&](int64_t task, int64_t /*worker*/) {
    with_float_type(p.dtype, [&](auto type) {
      convolve<decltype(type)>(p, task / runs, task % runs * kChannels);
    });
  });
}

HOTOPS_PROVIDE(conv_kernel, CpuIsa::HOTOPS_ISA, run);

}  // namespace
}  // namespace hotops::HOTOPS_ISA
