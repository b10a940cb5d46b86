"""One small call of each op, with its optional tensors, for tests of the rules that all share."""

import functools

import torch

import hotops
from harness import calls

OPS = hotops.reference.__all__


def example(op, dtype=torch.bfloat16, tokens=5):
    """Where the op has sequences, each is one token long."""
    return builders(dtype, tokens)[op]()


def builders(dtype, tokens):
    def moe_step(op):
        return calls.moe_steps(dtype, tokens)[op]

    def bound(builder, *arguments, **options):
        return functools.partial(builder, dtype, *arguments, **options)

    ones, contexts = [1] * tokens, [7 * s + 3 for s in range(tokens)]
    attention = {"extras": ["alibi_slopes", "sinks", "gate"], "return_lse": True}
    moe = {"shared_width": 64, "residual": True}
    steps = "compute_token_index", "expand_input", "group_gemm", "output_reduce_sum"
    filters = {
        "temperature": 0.5 + torch.rand(tokens),
        "top_k": torch.randint(50, [tokens]),
        "top_p": 0.5 + torch.rand(tokens) / 2,
        "min_p": torch.rand(tokens) / 10,
    }
    return {
        "rms_norm": bound(calls.rms_norm, [tokens, 256], gated=True),
        "fused_add_rms_norm": bound(calls.fused_add_rms_norm, [tokens, 256]),
        "silu_and_mul": bound(calls.activation, [tokens, 128], "silu"),
        "gelu_and_mul": bound(calls.activation, [tokens, 128], "gelu"),
        "linear": bound(calls.linear, tokens, 256, 72, biased=True),
        "fused_linear": bound(
            calls.fused_linear,
            tokens,
            256,
            [48, 24],
            ["biases", "norm_weight", "norm_out", "residual"],
        ),
        "lora": bound(calls.lora, torch.arange(tokens) % 4 - 1, 256, [48, 24], scales=[2.0, 0.5]),
        "embedding": bound(calls.embedding, tokens, 50, 72),
        "rotary_embedding": bound(calls.rotary_embedding, tokens, (4, 2), 64),
        "rope_and_cache": bound(
            calls.rope_and_cache, tokens, (4, 2), 64, norms=["query_norm", "key_norm", "value_norm"]
        ),
        "latent_rope_and_cache": bound(calls.latent_rope_and_cache, tokens, 4, 64, 32),
        "head_linear": bound(calls.head_linear, tokens, 3, 64, 72),
        "reshape_and_cache": bound(calls.reshape_and_cache, tokens, 4, 64),
        "copy_blocks": bound(calls.copy_blocks, tokens, [16, 2, 8]),
        "paged_attention": bound(calls.attention, contexts, **attention),
        "flash_attn_with_block_tables": bound(calls.attention, contexts, ones, **attention),
        "topk_softmax": bound(calls.topk_softmax, tokens, 256, 8),
        **{f"moe_{step}": functools.partial(moe_step, f"moe_{step}") for step in steps},
        "fused_experts": bound(calls.fused_experts, tokens, **moe),
        "fused_moe": bound(calls.fused_moe, tokens, **moe),
        "causal_conv1d": bound(calls.causal_conv1d, ones, biased=True, fresh=[1]),
        "gated_delta_rule": bound(calls.gated_delta_rule, ones, fresh=[1]),
        "fused_delta_net": bound(calls.fused_delta_net, ones, biased=True, fresh=[1]),
        "sample": bound(calls.sample, tokens, 256, **filters),
        "rejection_sample": bound(calls.rejection_sample, tokens, 3, 256, **filters),
        "rescore_logits": bound(calls.rescore_logits, tokens, 72, 400, biased=True),
    }
