"""The ops in vLLM 0.25 and 0.36. Those for quantised weights need 0.36."""

from functools import lru_cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from hotops._measuring.random_packed import CODE_SPREADS, SPREAD, random_codes
from hotops._measuring.timing import Call
from hotops._models.recipes import GROUP_SIZE
from hotops._packed import PackedWeight

_EPS = 1e-6
_MARLIN_TILE = 16


def _layers(module: str) -> Any:
    return import_module(f"vllm.model_executor.layers.{module}")


def _delta_rule_ops() -> Any:
    try:
        return import_module("vllm.third_party.flash_linear_attention.ops")
    except ModuleNotFoundError:
        return _layers("fla.ops")


def _native(name: str) -> Any:
    import_module("vllm._custom_ops")  # registers them
    return getattr(torch.ops._C, name)


def rms_norm(x: Tensor, weight: Tensor) -> Call:
    return partial(_native("rms_norm"), torch.empty_like(x), x, weight, _EPS)


def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Call:
    return partial(_native("fused_add_rms_norm"), x, residual, weight, _EPS)


def silu_and_mul(x: Tensor) -> Call:
    return partial(_native("silu_and_mul"), x.new_empty(len(x), x.shape[1] // 2), x)


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor
) -> Call:
    table = cos_sin_cache.to(query.dtype)
    return partial(_native("rotary_embedding"), positions, query, key, head_size, table, True)


def latent_attention(
    query: Tensor,
    key_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    value_size: int,
    **_: Tensor,
) -> Call:
    """FlashAttention 3, with its schedule made ahead of time, as vLLM does once for all layers."""
    flash = import_module("vllm.vllm_flash_attn")
    sequences, heads, size = query.shape
    plain, turned = query.tensor_split([value_size], dim=2)
    latents, keys = key_cache.tensor_split([value_size], dim=3)
    batch = {
        "cu_seqlens_q": torch.arange(sequences + 1, dtype=torch.int32, device=query.device),
        "max_seqlen_q": 1,
        "max_seqlen_k": int(seq_lens.max()),
        "causal": True,
    }
    schedule = flash.get_scheduler_metadata(
        batch_size=sequences,
        num_heads_q=heads,
        num_heads_kv=1,
        headdim=size - value_size,
        headdim_v=value_size,
        cache_seqlens=seq_lens,
        qkv_dtype=query.dtype,
        page_size=key_cache.shape[1],
        **batch,
    )
    return partial(
        flash.flash_attn_varlen_func,
        turned,
        keys,
        latents,
        q_v=plain,
        seqused_k=seq_lens,
        block_table=block_tables,
        softmax_scale=size**-0.5,
        fa_version=3,
        scheduler_metadata=schedule,
        **batch,
    )


def fused_moe(x: Tensor, router_logits: Tensor, w13: Tensor, w2: Tensor, topk: int) -> Call:
    moe = _layers("fused_moe")

    def mix() -> object:
        weights, ids, _ = moe.fused_topk(x, router_logits, topk, True)
        return moe.fused_experts(x, w13, w2, weights, ids)

    return mix


def _scalar_types() -> Any:
    return import_module("vllm.scalar_type").scalar_types


def _block_fp8(like: Tensor) -> tuple[Tensor, Tensor]:
    *experts, rows, depth = like.shape
    codes = random_codes("e4m3", like.shape, torch.Generator(like.device))
    blocks = *experts, rows // GROUP_SIZE, depth // GROUP_SIZE
    scales = torch.full(blocks, SPREAD / CODE_SPREADS["e4m3"], device=like.device)
    return codes.view(torch.float8_e4m3fn), scales


def _marlin_nibbles(like: Tensor) -> Tensor:
    """Marlin's layout only reorders the codes, and random ones need no order."""
    *experts, rows, depth = like.shape
    shape = *experts, depth // _MARLIN_TILE, rows * _MARLIN_TILE // 2
    return torch.randint(256, shape, dtype=torch.uint8, device=like.device).view(torch.int32)


def _marlin_workspace(device: torch.device) -> Any:
    marlin = _layers("quantization.utils.marlin_utils")
    return marlin.marlin_make_workspace_new(device, marlin.MARLIN_MAX_BLOCKS_PER_SM)


def packed_linear(x: Tensor, weight: PackedWeight) -> Call:
    """CUTLASS for block FP8, with the rounding of `x`, and Marlin for int4."""
    ops, (rows, depth) = import_module("vllm._custom_ops"), weight.shape
    if weight.encoding == "int4":
        return partial(
            ops.marlin_gemm,
            a=x,
            c=None,
            b_q_weight=_marlin_nibbles(weight),
            b_bias=None,
            b_scales=x.new_full((depth // GROUP_SIZE, rows), SPREAD / CODE_SPREADS["int4"]),
            global_scale=None,
            b_zeros=None,
            workspace=_marlin_workspace(x.device),
            b_q_type=_scalar_types().uint4b8,
            size_m=len(x),
            size_n=rows,
            size_k=depth,
            use_fp32_reduce=True,
        )
    quantise = _layers("quantization.utils.fp8_utils").per_token_group_quant_fp8
    codes, scales = _block_fp8(weight)

    def multiply() -> object:
        rounded, x_scales = quantise(x, GROUP_SIZE, column_major_scales=True, use_ue8m0=False)
        return ops.cutlass_scaled_mm(rounded, codes.T, x_scales, scales.T, x.dtype)

    return multiply


def packed_fused_moe(
    x: Tensor, router_logits: Tensor, w13: PackedWeight, w2: PackedWeight, topk: int
) -> Call:
    """Triton for block FP8, and Marlin for NVFP4."""
    route, experts = _layers("fused_moe").fused_topk, _quantised_experts(w13, w2)

    def mix() -> object:
        weights, ids, _ = route(x, router_logits, topk, True)
        return experts(x, topk_weights=weights, topk_ids=ids)

    return mix


@lru_cache(maxsize=1)  # Rotating inputs share their experts.
def _quantised_experts(w13: PackedWeight, w2: PackedWeight) -> Any:
    if w13.encoding == "e4m3":
        (up, up_scales), (down, down_scales) = _block_fp8(w13), _block_fp8(w2)
        config = _layers("fused_moe.config").fp8_w8a8_moe_quant_config(
            up_scales, down_scales, block_shape=[GROUP_SIZE, GROUP_SIZE]
        )
        return partial(_layers("fused_moe").fused_experts, w1=up, w2=down, quant_config=config)

    fp4 = _layers("quantization.utils.marlin_utils_fp4")
    whole = torch.full([len(w13)], SPREAD / CODE_SPREADS["e2m1"], device=w13.device)

    def scales(like: Tensor) -> Tensor:
        experts, rows, depth = like.shape
        ones = torch.ones(depth // 16, rows, device=like.device)
        matrix: Tensor = fp4.nvfp4_marlin_process_scales(ones, 1.0)[0]
        return matrix.expand(experts, -1, -1).contiguous()

    whole = fp4.nvfp4_marlin_process_global_scale(whole, w13.dtype)
    return partial(
        _layers("fused_moe.experts.marlin_moe").fused_marlin_moe,
        w1=_marlin_nibbles(w13),
        w2=_marlin_nibbles(w2),
        bias1=None,
        bias2=None,
        w1_scale=scales(w13),
        w2_scale=scales(w2),
        quant_type_id=_scalar_types().float4_e2m1f.id,
        global_scale1=whole,
        global_scale2=whole,
        workspace=_marlin_workspace(w13.device),
    )


def fused_delta_net(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    conv_state: Tensor,
    state: Tensor,
    slots: Tensor,
) -> Call:
    """It is spared the gated norm."""
    convolve = _layers("mamba.ops.causal_conv1d").causal_conv1d_update
    recur = _delta_rule_ops().fused_recurrent_gated_delta_rule_packed_decode
    # Slot 0 is padding, and channels are the dense axis.
    slots, state = slots + 1, torch.cat([state[:1], state])
    conv_state = torch.cat([conv_state[:1], conv_state]).mT.contiguous().mT
    out, scale = torch.empty_like(z)[:, None], state.shape[-1] ** -0.5

    def step() -> object:
        mixed = convolve(qkv, conv_state, conv_weight, None, "silu", conv_state_indices=slots)
        return recur(mixed, a, b, a_log, dt_bias, scale, state, out, slots, True)

    return step


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    slots: Tensor,
    cu_seqlens: Tensor,
) -> Call:
    return partial(
        _delta_rule_ops().chunk_gated_delta_rule,
        *(x[None] for x in (q, k, v, g, beta)),
        initial_state=state[slots],
        output_final_state=True,
        cu_seqlens=cu_seqlens,
        use_qk_l2norm_in_kernel=True,
    )
