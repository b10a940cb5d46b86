// fused_experts and fused_moe: picks a method for the number of tokens, and chains its kernels.
#include <utility>

#include "core/lookahead.h"
#include "ops/linear/kernels.h"
#include "ops/moe/few_tokens.h"
#include "ops/moe/method.h"

namespace hotops {

Kernel<TokenProblem<TokenUpShape>, ProductPolicy> token_up_kernel("token_up");
Kernel<TokenProblem<TokenDownShape>, ProductPolicy> token_down_kernel("token_down");
Kernel<FewTokenProblem<ExpertUpShape>, ProductPolicy> expert_up_kernel("expert_up");
Kernel<FewTokenProblem<ExpertDownShape>, ProductPolicy> expert_down_kernel("expert_down");
Kernel<PackedExpertsProblem<PackedExpertsShape>, SlabPolicy> packed_up_kernel("packed_up");
Kernel<PackedExpertsProblem<PackedExpertsShape>, SlabPolicy> packed_down_kernel("packed_down");
Kernel<PackedExpertsProblem<PackedTokenDownShape>, SlabPolicy> packed_token_down_kernel(
    "packed_token_down");
Kernel<EpilogueProblem, RowPolicy> epilogue_kernel("expert_epilogue");

namespace {

Gating gating_of(const Experts& experts) {
  if (experts.clamped) return {experts.clamped->alpha, 0, 1, experts.clamped->limit};
  // (1 + tanh(y)) / 2 is sigmoid(2y).
  constexpr float kGelu = 1.5957691216057308F;
  return experts.activation == Activation::gelu_tanh ? Gating{kGelu, 0.044715F * kGelu} : Gating{};
}

ExpertEpilogue epilogue_of(const Experts& experts) {
  const bool is_plain = experts.activation == Activation::silu && !experts.clamped &&
                        !experts.w13_bias && !experts.w2_bias && !experts.interleaved;
  return {is_plain, experts.interleaved, gating_of(experts), experts.w13_bias, experts.w2_bias};
}

// What is yet to give a mixture its logits and its x.
struct RouterProduct {
  Tensor logits, x;
  std::vector<Tensor> weights;
  LinearFusions fusions;

  void run(Call& call) const { run_linear(call, logits, x, weights, {}, fusions); }

  LinearProblem with_fused_norm(const Call& call) const {
    LinearProblem problem = linear_problem(logits, x, weights, {}, fusions);
    problem.normed = true;
    problem.norm = fusions.norm;
    problem.settled = call.is_settled(weights) && call.is_settled({fusions.norm.weight});
    return problem;
  }
};

struct Mixture {
  const Tensor& out;
  const Tensor& x;
  const Experts& experts;
  const Tensor& residual;
  Routing routing;
  TopkProblem router;  // if it has logits, the routing is yet to be computed
  const RouterProduct* pending = nullptr;
  ExpertEpilogue epilogue = epilogue_of(experts);

  int64_t tokens() const { return x.size(0); }
  int64_t hidden() const { return x.size(1); }
  int64_t choices() const { return routing.ids.elements(); }
  int64_t width() const { return experts.w2.size(2); }
  int count() const { return static_cast<int>(experts.w2.size(0)); }
  LocalIds expert_of() const { return {routing.ids, experts.start, count()}; }

  bool has_packed_weights() const {
    const SharedExpert& shared = experts.shared;
    return is_packed(experts.w13) || is_packed(experts.w2) || is_packed(shared.gate_proj) ||
           is_packed(shared.up_proj) || is_packed(shared.down_proj);
  }
};

void check_epilogue(const Call& call, const Experts& experts, DType dtype) {
  const Tensor& w13 = experts.w13;
  call.optional("w13_bias", experts.w13_bias)
      .dtype(dtype)
      .shape({w13.size(0), w13.size(1)})
      .dense();
  call.optional("w2_bias", experts.w2_bias).dtype(dtype).shape({w13.size(0), w13.size(2)}).dense();
  const bool is_gelu = experts.activation == Activation::gelu_tanh && !experts.clamped;
  call.require(experts.activation == Activation::silu || is_gelu,
               "activation needs to be silu, clamped or not, or gelu_tanh");
  if (!experts.clamped) return;
  const auto [alpha, limit] = *experts.clamped;
  call.require(std::isfinite(alpha), "activation.alpha is ", alpha, ", needs a finite number");
  call.require(limit > 0, "activation.limit is ", limit, ", needs a positive number");
}

void check(const Call& call, const Mixture& m) {
  const DType dtype = m.x.dtype;
  const Argument w13 = call.argument("w13", m.experts.w13).dtype_or_packed(dtype);
  w13.shape({kAnySize, kAnySize, m.hidden()}).dense();
  const int64_t rows = m.experts.w13.size(1);
  if (rows == 0 || rows % 2 != 0)
    w13.refuse(text(rows, " rows per expert"), "a positive, even number");
  call.require(greater(rows, m.hidden()) <= kMaxDepth, "w13 has an axis of over 2^30");
  check_expert_count(call, "w13", m.experts.w13.size(0));
  call.argument("w2", m.experts.w2)
      .dtype_or_packed(dtype)
      .shape({m.experts.w13.size(0), m.hidden(), rows / 2})
      .dense();
  check_epilogue(call, m.experts, dtype);
  call.require(m.experts.start >= 0, "expert_start is ", m.experts.start, ", needs at least 0");
  call.optional("residual", m.residual).like(m.x).dense();
  call.argument("out", m.out).like(m.x).dense().writable({"residual"});

  const SharedExpert& shared = m.experts.shared;
  if (!shared.gate_proj && !shared.up_proj && !shared.down_proj && !shared.logits) return;
  call.argument("shared_expert.gate_proj", shared.gate_proj)
      .dtype_or_packed(dtype)
      .shape({kAnySize, m.hidden()})
      .dense();
  call.argument("shared_expert.up_proj", shared.up_proj)
      .dtype_or_packed(dtype)
      .shape({shared.gate_proj.size(0), m.hidden()})
      .dense();
  call.argument("shared_expert.down_proj", shared.down_proj)
      .dtype_or_packed(dtype)
      .shape({m.hidden(), shared.gate_proj.size(0)})
      .dense();
  call.optional("shared_expert.logits", shared.logits).floating().shape({m.tokens()});
}

ExpertsShape shape_of(const Mixture& m) {
  const SharedExpert& shared = m.experts.shared;
  return {m.x.dtype,
          m.tokens(),
          static_cast<int>(m.routing.ids.size(1)),
          m.count(),
          m.router.experts,
          m.hidden(),
          m.width(),
          shared.gate_proj && shared.gate_proj.size(0) == m.width() && m.epilogue.is_plain,
          in_whole_packs(m.x, m.experts.w13, m.experts.w2, shared.gate_proj, shared.up_proj,
                         shared.down_proj)};
}

// The shared expert as two dense products, before its gate. Absent if there is none.
Tensor run_shared_expert(Call& call, const Mixture& m) {
  const SharedExpert& shared = m.experts.shared;
  if (!shared.gate_proj) return {};
  const Tensor hidden = call.scratch(m.x.dtype, {m.tokens(), shared.gate_proj.size(0)});
  const Tensor result = call.scratch(m.x.dtype, {m.tokens(), m.hidden()});
  const LinearUse use{/*unsplit=*/shape_of(m).shared};  // With fewer tokens it is an expert.
  run_linear(call, hidden, m.x, {shared.gate_proj, shared.up_proj}, {},
             {{}, {}, Activation::silu, {}}, use);
  run_linear(call, result, hidden, {shared.down_proj}, {}, {}, use);
  return result;
}

// Adds up the rows of y that src_dst names or, without it, each choice's own row.
void combine(Call& call, const Mixture& m, const Tensor& y, const Tensor& src_dst,
             const Tensor& shared) {
  CombineProblem problem = combine_problem(m.out, y, m.routing.weights);
  problem.aligned &= in_whole_packs(m.residual);
  problem.src_dst = src_dst;
  problem.expert_of = m.expert_of();
  problem.routing_is_older = !src_dst;
  problem.shared = shared;
  problem.shared_logits = m.experts.shared.logits;
  problem.residual = m.residual;
  combine_kernel.run(call, problem);
}

// Gates `products` into `out` or, without them, adds the second bias to it.
void run_epilogue(Call& call, const Mixture& m, const SortProblem& sort, const Tensor& out,
                  const Tensor& products = {}) {
  const bool aligned = in_whole_packs(out, products ? m.experts.w13_bias : m.experts.w2_bias);
  const RowShape shape{out.dtype, out.size(0), out.size(1), aligned};
  epilogue_kernel.run(call,
                      {shape, out, products, sort.dst_src, sort.topk, sort.expert_of, m.epilogue});
}

void run_sorted(Call& call, const Mixture& m) {
  const TokenIndex index{call.scratch(DType::int32, {m.choices()}),
                         call.scratch(DType::int32, {m.choices()}),
                         call.scratch(DType::int32, {m.count()})};
  const Tensor hidden = call.scratch(m.x.dtype, {m.choices(), m.width()});
  const Tensor y = call.scratch(m.x.dtype, {m.choices(), m.hidden()});
  const SortProblem sort = sort_problem(index, m.routing.ids, m.experts.start);
  sort_kernel.run(call, sort);
  if (m.choices() * m.count() > 0) {
    // The tiled products know only SwiGLU, which keeps their registers for the sums.
    const Tensor up =
        m.epilogue.is_plain ? hidden : call.scratch(m.x.dtype, {m.choices(), 2 * m.width()});
    run_group_gemm(call, up, m.x, m.experts.w13, index.expert_sizes, sort.dst_src, sort.topk);
    if (!m.epilogue.is_plain) run_epilogue(call, m, sort, hidden, up);
    run_group_gemm(call, y, hidden, m.experts.w2, index.expert_sizes);
    if (m.experts.w2_bias) run_epilogue(call, m, sort, y);
  }
  combine(call, m, y, index.src_dst, run_shared_expert(call, m));
}

FewTokenArguments few_token_arguments(Call& call, const Mixture& m, const ExpertsShape& shape) {
  const SharedExpert& shared = m.experts.shared;
  const Tensor& w13 = m.experts.w13;
  const auto half = [&](int index) {
    if (is_packed(w13)) return Tensor{};
    return m.experts.interleaved ? w13.split(1, m.width(), 2).select(2, index)
                                 : w13.slice(1, index * m.width(), m.width());
  };
  return {m.out,
          m.x,
          m.residual,
          {half(0), shared.gate_proj, m.count()},
          {half(1), shared.up_proj, m.count()},
          {m.experts.w2, shared.down_proj, m.count()},
          shared.logits,
          m.router,
          m.routing.weights,
          m.expert_of(),
          call.scratch(m.x.dtype, {m.tokens() * shape.slots(), m.width()}),
          {},
          m.epilogue};
}

// One of the two products with packed weights, without its arguments.
PackedExpertsProblem<PackedExpertsShape> packed_product(const Mixture& m, const ExpertsShape& shape,
                                                        bool is_up) {
  const SharedExpert& shared = m.experts.shared;
  PackedExpertsProblem<PackedExpertsShape> p{{{shape, is_up}}};
  const auto include = [&](WeightView& view, const Tensor& weight) {
    view = WeightView(weight);
    p.needs.include(weight, view);
  };
  include(p.routed_view, is_up ? m.experts.w13 : m.experts.w2);
  if (shape.shared) include(p.shared_views[0], is_up ? shared.gate_proj : shared.down_proj);
  if (shape.shared && is_up) include(p.shared_views[1], shared.up_proj);
  if (is_up) p.needs.align_to(m.width());
  p.needs.streamable &= in_whole_packs(m.x);
  return p;
}

void run_packed(Call& call, const Mixture& m, const ExpertsShape& shape,
                const FewTokenArguments& arguments, bool by_token) {
  auto up = packed_product(m, shape, true);
  auto down = packed_product(m, shape, false);
  static_cast<FewTokenArguments&>(up) = static_cast<FewTokenArguments&>(down) = arguments;
  up.by_token = by_token;
  packed_up_kernel.run(call, up);
  if (!by_token) return packed_down_kernel.run(call, down);
  packed_token_down_kernel.run(call, {{{static_cast<const PackedExpertsShape&>(down)}, arguments},
                                      down.routed_view,
                                      {down.shared_views[0]}});
}

void run_by_token(Call& call, const Mixture& m, const ExpertsShape& shape) {
  const FewTokenArguments arguments = few_token_arguments(call, m, shape);
  if (m.has_packed_weights()) return run_packed(call, m, shape, arguments, true);
  TokenProblem<TokenUpShape> up{{{shape}, arguments}};
  ProductPolicy policy = token_up_kernel.select(call, up);
  if (m.pending != nullptr) {
    if (const auto folded = fold_router(call, m.pending->with_fused_norm(call), policy))
      up.router = *folded;
    else
      m.pending->run(call);
  }
  token_up_kernel.run_with(call, up, policy);
  token_down_kernel.run(call, {{{shape}, arguments}, up.router});
}

void run_by_expert(Call& call, const Mixture& m, const ExpertsShape& shape) {
  const Tensor y = call.scratch(m.x.dtype, {m.tokens() * shape.slots(), m.hidden()});
  FewTokenArguments arguments = few_token_arguments(call, m, shape);
  arguments.y = y;
  const bool blocks_route = m.tokens() == 1 && !m.has_packed_weights();
  if (m.router.logits && !blocks_route) topk_kernel.run(call, m.router);
  if (m.has_packed_weights()) {
    run_packed(call, m, shape, arguments, false);
  } else {
    expert_up_kernel.run(call, {{shape}, arguments});
    expert_down_kernel.run(call, {{shape}, arguments});
  }
  combine(call, m, y, {},
          shape.shared ? y.slice(0, m.choices(), m.tokens()) : run_shared_expert(call, m));
}

ExpertsMethod method_of(const Call& call, const Mixture& m, ExpertsMethodShape shape) {
  if (!call.on_gpu() || m.choices() * m.count() == 0) return ExpertsMethod::sorted;
  if (m.has_packed_weights()) {
    // For few tokens, plain weights among packed ones have an order of their own.
    const auto up = packed_product(m, shape, true), down = packed_product(m, shape, false);
    const bool varies =
        call.hardware().batch_invariant && (up.needs.has_plain || down.needs.has_plain);
    if (varies || !can_skip_the_sort(call.hardware(), up, down)) return ExpertsMethod::sorted;
    shape.bits = up.needs.bits;
    shape.aligned = true;
  }
  auto methods = candidates(call.hardware(), shape);
  // A table names a method only where it beat the first. So one from a release with another first
  // shows its choice by the kernels that it has tuned.
  if (!call.winners().empty() &&
      call.winners().count("token_up " + shape.ExpertsShape::describe()) > 0) {
    std::stable_partition(methods.begin(), methods.end(),
                          [](const auto& x) { return x.kind == ExpertsMethod::by_token; });
  }
  return select_among(call, "experts_method", shape, methods).kind;
}

void run(Call& call, const Mixture& m) {
  if (m.x.elements() == 0) return;
  ExpertsMethodShape shape{shape_of(m)};
  shape.shared_apart = m.experts.shared.gate_proj && !shape.shared;
  shape.is_plain = m.epilogue.is_plain;
  const ExpertsMethod method = method_of(call, m, shape);
  // Before packed experts, folding the router gained nothing on an H200.
  const bool may_fold = method == ExpertsMethod::by_token && !m.has_packed_weights();
  if (m.pending != nullptr && !may_fold) m.pending->run(call);
  if (method == ExpertsMethod::by_token) return run_by_token(call, m, shape);
  if (method == ExpertsMethod::by_expert) return run_by_expert(call, m, shape);
  if (m.router.logits) topk_kernel.run(call, m.router);
  run_sorted(call, m);
}

void route_and_run(Call& call, Mixture m, const Tensor& logits, int64_t topk, bool renormalize,
                   const RoutingRule& rule) {
  check_rule(call, rule, logits.size(1), topk);
  m.routing = {call.scratch(DType::float32, {m.tokens(), topk}),
               call.scratch(DType::int32, {m.tokens(), topk})};
  check_ids(call, m.routing.ids);
  const TopkProblem router = topk_problem(m.routing, logits, renormalize, rule);
  check(call, m);
  if (m.x.elements() == 0) return;
  if (m.pending != nullptr) claim_lookahead(call, m.pending->weights);
  if (suits_topk_kernel(call, rule)) {
    m.router = router;
  } else {
    if (m.pending != nullptr) std::exchange(m.pending, nullptr)->run(call);
    run_topk(call, router, rule);
  }
  run(call, m);
}

}  // namespace

void fused_experts(Context& context, const Tensor& out, const Tensor& x, const Routing& routing,
                   const Experts& experts, const Tensor& residual) {
  Call call("fused_experts", context, x.device);
  call.argument("x", x).floating().shape({kAnySize, kAnySize}).dense();
  call.argument("topk_ids", routing.ids).shape({x.size(0), kAnySize});
  check_ids(call, routing.ids);
  call.argument("topk_weights", routing.weights).floating().shape({x.size(0), routing.ids.size(1)});
  const Mixture mixture{out, x, experts, residual, routing, {}};
  check(call, mixture);
  run(call, mixture);
}

void fused_moe(Context& context, const Tensor& out, const Tensor& x, const Tensor& router_logits,
               const Experts& experts, int64_t topk, bool renormalize, const Tensor& residual,
               const RoutingRule& rule) {
  Call call("fused_moe", context, x.device);
  call.argument("x", x).floating().shape({kAnySize, kAnySize}).dense();
  call.argument("router_logits", router_logits).shape({x.size(0), kAnySize});
  check_logits(call, "router_logits", router_logits, topk);
  route_and_run(call, {out, x, experts, residual}, router_logits, topk, renormalize, rule);
}

void fused_moe_with_router(Context& context, const Tensor& out, const Tensor& x,
                           const RouterWeights& router, const Experts& experts, int64_t topk,
                           bool renormalize, const Tensor& residual, const RoutingRule& rule) {
  Call call("fused_moe", context, x.device);
  call.argument("x", x).floating().shape({kAnySize, kAnySize}).dense();
  const int64_t tokens = x.size(0), hidden = x.size(1);
  call.argument("router.weight", router.weight).dtype(x.dtype).shape({kAnySize, hidden}).dense();
  call.optional("router.shared_weight", router.shared_weight)
      .dtype(x.dtype)
      .shape({1, hidden})
      .dense();
  call.argument("router.norm_weight", router.norm.weight)
      .dtype_or_float32(x.dtype)
      .shape({hidden})
      .dense();
  call.require(!router.shared_weight || (experts.shared.gate_proj && !experts.shared.logits),
               "router.shared_weight needs a shared_expert without logits");
  const int64_t count = router.weight.size(0);
  check_expert_count(call, "router.weight", count);
  call.require(topk >= 1 && topk <= count, "topk is ", topk, ", needs 1 to ", count);

  // Sigmoid scores differ by very little. Misaligned rows would cost a BLAS its fast kernels.
  const DType dtype = rule.scoring == Scoring::sigmoid ? DType::float32 : x.dtype;
  const int64_t columns = count + (router.shared_weight ? 1 : 0);
  const Tensor logits = call.scratch(dtype, {tokens, round_up(columns, 8)}).slice(1, 0, columns);
  const Tensor normed = call.scratch(x.dtype, {tokens, hidden});
  RouterProduct product{logits, x, {router.weight}, {router.norm, normed}};
  Experts gated = experts;
  if (router.shared_weight) {
    product.weights.push_back(router.shared_weight);
    gated.shared.logits = logits.select(1, count);
  }
  route_and_run(call, {out, normed, gated, residual, {}, {}, &product}, logits.slice(1, 0, count),
                topk, renormalize, rule);
}

}  // namespace hotops
