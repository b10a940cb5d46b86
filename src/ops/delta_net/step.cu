// A decode step of a delta-net layer: convolution, gates, state update and gated norm.
//
// A block takes one key head of one sequence, with all its value heads or, in a cluster, with all
// or part of one. A sequence has one token, or a few with drafts, which the block takes a tile at a
// time.
#include "ops/delta_net/state_rows.h"
#include "ops/norm/normalise.h"

namespace hotops::gpu {
namespace {

constexpr int kPast = DeltaStepPolicy::kMaxTaps - 1;

// A channel's latest inputs and those of a tile's tokens, oldest first, until they may be written.
template <class T, int Tile>
class Window {
 public:
  HOTOPS_DEVICE void recall(const DeltaStepProblem& p, const Origin& origin, bool resumes,
                            int channel) {
    bias_ = p.conv.bias ? *p.conv.bias.at<T>(channel) : T{};
#pragma unroll
    for (int i = 0; i <= kPast; ++i) {
      const int tap = i - unused_taps(p);
      weights_[i] = tap >= 0 ? *p.conv.weight.at<T>(channel, tap) : T{};
      if (i == kPast) break;
      const T* past = p.conv.state.at<T>(origin.window_slot, channel, origin.window_column + tap);
      inputs_[i] = tap >= 0 && resumes ? *past : T{};
    }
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
  HOTOPS_DEVICE static int unused_taps(const DeltaStepProblem& p) { return kPast + 1 - p.taps; }

  T bias_;
  T weights_[kPast + 1];
  T inputs_[kPast + Tile];
};

// From the other end of the block than the convolution.
template <class T>
HOTOPS_DEVICE void stage_gates(const DeltaStepProblem& p, const StepGrid& grid, FirstRow first,
                               int64_t first_token, int tokens) {
  const int count = grid.heads * tokens * grid.head_rows.value();
#pragma unroll 1
  for (int i = thread_count() - 1 - thread_index(); i < count; i += thread_count()) {
    const auto [pass, row] = grid.head_rows.split(i);
    const int t = tokens == 1 ? 0 : grid.heads == 1 ? pass : pass / grid.heads;
    const int head = pass - t * grid.heads;
    const float z = to_float(p.z.at<T>(first_token + t, first.head + head)[first.column + row]);
    const float weight = p.norm.weight.load(first.column + row);
    const float beta = p.gates.rate(first_token + t, first.head + head);
    const float decay = expf(p.gates.log_decay(first_token + t, first.head + head));
    const StagedToken staged(grid, t);
    staged.factor[head * grid.head_rows.value() + row] = (weight + p.norm.offset) * silu(z);
    if (row > 0) continue;
    staged.beta[head] = beta;
    staged.decay[head] = decay;
  }
}

// Calls body(token, head, o) in a group for each, where o holds the block's rows of that head.
template <class Body>
HOTOPS_DEVICE void for_each_head(const StepGrid& grid, int tokens, Body body) {
#pragma unroll 1
  for (int pass = group_index(); pass < grid.heads * tokens; pass += group_count()) {
    const int t = tokens == 1 ? 0 : grid.heads == 1 ? pass : pass / grid.heads;
    const int head = pass - t * grid.heads;
    body(t, head, StagedToken(grid, t).o + head * grid.head_rows.value());
  }
}

HOTOPS_DEVICE float sum_of_squares(const StepGrid& grid, const float* o) {
  float squares = 0;
  for (int i = lane_index(); i < grid.head_rows.value(); i += kGroupLanes) squares += o[i] * o[i];
  return lane_sum(squares);
}

// The blocks that share a head have each shared their sum by now.
template <class T>
HOTOPS_DEVICE void write_gated_norm(const DeltaStepProblem& p, const StepGrid& grid, FirstRow first,
                                    int rank, int64_t first_token, int tokens) {
  for_each_head(grid, tokens, [&](int t, int head, const float* o) {
    const StagedToken staged(grid, t);
    const int parts = 1 << grid.part_shift;
    const int other = (rank & -parts) + (lane_index() & (parts - 1));
    const float squares =
        parts == 1 ? sum_of_squares(grid, o)
                   : lane_sum(bit_cast<float>(load_from_block(staged.squares, other).x), parts);
    const float scale = inverse_rms(squares, p.value_size, p.norm.eps);
    const float* factor = staged.factor + head * grid.head_rows.value();
    T* out = p.out.at<T>(first_token + t, first.head + head) + first.column;
    for (int i = lane_index(); i < grid.head_rows.value(); i += kGroupLanes)
      out[i] = from_float<T>(o[i] * scale * factor[i]);
  });
}

template <class T, class Rows, int Tile, bool Drafts>
__global__ void __launch_bounds__(Drafts ? DeltaStepPolicy::kMaxDraftThreads
                                         : DeltaStepPolicy::kMaxThreads)
    delta_step(const __grid_constant__ DeltaStepProblem p, const __grid_constant__ StepGrid grid) {
  const Divisor::Parts in_cluster = grid.cluster.split(blockIdx.x);
  const Divisor::Parts by_key = grid.key_heads.split(in_cluster.quotient);
  const int sequence = by_key.quotient;
  const int rank = in_cluster.remainder;
  const FirstRow first_row{
      by_key.remainder * (grid.heads * grid.cluster.value() >> grid.part_shift) +
          (rank >> grid.part_shift) * grid.heads,
      (rank & ((1 << grid.part_shift) - 1)) * grid.head_rows.value()};
  const int rows = grid.heads * grid.head_rows.value();
  for (int i = p.key_size + thread_index(); i < kMaxDeltaHeadSize; i += thread_count()) {
#pragma unroll
    for (int t = 0; t < Tile; ++t) StagedToken(grid, t).q[i] = StagedToken(grid, t).k[i] = 0;
  }

  // The block's channels are numbered through q, k and its rows.
  const int channels = 2 * p.key_size + rows;
  const auto part_of = [&](int i) { return i < p.key_size ? 0 : i < 2 * p.key_size ? 1 : 2; };
  const auto channel_of = [&](int i) {
    const int first = part_of(i) < 2 ? by_key.remainder * p.key_size
                                     : first_row.head * p.value_size + first_row.column;
    return i + part_of(i) * (p.key_heads - 1) * p.key_size + first;
  };
  const auto find_origin = [&] {
    if (Drafts) return p.sequences.origin(sequence);
    const int64_t slot = p.sequences.slot(sequence);
    return Origin{slot, slot};
  };
  Rows state(p, grid, first_row);
  if (const int back = thread_count() - 1 - thread_index(); back < p.value_size) {
    prefetch_line(p.norm.weight.at<char>() + back * size_of(p.norm.weight.dtype));
    const View<1>& gate = back % 2 == 0 ? p.gates.a_log : p.gates.dt_bias;
    prefetch_line(gate.at<char>() + first_row.head * gate.stride[0] * size_of(gate.dtype));
  }
  if (!p.settled) {
    // The kernel before may yet change the slot, so this read only steers prefetches.
    const bool prefetches = !Drafts && blockIdx.x < grid.early_blocks;
    if (const int64_t likely = prefetches ? p.sequences.slot(sequence) : -1;
        likely >= 0 && thread_index() < lesser(grid.early_rows, rows)) {
      state.prefetch_row(likely, thread_index());
    }
    await_previous_kernel();
  }

  Origin origin = find_origin();
  const bool resumes = p.sequences.resumes(sequence);
  const int64_t first_token = Drafts ? p.sequences.start(sequence) : sequence;
  const int64_t length = Drafts ? p.sequences.start(sequence + 1) - first_token : 1;
  if (origin.slot < 0 || (Drafts && !p.sequences.has_drafts(sequence))) {
    await_previous_kernel();
    // In a ragged batch, the other kernels have seen to these.
    for (int64_t t = 0; t < length && !p.sequences.cu_seqlens; ++t) {
      for (int row = thread_index(); row < rows; row += thread_count()) {
        const auto [head, column] = grid.head_rows.split(row);
        p.out.at<T>(first_token + t, first_row.head + head)[first_row.column + column] = T{};
      }
    }
    return;
  }

#pragma unroll 1
  for (int done = 0; done < length; done += Tile) {
    const int tokens = Tile == 1 ? 1 : static_cast<int>(lesser(length - done, Tile));
    state.load(origin.slot, 0, resumes);
    state.prefetch_round(origin.slot, Rows::round_rows());

    // The window of q and k moves on only when every block of the cluster has read it.
    Window<T, Tile> window;
    int last = -1;
    const auto store_window = [&] {
      if (last >= 0 && (part_of(last) == 2 || rank == 0))
        window.store(p, origin.window_slot, done, tokens, channel_of(last));
    };
#pragma unroll 1
    for (int i = thread_index(); i < channels; i += thread_count()) {
      store_window();
      window.recall(p, origin, resumes, channel_of(i));
      await_previous_kernel();
      window.advance(p, first_token + done, tokens, channel_of(i), [&](int t, float value) {
        StagedToken(grid, t).q[i + part_of(i) * (kMaxDeltaHeadSize - p.key_size)] = value;
      });
      last = i;
    }
    await_previous_kernel();
    stage_gates<T>(p, grid, first_row, first_token + done, tokens);
    block_barrier();

    const auto slot_after = [&](int t) {
      return Drafts ? p.sequences.draft_slots.integer(sequence, done + t) : origin.slot;
    };
#pragma unroll 1
    for (int first = 0; state.is_busy(first); first += Rows::round_rows()) {
      if (first > 0) {
        state.load(origin.slot, first, resumes);
        state.prefetch_round(origin.slot, first + Rows::round_rows());
      }
#pragma unroll 1
      for (int t = 0; t < tokens; ++t) {
        const int64_t slot = slot_after(t);
        state.template update<T>(first, StagedToken(grid, t));
        state.store(slot, first);
      }
    }
    block_barrier();
    if (grid.part_shift > 0) {
      for_each_head(grid, tokens, [&](int t, int /*head*/, const float* o) {
        const float squares = sum_of_squares(grid, o);
        if (lane_index() == 0) *StagedToken(grid, t).squares = squares;
      });
    }
    if (grid.cluster.value() > 1) {
      cluster_arrive_sharing();
      cluster_wait();
    }
    write_gated_norm<T>(p, grid, first_row, rank, first_token + done, tokens);
    // Until here the other blocks may still read this one's sums.
    if (grid.part_shift > 0) cluster_arrive_relaxed();
    store_window();
    if (grid.part_shift > 0) cluster_wait();
    if (done + Tile >= length) return;
    origin = {slot_after(Tile - 1), origin.window_slot, done + Tile - 1};
    block_barrier();
  }
}

template <class T, class Rows>
auto* kernel_for(const DeltaStepProblem& problem, const DeltaStepPolicy& policy) {
  if (!problem.sequences.accepted) return delta_step<T, Rows, 1, false>;
  return policy.tile == 1 ? delta_step<T, Rows, 1, true>
                          : delta_step<T, Rows, DeltaStepPolicy::kDraftTile, true>;
}

void run(Call& call, const DeltaStepProblem& problem, const DeltaStepPolicy& policy) {
  const int64_t blocks = problem.sequence_count * problem.key_heads * policy.cluster;
  const Hardware& hardware = call.hardware();
  const unsigned early_blocks =
      policy.early_rows > 0 ? hardware.sms * resident_blocks(policy, hardware) : 0;
  const int parts = greater(policy.cluster / problem.heads_per_key(), 1);
  const StepGrid grid{Divisor(policy.cluster),
                      Divisor(problem.key_heads),
                      Divisor(problem.value_size / parts),
                      problem.heads_per_key() * parts / policy.cluster,
                      __builtin_ctz(parts),
                      policy.shared_bytes / policy.tile / 4,
                      early_blocks,
                      policy.early_rows,
                      policy.hint_floats};
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    auto* kernel = kernel_for<T, StateRows<Pack<float, 1>, 16>>(problem, policy);
    if (policy.pack > 1) {
      kernel = problem.key_size <= 128 ? kernel_for<T, StateRows<Pack<float>, 8>>(problem, policy)
                                       : kernel_for<T, StateRows<Pack<float>, 16>>(problem, policy);
    }
    launch_clusters(call, kernel, blocks, policy.cluster, policy, problem, grid);
  });
}

HOTOPS_PROVIDE(delta_step_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
