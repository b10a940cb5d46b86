"""A small call of every op, to find out which kernels serve it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import hotops
from hotops import _control
from hotops._measuring import workloads
from hotops._measuring.timing import attempt
from hotops._measuring.workloads import DeltaHeads, Experts, Heads, Random

_TOKENS = {"decode": 1, "prefill": 256}


class Sizes(NamedTuple):
    width: int = 256
    heads: Heads = Heads(4, 2, 128)
    delta_heads: DeltaHeads = DeltaHeads(1, 2, 128)
    experts: Experts = Experts(8, 128, 2, 256)
    vocabulary: int = 32_000


def probe_ops(device: torch.device) -> dict[str, dict[str, Any]]:
    """For each op and phase, the "kernels" that ran in bfloat16, or an "error"."""
    found: dict[str, dict[str, Any]] = {}
    for phase, tokens in _TOKENS.items():
        for op, arguments in op_arguments(Random(device, torch.bfloat16), tokens, Sizes()).items():
            call = partial(getattr(hotops, op), **arguments)
            found.setdefault(op, {})[phase] = attempt(partial(kernels_of, call, device))
    return found


def kernels_of(call: Callable[[], object], device: torch.device) -> dict[str, Any]:
    with _control.trace() as launches:
        call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # A fault should be blamed on its own kernel.
    kernels = [{"kernel": x.kernel, "target": x.target, "policy": x.policy} for x in launches]
    return {"kernels": kernels}


def op_arguments(random: Random, tokens: int, sizes: Sizes) -> dict[str, dict[str, Any]]:
    found = {
        workload.__name__: next(workload(random, *shape))
        for workload, shape in _workloads(tokens, sizes).items()
    }
    x, weight = found["linear"].values()
    found["gelu_and_mul"] = found["silu_and_mul"]
    found["fused_linear"] = {"x": x, "weights": [weight], "norm_weight": weight[0]}
    low_rank = {"lora_a": [weight[None, :16]], "lora_b": [weight[None, :, :16]]}
    found["lora"] = {"x": x, "y": x, **low_rank}
    found["rescore_logits"] = {"logits": x.new_zeros(tokens, len(weight)), **found["linear"]}
    found["head_linear"] = {"x": x[:, None], "weight": weight[None]}
    found["embedding"] = {"ids": x.new_zeros(tokens, dtype=torch.int64), "weight": weight}
    found |= _cache_arguments(random, found["flash_attn_with_block_tables"])
    found |= _moe_arguments(**found["fused_moe"])
    net, rule = found["fused_delta_net"], found["gated_delta_rule"]
    found["causal_conv1d"] = {
        "x": net["qkv"],
        "weight": net["conv_weight"],
        "state": net["conv_state"],
        "slots": rule["slots"],
        "cu_seqlens": rule["cu_seqlens"],
    }
    draw = found["sample"]
    found["rejection_sample"] = draw | {
        "logits": draw["logits"][:, None].expand(-1, 2, -1),
        "drafts": draw["seeds"][:, None],
    }
    if tokens > 1:
        net |= {"slots": rule["slots"], "cu_seqlens": rule["cu_seqlens"]}
    return dict(sorted(found.items()))


def _workloads(tokens: int, sizes: Sizes) -> dict[Callable[..., workloads.Inputs], tuple[Any, ...]]:
    return {
        workloads.rms_norm: (tokens, sizes.width),
        workloads.fused_add_rms_norm: (tokens, sizes.width),
        workloads.silu_and_mul: (tokens, sizes.width),
        workloads.rotary_embedding: (tokens, sizes.heads),
        workloads.linear: (tokens, sizes.width, sizes.width),
        workloads.paged_attention: (sizes.heads, 1, 256),
        workloads.flash_attn_with_block_tables: (sizes.heads, 1, tokens),
        workloads.fused_moe: (tokens, sizes.experts),
        workloads.fused_delta_net: (sizes.delta_heads, tokens),
        workloads.gated_delta_rule: (sizes.delta_heads, 1, tokens),
        workloads.sample: (1, sizes.vocabulary),
    }


def _cache_arguments(random: Random, attention: dict[str, Any]) -> dict[str, dict[str, Any]]:
    tokens = len(attention["query"])
    order = random.shuffled(tokens)
    key, value = random.normal(2, tokens, *attention["key_cache"].shape[2:])
    caches = {name: attention[name] for name in ("key_cache", "value_cache")}
    store = {"key": key, "value": value, "slot_mapping": order, **caches}
    rope = {"positions": order, "cos_sin_cache": random.normal(tokens, key.shape[-1])}
    latent = {
        "rows": random.normal(tokens, 2 * key.shape[-1]),
        "norm_weight": random.normal(key.shape[-1]),
        "cache": random.normal(tokens, 1, 1, 2 * key.shape[-1]),
        "slot_mapping": order,
    }
    return {
        "latent_rope_and_cache": latent | rope | {"query": attention["query"]},
        "reshape_and_cache": store,
        "rope_and_cache": store | rope | {"query": attention["query"]},
        "copy_blocks": {"cache": attention["key_cache"], "pairs": order.new_zeros(1, 2)},
    }


def _moe_arguments(
    x: torch.Tensor, router_logits: torch.Tensor, w13: torch.Tensor, w2: torch.Tensor, topk: int
) -> dict[str, dict[str, Any]]:
    weights, ids = hotops.reference.topk_softmax(router_logits, topk)
    src_dst, dst_src, sizes = hotops.reference.moe_compute_token_index(ids, len(w13))
    rows = x.repeat(topk, 1)
    return {
        "topk_softmax": {"logits": router_logits, "topk": topk},
        "moe_compute_token_index": {"topk_ids": ids, "num_experts": len(w13)},
        "moe_expand_input": {"x": x, "dst_src": dst_src, "topk": topk},
        "moe_group_gemm": {"x": rows, "weights": w13, "expert_sizes": sizes},
        "moe_output_reduce_sum": {"y": rows, "topk_weights": weights, "src_dst": src_dst},
        "fused_experts": {"x": x, "topk_weights": weights, "topk_ids": ids, "w13": w13, "w2": w2},
    }
