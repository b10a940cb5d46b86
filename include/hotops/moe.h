#pragma once

#include <optional>

#include "hotops/activation.h"
#include "hotops/norm.h"

namespace hotops {

// Both [T, K].
struct Routing {
  Tensor weights;
  Tensor ids;
};

enum class Scoring : uint8_t { softmax, sigmoid };

// How a token's logits become its experts and their weights. The default is a plain softmax.
struct RoutingRule {
  Scoring scoring = Scoring::softmax;
  Tensor selection_bias;    // [E]; added to sigmoid scores for choosing, and not for weighing
  int64_t groups = 1;       // of neighbouring experts, each ranked by its two best sigmoid scores
  int64_t topk_groups = 1;  // only so many of the best groups are chosen from
  float scale = 1;          // of the weights, once they are renormalised
  Tensor expert_scales;     // [E]; the same, for each expert
  float logit_scale = 1;    // positive; multiplies the logits of a softmax
};

// What gives the logits, where the op is to compute them. The norm is the experts' too.
struct RouterWeights {
  Tensor weight;  // [E, H]
  Norm norm;
  Tensor shared_weight;  // [1, H]; optional, and gives the shared expert's logits
};

// A stable sort by local expert of the choices i = token * K + k. All int32.
struct TokenIndex {
  Tensor src_dst;       // [T * K]: choice i's row, or -1
  Tensor dst_src;       // [T * K]: the inverse, ending in -1s
  Tensor expert_sizes;  // [local experts]
};

// A SwiGLU MLP that every token takes, scaled by sigmoid(logits) if those are given.
struct SharedExpert {
  Tensor gate_proj;  // [I', H]
  Tensor up_proj;    // [I', H]
  Tensor down_proj;  // [H, I']
  Tensor logits;     // [T]
};

// g * sigmoid(alpha * g) * (u + 1), for a gate g of at most `limit` and u within +-limit.
struct ClampedSwiGLU {
  float alpha = 1.702F;
  float limit = 7;
};

struct Experts {
  Tensor w13;         // [E, 2 * I, H], gate rows first
  Tensor w2;          // [E, H, I]
  int64_t start = 0;  // the id of the first of them; other ids add nothing
  SharedExpert shared;
  // The rest applies to the routed experts only.
  Activation activation = Activation::silu;  // or gelu_tanh
  std::optional<ClampedSwiGLU> clamped;      // takes the place of silu
  Tensor w13_bias;                           // [E, 2 * I]
  Tensor w2_bias;                            // [E, H]
  bool interleaved = false;                  // gate and up rows alternate in w13 and its bias
};

// Writes float32 weights and int32 ids: largest first, ties to the lower id.
void topk_softmax(Context& context, const Routing& out, const Tensor& logits, int64_t topk,
                  bool renormalize = true, const RoutingRule& rule = {});

void moe_compute_token_index(Context& context, const TokenIndex& out, const Tensor& topk_ids,
                             int64_t num_experts, int64_t expert_start = 0);

// out[i] = x[dst_src[i] / topk], where dst_src[i] is not negative.
void moe_expand_input(Context& context, const Tensor& out, const Tensor& x, const Tensor& dst_src,
                      int64_t topk);

// Multiplies each run of expert_sizes[e] rows of x by weights[e]^T.
void moe_group_gemm(Context& context, const Tensor& out, const Tensor& x, const Tensor& weights,
                    const Tensor& expert_sizes);

// out[t] = scale * sum over k of topk_weights[t, k] * y[src_dst[t * K + k]].
void moe_output_reduce_sum(Context& context, const Tensor& out, const Tensor& y,
                           const Tensor& topk_weights, const Tensor& src_dst, float scale = 1);

// The weighted sum of each token's experts, plus the shared expert and the residual.
void fused_experts(Context& context, const Tensor& out, const Tensor& x, const Routing& routing,
                   const Experts& experts, const Tensor& residual = {});

// topk_softmax, then fused_experts.
void fused_moe(Context& context, const Tensor& out, const Tensor& x, const Tensor& router_logits,
               const Experts& experts, int64_t topk, bool renormalize = true,
               const Tensor& residual = {}, const RoutingRule& rule = {});

// The same after the norm and the router's product, which a lone token's kernels may take along.
void fused_moe_with_router(Context& context, const Tensor& out, const Tensor& x,
                           const RouterWeights& router, const Experts& experts, int64_t topk,
                           bool renormalize = true, const Tensor& residual = {},
                           const RoutingRule& rule = {});

}  // namespace hotops
