"""Every op on shapes that nobody chose. `make test-long` tries many more."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import calls, check
from harness.examples import OPS

dtypes = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])
flags = st.booleans()


def sizes(least, most):
    """Any size, or a multiple of 8, which the vector paths need."""
    return st.integers(least, most) | st.integers(-(-least // 8), most // 8).map(lambda n: 8 * n)


def subsets(*choices):
    return st.lists(st.sampled_from(choices), unique=True)


def heads(most_groups, most_in_group):
    """(query or value heads, key heads)."""
    pairs = st.tuples(st.integers(1, most_groups), st.integers(1, most_in_group))
    return pairs.map(lambda pair: (pair[0] * pair[1], pair[0]))


def of(builder, **strategies):
    return st.builds(builder, dtypes, **strategies)


row_shapes = st.tuples(st.lists(st.integers(1, 5), max_size=3), sizes(16, 1500)).map(
    lambda parts: (*parts[0], parts[1])
)
norms = {
    "shape": row_shapes,
    "weight_dtype": st.sampled_from([None, torch.float32]),
    "weight_offset": st.sampled_from([0.0, 1.0]),
}
products = {"rows": st.integers(1, 80), "inner": sizes(1, 700)}
block_sizes = st.integers(1, 40)
experts = {
    "tokens": st.integers(1, 150),
    "hidden": sizes(64, 200),
    "width": sizes(16, 100),
    "experts": st.integers(6, 20),
    "topk": st.integers(1, 6),
    "local": st.none() | st.just(range(1, 6)),
    "skewed": flags,
}
fused_experts = experts | {"shared_width": st.just(0) | sizes(16, 100), "residual": flags}
sequences = {
    "lengths": st.lists(st.integers(1, 3) | st.integers(1, 90), min_size=1, max_size=3),
    "fresh": subsets(0, 1, 2),
}
convolutions = sequences | {"width": st.integers(2, 8), "biased": flags}
memories = {
    "heads": heads(2, 3).map(lambda pair: pair[::-1]),
    "sizes": st.tuples(sizes(16, 136), sizes(32, 136)),
}


@st.composite
def fused_linears(draw):
    activation = draw(st.sampled_from([None, "silu", "gelu", "gelu_tanh"]))
    widths = draw(st.lists(sizes(64, 150), min_size=1, max_size=2)) * (2 if activation else 1)
    extras = draw(subsets("biases", "norm_weight", *([] if activation else ["residual"])))
    options = {"widths": st.just(widths), "extras": st.just(extras)}
    return draw(of(calls.fused_linear, **products, **options, activation=st.just(activation)))


@st.composite
def ropes(draw, builder, **strategies):
    head_size = draw(sizes(16, 256))
    strategies |= {
        "tokens": st.integers(1, 40),
        "heads": heads(3, 4),
        "head_size": st.just(head_size),
        "rotated": st.integers(1, head_size // 2).map(lambda half: 2 * half),
        "table_dtype": st.sampled_from([None, torch.float32]),
    }
    return draw(of(builder, **strategies, is_neox=flags))


@st.composite
def attentions(draw, packed):
    lengths = draw(st.lists(st.integers(0, 300), min_size=1, max_size=4))
    strategies = {
        "lengths": st.just(lengths),
        "heads": heads(3, 9),
        "head_size": st.sampled_from([64, 128, 256]) | sizes(32, 200),
        "block_size": block_sizes,
        "extras": subsets("alibi_slopes", "sinks", "gate"),
        "window_left": st.just(-1) | st.integers(0, 200),
        "softcap": st.sampled_from([0.0, 3.0]),
        "return_lse": flags,
    }
    if packed:
        strategies["new"] = st.tuples(*(st.integers(0, min(n, 80)) for n in lengths))
        if draw(flags):
            strategies |= {"causal": st.just(False), "window_right": st.integers(-1, 50)}
    return draw(of(calls.attention, **strategies))


def moe_step(op):
    return of(calls.moe_steps, **experts).map(lambda steps: steps[op])


draws = {
    "vocabulary": sizes(1, 9000),
    "temperature": st.sampled_from([0.0, 0.3, 1.0, 5.0]),
    "top_k": st.just(0) | st.integers(1, 3000),
    # Round values would sit exactly on the boundary between tied logits.
    "top_p": st.sampled_from([1.0, 0.0, 0.317, 0.951]),
    "min_p": st.sampled_from([0.0, 0.013, 0.4]),
}
CALLS = {
    "rms_norm": of(calls.rms_norm, **norms, gated=flags),
    "fused_add_rms_norm": of(calls.fused_add_rms_norm, **norms),
    "silu_and_mul": of(calls.activation, shape=row_shapes),
    "gelu_and_mul": of(
        calls.activation, shape=row_shapes, kind=st.sampled_from(["gelu", "gelu_tanh"])
    ),
    "linear": of(calls.linear, **products, columns=sizes(8, 300), biased=flags),
    "fused_linear": fused_linears(),
    "embedding": of(
        calls.embedding, tokens=st.integers(1, 60), vocabulary=sizes(1, 99), width=sizes(1, 700)
    ),
    "rotary_embedding": ropes(calls.rotary_embedding),
    "rope_and_cache": ropes(
        calls.rope_and_cache,
        block_size=block_sizes,
        norms=subsets("query_norm", "key_norm", "value_norm"),
    ),
    "latent_rope_and_cache": of(
        calls.latent_rope_and_cache,
        tokens=st.integers(1, 20),
        heads=st.integers(1, 9),
        rank=sizes(16, 600),
        rotated=sizes(4, 64).map(lambda half: 2 * half),
        side_dtype=st.sampled_from([None, torch.float32]),
        block_size=block_sizes,
        is_neox=flags,
    ),
    "head_linear": of(
        calls.head_linear,
        tokens=st.integers(1, 70),
        heads=st.integers(1, 3),
        inner=sizes(1, 300),
        columns=sizes(8, 100),
        transposed=flags,
    ),
    "reshape_and_cache": of(
        calls.reshape_and_cache,
        tokens=st.integers(1, 60),
        kv_heads=st.integers(1, 5),
        head_size=sizes(1, 300),
        block_size=block_sizes,
    ),
    "copy_blocks": of(
        calls.copy_blocks,
        pairs=st.integers(1, 9),
        block_shape=st.tuples(block_sizes, st.integers(1, 5), sizes(1, 140)),
    ),
    "paged_attention": attentions(packed=False),
    "flash_attn_with_block_tables": attentions(packed=True),
    "topk_softmax": of(
        calls.topk_softmax,
        tokens=st.integers(1, 70),
        experts=sizes(10, 600),
        topk=st.integers(1, 10),
        renormalize=flags,
    ),
    "moe_compute_token_index": moe_step("moe_compute_token_index"),
    "moe_expand_input": moe_step("moe_expand_input"),
    "moe_group_gemm": moe_step("moe_group_gemm"),
    "moe_output_reduce_sum": moe_step("moe_output_reduce_sum"),
    "fused_experts": of(calls.fused_experts, **fused_experts),
    "fused_moe": of(calls.fused_moe, **fused_experts, renormalize=flags),
    "causal_conv1d": of(calls.causal_conv1d, **convolutions, channels=sizes(8, 300)),
    "gated_delta_rule": of(calls.gated_delta_rule, **sequences, **memories, l2norm=flags),
    "fused_delta_net": of(calls.fused_delta_net, **convolutions, **memories),
    "sample": of(calls.sample, rows=st.integers(1, 6), **draws),
    "lora": of(
        calls.lora,
        tokens=st.integers(1, 20),
        inner=sizes(16, 700),
        widths=st.lists(sizes(32, 150), min_size=1, max_size=3),
        ranks=sizes(1, 40),
        adapters=st.none() | st.integers(1, 3),
        weight_dtype=st.sampled_from([None, torch.float32]),
        gap=st.integers(0, 9),
    ),
    "rejection_sample": of(
        calls.rejection_sample, sequences=st.integers(1, 4), width=st.integers(1, 4), **draws
    ),
    "rescore_logits": of(
        calls.rescore_logits,
        rows=st.integers(1, 4),
        inner=sizes(1, 300),
        vocabulary=sizes(1, 1000),
        biased=flags,
    ),
}


@pytest.mark.large
@pytest.mark.parametrize("op", OPS)
@given(seed=st.integers(0, 2**32), data=st.data())
def test_op_agrees_with_its_reference(target, op, seed, data):
    torch.default_generator.manual_seed(seed)
    nan_results = op in ("moe_expand_input", "moe_group_gemm")
    check(target, data.draw(CALLS[op]), nan_results=nan_results, every_policy=False)
