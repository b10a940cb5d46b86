// A task is one value head of one sequence. Its state is held in panels, with the value axis on the
// lanes: those never mix, so one panel at a time stays in L1 for a whole chunk of tokens.
#include "core/invariance.h"
#include "cpu/functions.h"
#include "cpu/threads.h"
#include "cpu/tiles.h"
#include "ops/delta_net/kernels.h"

namespace hotops::HOTOPS_ISA {
namespace {

constexpr int kChunkTokens = 16;
static_assert(kCheckpointAlignment % kChunkTokens == 0);

struct alignas(kCacheLine) Token {
  float q[kMaxDeltaHeadSize];
  float k[kMaxDeltaHeadSize];
  PanelRow values[kMaxDeltaHeadSize / kPanelWidth];  // v, which the output replaces
  float decay;
  float rate;
};

template <class T>
void prepare(const DeltaRuleProblem& p, int64_t t, int head, Token& token) {
  const auto scaled = [&](float* to, const T* from, float scale) {
    if (p.l2norm) scale /= sqrtf(sum_of_squares(from, p.key_size) + kL2NormEps);
    for_each_vector(p.key_size,
                    [=](int64_t i, auto count) { store(to + i, load(from + i, count) * scale); });
  };
  scaled(token.q, p.q.at<T>(t, head / p.heads_per_key()), p.scale);
  scaled(token.k, p.k.at<T>(t, head / p.heads_per_key()), 1);
  token.values[(p.value_size - 1) / kPanelWidth] = {};
  widen(reinterpret_cast<float*>(token.values), p.v.at<T>(t, head), p.value_size);
  token.decay = expf(p.gates.log_decay(t, head));
  token.rate = p.gates.rate(t, head);
}

// Takes one panel of the state through some tokens. A single pass updates it, and multiplies it by
// this token's query and the next one's key.
void advance(PanelRow* state, int panel, int key_size, Token* tokens, int count) {
  PanelRow recalled = {};
  for (int i = 0; i < key_size; ++i) {
    for (int v = 0; v < kPanelVectors; ++v)
      recalled.vectors[v] += state[i].vectors[v] * tokens->k[i];
  }
  for (int t = 0; t < count; ++t) {
    Token& token = tokens[t];
    const float* next_key = tokens[lesser(t + 1, count - 1)].k;
    const float decay = token.decay;
    PanelRow correction;
    for (int v = 0; v < kPanelVectors; ++v) {
      correction.vectors[v] =
          token.rate * (token.values[panel].vectors[v] - decay * recalled.vectors[v]);
    }
    PanelRow out = recalled = {};
    for (int i = 0; i < key_size; ++i) {
      const float k = token.k[i], q = token.q[i], next = next_key[i];
      for (int v = 0; v < kPanelVectors; ++v) {
        const Floats updated = state[i].vectors[v] * decay + correction.vectors[v] * k;
        state[i].vectors[v] = updated;
        out.vectors[v] += updated * q;
        recalled.vectors[v] += updated * next;
      }
    }
    token.values[panel] = out;
  }
}

// One token is not worth two transposes: rows whose key axis is dense are updated as they lie.
void advance_rows(const DeltaRuleProblem& p, const float* from, float* to, Token& token) {
  constexpr int kRowsAhead = 4;
  auto* const values = reinterpret_cast<float*>(token.values);
  const float decay = token.decay;
  for (int j = 0; j < p.value_size; ++j) {
    const float* const row = from + j * p.state.stride[2];
    float* const next = to + j * p.state.stride[2];
    prefetch(row + kRowsAhead * p.state.stride[2], p.key_size);
    Floats recalled = {}, out = {};
    for_each_vector(p.key_size, [&](int64_t i, auto count) {
      recalled += load(row + i, count) * load(token.k + i);
    });
    const float correction = token.rate * (values[j] - decay * sum_of(recalled));
    for_each_vector(p.key_size, [&](int64_t i, auto count) {
      const Floats updated = load(row + i, count) * decay + correction * load(token.k + i);
      store(next + i, updated, count);
      out += updated * load(token.q + i);
    });
    values[j] = sum_of(out);
  }
}

template <class T>
void write_result(const DeltaRuleProblem& p, int64_t t, int head, const Token& token) {
  const auto* results = reinterpret_cast<const float*>(token.values);
  T* out = p.out.at<T>(t, head);
  for_each_vector(p.value_size,
                  [=](int64_t i, auto count) { store(out + i, load(results + i), count); });
}

// One head's state, between where it is stored and a worker's panels.
class HeldState {
 public:
  // In PanelRows.
  static int length(const DeltaShape& shape) { return panels(shape) * panel_length(shape); }
  static int panels(const DeltaShape& shape) { return ceil_div(shape.value_size, kPanelWidth); }

  HeldState(const DeltaRuleProblem& p, int64_t slot, int head, PanelRow* memory)
      : p_(p), stored_(p.state.at<float>(slot, head)), memory_(memory) {}

  PanelRow* panel(int64_t index) const { return memory_ + index * panel_length(p_); }

  void clear() const { std::fill_n(memory_, length(p_), PanelRow{}); }

  void read() const {
    if (p_.state.stride[2] == 1) {
      std::fill_n(panel(panels(p_) - 1), p_.key_size, PanelRow{});
      for_each_stored_vector([](Floats& held, float* at, auto count) { held = load(at, count); });
      return;
    }
    for (int first = 0; first < p_.value_size; first += kPanelWidth) {
      fill_panel(panel(first / kPanelWidth), p_.value_size - first, p_.key_size,
                 [&](int r, int64_t i, auto count) {
                   if (p_.state.stride[3] == 1) return load(at(first + r, i), count);
                   Floats gathered = {};
                   for (int lane = 0; lane < count; ++lane)
                     gathered[lane] = *at(first + r, i + lane);
                   return gathered;
                 });
    }
  }

  void write() const {
    if (p_.state.stride[2] == 1) {
      for_each_stored_vector([](Floats& held, float* at, auto count) { store(at, held, count); });
      return;
    }
    for (int first = 0; first < p_.value_size; first += kPanelWidth) {
      float rows[kPanelWidth][kMaxDeltaHeadSize];
      read_panel(rows[0], kMaxDeltaHeadSize, panel(first / kPanelWidth), p_.key_size);
      for (int r = 0; r < lesser(p_.value_size - first, kPanelWidth); ++r) {
        if (p_.state.stride[3] == 1) {
          memcpy(at(first + r, 0), rows[r], p_.key_size * sizeof(float));
        } else {
          for (int i = 0; i < p_.key_size; ++i) *at(first + r, i) = rows[r][i];
        }
      }
    }
  }

 private:
  // One more than is needed, so that panels start in different sets of the cache.
  static int panel_length(const DeltaShape& shape) { return round_up(shape.key_size, kLanes) + 1; }

  float* at(int64_t value, int64_t key) const {
    return stored_ + value * p_.state.stride[2] + key * p_.state.stride[3];
  }

  // For a state that is stored with its value axis dense.
  template <class Body>
  void for_each_stored_vector(Body body) const {
    for (int i = 0; i < p_.key_size; ++i) {
      for_each_vector(p_.value_size, [&, row = at(0, i)](uint64_t j, auto count) {
        body(panel(j / kPanelWidth)[i].vectors[j / kLanes % kPanelVectors], row + j, count);
      });
    }
  }

  const DeltaRuleProblem& p_;
  float* stored_;
  PanelRow* memory_;
};

template <class T>
void run_head(const DeltaRuleProblem& p, int64_t sequence, int head, PanelRow* memory,
              bool may_skip_panels) {
  const int64_t begin = p.sequences.start(sequence);
  const int64_t end = p.sequences.start(sequence + 1);
  int64_t slot = p.sequences.origin(sequence).slot;
  if (slot < 0) {
    for (int64_t t = begin; t < end; ++t) std::fill_n(p.out.at<T>(t, head), p.value_size, T{});
    return;
  }
  const bool has_drafts = p.sequences.has_drafts(sequence);
  const auto slot_after = [&](int64_t t) {
    return has_drafts ? p.sequences.draft_slots.integer(sequence, t - begin) : slot;
  };
  Token tokens[kChunkTokens];
  if ((end - begin == 1 || has_drafts) && may_skip_panels && p.sequences.resumes(sequence)) {
    for (int64_t t = begin; t < end; slot = slot_after(t++)) {
      prepare<T>(p, t, head, tokens[0]);
      advance_rows(p, p.state.at<float>(slot, head), p.state.at<float>(slot_after(t), head),
                   tokens[0]);
      write_result<T>(p, t, head, tokens[0]);
    }
    return;
  }
  const Checkpoint checkpoint = p.sequences.checkpoint(sequence);
  const HeldState state(p, slot, head, memory);
  p.sequences.resumes(sequence) ? state.read() : state.clear();
  const int chunk = has_drafts ? 1 : kChunkTokens;
  for (int64_t first = begin; first < end; first += chunk) {
    const auto count = static_cast<int>(lesser(end - first, chunk));
    for (int t = 0; t < count; ++t) prepare<T>(p, first + t, head, tokens[t]);
    for (int panel = 0; panel < HeldState::panels(p); ++panel) {
      advance(state.panel(panel), panel, p.key_size, tokens, count);
    }
    for (int t = 0; t < count; ++t) write_result<T>(p, first + t, head, tokens[t]);
    if (first + count == checkpoint.end) HeldState(p, checkpoint.slot, head, memory).write();
    if (has_drafts || first + count == end) HeldState(p, slot_after(first), head, memory).write();
  }
}

void run(Call& call, const DeltaRuleProblem& p) {
  const int64_t work = p.tokens * p.value_heads * p.value_size * p.key_size;
  const Workers workers(call, p.sequences.count * p.value_heads, work);
  auto* const memory = call.scratch<PanelRow>(workers.count() * HeldState::length(p));
  const bool may_skip_panels = p.state.stride[3] == 1 && !is_batch_invariant();
  workers.run([&](int64_t task, int64_t worker) {
    with_float_type(p.dtype, [&](auto type) {
      run_head<decltype(type)>(p, task / p.value_heads, task % p.value_heads,
                               memory + worker * HeldState::length(p), may_skip_panels);
    });
  });
}

HOTOPS_PROVIDE(delta_rule_kernel, CpuIsa::HOTOPS_ISA, run);

}  // namespace
}  // namespace hotops::HOTOPS_ISA
