// The steps of a mixture of experts. A "choice" is a token's k-th expert, and has the number
// token * topk + k.
#pragma once

#include "core/kernel.h"
#include "hotops/moe.h"
#include "ops/matmul/slab.h"
#include "ops/moe/blas_policy.h"
#include "ops/moe/epilogue.h"
#include "ops/moe/routing_policy.h"

namespace hotops {

// NaN counts as -inf. A logit that equals the largest has the mass 1, even if it is infinite.
struct TopkProblem : TopkShape {
  View<2> logits;   // any floating dtype
  View<2> weights;  // float32
  View<2> ids;      // int32
  bool renormalize = true;
  bool is_sigmoid = false;  // for topk_kernel, only on the GPU and with a selection_bias
  float logit_scale = 1;
  float scale = 1;
  View<1> selection_bias, expert_scales;  // each optional; any floating dtype

  HOTOPS_INLINE float sigmoid_score(int64_t token, int expert) const {
    const float logit = logits.load(token, expert);
    return sigmoid(logit != logit ? -kInfinity : logit);
  }

  // The small term is transformers', for sigmoids that are all zero.
  HOTOPS_INLINE float sigmoid_divisor(float sum_of_chosen) const {
    return renormalize ? sum_of_chosen + 1e-20F : 1;
  }

  HOTOPS_INLINE void write_choice(int64_t token, int k, int expert, float share) const {
    *ids.at<int32_t>(token, k) = expert;
    *weights.at<float>(token, k) = share * scale * (expert_scales ? expert_scales.load(expert) : 1);
  }
};

// Sigmoid routing by any rule.
struct RuledTopkProblem : TopkProblem {
  int groups = 1;
  int topk_groups = 1;
};

// Ids as the experts of this rank see them.
struct LocalIds {
  View<2> ids;  // [T, K]
  int64_t start = 0;
  int count = 0;

  // The local expert, or -1.
  HOTOPS_INLINE int operator()(int64_t token, int k) const { return local(ids.integer(token, k)); }
  HOTOPS_INLINE int local(int64_t id) const {
    return id >= start && id - start < count ? static_cast<int>(id - start) : -1;
  }
};

struct SortProblem : SortShape {
  int topk = 1;
  LocalIds expert_of;
  int32_t* src_dst = nullptr;
  int32_t* dst_src = nullptr;
  int32_t* expert_sizes = nullptr;
};

// Rows past the sum of the sizes are neither read nor written. On the GPU, sizes that are negative
// or add up to more than `rows` are cut short.
struct GroupGemmProblem : GroupGemmShape {
  View<1> out, x;   // [rows], then dense
  View<2> weights;  // [experts, weight rows], then dense
  View<1> expert_sizes;
  const int32_t* gather = nullptr;  // if given, row r of the input is x[gather[r] / topk]
  int topk = 1;
  // If `gated`, column n is silu(row n) * (row n + columns).
};

struct BlasGroupsProblem : BlasGroupsShape {
  GroupGemmProblem groups;
  WeightView packed_weights;  // if `packed`
};

// Follows a grouped product that applied nothing itself. `rows` is the choices, and `width` that
// of out. With `products`, out is their gated halves; without, it gets the second bias in place.
struct EpilogueProblem : RowShape {
  View<1> out, products;  // then dense
  const int32_t* dst_src = nullptr;
  int topk = 1;
  LocalIds expert_of;
  ExpertEpilogue epilogue;

  // -1 for a row that no choice has.
  HOTOPS_INLINE int expert_of_row(int64_t row) const {
    const int choice = dst_src[row];
    return choice < 0 ? -1 : expert_of(choice / topk, choice % topk);
  }
};

// out = residual + sigmoid(shared_logits) * shared + scale * sum of weights * y, in the order of k.
struct CombineProblem : CombineShape {
  View<1> out, y;  // then dense
  int64_t y_rows = 0;
  View<2> weights;     // any floating dtype
  View<1> src_dst;     // a choice's row of y; one outside y adds nothing
  LocalIds expert_of;  // GPU only, in place of src_dst: choice i is row i, if its expert is local
  float scale = 1;
  View<1> shared, shared_logits, residual;  // each optional
  bool routing_is_older = false;            // than the previous kernel, as shared_logits then is
};

extern Kernel<TopkProblem, TopkPolicy> topk_kernel;
extern Kernel<RuledTopkProblem, TopkPolicy> ruled_topk_kernel;
extern Kernel<EpilogueProblem, RowPolicy> epilogue_kernel;
extern Kernel<SortProblem, SortPolicy> sort_kernel;
extern Kernel<GroupGemmProblem, GroupGemmPolicy> group_gemm_kernel;
extern Kernel<BlasGroupsProblem, BlasGroupsPolicy> blas_groups_kernel;
extern Kernel<CombineProblem, CombinePolicy> combine_kernel;

// Each builds its step's problem from arguments that are checked already.
TopkProblem topk_problem(const Routing& out, const Tensor& logits, bool renormalize,
                         const RoutingRule& rule);
SortProblem sort_problem(const TokenIndex& out, const Tensor& ids, int64_t expert_start);
CombineProblem combine_problem(const Tensor& out, const Tensor& y, const Tensor& weights);

// Whether topk_kernel routes by this rule. The GPU's kernels for few tokens then can too.
bool suits_topk_kernel(const Call& call, const RoutingRule& rule);
void run_topk(Call& call, const TopkProblem& problem, const RoutingRule& rule);

// Takes plain or packed weights, and is gated if they have twice as many rows as out has columns.
void run_group_gemm(Call& call, const Tensor& out, const Tensor& x, const Tensor& weights,
                    const Tensor& expert_sizes, const int32_t* gather = nullptr, int topk = 1);

void check_logits(const Call& call, const char* name, const Tensor& logits, int64_t topk);
void check_rule(const Call& call, const RoutingRule& rule, int64_t experts, int64_t topk);
void check_expert_count(const Call& call, const char* name, int64_t experts);
void check_ids(const Call& call, const Tensor& topk_ids);

}  // namespace hotops
