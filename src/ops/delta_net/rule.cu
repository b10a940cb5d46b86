// The rule token by token. The rows of a state never meet, so a block takes some rows of one head
// and keeps them in registers, a few lanes to a row. Tokens arrive through shared memory.
#include "ops/delta_net/recurrence.h"

namespace hotops::gpu {
namespace {

constexpr int kTeam = TokenRule::kThreads;
constexpr int kRows = TokenRule::kHeldRows;

struct alignas(16) TokenScalars {
  KeyScalars keys;
  float decay, rate;
};
static_assert(sizeof(TokenScalars) == TokenRule::kScalars * sizeof(float));

// Its first lane's value. Unless the compiler can see that a group stays together, it keeps a
// second copy of each run of shuffles, and waits for them one at a time.
HOTOPS_DEVICE int uniform(int value) { return shuffle(value, 0); }

// In shared memory, padded with zeros.
template <class Columns>
struct StagedInputs {
  static constexpr TokenRule kShape{Columns::kLanes};

  float query[kShape.width()], key[kShape.width()];
  float values[kShape.rows()];
  TokenScalars scalars;
};

// The block's last `threads` call it. The lanes of a row take a token at a time.
template <class T, class Columns>
HOTOPS_DEVICE void stage(StagedInputs<Columns>* staged, const DeltaRuleProblem& p, int64_t first,
                         int tokens, int head, int first_row, int threads) {
  using P = typename Columns::Packed;
  constexpr int kLanes = Columns::kLanes;
  constexpr int kLaneValues = TokenRule{kLanes}.rows() / kLanes;
  const int key_head = head / p.heads_per_key();
  const int own_value = thread_index() % kLanes * kLaneValues;
  for (int base = uniform((thread_index() - (thread_count() - threads)) / kLanes); base < tokens;
       base += threads / kLanes) {
    const int own = base + lane_index() / kLanes;
    const int64_t token = first + lesser(own, tokens - 1);
    // Every load is on its way before any is used.
    T stored[2][kHeldColumns] = {}, values[kLaneValues] = {};
#pragma unroll
    for (int i = 0; i < kHeldColumns; ++i) {
      const int column = Columns::column(i / P::kLength) + i % P::kLength;
      if (column >= p.key_size) continue;
      stored[0][i] = p.q.at<T>(token, key_head)[column];
      stored[1][i] = p.k.at<T>(token, key_head)[column];
    }
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      const int row = first_row + own_value + i;
      if (row < p.value_size) values[i] = p.v.at<T>(token, head)[row];
    }
    const float beta = p.gates.beta.load(token, head);
    const float decay = expf(p.gates.log_decay(token, head));
    Columns q, k;
#pragma unroll
    for (int i = 0; i < kHeldColumns; ++i) {
      q.packs[i / P::kLength][i % P::kLength] = to_float(stored[0][i]);
      k.packs[i / P::kLength][i % P::kLength] = to_float(stored[1][i]);
    }
    const KeyScalars scalars = key_scalars<Columns>(
        [&](int i) { return q.packs[i]; }, [&](int i) { return k.packs[i]; }, p.scale, p.l2norm);
    if (own >= tokens) continue;

    if (own_value == 0) staged[own].scalars = {scalars, decay, p.gates.rate_from(beta)};
#pragma unroll
    for (int i = 0; i < Columns::kPacks; ++i) {
      P::round(q.packs[i]).store(staged[own].query + Columns::column(i));
      P::round(k.packs[i]).store(staged[own].key + Columns::column(i));
    }
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) staged[own].values[own_value + i] = to_float(values[i]);
  }
}

// Copies a lane's columns of a row between the state and its registers.
template <bool Stores, class Columns>
HOTOPS_DEVICE void move_row(const DeltaRuleProblem& p, float* row, Columns& held) {
  using P = typename Columns::Packed;
#pragma unroll
  for (int i = 0; i < Columns::kPacks; ++i) {
    const int column = Columns::column(i);
    if (p.aligned_state && column < p.key_size) {
      if (Stores) P::round(held.packs[i]).store(row + column);
      if (!Stores) held.packs[i] = P::load(row + column).values();
      continue;
    }
#pragma unroll
    for (int j = 0; j < P::kLength; ++j) {
      if (column + j >= p.key_size) continue;
      float& stored = row[(column + j) * p.state.stride[3]];
      if (Stores) stored = held.packs[i][j];
      if (!Stores) held.packs[i][j] = stored;
    }
  }
}

// With several teams of threads, the others stage each chunk while the first applies the one
// before.
template <class T, class Columns>
__global__ void __launch_bounds__(TokenRule::kResidentBlocks* kTeam, 1)
    apply_tokens(DeltaRuleProblem p, int chunk) {
  constexpr int kBlockRows = TokenRule{Columns::kLanes}.rows();
  const unsigned slabs = ceil_div(p.value_size, kBlockRows);
  const int first_row = static_cast<int>(blockIdx.x % slabs) * kBlockRows;
  const int head = static_cast<int>(blockIdx.x / slabs % p.value_heads);
  const int64_t sequence = blockIdx.x / slabs / p.value_heads;
  const int rows = lesser(kBlockRows, p.value_size - first_row);
  const int my_row = thread_index() / Columns::kLanes * kRows;  // past the last in the other teams
  await_previous_kernel();

  const int64_t begin = p.sequences.start(sequence);
  const int64_t end = p.sequences.start(sequence + 1);
  const int64_t slot = p.sequences.slot(sequence);
  if (begin >= end) return;
  if (slot < 0) {
    for (int64_t token = begin + group_index(); token < end; token += group_count()) {
      for (int row = lane_index(); row < rows; row += kGroupLanes)
        p.out.at<T>(token, head)[first_row + row] = T{};
    }
    return;
  }

  Columns state[kRows] = {};
  const auto move_state = [&](auto stores, int64_t in_slot) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float* row = p.state.at<float>(in_slot, head, first_row + my_row + r);
      if (my_row + r < rows) move_row<decltype(stores)::value>(p, row, state[r]);
    }
  };
  const Checkpoint checkpoint = p.sequences.checkpoint(sequence);
  if (p.sequences.resumes(sequence)) move_state(std::false_type{}, slot);

  const int lead = thread_count() > kTeam ? chunk : 0;  // of the staging, in tokens
  auto* const buffers = shared_memory<StagedInputs<Columns>>();
  const int team = uniform(thread_index() / kTeam);
  int buffer = 0;
  for (int64_t first = begin - lead; first < end; first += chunk, buffer ^= lead) {
    block_barrier();
    if ((lead == 0 || team > 0) && first + lead < end) {
      stage<T>(buffers + (buffer ^ lead), p, first + lead,
               static_cast<int>(lesser(end - first - lead, chunk)), head, first_row,
               greater(thread_count() - kTeam, kTeam));
    }
    if (lead == 0) block_barrier();
    if (first < begin || team > 0) continue;

    const int tokens = static_cast<int>(lesser(end - first, chunk));
    T* out = p.out.at<T>(first, head) + first_row + my_row;
#pragma unroll 2
    for (int t = 0; t < tokens; ++t, out += p.out.stride[0]) {
      const StagedInputs<Columns>& token = buffers[buffer + t];
      const TokenScalars scalars = token.scalars;
      RowInput inputs[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        inputs[r] = {scalars.decay, scalars.rate, token.values[my_row + r]};
      const RowSteps<kRows> steps(state, token.query, token.key, scalars.keys, inputs);
      steps.apply_to(state, token.key);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (Columns::column(0) == 0 && my_row + r < rows) out[r] = from_float<T>(steps.outputs[r]);
      }
    }
    if (first + tokens == checkpoint.end) move_state(std::true_type{}, checkpoint.slot);
  }
  move_state(std::true_type{}, slot);
}

void run(Call& call, const DeltaRuleProblem& problem, const DeltaRulePolicy& policy) {
  const int64_t blocks =
      problem.sequence_count * problem.value_heads * ceil_div(problem.value_size, policy.rows);
  with_float_type(problem.dtype, [&](auto element) {
    with_key_columns(policy.pack, problem.key_size, [&](auto* columns) {
      launch(call, apply_tokens<decltype(element), std::remove_pointer_t<decltype(columns)>>,
             blocks, policy, problem, policy.chunk);
    });
  });
}

HOTOPS_PROVIDE(delta_rule_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
