// The five public steps.
#include <limits>

#include "ops/cache/kernels.h"
#include "ops/matmul/kernels.h"
#include "ops/moe/kernels.h"

namespace hotops {

Kernel<TopkProblem, TopkPolicy> topk_kernel("topk");
Kernel<RuledTopkProblem, TopkPolicy> ruled_topk_kernel("ruled_topk");
Kernel<SortProblem, SortPolicy> sort_kernel("sort");
Kernel<GroupGemmProblem, GroupGemmPolicy> group_gemm_kernel("group_gemm");
Kernel<BlasGroupsProblem, BlasGroupsPolicy> blas_groups_kernel("blas_groups");
Kernel<CombineProblem, CombinePolicy> combine_kernel("combine");

namespace {

constexpr int64_t kAnyNegative = std::numeric_limits<int64_t>::min();

// The copy engine counts in 32 bits, and steps forward by whole packs, under 2^40 bytes.
bool is_mappable(const Tensor& tensor) {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.size(axis) < 1 || tensor.size(axis) > 1 << 30) return false;
    const int64_t bytes = tensor.stride(axis) * size_of(tensor.dtype);
    const bool steps_well = bytes > 0 && bytes < int64_t{1} << 40 && bytes % kPackBytes == 0;
    if (axis < tensor.rank - 1 && !steps_well) return false;
  }
  return true;
}

// The BLAS counts in 32 bits, and so does the list of the rows that are expanded for it.
bool suits_blas(const Tensor& out, const Tensor& x, const Tensor& weights) {
  if (!in_whole_packs(out, x) || x.size(1) == 0 || out.size(0) > kMaxDepth) return false;
  if (weights.size(0) * round_up(weights.size(1), kSlabRows) > kMaxDepth) return false;
  if (is_packed(weights)) return !weights.format.int8_activations && x.size(1) <= kMaxDepth;
  return in_whole_packs(weights) && weights.stride(1) >= x.size(1) &&
         weights.stride(1) <= kMaxDepth;
}

}  // namespace

TopkProblem topk_problem(const Routing& out, const Tensor& logits, bool renormalize,
                         const RoutingRule& rule) {
  const TopkShape shape{logits.size(0), static_cast<int>(logits.size(1)),
                        static_cast<int>(out.ids.size(1))};
  TopkProblem problem{shape, logits, out.weights, out.ids, renormalize};
  problem.is_sigmoid = rule.scoring == Scoring::sigmoid;
  problem.logit_scale = rule.logit_scale;
  problem.scale = rule.scale;
  problem.selection_bias = rule.selection_bias;
  problem.expert_scales = rule.expert_scales;
  return problem;
}

bool suits_topk_kernel(const Call& call, const RoutingRule& rule) {
  if (rule.scoring == Scoring::softmax) return true;
  return call.on_gpu() && rule.selection_bias && rule.topk_groups == rule.groups;
}

void run_topk(Call& call, const TopkProblem& problem, const RoutingRule& rule) {
  if (suits_topk_kernel(call, rule)) return topk_kernel.run(call, problem);
  ruled_topk_kernel.run(
      call, {problem, static_cast<int>(rule.groups), static_cast<int>(rule.topk_groups)});
}

SortProblem sort_problem(const TokenIndex& out, const Tensor& ids, int64_t expert_start) {
  const int experts = static_cast<int>(out.expert_sizes.size(0));
  return {{ids.elements(), experts},
          static_cast<int>(ids.size(1)),
          {ids, expert_start, experts},
          static_cast<int32_t*>(out.src_dst.data),
          static_cast<int32_t*>(out.dst_src.data),
          static_cast<int32_t*>(out.expert_sizes.data)};
}

void run_group_gemm(Call& call, const Tensor& out, const Tensor& x, const Tensor& weights,
                    const Tensor& expert_sizes, const int32_t* gather, int topk) {
  const bool gated = weights.size(1) != out.size(1);
  const auto experts = static_cast<int>(weights.size(0));
  GroupGemmShape shape{x.dtype, out.size(0), experts, out.size(1), x.size(1), gated};
  if (!is_packed(weights)) {
    shape.aligned = in_whole_packs(out, x, weights);
    shape.mappable = is_mappable(weights);
  }
  const GroupGemmProblem groups{shape, out, x, weights, expert_sizes, gather, topk};
  if (may_use_batched_blas(call, x.dtype) && suits_blas(out, x, weights)) {
    const BlasGroupsShape for_blas{shape, is_packed(weights)};
    if (select_method(call, "groups_method", GroupsMethodShape{for_blas}) == BlasMethod::blas)
      return blas_groups_kernel.run(call, {for_blas, groups, WeightView(weights)});
  }
  if (!is_packed(weights)) return group_gemm_kernel.run(call, groups);

  PackedProblem problem =
      packed_problem(out, x, {weights}, {}, gated ? Activation::silu : Activation::none);
  problem.experts = experts;
  problem.expert_sizes = expert_sizes;
  problem.gather = gather;
  problem.topk = topk;
  packed_product_kernel.run(call, problem);
}

CombineProblem combine_problem(const Tensor& out, const Tensor& y, const Tensor& weights) {
  const RowShape shape{out.dtype, out.size(0), out.size(1), in_whole_packs(out, y)};
  return {{shape, static_cast<int>(weights.size(1))}, out, y, y.size(0), weights};
}

void check_expert_count(const Call& call, const char* name, int64_t experts) {
  call.require(experts >= 0 && experts <= kMaxExperts, name, " has ", experts,
               " experts, needs 0 to ", kMaxExperts);
}

void check_logits(const Call& call, const char* name, const Tensor& logits, int64_t topk) {
  call.argument(name, logits).floating().shape({kAnySize, kAnySize}).dense();
  check_expert_count(call, name, logits.size(1));
  call.require(topk >= 1 && topk <= logits.size(1), "topk is ", topk, ", needs 1 to ",
               logits.size(1));
}

void check_rule(const Call& call, const RoutingRule& rule, int64_t experts, int64_t topk) {
  call.optional("routing.selection_bias", rule.selection_bias).floating().shape({experts});
  call.optional("routing.expert_scales", rule.expert_scales).floating().shape({experts});
  call.require(std::isfinite(rule.scale), "routing.scale is ", rule.scale,
               ", needs a finite number");
  call.require(rule.logit_scale > 0 && rule.logit_scale < kInfinity, "routing.logit_scale is ",
               rule.logit_scale, ", needs a positive finite number");
  call.require(rule.scoring == Scoring::softmax || rule.logit_scale == 1,
               "routing.scoring is sigmoid, needs softmax for a logit_scale");
  const int64_t groups = rule.groups;
  call.require(rule.scoring == Scoring::sigmoid || (groups == 1 && !rule.selection_bias),
               "routing.scoring is softmax, needs sigmoid for a selection_bias or groups");
  const bool divides =
      groups > 1 && groups <= kMaxExpertGroups && experts % groups == 0 && experts > groups;
  call.require(groups == 1 || divides, "routing.groups is ", groups, ", needs 1 to ",
               kMaxExpertGroups, " that divide the ", experts, " experts into 2 or more each");
  const int64_t least = ceil_div(topk, experts / groups);
  call.require(rule.topk_groups >= least && rule.topk_groups <= groups, "routing.topk_groups is ",
               rule.topk_groups, ", needs ", least, " to ", groups);
}

void check_ids(const Call& call, const Tensor& topk_ids) {
  const Argument ids = call.argument("topk_ids", topk_ids).integer().shape({kAnySize, kAnySize});
  if (topk_ids.elements() > INT32_MAX) ids.refuse(text(topk_ids.elements(), " ids"), "under 2^31");
}

void topk_softmax(Context& context, const Routing& out, const Tensor& logits, int64_t topk,
                  bool renormalize, const RoutingRule& rule) {
  Call call("topk_softmax", context, logits.device);
  check_logits(call, "logits", logits, topk);
  check_rule(call, rule, logits.size(1), topk);
  call.argument("weights", out.weights)
      .dtype(DType::float32)
      .shape({logits.size(0), topk})
      .writable();
  call.argument("ids", out.ids).dtype(DType::int32).shape({logits.size(0), topk}).writable();
  if (logits.size(0) > 0) run_topk(call, topk_problem(out, logits, renormalize, rule), rule);
}

void moe_compute_token_index(Context& context, const TokenIndex& out, const Tensor& topk_ids,
                             int64_t num_experts, int64_t expert_start) {
  Call call("moe_compute_token_index", context, topk_ids.device);
  check_ids(call, topk_ids);
  check_expert_count(call, "num_experts", num_experts);
  call.require(expert_start >= 0, "expert_start is ", expert_start, ", needs at least 0");
  call.argument("src_dst", out.src_dst)
      .dtype(DType::int32)
      .shape({topk_ids.elements()})
      .dense()
      .writable();
  call.argument("dst_src", out.dst_src).like(out.src_dst).dense().writable();
  call.argument("expert_sizes", out.expert_sizes)
      .dtype(DType::int32)
      .shape({num_experts})
      .dense()
      .writable();
  sort_kernel.run(call, sort_problem(out, topk_ids, expert_start));
}

void moe_expand_input(Context& context, const Tensor& out, const Tensor& x, const Tensor& dst_src,
                      int64_t topk) {
  Call call("moe_expand_input", context, x.device);
  call.argument("x", x).floating().shape({kAnySize, kAnySize}).dense();
  call.require(topk >= 1, "topk is ", topk, ", needs at least 1");
  const int64_t choices = x.size(0) * topk;
  call.argument("dst_src", dst_src).integer().shape({choices});
  call.argument("out", out).dtype(x.dtype).shape({choices, x.size(1)}).dense().writable();
  call.require_indices("dst_src", dst_src, kAnyNegative, choices);
  if (out.elements() > 0) gather_rows(call, out, x, dst_src, topk);
}

void moe_group_gemm(Context& context, const Tensor& out, const Tensor& x, const Tensor& weights,
                    const Tensor& expert_sizes) {
  Call call("moe_group_gemm", context, x.device);
  call.argument("x", x).floating().shape({kAnySize, kAnySize}).dense();
  call.require(x.size(0) <= INT32_MAX, "x has ", x.size(0), " rows, needs under 2^31");
  call.argument("weights", weights)
      .dtype_or_packed(x.dtype)
      .shape({kAnySize, kAnySize, x.size(1)})
      .dense();
  check_expert_count(call, "weights", weights.size(0));
  call.argument("expert_sizes", expert_sizes).integer().shape({weights.size(0)});
  call.argument("out", out).dtype(x.dtype).shape({x.size(0), weights.size(1)}).dense().writable();
  const View<1> sizes = call.readable(expert_sizes);
  for (int64_t expert = 0, left = x.size(0); sizes && expert < weights.size(0); ++expert) {
    call.require_index("expert_sizes", sizes.integer(expert), 0, left + 1);
    left -= sizes.integer(expert);
  }
  if (out.elements() > 0 && weights.size(0) > 0) {
    run_group_gemm(call, out, x, weights, expert_sizes);
  }
}

void moe_output_reduce_sum(Context& context, const Tensor& out, const Tensor& y,
                           const Tensor& topk_weights, const Tensor& src_dst, float scale) {
  Call call("moe_output_reduce_sum", context, y.device);
  call.argument("y", y).floating().shape({kAnySize, kAnySize}).dense();
  call.argument("topk_weights", topk_weights).floating().shape({kAnySize, kAnySize});
  call.argument("src_dst", src_dst).integer().shape({topk_weights.elements()});
  call.argument("out", out)
      .dtype(y.dtype)
      .shape({topk_weights.size(0), y.size(1)})
      .dense()
      .writable();
  call.require_indices("src_dst", src_dst, kAnyNegative, y.size(0));
  CombineProblem problem = combine_problem(out, y, topk_weights);
  problem.src_dst = src_dst;
  problem.scale = scale;
  if (out.elements() > 0) combine_kernel.run(call, problem);
}

}  // namespace hotops
