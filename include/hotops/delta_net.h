#pragma once

#include <optional>

#include "hotops/activation.h"
#include "hotops/norm.h"

namespace hotops {

// Sequences that lie end to end, each with a slot of state that is updated in place.
struct StatefulSequences {
  Tensor slots;       // [S]; negative or pad_slot: no state changes, and the output is zeros
  Tensor cu_seqlens;  // [S + 1]; left out, each token is a sequence
  Tensor has_state;   // bool [S]; false starts from zeros without reading the slot
  int64_t pad_slot = -1;
  // [S, 2]: after how many of its tokens a sequence's state is copied, or 0, and to which slot.
  Tensor checkpoints{};
};

// A checkpoint's number of tokens is a multiple of this.
constexpr int kCheckpointAlignment = 64;

struct Convolution {
  Tensor weight;  // [C, W]
  Tensor state;   // [slots, C, W - 1], oldest first
  Tensor bias;    // [C]
};

struct DeltaInputs {
  Tensor q, k;     // [T, k_heads, Dk]
  Tensor v;        // [T, v_heads, Dv]
  Tensor g, beta;  // [T, v_heads]; g is the log of the decay
};

// g = -exp(a_log) * softplus(a + dt_bias) and beta = sigmoid(b).
struct DeltaGates {
  Tensor a, b;            // [T, v_heads]
  Tensor a_log, dt_bias;  // [v_heads]
};

// x and out are [T, C]. The activation is silu or none.
void causal_conv1d(Context& context, const Tensor& out, const Tensor& x,
                   const Convolution& convolution, const StatefulSequences& sequences,
                   Activation activation = Activation::silu);

// For each token: S *= exp(g); S += beta (v - S k) k^T; out = scale S q.
// The state is float32 [slots, v_heads, Dv, Dk].
void gated_delta_rule(Context& context, const Tensor& out, const DeltaInputs& inputs,
                      const Tensor& state, const StatefulSequences& sequences,
                      std::optional<float> scale = {}, bool l2norm = true);

// For speculative decoding: sequences that keep a state for each of up to N tokens, and resume from
// the one that was accepted. The convolution's state then has N - 1 more columns.
struct DraftStates {
  Tensor slots;     // [S, N]; the first of each row also holds the convolution's state
  Tensor accepted;  // [S]; how many of its last call's tokens a sequence keeps; 0: it has no drafts
};

// causal_conv1d of qkv, gated_delta_rule on its three parts, then rms_norm gated by z.
void fused_delta_net(Context& context, const Tensor& out, const Tensor& qkv, const Tensor& z,
                     const Convolution& convolution, const DeltaGates& gates, const Norm& norm,
                     const Tensor& state, const StatefulSequences& sequences);

// Without cu_seqlens, the sequences share the tokens equally, and one without drafts is padding.
void fused_delta_net(Context& context, const Tensor& out, const Tensor& qkv, const Tensor& z,
                     const Convolution& convolution, const DeltaGates& gates, const Norm& norm,
                     const Tensor& state, const StatefulSequences& sequences,
                     const DraftStates& drafts);

}  // namespace hotops
