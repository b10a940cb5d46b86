// The decode step of a few sequences on Hopper, for heads of 128 x 128.
//
// Such a step is one chain of latencies, so a cluster spreads each key head over several SMs, and
// each warp of a block has one short job. A block loads its rows of the state before the previous
// kernel ends. It sends their outputs to both blocks of their head, which need them for the norm.
#include "gpu/divisor.h"
#include "gpu/hopper.h"
#include "ops/delta_net/recurrence.h"
#include "ops/delta_net/window.h"
#include "ops/norm/normalise.h"

namespace hotops::gpu {
namespace {

using Layout = SplitHeadLayout;
using Columns = KeyColumns<Pack<float>, 8>;
constexpr int kSize = Layout::kHeadSize;
constexpr int kLaneRows = Layout::kLaneRows;
constexpr int kRows = Layout::kRows;
constexpr int kParts = Layout::kParts;

struct Shared {
  struct Token {
    float qk[2 * kSize];
    float v[kRows];  // of the block's rows
    float o[kSize];  // of the whole head
    float decay, rate;
    float padding[2];
  };
  Token tokens[DeltaStepPolicy::kDraftTile];
  Barrier outputs;
};
static_assert(sizeof(Shared) <= Layout::kSharedBytes);

// A sequence's tokens and states. The whole warp constructs it.
template <int Tile>
struct Step {
  Origin origin;
  int64_t first_token;
  int tokens = 1;
  bool resumes = true;
  int own_slot;  // for the state after this lane's token

  HOTOPS_DEVICE Step(const Sequences& sequences, int s) : first_token(s) {
    if constexpr (Tile == 1) {
      own_slot = static_cast<int>(sequences.slot(s));
      origin = {own_slot, own_slot};
      resumes = sequences.resumes(s);
    } else {  // Sequences::origin(), with a lane for each column.
      const int column = lesser(lane_index(), sequences.draft_columns - 1);
      const int64_t slot = sequences.draft_slots.integer(s, column);
      const int64_t last = sequences.accepted.integer(s) - 1;
      first_token = sequences.start(s);
      const int64_t length = sequences.start(s + 1) - first_token;
      tokens = static_cast<int>(lesser(length, Tile));
      own_slot = static_cast<int>(slot);
      const bool lacks_state = (column == last || column < length) && !sequences.holds_state(slot);
      if (!warp_any(lacks_state) && last >= 0 && last < sequences.draft_columns && length > 0 &&
          length <= sequences.draft_columns) {
        origin = {slot_after(static_cast<int>(last)), slot_after(0), static_cast<int>(last)};
      }
    }
  }

  HOTOPS_DEVICE int slot_after(int token) const {
    return Tile == 1 ? own_slot : shuffle(own_slot, token);
  }
};

// The rows of a value head that are a block's.
struct Part {
  int rank;
  int key_head, head;

  HOTOPS_DEVICE int first_row() const { return rank % kParts * kRows; }
};

// All warps meet once their values are staged. The window of q and k may move on, and outputs may
// be sent, only after the cluster_wait() that follows.
HOTOPS_DEVICE void end_staging() {
  block_barrier();
  cluster_arrive_relaxed();
}

// Each thread convolves a channel of q or k, and takes its share of the rows through the tokens.
template <class T, int Tile>
HOTOPS_DEVICE void update_state(const DeltaStepProblem& p, const Step<Tile>& step, Part part,
                                Shared& shared) {
  const int channel =
      (thread_index() / kSize * p.key_heads + part.key_head) * kSize + thread_index() % kSize;
  const int own_row = thread_index() / Columns::kLanes * kLaneRows;
  float* const rows =
      p.state.at<float>(0, part.head, part.first_row() + own_row) + Columns::column(0);
  const auto for_each_pack = [&](int slot, auto body) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      float* const row = rows + slot * p.state.stride[0] + r * p.state.stride[2];
#pragma unroll
      for (int i = 0; i < Columns::kPacks; ++i) body(r, i, row + i * Columns::kLanes * 4);
    }
  };
  Window<T, Tile> window;
  window.recall(p, step.origin, step.resumes, channel);
  Columns state[kLaneRows];
  for_each_pack(step.origin.slot, [&](int r, int i, const float* at) {
    state[r].packs[i] = (step.resumes ? Pack<float>::load(at) : Pack<float>{}).values();
  });
  await_previous_kernel();
  window.advance(p, step.first_token, step.tokens, channel,
                 [&](int t, float value) { shared.tokens[t].qk[thread_index()] = value; });
  end_staging();

  // Each run of a row's lanes prepares one of the tokens.
  const float* prepares = shared.tokens[lane_index() / Columns::kLanes % Tile].qk;
  const KeyScalars prepared =
      key_scalars<Columns>([&](int i) { return Columns::pack_of(prepares, i); },
                           [&](int i) { return Columns::pack_of(prepares + kSize, i); }, p.scale);
#pragma unroll 1
  for (int t = 0; t < step.tokens; ++t) {
    const auto of_token = [&](float x) { return Tile == 1 ? x : shuffle(x, t * Columns::kLanes); };
    Shared::Token& token = shared.tokens[t];
    RowInput inputs[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) inputs[r] = {token.decay, token.rate, token.v[own_row + r]};
    const RowSteps<kLaneRows> steps(
        state, token.qk, token.qk + kSize,
        {of_token(prepared.query_scale), of_token(prepared.key_scale), of_token(prepared.overlap)},
        inputs);
    if (t == 0) cluster_wait();
    const int receiver = lane_index() % Columns::kLanes;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      if (receiver < kParts) {
        send_to_block(token.o + part.first_row() + own_row + r, rounded<T>(steps.outputs[r]),
                      shared.outputs, part.rank / kParts * kParts + receiver);
      }
    }
    steps.apply_to(state, token.qk + kSize);
    for_each_pack(step.slot_after(t), [&](int r, int i, float* at) {
      Pack<float>::round(state[r].packs[i]).store(at);
    });
  }
  if (part.rank == 0) window.store(p, step.origin.window_slot, 0, step.tokens, channel);
}

// Each thread convolves a row's channel of v, and in the end writes that row's gated norm.
template <class T, int Tile>
HOTOPS_DEVICE void serve_row(const DeltaStepProblem& p, const Step<Tile>& step, Part part,
                             int own_row, Shared& shared) {
  const int row = part.first_row() + own_row;
  const int channel = (2 * p.key_heads + part.head) * kSize + row;
  Window<T, Tile> window;
  window.recall(p, step.origin, step.resumes, channel);
  const float weight = p.norm.weight.load(row) + p.norm.offset;
  const T* gate = p.z.at<T>(step.first_token, part.head) + row;
  T* out = p.out.at<T>(step.first_token, part.head) + row;
  await_previous_kernel();
  T gates[Tile];
#pragma unroll
  for (int t = 0; t < Tile; ++t) gates[t] = gate[lesser(t, step.tokens - 1) * p.z.stride[0]];
  window.advance(p, step.first_token, step.tokens, channel,
                 [&](int t, float value) { shared.tokens[t].v[own_row] = value; });
  end_staging();

  float factors[Tile];
#pragma unroll
  for (int t = 0; t < Tile; ++t) factors[t] = weight * silu(to_float(gates[t]));
  window.store(p, step.origin.window_slot, 0, step.tokens, channel);
  cluster_wait();
  shared.outputs.wait(0);
#pragma unroll
  for (int t = 0; t < Tile; ++t) {
    const float* o = shared.tokens[lesser(t, step.tokens - 1)].o;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kSize; i += kGroupLanes)
      squares += o[i + lane_index()] * o[i + lane_index()];
    const float scale = inverse_rms(lane_sum(squares), p.value_size, p.norm.eps);
    if (t < step.tokens) out[t * p.out.stride[0]] = from_float<T>(o[row] * scale * factors[t]);
  }
}

// A lane for each token.
template <int Tile>
HOTOPS_DEVICE void stage_gates(const DeltaStepProblem& p, const Step<Tile>& step, int head,
                               Shared& shared) {
  const int t = lesser(lane_index(), step.tokens - 1);
  const Gates::OfHead gates = p.gates.of_head(head);
  if (lane_index() == 0) shared.outputs.arrive_expecting(step.tokens * kSize * sizeof(float));
  await_previous_kernel();
  const float a = p.gates.g.load(step.first_token + t, head);
  const float b = p.gates.beta.load(step.first_token + t, head);
  if (lane_index() == t) {
    shared.tokens[t].decay = expf(gates.log_decay(a));
    shared.tokens[t].rate = sigmoid(b);
  }
  end_staging();
  cluster_wait();
}

template <class T, int Tile>
__global__ void __maxnreg__(Layout::kRegisters)
    split_heads(const __grid_constant__ DeltaStepProblem p, Divisor cluster, Divisor key_heads,
                bool starts_next_early) {
  if (starts_next_early) let_next_kernel_start();
  Shared& shared = *shared_memory<Shared>();
  const auto [of_key, rank] = cluster.split(blockIdx.x);
  const auto [sequence, key_head] = key_heads.split(of_key);
  const Part part{rank, key_head, (key_head * cluster.value() + rank) / kParts};
  const int own_row = thread_index() - Layout::kStateThreads;
  if (own_row == kRows) {
    shared.outputs.init(1);
    publish_barriers();
  }
  __syncwarp();  // The whole warp may carry out the init.
  if (!p.settled) await_previous_kernel();
  const Step<Tile> step(p.sequences, sequence);
  if (step.origin.slot < 0) {
    await_previous_kernel();
    // In a ragged batch, the other kernels have seen to these.
    for (int t = 0; t < step.tokens && !p.sequences.cu_seqlens && thread_index() < kRows; ++t)
      p.out.at<T>(step.first_token + t, part.head)[part.first_row() + thread_index()] = T{};
  } else if (own_row < 0) {
    update_state<T>(p, step, part, shared);
  } else if (own_row < kRows) {
    serve_row<T>(p, step, part, own_row, shared);
  } else if (own_row < kRows + kGroupLanes) {
    stage_gates(p, step, part.head, shared);
  } else {  // racecheck would wait for ever for a spare warp that had left.
    end_staging();
    cluster_wait();
  }
}

void run(Call& call, const DeltaStepProblem& p, const DeltaStepPolicy& policy) {
  with_half_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    auto* kernel =
        p.sequences.accepted ? split_heads<T, DeltaStepPolicy::kDraftTile> : split_heads<T, 1>;
    launch_clusters(call, kernel, p.sequence_count * p.key_heads * policy.cluster, policy.cluster,
                    policy, p, Divisor(policy.cluster), Divisor(p.key_heads),
                    call.lets_next_start_early());
  });
}

HOTOPS_PROVIDE(delta_step_kernel, GpuTier::sm90, run);

}  // namespace
}  // namespace hotops::gpu
