// A decode step of a delta-net layer: convolution, gates, state update and gated norm.
//
// A block takes one key head of one sequence, with all its value heads or, in a cluster, with one.
// A sequence has one token, or a few with drafts, which the block takes a tile at a time.
#include "ops/delta_net/state_rows.h"
#include "ops/delta_net/window.h"
#include "ops/norm/normalise.h"

// clang 16 lacks this attribute, which only spares a copy of the parameters.
#if defined(__clang__) && defined(__CUDA__)
#undef __grid_constant__
#define __grid_constant__
#endif

namespace hotops::gpu {
namespace {

// From the other end of the block than the convolution.
template <class T>
HOTOPS_DEVICE void stage_gates(const DeltaStepProblem& p, const StepGrid& grid, int first_head,
                               int64_t first_token, int tokens) {
  const int count = grid.heads * tokens * grid.value_size.value();
#pragma unroll 1
  for (int i = thread_count() - 1 - thread_index(); i < count; i += thread_count()) {
    const auto [pass, row] = grid.value_size.split(i);
    const int t = tokens == 1 ? 0 : grid.heads == 1 ? pass : pass / grid.heads;
    const int head = pass - t * grid.heads;
    const float z = to_float(p.z.at<T>(first_token + t, first_head + head)[row]);
    const float weight = p.norm.weight.load(row);
    const float beta = p.gates.rate(first_token + t, first_head + head);
    const float decay = expf(p.gates.log_decay(first_token + t, first_head + head));
    const StagedToken staged(grid, t);
    staged.factor[head * grid.value_size.value() + row] = (weight + p.norm.offset) * silu(z);
    if (row > 0) continue;
    staged.beta[head] = beta;
    staged.decay[head] = decay;
  }
}

// A group takes one head of one token.
template <class T>
HOTOPS_DEVICE void write_gated_norm(const DeltaStepProblem& p, const StepGrid& grid, int first_head,
                                    int64_t first_token, int tokens) {
#pragma unroll 1
  for (int pass = group_index(); pass < grid.heads * tokens; pass += group_count()) {
    const int t = tokens == 1 ? 0 : grid.heads == 1 ? pass : pass / grid.heads;
    const int head = pass - t * grid.heads;
    const float* o = StagedToken(grid, t).o + head * p.value_size;
    const float* factor = StagedToken(grid, t).factor + head * p.value_size;
    float squares = 0;
    for (int i = lane_index(); i < p.value_size; i += kGroupLanes) squares += o[i] * o[i];
    const float scale = inverse_rms(lane_sum(squares), p.value_size, p.norm.eps);
    T* out = p.out.at<T>(first_token + t, first_head + head);
    for (int i = lane_index(); i < p.value_size; i += kGroupLanes)
      out[i] = from_float<T>(o[i] * scale * factor[i]);
  }
}

template <class T, class Rows, int Tile, bool Drafts>
__global__ void __launch_bounds__(DeltaStepPolicy::most_threads(Drafts, Rows::kRows > 1))
    delta_step(const __grid_constant__ DeltaStepProblem p, const __grid_constant__ StepGrid grid) {
  const Divisor::Parts in_cluster = grid.cluster.split(blockIdx.x);
  const Divisor::Parts by_key = grid.key_heads.split(in_cluster.quotient);
  const int sequence = by_key.quotient;
  const int rank = in_cluster.remainder;
  const int first_head = (by_key.remainder * grid.cluster.value() + rank) * grid.heads;
  const int rows = grid.heads * grid.value_size.value();
  for (int i = p.key_size + thread_index(); i < kMaxDeltaHeadSize; i += thread_count()) {
#pragma unroll
    for (int t = 0; t < Tile; ++t) StagedToken(grid, t).q[i] = StagedToken(grid, t).k[i] = 0;
  }

  // The block's channels are numbered through q, k and its rows.
  const int channels = 2 * p.key_size + rows;
  const auto part_of = [&](int i) { return i < p.key_size ? 0 : i < 2 * p.key_size ? 1 : 2; };
  const auto channel_of = [&](int i) {
    const int first = part_of(i) < 2 ? by_key.remainder * p.key_size : first_head * p.value_size;
    return i + part_of(i) * (p.key_heads - 1) * p.key_size + first;
  };
  const auto find_origin = [&] {
    if (Drafts) return p.sequences.origin(sequence);
    const int64_t slot = p.sequences.slot(sequence);
    return Origin{slot, slot};
  };
  Rows state(p, grid, first_head);
  if (const int back = thread_count() - 1 - thread_index(); back < p.value_size) {
    prefetch_line(p.norm.weight.at<char>() + back * size_of(p.norm.weight.dtype));
    const View<1>& gate = back % 2 == 0 ? p.gates.a_log : p.gates.dt_bias;
    prefetch_line(gate.at<char>() + first_head * gate.stride[0] * size_of(gate.dtype));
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
        const auto [head, column] = grid.value_size.split(row);
        p.out.at<T>(first_token + t, first_head + head)[column] = T{};
      }
    }
    return;
  }

#pragma unroll 1
  for (int done = 0; done < length; done += Tile) {
    const int tokens = Tile == 1 ? 1 : static_cast<int>(lesser(length - done, Tile));
    // Where many blocks hide each other's waits, the convolution needs the registers more.
    constexpr bool kLoadsEarly = Rows::kRows > 1;
    if (kLoadsEarly) state.load(origin.slot, 0, resumes);
    state.prefetch_round(origin.slot, kLoadsEarly ? Rows::round_rows() : 0);

    // Later this load would queue behind the stores of states.
    const int own_token = done + lesser(lane_index(), tokens - 1);
    const auto own_slot =
        static_cast<int>(Drafts ? p.sequences.draft_slots.integer(sequence, own_token) : 0);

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
    stage_gates<T>(p, grid, first_head, first_token + done, tokens);
    block_barrier();
    if (grid.cluster.value() > 1) cluster_arrive_relaxed();
    const auto move_window_on = [&] {
      if (grid.cluster.value() > 1) cluster_wait();
      store_window();
    };
    if (!kLoadsEarly) {
      state.load(origin.slot, 0, resumes);
      state.prefetch_round(origin.slot, Rows::round_rows());
      move_window_on();
    }

    // Each run of a row's lanes prepares one of the tile's tokens, for all rounds.
    constexpr int kLanes = Rows::kLanes;
    constexpr bool kPrepares = !kLoadsEarly || (Tile > 1 && Tile * kLanes <= kGroupLanes);
    const KeyScalars prepared =
        kPrepares ? state.scalars_of({grid, lesser(lane_index() / kLanes, tokens - 1)})
                  : KeyScalars{};
    const auto scalars_of = [&](int t) -> KeyScalars {
      if (!kPrepares) return state.scalars_of({grid, t});
      if (Tile == 1) return prepared;
      return {shuffle(prepared.query_scale, t * kLanes), shuffle(prepared.key_scale, t * kLanes),
              shuffle(prepared.overlap, t * kLanes)};
    };
    const auto slot_after = [&](int t) { return Drafts ? shuffle(own_slot, t) : origin.slot; };
#pragma unroll 1
    for (int first = 0; state.is_busy(first); first += Rows::round_rows()) {
      if (first > 0) {
        state.load(origin.slot, first, resumes);
        state.prefetch_round(origin.slot, first + Rows::round_rows());
      }
#pragma unroll 1
      for (int t = 0; t < tokens; ++t) {
        const int64_t slot = slot_after(t);
        state.template update<T>(first, {grid, t}, scalars_of(t));
        state.store(slot, first);
      }
    }
    block_barrier();
    write_gated_norm<T>(p, grid, first_head, first_token + done, tokens);
    if (kLoadsEarly) move_window_on();
    if (done + Tile >= length) return;
    origin = {slot_after(Tile - 1), origin.window_slot, done + Tile - 1};
    block_barrier();
  }
}

template <class T, class Columns>
auto* kernel_for(const DeltaStepProblem& problem, const DeltaStepPolicy& policy) {
  using OneRow = StateRows<Columns, 1>;
  using TwoRows = StateRows<Columns, 2>;
  if (problem.sequences.accepted) {
    return policy.tile == 1 ? delta_step<T, TwoRows, 1, true>
                            : delta_step<T, TwoRows, DeltaStepPolicy::kDraftTile, true>;
  }
  // With two rows a lane, a block of a cluster holds its whole head before the kernel before ends.
  // Many sequences would crowd L2 so: batch 64 took 104 us on an H200.
  if constexpr (Columns::kLanes == 8) {
    if (policy.cluster > 1) return delta_step<T, TwoRows, 1, false>;
  }
  return delta_step<T, OneRow, 1, false>;
}

void run(Call& call, const DeltaStepProblem& problem, const DeltaStepPolicy& policy) {
  const int64_t blocks = problem.sequence_count * problem.key_heads * policy.cluster;
  const Hardware& hardware = call.hardware();
  const unsigned early_blocks =
      policy.early_rows > 0 ? hardware.sms * resident_blocks(policy, hardware) : 0;
  const StepGrid grid{Divisor(policy.cluster),
                      Divisor(problem.key_heads),
                      Divisor(problem.value_size),
                      problem.heads_per_key() / policy.cluster,
                      policy.shared_bytes / policy.tile / 4,
                      early_blocks,
                      policy.early_rows,
                      policy.hint_floats};
  with_float_type(problem.dtype, [&](auto element) {
    with_key_columns(policy.pack, problem.key_size, [&](auto* columns) {
      using Columns = std::remove_pointer_t<decltype(columns)>;
      launch_clusters(call, kernel_for<decltype(element), Columns>(problem, policy), blocks,
                      policy.cluster, policy, problem, grid);
    });
  });
}

HOTOPS_PROVIDE(delta_step_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
