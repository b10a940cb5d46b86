// torch.ops.hotops. Every op writes into its arguments and returns nothing, so none needs a shape
// function: the Python wrappers allocate.
#include "hotops/hotops.h"
#include "ops/screen/screen.h"
#include "torch/binding.h"

namespace hotops::torch_host {
namespace {

using In = const Tensor&;
using Maybe = const Optional&;
using List = const std::vector<Tensor>&;

void rms_norm(Context& context, In out, In x, In weight, float eps, float offset, Maybe gate,
              Maybe residual, Maybe scale) {
  hotops::rms_norm(context, out, x, {weight, eps, offset}, gate, residual, scale);
}

void fused_add_rms_norm(Context& context, In x, In residual, In weight, float eps, float offset) {
  hotops::fused_add_rms_norm(context, x, residual, {weight, eps, offset});
}

void rotary_embedding(Context& context, In positions, In query, Maybe key, int64_t head_size,
                      In cos_sin, bool is_neox) {
  hotops::rotary_embedding(context, query, key, head_size, {positions, cos_sin, is_neox});
}

void rope_and_cache(Context& context, In positions, In query, In key, In value, In cos_sin,
                    In key_cache, In value_cache, In slots, bool is_neox, Maybe query_norm,
                    Maybe key_norm, float eps, float offset, float k_scale, float v_scale,
                    Maybe value_norm) {
  hotops::rope_and_cache(context, query, key, value, {positions, cos_sin, is_neox},
                         {key_cache, value_cache, k_scale, v_scale}, slots,
                         {query_norm, key_norm, eps, offset, value_norm});
}

void latent_rope_and_cache(Context& context, In out, In positions, In query, In rows,
                           In norm_weight, In cos_sin, In cache, In slots, bool is_neox, float eps,
                           float offset) {
  hotops::latent_rope_and_cache(context, out, query, rows, {norm_weight, eps, offset},
                                {positions, cos_sin, is_neox}, cache, slots);
}

void linear(Context& context, In out, In x, In weight, Maybe bias) {
  hotops::linear(context, out, x, weight, bias);
}

void fused_linear(Context& context, In out, Maybe norm_out, In x, List weights, List biases,
                  Maybe norm_weight, float eps, float offset, Activation activation,
                  Maybe residual) {
  hotops::fused_linear(context, out, x, weights, biases,
                       {{norm_weight, eps, offset}, norm_out, activation, residual});
}

void lora(Context& context, In out, In x, In y, List a, List b, Maybe indices,
          const std::vector<double>& scales, const std::vector<int64_t>& starts,
          Activation activation) {
  const auto require_one_each = [&](const char* name, size_t count, bool may_be_empty) {
    if (count == a.size() || (may_be_empty && count == 0)) return;
    throw ArgumentError(std::string("lora: ") + name + " has length " + std::to_string(count) +
                        ", needs that of lora_a, " + std::to_string(a.size()));
  };
  require_one_each("lora_b", b.size(), false);
  require_one_each("scales", scales.size(), true);
  require_one_each("starts", starts.size(), true);
  std::vector<LoraSlice> slices;
  slices.reserve(a.size());
  int64_t end = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    const float scale = scales.empty() ? 1 : static_cast<float>(scales[i]);
    slices.push_back({a[i], b[i], starts.empty() ? end : starts[i], scale});
    end += b[i].size(1);
  }
  hotops::lora(context, out, x, y, slices, indices, activation);
}

void reshape_and_cache(Context& context, In key, In value, In key_cache, In value_cache, In slots,
                       float k_scale, float v_scale) {
  hotops::reshape_and_cache(context, key, value, {key_cache, value_cache, k_scale, v_scale}, slots);
}

void paged_attention(Context& context, In out, Maybe lse, In query, In key_cache, In value_cache,
                     In tables, In seq_lens, std::optional<float> scale, int64_t window_left,
                     float softcap, Maybe slopes, Maybe sinks, Maybe gate, float k_scale,
                     float v_scale, int64_t value_size) {
  hotops::paged_attention(context, out, query, {key_cache, value_cache, k_scale, v_scale},
                          {tables, seq_lens},
                          {scale, window_left, softcap, slopes, sinks, gate, lse, value_size});
}

void flash_attn_with_block_tables(Context& context, In out, Maybe lse, In query, In key_cache,
                                  In value_cache, In tables, In cu_seqlens, In seq_lens,
                                  int64_t max_seqlen, bool causal, int64_t window_right,
                                  std::optional<float> scale, int64_t window_left, float softcap,
                                  Maybe slopes, Maybe sinks, Maybe gate, float k_scale,
                                  float v_scale, int64_t max_seqlen_k, int64_t value_size) {
  hotops::flash_attn_with_block_tables(
      context, out, query, {key_cache, value_cache, k_scale, v_scale}, {tables, seq_lens},
      {cu_seqlens, max_seqlen, causal, window_right, max_seqlen_k},
      {scale, window_left, softcap, slopes, sinks, gate, lse, value_size});
}

Scoring scoring(bool sigmoid) { return sigmoid ? Scoring::sigmoid : Scoring::softmax; }

std::optional<ClampedSwiGLU> clamped(std::optional<float> alpha, float limit) {
  return alpha ? std::optional(ClampedSwiGLU{*alpha, limit}) : std::nullopt;
}

void topk_softmax(Context& context, In weights, In ids, In logits, int64_t topk, bool renormalize,
                  bool sigmoid, Maybe selection_bias, int64_t groups, int64_t topk_groups,
                  float scale, Maybe expert_scales, float logit_scale) {
  hotops::topk_softmax(
      context, {weights, ids}, logits, topk, renormalize,
      {scoring(sigmoid), selection_bias, groups, topk_groups, scale, expert_scales, logit_scale});
}

void moe_compute_token_index(Context& context, In src_dst, In dst_src, In sizes, In ids,
                             int64_t experts, int64_t start) {
  hotops::moe_compute_token_index(context, {src_dst, dst_src, sizes}, ids, experts, start);
}

void fused_experts(Context& context, In out, In x, In weights, In ids, In w13, In w2, int64_t start,
                   Maybe gate, Maybe up, Maybe down, Maybe shared_logits, Maybe residual,
                   Activation activation, std::optional<float> alpha, float limit, Maybe w13_bias,
                   Maybe w2_bias, bool interleaved) {
  hotops::fused_experts(context, out, x, {weights, ids},
                        {w13,
                         w2,
                         start,
                         {gate, up, down, shared_logits},
                         activation,
                         clamped(alpha, limit),
                         w13_bias,
                         w2_bias,
                         interleaved},
                        residual);
}

void fused_moe(Context& context, In out, In x, Maybe logits, In w13, In w2, int64_t topk,
               bool renormalize, int64_t start, Maybe gate, Maybe up, Maybe down,
               Maybe shared_logits, Maybe residual, Activation activation,
               std::optional<float> alpha, float limit, Maybe w13_bias, Maybe w2_bias,
               bool interleaved, bool sigmoid, Maybe selection_bias, int64_t groups,
               int64_t topk_groups, float scale, Maybe expert_scales, float logit_scale,
               Maybe router_weight, Maybe norm_weight, Maybe shared_weight, float eps,
               float offset) {
  const Experts experts{w13,        w2,
                        start,      {gate, up, down, shared_logits},
                        activation, clamped(alpha, limit),
                        w13_bias,   w2_bias,
                        interleaved};
  const RoutingRule rule{scoring(sigmoid), selection_bias, groups, topk_groups, scale,
                         expert_scales,    logit_scale};
  if (logits || !(router_weight || norm_weight))
    return hotops::fused_moe(context, out, x, logits, experts, topk, renormalize, residual, rule);
  const RouterWeights router{router_weight, {norm_weight, eps, offset}, shared_weight};
  fused_moe_with_router(context, out, x, router, experts, topk, renormalize, residual, rule);
}

void causal_conv1d(Context& context, In out, In x, In weight, In state, In slots, In cu_seqlens,
                   Maybe bias, Activation activation, Maybe has_state, int64_t pad_slot,
                   Maybe checkpoints) {
  hotops::causal_conv1d(context, out, x, {weight, state, bias},
                        {slots, cu_seqlens, has_state, pad_slot, checkpoints}, activation);
}

void gated_delta_rule(Context& context, In out, In q, In k, In v, In g, In beta, In state, In slots,
                      In cu_seqlens, std::optional<float> scale, bool l2norm, Maybe has_state,
                      int64_t pad_slot, Maybe checkpoints) {
  hotops::gated_delta_rule(context, out, {q, k, v, g, beta}, state,
                           {slots, cu_seqlens, has_state, pad_slot, checkpoints}, scale, l2norm);
}

void fused_delta_net(Context& context, In out, In qkv, In z, In a, In b, In conv_weight, In a_log,
                     In dt_bias, In norm_weight, In conv_state, In state, In slots,
                     Maybe cu_seqlens, Maybe conv_bias, float eps, Maybe has_state,
                     int64_t pad_slot, Maybe checkpoints, Maybe draft_slots, Maybe accepted) {
  hotops::fused_delta_net(context, out, qkv, z, {conv_weight, conv_state, conv_bias},
                          {a, b, a_log, dt_bias}, {norm_weight, eps}, state,
                          {slots, cu_seqlens, has_state, pad_slot, checkpoints},
                          {draft_slots, accepted});
}

void sample(Context& context, In ids, In logits, In seeds, In offsets, double temperature,
            Maybe temperatures, int64_t top_k, Maybe top_ks, double top_p, Maybe top_ps,
            double min_p, Maybe min_ps, Maybe peaks) {
  hotops::sample(context, ids, logits, seeds, offsets,
                 {{temperature, temperatures},
                  {static_cast<double>(top_k), top_ks},
                  {top_p, top_ps},
                  {min_p, min_ps}},
                 peaks);
}

void rejection_sample(Context& context, In ids, In counts, In logits, In drafts, In seeds,
                      In offsets, double temperature, Maybe temperatures, int64_t top_k,
                      Maybe top_ks, double top_p, Maybe top_ps, double min_p, Maybe min_ps,
                      Maybe peaks) {
  hotops::rejection_sample(context, ids, counts, logits, drafts, seeds, offsets,
                           {{temperature, temperatures},
                            {static_cast<double>(top_k), top_ks},
                            {top_p, top_ps},
                            {min_p, min_ps}},
                           peaks);
}

void rescore_logits(Context& context, In logits, In x, In weight, Maybe bias) {
  hotops::rescore_logits(context, logits, x, weight, bias);
}

void pack_weight(Context& context, In out, In codes, In scales, Maybe zero_points, Maybe mins,
                 Maybe super_scales, Maybe super_mins) {
  hotops::pack_weight(context, out, {codes, scales, zero_points, mins, super_scales, super_mins});
}

void fill_screen(Context& context, In codes, In spans, In weight) {
  hotops::fill_screen(context, {codes, spans}, weight);
}

void screened_linear(Context& context, In out, In x, In weight, In codes, In spans, int64_t top_k,
                     bool whole) {
  hotops::screened_linear(context, out, x, weight, {codes, spans}, top_k, whole);
}

constexpr bool kWithFormats = true;

struct Op {
  const char* name;
  void (*function)(StableIValue*, uint64_t, uint64_t);
  const char* parameters;
};

constexpr Op kOps[] = {
    {"rms_norm", boxed<rms_norm>,
     "Tensor(a!) out, Tensor x, Tensor weight, float eps, float weight_offset, Tensor? gate, "
     "Tensor? residual=None, Tensor? scale=None"},
    {"fused_add_rms_norm", boxed<fused_add_rms_norm>,
     "Tensor(a!) x, Tensor(b!) residual, Tensor weight, float eps, float weight_offset"},
    {"silu_and_mul", boxed<silu_and_mul>, "Tensor(a!) out, Tensor x"},
    {"gelu_and_mul", boxed<gelu_and_mul>, "Tensor(a!) out, Tensor x, bool tanh_approximation"},
    {"rotary_embedding", boxed<rotary_embedding>,
     "Tensor positions, Tensor(a!) query, Tensor(b!)? key, int head_size, Tensor cos_sin_cache, "
     "bool is_neox"},
    {"rope_and_cache", boxed<rope_and_cache>,
     "Tensor positions, Tensor(a!) query, Tensor key, Tensor value, Tensor cos_sin_cache, "
     "Tensor(b!) key_cache, Tensor(c!) value_cache, Tensor slot_mapping, bool is_neox, "
     "Tensor? query_norm, Tensor? key_norm, float eps, float weight_offset, float k_scale=1.0, "
     "float v_scale=1.0, Tensor? value_norm=None"},
    {"latent_rope_and_cache", boxed<latent_rope_and_cache>,
     "Tensor(a!) out, Tensor positions, Tensor query, Tensor rows, Tensor norm_weight, "
     "Tensor cos_sin_cache, Tensor(b!) cache, Tensor slot_mapping, bool is_neox, float eps, "
     "float weight_offset"},
    {"head_linear", boxed<head_linear>, "Tensor(a!) out, Tensor x, Tensor weight, bool transposed"},
    {"linear", boxed<linear, kWithFormats>,
     "Tensor(a!) out, Tensor x, Tensor weight, Tensor? bias, int[] formats=[]"},
    {"embedding", boxed<embedding, kWithFormats>,
     "Tensor(a!) out, Tensor ids, Tensor weight, int[] formats=[]"},
    {"fused_linear", boxed<fused_linear, kWithFormats>,
     "Tensor(a!) out, Tensor(b!)? norm_out, Tensor x, Tensor[] weights, Tensor[] biases, "
     "Tensor? norm_weight, float eps, float weight_offset, int activation, Tensor? residual, int[] "
     "formats=[]"},
    {"lora", boxed<lora>,
     "Tensor(a!) out, Tensor x, Tensor y, Tensor[] lora_a, Tensor[] lora_b, Tensor? indices, "
     "float[] scales, int[] starts, int activation"},
    {"reshape_and_cache", boxed<reshape_and_cache>,
     "Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slot_mapping, "
     "float k_scale=1.0, float v_scale=1.0"},
    {"copy_blocks", boxed<copy_blocks>, "Tensor(a!) cache, Tensor pairs"},
    {"paged_attention", boxed<paged_attention>,
     "Tensor(a!) out, Tensor(b!)? lse, Tensor query, Tensor key_cache, Tensor value_cache, "
     "Tensor block_tables, Tensor seq_lens, float? scale, int window_left, float softcap, "
     "Tensor? alibi_slopes, Tensor? sinks, Tensor? gate, float k_scale=1.0, float v_scale=1.0, int "
     "value_size=0"},
    {"flash_attn_with_block_tables", boxed<flash_attn_with_block_tables>,
     "Tensor(a!) out, Tensor(b!)? lse, Tensor query, Tensor key_cache, Tensor value_cache, "
     "Tensor block_tables, Tensor cu_seqlens_q, Tensor seq_lens, SymInt max_seqlen_q, bool causal, "
     "int window_right, float? scale, int window_left, float softcap, Tensor? alibi_slopes, "
     "Tensor? sinks, Tensor? gate, float k_scale=1.0, float v_scale=1.0, SymInt max_seqlen_k=0, "
     "int value_size=0"},
    {"topk_softmax", boxed<topk_softmax>,
     "Tensor(a!) weights, Tensor(b!) ids, Tensor logits, int topk, bool renormalize, bool "
     "sigmoid=False, Tensor? selection_bias=None, int groups=1, int topk_groups=1, float "
     "scale=1.0, Tensor? expert_scales=None, float logit_scale=1.0"},
    {"moe_compute_token_index", boxed<moe_compute_token_index>,
     "Tensor(a!) src_dst, Tensor(b!) dst_src, Tensor(c!) expert_sizes, Tensor topk_ids, "
     "int num_experts, int expert_start"},
    {"moe_expand_input", boxed<moe_expand_input>,
     "Tensor(a!) out, Tensor x, Tensor dst_src, int topk"},
    {"moe_group_gemm", boxed<moe_group_gemm, kWithFormats>,
     "Tensor(a!) out, Tensor x, Tensor weights, Tensor expert_sizes, int[] formats=[]"},
    {"moe_output_reduce_sum", boxed<moe_output_reduce_sum>,
     "Tensor(a!) out, Tensor y, Tensor topk_weights, Tensor src_dst, float scale"},
    {"fused_experts", boxed<fused_experts, kWithFormats>,
     "Tensor(a!) out, Tensor x, Tensor topk_weights, Tensor topk_ids, Tensor w13, Tensor w2, "
     "int expert_start, Tensor? shared_gate, Tensor? shared_up, Tensor? shared_down, "
     "Tensor? shared_logits, Tensor? residual, int activation=1, float? alpha=None, float "
     "limit=0.0, Tensor? w13_bias=None, Tensor? w2_bias=None, bool interleaved=False, int[] "
     "formats=[]"},
    {"fused_moe", boxed<fused_moe, kWithFormats>,
     "Tensor(a!) out, Tensor x, Tensor? router_logits, Tensor w13, Tensor w2, int topk, "
     "bool renormalize, int expert_start, Tensor? shared_gate, Tensor? shared_up, "
     "Tensor? shared_down, Tensor? shared_logits, Tensor? residual, int activation=1, float? "
     "alpha=None, float limit=0.0, Tensor? w13_bias=None, Tensor? w2_bias=None, bool "
     "interleaved=False, bool sigmoid=False, Tensor? selection_bias=None, int groups=1, int "
     "topk_groups=1, float scale=1.0, Tensor? expert_scales=None, float logit_scale=1.0, "
     "Tensor? router_weight=None, Tensor? norm_weight=None, Tensor? shared_weight=None, "
     "float eps=0.0, float weight_offset=0.0, int[] formats=[]"},
    {"causal_conv1d", boxed<causal_conv1d>,
     "Tensor(a!) out, Tensor x, Tensor weight, Tensor(b!) state, Tensor slots, Tensor cu_seqlens, "
     "Tensor? bias, int activation, Tensor? has_state, int pad_slot, "
     "Tensor? checkpoints=None"},
    {"gated_delta_rule", boxed<gated_delta_rule>,
     "Tensor(a!) out, Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor(b!) state, "
     "Tensor slots, Tensor cu_seqlens, float? scale, bool l2norm, Tensor? has_state, int pad_slot, "
     "Tensor? checkpoints=None"},
    {"fused_delta_net", boxed<fused_delta_net>,
     "Tensor(a!) out, Tensor qkv, Tensor z, Tensor a, Tensor b, Tensor conv_weight, Tensor a_log, "
     "Tensor dt_bias, Tensor norm_weight, Tensor(b!) conv_state, Tensor(c!) state, Tensor slots, "
     "Tensor? cu_seqlens, Tensor? conv_bias, float eps, Tensor? has_state, int pad_slot, "
     "Tensor? checkpoints=None, Tensor? draft_slots=None, Tensor? accepted=None"},
    {"sample", boxed<sample>,
     "Tensor(a!) ids, Tensor logits, Tensor seeds, Tensor offsets, float temperature, "
     "Tensor? temperatures, int top_k, Tensor? top_ks, float top_p, Tensor? top_ps, float min_p, "
     "Tensor? min_ps, Tensor(b!)? peaks=None"},
    {"rejection_sample", boxed<rejection_sample>,
     "Tensor(a!) ids, Tensor(b!) counts, Tensor logits, Tensor drafts, Tensor seeds, "
     "Tensor offsets, float temperature, Tensor? temperatures, int top_k, Tensor? top_ks, "
     "float top_p, Tensor? top_ps, float min_p, Tensor? min_ps, Tensor(c!)? peaks"},
    {"rescore_logits", boxed<rescore_logits>,
     "Tensor(a!) logits, Tensor x, Tensor weight, Tensor? bias"},
    {"screened_linear", boxed<screened_linear>,
     "Tensor(a!) out, Tensor x, Tensor weight, Tensor codes, Tensor spans, int top_k, bool whole"},
};

}  // namespace

STABLE_TORCH_LIBRARY(hotops, library) {
  for (const Op& op : kOps)
    library.def((std::string(op.name) + "(" + op.parameters + ") -> ()").c_str());
}

STABLE_TORCH_LIBRARY_IMPL(hotops, CPU, library) {
  for (const Op& op : kOps) library.impl(op.name, op.function);
}

STABLE_TORCH_LIBRARY_IMPL(hotops, CUDA, library) {
  for (const Op& op : kOps) library.impl(op.name, op.function);
}

// These prepare weights, so they are not among the ops.
STABLE_TORCH_LIBRARY(hotops_loading, library) {
  library.def(
      "pack_weight(Tensor(a!) out, Tensor codes, Tensor scales, Tensor? zero_points, Tensor? mins, "
      "Tensor? super_scales, Tensor? super_mins, int[] formats) -> ()");
  library.def("fill_screen(Tensor(a!) codes, Tensor(b!) spans, Tensor weight) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(hotops_loading, CPU, library) {
  library.impl("pack_weight", boxed<pack_weight, kWithFormats>);
  library.impl("fill_screen", boxed<fill_screen>);
}

STABLE_TORCH_LIBRARY_IMPL(hotops_loading, CUDA, library) {
  library.impl("fill_screen", boxed<fill_screen>);
}

}  // namespace hotops::torch_host
