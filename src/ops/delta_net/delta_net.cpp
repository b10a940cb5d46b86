#include "ops/delta_net/kernels.h"
#include "ops/delta_net/method.h"

namespace hotops {

Kernel<ConvProblem, ConvPolicy> conv_kernel("conv");
Kernel<DeltaRuleProblem, DeltaRulePolicy> delta_rule_kernel("delta_rule");
Kernel<DeltaStepProblem, DeltaStepPolicy> delta_step_kernel("delta_step");

namespace {

// `sequences` is readable.
void check_checkpoints(const Call& call, const Sequences& sequences, std::vector<bool>& taken) {
  for (int64_t s = 0; s < sequences.count; ++s) {
    const int64_t tokens = sequences.checkpoints.integer(s, 0);
    const int64_t slot = sequences.checkpoints.integer(s, 1);
    if (tokens == 0) continue;
    call.require_index("checkpoints", slot, 0, sequences.slot_count);
    call.require(!taken[slot] && slot != sequences.pad_slot, "checkpoints holds slot ", slot,
                 ", needs one that has no other use");
    call.require(sequences.checkpoint(s).slot == slot, "checkpoints holds ", tokens,
                 " tokens, needs a multiple of ", kCheckpointAlignment, " within the sequence");
    taken[slot] = true;
  }
}

void take_slot(const Call& call, const char* name, int64_t slot, const Sequences& sequences,
               std::vector<bool>& taken) {
  if (slot < 0 || slot == sequences.pad_slot) return;
  call.require_index(name, slot, 0, sequences.slot_count);
  call.require(!taken[slot], name, " holds ", slot, " twice, needs one for each sequence");
  taken[slot] = true;
}

// `sequences` is readable.
void check_slots(const Call& call, const Sequences& sequences, std::vector<bool>& taken) {
  for (int64_t s = 0; s < sequences.count; ++s) {
    if (!sequences.has_drafts(s)) {
      take_slot(call, "slots", sequences.slots.integer(s), sequences, taken);
      continue;
    }
    const int64_t tokens = sequences.start(s + 1) - sequences.start(s);
    call.require_index("accepted", sequences.accepted.integer(s), 0, sequences.draft_columns + 1);
    call.require(tokens <= sequences.draft_columns, "draft_slots has ", sequences.draft_columns,
                 " columns, needs one for each of a sequence's ", tokens, " tokens");
    for (int column = 0; sequences.origin(s).slot >= 0 && column < sequences.draft_columns;
         ++column)
      take_slot(call, "draft_slots", sequences.draft_slots.integer(s, column), sequences, taken);
    for (int column = 0; column < tokens; ++column) {
      call.require_index("draft_slots", sequences.draft_slots.integer(s, column), INT64_MIN,
                         sequences.slot_count);
    }
  }
}

// Returns how many tokens may have a state of their own.
int check_drafts(const Call& call, const DraftStates& drafts) {
  if (!drafts.slots && !drafts.accepted) return 1;
  const Argument slots =
      call.argument("draft_slots", drafts.slots).integer().shape({kAnySize, kAnySize});
  call.argument("accepted", drafts.accepted).integer().shape({drafts.slots.size(0)});
  const int64_t columns = drafts.slots.size(1);
  if (columns < 1 || columns > kMaxDraftColumns)
    slots.refuse(text(columns, " columns"), text("1 to ", kMaxDraftColumns));
  return static_cast<int>(columns);
}

Sequences checked(Call& call, const StatefulSequences& given, int64_t tokens, int64_t slot_count,
                  const DraftStates& drafts = {}) {
  const int64_t needed = drafts.slots ? drafts.slots.size(0) : given.cu_seqlens ? kAnySize : tokens;
  call.argument("slots", given.slots).integer().shape({needed});
  const int64_t count = given.slots.size(0);
  call.optional("cu_seqlens", given.cu_seqlens).integer().shape({count + 1});
  call.optional("has_state", given.has_state).dtype(DType::boolean).shape({count});
  call.optional("checkpoints", given.checkpoints).integer().shape({count, 2});
  call.require_offsets("cu_seqlens", given.cu_seqlens, tokens);
  Sequences sequences{count,           tokens,         given.slots,    given.cu_seqlens,
                      given.has_state, slot_count,     given.pad_slot, given.checkpoints,
                      drafts.slots,    drafts.accepted};
  if (drafts.slots) sequences.draft_columns = static_cast<int>(drafts.slots.size(1));
  if (drafts.slots && !given.cu_seqlens) {
    const int64_t length = count > 0 ? tokens / count : 0;
    call.require(length * count == tokens && length <= sequences.draft_columns, "qkv has ", tokens,
                 " tokens, needs cu_seqlens or the same number for each of draft_slots' ", count,
                 " rows, at most ", sequences.draft_columns);
    sequences.length = static_cast<int>(length);
  }

  Sequences on_host = sequences;
  on_host.slots = call.readable(given.slots);
  if (!on_host.slots) return sequences;
  on_host.cu_seqlens = call.readable(given.cu_seqlens);
  on_host.checkpoints = call.readable(given.checkpoints);
  on_host.draft_slots = call.readable(drafts.slots);
  on_host.accepted = call.readable(drafts.accepted);
  std::vector<bool> taken(slot_count);
  check_slots(call, on_host, taken);
  if (given.checkpoints) check_checkpoints(call, on_host, taken);
  return sequences;
}

struct ConvNames {
  const char *weight, *state, *bias;
};

void check_convolution(const Call& call, const ConvNames& names, const Tensor& x,
                       const Convolution& conv, int draft_columns = 1) {
  const int64_t channels = x.size(1);
  const Argument weight = call.argument(names.weight, conv.weight);
  weight.dtype_or_float32(x.dtype).shape({channels, kAnySize});
  const int64_t taps = conv.weight.size(1);
  if (taps < 1 || taps > kMaxTaps) weight.refuse(text(taps, " taps"), text("1 to ", kMaxTaps));
  call.argument(names.state, conv.state)
      .dtype(x.dtype)
      .shape({kAnySize, channels, taps - 1 + draft_columns - 1})
      .writable();
  call.optional(names.bias, conv.bias).dtype_or_float32(x.dtype).shape({channels});
}

ConvProblem conv_problem(const Tensor& out, const Tensor& x, const Convolution& conv, bool silu,
                         const Sequences& sequences) {
  const ConvShape shape{x.dtype, x.size(0), x.size(1), static_cast<int>(conv.weight.size(1)),
                        in_whole_packs(out, x)};
  return {shape, {conv.weight, conv.bias, conv.state, silu}, out, x, sequences};
}

// `values` is [T, v_heads, Dv].
void check_state(const Call& call, const Tensor& state, const Tensor& values, int64_t key_size) {
  const Argument argument = call.argument("state", state).dtype(DType::float32);
  argument.shape({kAnySize, values.size(1), values.size(2), key_size}).writable();
  for (const int64_t size : {state.size(2), state.size(3)}) {
    if (size < 1 || size > kMaxDeltaHeadSize) {
      argument.refuse(text("head size ", size), text("1 to ", kMaxDeltaHeadSize));
    }
  }
}

DeltaShape delta_shape(const Tensor& values, int64_t key_heads, const Tensor& state) {
  return {values.dtype,
          values.size(0),
          static_cast<int>(key_heads),
          static_cast<int>(state.size(1)),
          static_cast<int>(state.size(3)),
          static_cast<int>(state.size(2)),
          in_whole_packs(state)};
}

float default_scale(const Tensor& state) {
  return 1 / std::sqrt(static_cast<float>(state.size(3)));
}

DeltaRuleProblem rule_problem(const Tensor& out, const Tensor& q, const Tensor& k, const Tensor& v,
                              const Gates& gates, const Tensor& state, const Sequences& sequences) {
  const DeltaRuleShape shape{delta_shape(v, k.size(1), state), sequences.count,
                             in_whole_packs(out, q, k, v)};
  return {shape, out, q, k, v, gates, state, sequences, default_scale(state)};
}

}  // namespace

void causal_conv1d(Context& context, const Tensor& out, const Tensor& x,
                   const Convolution& convolution, const StatefulSequences& sequences,
                   Activation activation) {
  Call call("causal_conv1d", context, x.device);
  call.argument("x", x).floating().shape({kAnySize, kAnySize}).dense();
  check_convolution(call, {"weight", "state", "bias"}, x, convolution);
  call.argument("out", out).like(x).dense().writable();
  const bool silu = activation == Activation::silu;
  call.require(silu || activation == Activation::none, "activation is a GELU, needs silu or none");
  const Sequences batch = checked(call, sequences, x.size(0), convolution.state.size(0));
  if (batch.count * x.size(1) > 0)
    conv_kernel.run(call, conv_problem(out, x, convolution, silu, batch));
}

void gated_delta_rule(Context& context, const Tensor& out, const DeltaInputs& inputs,
                      const Tensor& state, const StatefulSequences& sequences,
                      std::optional<float> scale, bool l2norm) {
  const auto& [q, k, v, g, beta] = inputs;
  Call call("gated_delta_rule", context, q.device);
  call.argument("q", q).floating().shape({kAnySize, kAnySize, kAnySize}).dense();
  call.argument("k", k).like(q).dense();
  const Argument values =
      call.argument("v", v).dtype(q.dtype).shape({q.size(0), kAnySize, kAnySize}).dense();
  if (q.size(1) == 0 || v.size(1) % q.size(1) != 0) {
    values.refuse(text(v.size(1), " heads"), text("a multiple of q's ", q.size(1)));
  }
  call.argument("g", g).floating().shape({v.size(0), v.size(1)});
  call.argument("beta", beta).floating().shape({v.size(0), v.size(1)});
  check_state(call, state, v, q.size(2));
  call.argument("out", out).like(v).dense().writable();
  const Sequences batch = checked(call, sequences, v.size(0), state.size(0));

  DeltaRuleProblem problem = rule_problem(out, q, k, v, {g, beta, {}, {}}, state, batch);
  problem.scale = scale.value_or(problem.scale);
  problem.l2norm = l2norm;
  if (batch.count * v.size(1) > 0) delta_rule_kernel.run(call, problem);
}

void fused_delta_net(Context& context, const Tensor& out, const Tensor& qkv, const Tensor& z,
                     const Convolution& convolution, const DeltaGates& gates, const Norm& norm,
                     const Tensor& state, const StatefulSequences& sequences) {
  fused_delta_net(context, out, qkv, z, convolution, gates, norm, state, sequences, {});
}

void fused_delta_net(Context& context, const Tensor& out, const Tensor& qkv, const Tensor& z,
                     const Convolution& convolution, const DeltaGates& gates, const Norm& norm,
                     const Tensor& state, const StatefulSequences& sequences,
                     const DraftStates& drafts) {
  Call call("fused_delta_net", context, qkv.device);
  const Argument mixed = call.argument("qkv", qkv).floating().shape({kAnySize, kAnySize}).dense();
  const int64_t tokens = qkv.size(0);
  call.argument("z", z).dtype(qkv.dtype).shape({tokens, kAnySize, kAnySize}).dense();
  check_state(call, state, z, kAnySize);
  const int64_t heads = z.size(1);
  const int64_t key_size = state.size(3);
  const int64_t key_columns = (qkv.size(1) - heads * z.size(2)) / 2;
  const int64_t key_heads = key_columns / key_size;
  if (key_heads < 1 || heads % key_heads != 0 ||
      2 * key_heads * key_size + heads * z.size(2) != qkv.size(1)) {
    mixed.refuse(text("width ", qkv.size(1)),
                 text("2 * k_heads * ", key_size, " + ", heads * z.size(2),
                      ", where k_heads divides ", heads));
  }
  check_convolution(call, {"conv_weight", "conv_state", "conv_bias"}, qkv, convolution,
                    check_drafts(call, drafts));
  call.argument("conv_state", convolution.state).shape({state.size(0), kAnySize, kAnySize});
  call.argument("a", gates.a).floating().shape({tokens, heads});
  call.argument("b", gates.b).floating().shape({tokens, heads});
  call.argument("a_log", gates.a_log).floating().shape({heads});
  call.argument("dt_bias", gates.dt_bias).floating().shape({heads});
  call.argument("norm_weight", norm.weight).dtype_or_float32(z.dtype).shape({z.size(2)}).dense();
  call.argument("out", out).like(z).dense().writable();
  const Sequences batch = checked(call, sequences, tokens, state.size(0), drafts);

  DeltaNetMethodShape shape{delta_shape(z, key_heads, state)};
  shape.ragged = static_cast<bool>(sequences.cu_seqlens);
  shape.taps = convolution.weight.size(1);
  shape.mixed_dtypes = convolution.weight.dtype != qkv.dtype ||
                       (convolution.bias && convolution.bias.dtype != qkv.dtype);
  shape.has_drafts = static_cast<bool>(drafts.slots);
  call.require(!shape.has_drafts || shape.suits_the_step(), "conv_weight has ", shape.taps,
               " taps of ", name_of(convolution.weight.dtype), ", and drafts need at most ",
               DeltaStepPolicy::kMaxTaps, ", with the weight and the bias in qkv's dtype");
  if (batch.count * heads == 0) return;

  const Gates raw{gates.a, gates.b, gates.a_log, gates.dt_bias};
  const auto run_step = [&] {
    const int longest = shape.ragged ? batch.draft_columns : greater(batch.length, 1);
    const bool settled =
        call.is_settled({convolution.weight, convolution.bias, convolution.state, state,
                         sequences.slots, sequences.cu_seqlens, sequences.has_state, drafts.slots,
                         drafts.accepted, gates.a_log, gates.dt_bias, norm.weight});
    delta_step_kernel.run(
        call, {{shape, batch.count, shape.has_drafts ? longest : 0, batch.draft_columns, settled},
               out,
               z,
               qkv,
               static_cast<int>(shape.taps),
               {convolution.weight, convolution.bias, convolution.state},
               raw,
               state,
               norm,
               batch,
               default_scale(state)});
  };
  if (call.on_gpu() && select_method(call, "delta_net_method", shape) == DeltaNetMethod::step)
    return run_step();
  const Tensor convolved = call.scratch(qkv.dtype, {tokens, qkv.size(1)});
  const Tensor q = convolved.slice(1, 0, key_columns).split(1, key_heads, key_size);
  const Tensor k = convolved.slice(1, key_columns, key_columns).split(1, key_heads, key_size);
  const Tensor v =
      convolved.slice(1, 2 * key_columns, heads * z.size(2)).split(1, heads, z.size(2));
  conv_kernel.run(call, conv_problem(convolved, qkv, convolution, true, batch));
  DeltaRuleProblem rule = rule_problem(out, q, k, v, raw, state, batch);
  rule.offers_norm = in_whole_packs(z, norm.weight);
  rule.z = z;
  rule.norm = norm;
  if (!call.on_gpu()) delta_rule_kernel.run(call, rule);
  const bool is_normed = call.on_gpu() && delta_rule_kernel.run_on_gpu(call, rule).takes_norm;
  NormProblem gated_norm = norm_problem(out, out, norm, z);
  gated_norm.keeps_zero_rows = true;
  if (sequences.cu_seqlens) gated_norm.live_tokens = sequences.cu_seqlens.slice(0, batch.count, 1);
  gated_norm.token_rows = heads;
  if (tokens > 0 && !is_normed) norm_kernel.run(call, gated_norm);
  // A GPU's chain has taken the sequences with drafts for padding.
  if (call.on_gpu() && shape.has_drafts) run_step();
}

}  // namespace hotops
