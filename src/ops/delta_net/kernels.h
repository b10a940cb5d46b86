#pragma once

#include "hotops/delta_net.h"
#include "ops/delta_net/rule_policy.h"
#include "ops/norm/kernels.h"

namespace hotops {

struct Checkpoint {
  int64_t end = -1;  // the token before which the state is stored, if any
  int64_t slot = -1;
};

// Where a sequence's past lies.
struct Origin {
  int64_t slot = -1;  // of the recurrent state; -1 for padding
  int64_t window_slot = -1;
  int window_column = 0;
};

struct Sequences {
  int64_t count = 0;
  int64_t tokens = 0;
  View<1> slots, cu_seqlens, has_state;  // the last two are optional
  int64_t slot_count = 0;
  int64_t pad_slot = -1;
  View<2> checkpoints;  // optional
  View<2> draft_slots;  // optional, as `accepted` is
  View<1> accepted;
  int draft_columns = 1;
  int length = 1;  // of each sequence, without cu_seqlens

  // Sequence s has the tokens from start(s) up to start(s + 1).
  HOTOPS_INLINE int64_t start(int64_t s) const {
    return cu_seqlens ? lesser(greater(cu_seqlens.integer(s), 0), tokens) : s * length;
  }

  HOTOPS_INLINE bool has_drafts(int64_t s) const {
    return accepted && (!cu_seqlens || accepted.integer(s) != 0);
  }

  // -1 for padding, which changes no state and gives zeros. To a kernel that knows only of this
  // slot, a sequence with drafts is padding too.
  HOTOPS_INLINE int64_t slot(int64_t s) const {
    const int64_t index = slots.integer(s);
    return holds_state(index) && !has_drafts(s) ? index : -1;
  }

  HOTOPS_INLINE Origin origin(int64_t s) const {
    if (!has_drafts(s)) return {slot(s), slot(s)};
    const int64_t last = accepted.integer(s) - 1;
    const int64_t own_tokens = start(s + 1) - start(s);
    bool is_live = last >= 0 && last < draft_columns && own_tokens <= draft_columns;
    Origin found{-1, draft_slots.integer(s, 0), static_cast<int>(last)};
    for (int column = 0; column < draft_columns; ++column) {
      const int64_t index = draft_slots.integer(s, column);
      if (column == last) found.slot = index;
      if (column == last || column < own_tokens) is_live &= holds_state(index);
    }
    return is_live && own_tokens > 0 ? found : Origin{};
  }

  // If not, its state starts from zeros. A sequence without tokens changes no state.
  HOTOPS_INLINE bool resumes(int64_t s) const {
    return !has_state || *has_state.at<uint8_t>(s) != 0 || has_drafts(s);
  }

  HOTOPS_INLINE Checkpoint checkpoint(int64_t s) const {
    if (!checkpoints || has_drafts(s)) return {};
    const int64_t length = checkpoints.integer(s, 0);
    const int64_t index = checkpoints.integer(s, 1);
    const bool fits = length > 0 && length <= start(s + 1) - start(s);
    if (!fits || length % kCheckpointAlignment != 0 || !holds_state(index)) return {};
    return {start(s) + length, index};
  }

  HOTOPS_INLINE bool holds_state(int64_t index) const {
    return index >= 0 && index != pad_slot && index < slot_count;
  }
};

struct ConvArguments {
  View<2> weight;  // [C, taps]; of x's dtype or float32, as bias is
  View<1> bias;    // optional
  View<3> state;   // [slots, C, taps - 1]; of x's dtype
  bool silu = true;
};

struct ConvProblem : ConvShape, ConvArguments {
  View<1> out, x;  // [T], then dense
  Sequences sequences;
};

// Each tensor is of any floating dtype.
struct Gates {
  View<2> g, beta;         // [T, v_heads]
  View<1> a_log, dt_bias;  // if present, g and beta hold a and b, from which the gates are made

  struct OfHead {
    float slope, bias;

    HOTOPS_INLINE float log_decay(float a) const { return slope * softplus(a + bias); }
  };
  HOTOPS_INLINE OfHead of_head(int head) const {
    return {-expf(a_log.load(head)), dt_bias.load(head)};
  }

  HOTOPS_INLINE float log_decay(int64_t token, int head) const {
    return log_decay_from(g.load(token, head), head);
  }
  HOTOPS_INLINE float rate(int64_t token, int head) const {
    return rate_from(beta.load(token, head));
  }

  // From values of g and beta that were loaded earlier.
  HOTOPS_INLINE float log_decay_from(float value, int head) const {
    return a_log ? of_head(head).log_decay(value) : value;
  }
  HOTOPS_INLINE float rate_from(float value) const { return a_log ? sigmoid(value) : value; }
};

constexpr float kL2NormEps = 1e-6F;

struct DeltaRuleProblem : DeltaRuleShape {
  View<2> out, q, k, v;  // [T, heads], then dense
  Gates gates;
  View<4> state;  // float32 [slots, v_heads, Dv, Dk], with any strides
  Sequences sequences;
  float scale = 1;
  bool l2norm = true;
  View<2> z;  // as `out`; this and `norm` are for a policy that takes the norm
  NormFactor norm;
};

// The whole of fused_delta_net for one token a sequence, or for those with drafts. GPU only.
struct DeltaStepProblem : DeltaStepShape {
  View<2> out, z;  // [T, v_heads], then dense
  View<1> qkv;     // [T], then dense
  int taps = 0;
  ConvArguments conv;
  Gates gates;
  View<4> state;
  NormFactor norm;
  Sequences sequences;
  float scale = 1;
};

extern Kernel<ConvProblem, ConvPolicy> conv_kernel;
extern Kernel<DeltaRuleProblem, DeltaRulePolicy> delta_rule_kernel;
extern Kernel<DeltaStepProblem, DeltaStepPolicy> delta_step_kernel;

}  // namespace hotops
