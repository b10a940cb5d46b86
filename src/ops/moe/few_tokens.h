// The GPU's expert kernels for few tokens.
#pragma once

#include "ops/moe/few_tokens_policy.h"
#include "ops/moe/folded_router.h"
#include "ops/moe/kernels.h"
#include "ops/moe/packed_policy.h"

namespace hotops {

// One matrix of every expert. The shared expert's number is the count of the others.
struct ExpertMatrices {
  View<2> routed;
  View<1> shared;
  int count = 0;

  template <class T>
  HOTOPS_INLINE const T* row(int expert, int64_t index) const {
    return expert == count ? shared.at<T>(index) : routed.at<T>(expert, index);
  }
  HOTOPS_INLINE int64_t row_stride(int expert) const {
    return expert == count ? shared.stride[0] : routed.stride[1];
  }
};

struct FewTokenArguments {
  View<1> out, x, residual;
  ExpertMatrices gate, up, down;
  View<1> shared_logits;
  TopkProblem routing;  // if it has logits, the up kernel fills its weights and ids
  View<2> weights;
  LocalIds expert_of;
  View<1> hidden_rows, y;
  ExpertEpilogue epilogue;  // unless it is plain, the shared expert is not among the slots
};

template <class Shape>
struct FewTokenProblem : Shape, FewTokenArguments {
  // In `hidden_rows` and `y`. A negative k is the token's pass through the shared expert.
  HOTOPS_INLINE int64_t row_of(int64_t token, int k) const {
    return k < 0 ? this->tokens * this->topk + token : token * this->topk + k;
  }

  // What the experts' second biases add to a token's result.
  template <class T>
  HOTOPS_INLINE float weighted_bias(int64_t token, int64_t column) const {
    float total = 0;
    for (int k = 0; k < this->topk; ++k) {
      const int expert = expert_of(token, k);
      const float weight = weights.load(token, k);
      if (expert >= 0) total += weight * epilogue.bias_of<T>(expert, column);
    }
    return total;
  }
};

// If its router is folded, token_up reads neither x nor the logits, and writes the latter.
template <class Shape>
struct TokenProblem : FewTokenProblem<Shape> {
  FoldedRouter router;
};

// With packed weights these take the place of `gate` and `up`, or of `down`.
template <class Shape>
struct PackedExpertsProblem : FewTokenProblem<Shape> {
  WeightView routed_view;
  WeightView shared_views[2];
};

namespace gpu {
void run_lone_rows(Call& call, const PackedExpertsProblem<PackedExpertsShape>& up,
                   const SlabPolicy& policy);
void run_lone_rows(Call& call, const PackedExpertsProblem<PackedTokenDownShape>& down,
                   const SlabPolicy& policy);
}  // namespace gpu

extern Kernel<PackedExpertsProblem<PackedExpertsShape>, SlabPolicy> packed_up_kernel;
extern Kernel<PackedExpertsProblem<PackedExpertsShape>, SlabPolicy> packed_down_kernel;
extern Kernel<PackedExpertsProblem<PackedTokenDownShape>, SlabPolicy> packed_token_down_kernel;
extern Kernel<TokenProblem<TokenUpShape>, ProductPolicy> token_up_kernel;
extern Kernel<TokenProblem<TokenDownShape>, ProductPolicy> token_down_kernel;
extern Kernel<FewTokenProblem<ExpertUpShape>, ProductPolicy> expert_up_kernel;
extern Kernel<FewTokenProblem<ExpertDownShape>, ProductPolicy> expert_down_kernel;

}  // namespace hotops
