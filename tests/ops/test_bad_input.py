import inspect
import re

import pytest
import torch
from torch import bfloat16, float16, float32

import hotops
from harness import calls, check_refused
from harness.accuracy import same
from harness.examples import OPS, example
from harness.memory import Arena
from hotops import _control

ANY_FLOAT_DTYPE = {"router_logits", "shared_expert.logits", "beta", "a", "b", "dt_bias"}


def with_tensor(call, name, change):
    return call.map(lambda other, x: change(x) if other == name else x)


def called(name):
    """A pattern for how an error may name "weights[1]" or "shared_expert.up_proj"."""
    return re.sub(r"e?s?\[\d\]|^shared_expert\.", "", name)


@pytest.mark.parametrize("op", OPS)
def test_a_wrong_dtype(device, op):
    call = example(op).to(device)
    for name, tensor in call.tensors.items():
        floating = tensor.is_floating_point()
        for dtype in (torch.float64, torch.int32) if floating else (float32, torch.int16):
            check_refused(with_tensor(call, name, lambda x, to=dtype: x.to(to)), called(name))


@pytest.mark.parametrize("op", OPS)
def test_a_missing_tensor(device, op):
    call = example(op).to(device)
    parameters = inspect.signature(getattr(hotops, op)).parameters
    optional = {name for name, x in parameters.items() if x.default is None}
    optional |= {"shared_expert.logits", "key" if op == "rotary_embedding" else ""}
    lists = call.arguments.keys() & {"weights", "biases", "lora_a", "lora_b"}
    for name in (call.tensors.keys() | lists) - optional:
        missing = with_tensor(call, name, lambda x: None)
        if name in call.arguments:
            missing = call.replace(**{name: None})
        check_refused(missing, f": {re.escape(name)} is missing$")


@pytest.mark.parametrize("op", OPS)
def test_two_half_precisions(device, op):
    call = example(op).to(device)
    halves = [name for name, x in call.tensors.items() if x.dtype == bfloat16]
    for name in set(halves[1:]) - ANY_FLOAT_DTYPE:
        check_refused(with_tensor(call, name, lambda x: x.to(float16)), called(name))


@pytest.mark.parametrize("op", [op for op in OPS if len(example(op).tensors) > 1])
def test_a_wrong_device(device, op):
    call = example(op).to(device)
    for name in list(call.tensors)[1:]:
        check_refused(with_tensor(call, name, lambda x: x.to("meta")), "device")
        if device == "cuda":
            check_refused(with_tensor(call, name, torch.Tensor.cpu), "device")


@pytest.mark.parametrize("op", OPS)
def test_a_wrong_rank(device, op):
    call = example(op).to(device)
    for position, name in enumerate(call.tensors):
        scalar = with_tensor(call, name, lambda x: x.flatten()[0])
        check_refused(scalar, called(name))
        if position > 0:
            check_refused(with_tensor(call, name, lambda x: x[..., None, None]), called(name))


# Tensors whose first or last size is given by others, and so cannot be one less.
FIRST_AXIS_IS_BOUND = {
    "rms_norm": "weight gate",
    "fused_add_rms_norm": "residual weight",
    "linear": "bias",
    "fused_linear": "biases[1] norm_weight norm_out residual",
    "lora": "y lora_a[1] lora_b[0] indices",
    "rotary_embedding": "positions key",
    "rope_and_cache": "positions key value value_cache slot_mapping query_norm key_norm value_norm",
    "latent_rope_and_cache": "positions rows norm_weight slot_mapping",
    "head_linear": "weight",
    "reshape_and_cache": "value value_cache slot_mapping",
    "paged_attention": "value_cache block_tables seq_lens alibi_slopes sinks gate",
    "flash_attn_with_block_tables": "value_cache block_tables cu_seqlens_q sinks gate",
    "moe_group_gemm": "expert_sizes",
    "moe_output_reduce_sum": "src_dst",
    "fused_experts": "topk_weights w2 shared_expert.up_proj shared_expert.logits residual",
    "fused_moe": "router_logits w2 shared_expert.down_proj residual",
    "causal_conv1d": "weight cu_seqlens bias has_state",
    "gated_delta_rule": "k v g beta cu_seqlens has_state",
    "fused_delta_net": "a b conv_weight a_log dt_bias norm_weight conv_bias has_state",
    "sample": "seeds offsets temperature top_k top_p min_p",
    "rejection_sample": "drafts seeds offsets temperature top_k top_p min_p",
    "rescore_logits": "x weight bias",
}
LAST_AXIS_IS_BOUND = {
    "silu_and_mul": "x",
    "gelu_and_mul": "x",
    "linear": "weight",
    "fused_linear": "weights[0] weights[1] residual",
    "lora": "y lora_a[0] lora_b[1]",
    "rotary_embedding": "query key cos_sin_cache",
    "rope_and_cache": "key value cos_sin_cache key_cache value_cache",
    "latent_rope_and_cache": "query cos_sin_cache cache",
    "head_linear": "weight",
    "reshape_and_cache": "value key_cache value_cache",
    "copy_blocks": "pairs",
    "paged_attention": "key_cache value_cache gate",
    "flash_attn_with_block_tables": "key_cache value_cache gate",
    "moe_group_gemm": "weights",
    "fused_experts": "w13 w2 shared_expert.gate_proj shared_expert.down_proj",
    "fused_moe": "w13 w2 residual",
    "causal_conv1d": "state",
    "gated_delta_rule": "k g beta state",
    "fused_delta_net": "a b conv_state",
    "rejection_sample": "drafts",
    "rescore_logits": "weight",
}


@pytest.mark.parametrize("op", sorted(FIRST_AXIS_IS_BOUND | LAST_AXIS_IS_BOUND))
def test_a_wrong_size(device, op):
    call = example(op).to(device)
    for name in FIRST_AXIS_IS_BOUND.get(op, "").split():
        check_refused(with_tensor(call, name, lambda x: x[1:]), called(name))
    for name in LAST_AXIS_IS_BOUND.get(op, "").split():
        check_refused(with_tensor(call, name, lambda x: x[..., 1:]), called(name))


@pytest.mark.parametrize("op", OPS)
def test_a_strided_last_axis_is_refused_or_honoured(device, op):
    call = example(op, float32).to(device)
    expected = call.to(device).run()
    for name in call.tensors:
        strided = with_tensor(call.to(device), name, lambda x: torch.stack([x, x], -1)[..., 0])
        try:
            actual = strided.run()
        except ValueError:
            check_refused(strided, called(name))
        else:
            torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize(
    "op", ["rms_norm", "silu_and_mul", "linear", "head_linear", "paged_attention"]
)
def test_a_wrong_out(device, op):
    call = example(op).to(device)
    out = next(x for name, x in call.run().items() if name.startswith("result")).zero_()
    for wrong in out[1:], out.float(), out[:1].expand_as(out):
        check_refused(call.replace(out=wrong), "out")


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        ("gelu_and_mul", "approximate", "erf"),
        ("fused_linear", "activation", "relu"),
        ("fused_linear", "activation", "silu"),  # With a residual.
        ("fused_linear", "weights", []),
        ("lora", "activation", "relu"),
        ("lora", "lora_b", []),
        ("lora", "scales", [1.0]),
        ("lora", "starts", [0]),
        ("lora", "starts", [0, 47]),
        ("lora", "starts", [-1, 48]),
        ("rotary_embedding", "head_size", 0),
        ("paged_attention", "softcap", -1.0),
        ("flash_attn_with_block_tables", "window_right", 3),
        ("topk_softmax", "topk", 0),
        ("topk_softmax", "topk", 257),
        ("moe_compute_token_index", "num_experts", -1),
        ("moe_expand_input", "topk", 0),
        ("fused_moe", "topk", 9),
        ("causal_conv1d", "activation", "gelu"),
        ("sample", "temperature", -0.1),
        ("sample", "temperature", torch.nan),
        ("sample", "top_k", -1),
        ("sample", "top_p", 1.1),
        ("sample", "top_p", -0.1),
        ("sample", "min_p", 1.1),
    ],
)
def test_a_wrong_option(device, op, name, value):
    check_refused(example(op).to(device).replace(**{name: value}), name)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: calls.attention(bfloat16, [3], heads=(16, 5)), "16.*5|5.*16"),
        (lambda: calls.attention(bfloat16, [3], [2], heads=(16, 5)), "16.*5|5.*16"),
        (lambda: calls.attention(bfloat16, [3], head_size=520), "512"),
        (lambda: calls.gated_delta_rule(bfloat16, [3], heads=(3, 4)), "3.*4|4.*3"),
        (lambda: calls.gated_delta_rule(bfloat16, [3], sizes=(264, 8)), "256"),
        (lambda: calls.causal_conv1d(bfloat16, [3], width=9), "8"),
        (lambda: calls.fused_linear(bfloat16, 1, 8, [8] * 5), "weights"),
        (lambda: calls.lora(bfloat16, 1, 8, [8] * 9), "1 to 8"),
        (lambda: calls.lora(bfloat16, 1, 8, [8], 513), "512"),
        (lambda: calls.lora(bfloat16, 1, 8, [7], activation="silu"), "even"),
        (lambda: calls.rotary_embedding(bfloat16, 1, (1, 1), 32, 64), "cos_sin_cache"),
        (lambda: calls.latent_rope_and_cache(bfloat16, 1, 1, 8, 514), "512"),
        (lambda: calls.latent_rope_and_cache(bfloat16, 1, 1, 0, 8), "rows has width 8"),
        (lambda: calls.topk_softmax(bfloat16, 1, 2049, 8), "2048"),
        (lambda: calls.sample(bfloat16, 2, 0), "logits"),
    ],
)
def test_past_a_limit(device, build, cause):
    check_refused(build().to(device), f"({cause})")


def first_past_the_end(call, name):
    if name == "slot_mapping":
        return call["key_cache" if "key_cache" in call.arguments else "cache"].shape[:2].numel()
    if name == "seq_lens":
        return call["block_tables"].shape[1] * call["key_cache"].shape[1] + 1
    if name == "indices":
        return len(call["lora_a"][0])
    if name == "dst_src":
        return len(call["x"]) * call["topk"]
    if name in ("cu_seqlens", "cu_seqlens_q", "expert_sizes"):
        return len(next(iter(call.tensors.values()))) + 1
    indexed = {"positions": "cos_sin_cache", "pairs": "cache", "block_tables": "key_cache"}
    return len(call[(indexed | {"slots": "state", "src_dst": "y"})[name]])


@pytest.mark.parametrize("far", [False, True], ids=["just", "far"])
@pytest.mark.parametrize(
    ("op", "name", "at"),
    [
        ("lora", "indices", 3),
        ("rotary_embedding", "positions", 3),
        ("rope_and_cache", "positions", 3),
        ("rope_and_cache", "slot_mapping", 3),
        ("latent_rope_and_cache", "positions", 3),
        ("latent_rope_and_cache", "slot_mapping", 3),
        ("reshape_and_cache", "slot_mapping", 3),
        ("copy_blocks", "pairs", (3, 0)),
        ("copy_blocks", "pairs", (3, 1)),
        ("paged_attention", "block_tables", (3, 1)),
        ("paged_attention", "seq_lens", 4),
        ("flash_attn_with_block_tables", "block_tables", (3, 1)),
        ("flash_attn_with_block_tables", "seq_lens", 4),
        ("flash_attn_with_block_tables", "cu_seqlens_q", 5),
        ("moe_expand_input", "dst_src", 3),
        ("moe_group_gemm", "expert_sizes", 7),
        ("moe_output_reduce_sum", "src_dst", 3),
        ("causal_conv1d", "slots", 3),
        ("causal_conv1d", "cu_seqlens", 5),
        ("gated_delta_rule", "slots", 3),
        ("gated_delta_rule", "cu_seqlens", 5),
        ("fused_delta_net", "slots", 3),
    ],
    ids=str,
)
def test_an_index_past_the_end(target, op, name, at, far):
    call = example(op)
    call[name][at] = calls.FAR_PAST_THE_END if far else first_past_the_end(call, name)
    arena = Arena(call, "dense", target.device)
    with _control.settings(debug=target.is_gpu):
        check_refused(arena.call, name, IndexError)
    if target.is_gpu:
        arena.call.run()
        written = {"query", "key", "key_cache", "value_cache", "cache", "state", "conv_state"}
        assert not arena.strays(written).any()


@pytest.mark.parametrize("slot", [32, 2**32 + 3])
def test_a_slot_past_the_end_is_not_wrapped_or_clamped(target, slot):
    call = calls.reshape_and_cache(bfloat16, 1, 2, 64).replace(slot_mapping=torch.tensor([slot]))
    call = call.to(target.device)
    if target.is_gpu:
        after = call.to(target.device).run()
        assert all(same(x, after[name]).all() for name, x in call.tensors.items())
    else:
        check_refused(call, "slot_mapping", IndexError)
