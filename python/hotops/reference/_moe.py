"""Mixture of experts."""

import torch
from torch import Tensor

from hotops._ops.moe import ClampedSwiGLU, RouterWeights, RoutingRule, SharedExpert
from hotops.reference._activation import gelu_and_mul, silu_and_mul
from hotops.reference._common import ranked, rounded, wide
from hotops.reference._linear import fused_linear, linear
from hotops.reference._norm import rms_norm


def topk_softmax(
    logits: Tensor, topk: int, renormalize: bool = True, *, routing: RoutingRule | None = None
) -> tuple[Tensor, Tensor]:
    rule = routing or RoutingRule()
    if rule.scoring == "sigmoid":
        weights, ids = _by_sigmoid(wide(logits), topk, renormalize, rule)
    else:
        weights, ids = _by_softmax(wide(logits), topk, renormalize, rule.logit_scale)
    if rule.expert_scales is not None:
        weights = weights * rule.expert_scales[ids].to(weights.dtype)
    return weights * rule.scale, ids.int()


def _by_sigmoid(
    logits: Tensor, topk: int, renormalize: bool, rule: RoutingRule
) -> tuple[Tensor, Tensor]:
    scores = logits.sigmoid().nan_to_num(0.0)
    # In float32 whatever the dtype is, since large logits tie there.
    keys = scores.float() + (0 if rule.selection_bias is None else rule.selection_bias.float())
    ids = ranked(keys)[1]
    if rule.topk_groups < rule.groups:
        size = logits.shape[1] // rule.groups
        of_groups = ranked(keys.view(len(keys), rule.groups, size))[0][..., :2].sum(-1)
        is_dropped = ranked(of_groups)[1].argsort() >= rule.topk_groups
        ids = ids.gather(1, is_dropped.gather(1, ids // size).byte().argsort(stable=True))
    weights = scores.gather(1, ids[:, :topk])
    total = weights.sum(-1, keepdim=True) + 1e-20 if renormalize else 1
    return weights / total, ids[:, :topk]


def _by_softmax(
    logits: Tensor, topk: int, renormalize: bool, scale: float
) -> tuple[Tensor, Tensor]:
    values, ids = ranked(logits)
    peak = values[:, :1]
    # The comparison keeps a row finite whose peak is not.
    mass = torch.where(values == peak, 1.0, ((values - peak) * scale).exp())
    total = (mass[:, :topk] if renormalize else mass).sum(-1, keepdim=True)
    return mass[:, :topk] / total, ids[:, :topk]


def moe_compute_token_index(
    topk_ids: Tensor, num_experts: int, expert_start: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    experts = topk_ids.flatten().long() - expert_start
    is_local = (experts >= 0) & (experts < num_experts)
    order = experts.where(is_local, num_experts).argsort(stable=True)
    src_dst = order.argsort().where(is_local, -1)
    dst_src = order.where(is_local[order], -1)
    return src_dst.int(), dst_src.int(), experts[is_local].bincount(minlength=num_experts).int()


def moe_expand_input(x: Tensor, dst_src: Tensor, topk: int) -> Tensor:
    return x[dst_src.clamp(min=0) // topk].where(dst_src[:, None] >= 0, torch.nan)


def moe_group_gemm(x: Tensor, weights: Tensor, expert_sizes: Tensor) -> Tensor:
    y = x.new_full((len(x), weights.shape[1]), torch.nan)
    begin = 0
    for expert, size in enumerate(expert_sizes.tolist()):
        if size > 0:
            linear(x[begin : begin + size], weights[expert], out=y[begin : begin + size])
        begin += size
    return y


def moe_output_reduce_sum(
    y: Tensor, topk_weights: Tensor, src_dst: Tensor, scale: float = 1.0
) -> Tensor:
    total = wide(y.new_zeros(len(topk_weights), y.shape[1]))
    for rows, weights in zip(src_dst.reshape(topk_weights.shape).T, topk_weights.T, strict=True):
        live = rows >= 0
        total[live] += weights[live, None] * wide(y[rows[live]])
    return rounded(scale * total, y)


def _gated(rows: Tensor, activation: str | ClampedSwiGLU) -> Tensor:
    if not isinstance(activation, ClampedSwiGLU):
        return (
            silu_and_mul(rows) if activation == "silu" else gelu_and_mul(rows, approximate="tanh")
        )
    (gate, up), (alpha, limit) = rows.tensor_split(2, dim=-1), activation
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)


def _biased(rows: Tensor, bias: Tensor | None, sizes: Tensor) -> Tensor:
    if bias is not None:
        rows[: sizes.sum()] += bias.repeat_interleave(sizes, dim=0)
    return rows


def fused_experts(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w13: Tensor,
    w2: Tensor,
    *,
    expert_start: int = 0,
    shared_expert: SharedExpert | None = None,
    residual: Tensor | None = None,
    activation: str | ClampedSwiGLU = "silu",
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    interleaved: bool = False,
) -> Tensor:
    src_dst, dst_src, sizes = moe_compute_token_index(topk_ids, len(w13), expert_start)
    rows = moe_expand_input(x, dst_src, topk_ids.shape[1])
    rows = _biased(moe_group_gemm(rows, w13, sizes), w13_bias, sizes)
    if interleaved:
        rows = torch.cat([rows[:, 0::2], rows[:, 1::2]], dim=1)
    rows = _biased(moe_group_gemm(_gated(rows, activation), w2, sizes), w2_bias, sizes)
    y = moe_output_reduce_sum(rows, topk_weights, src_dst)
    if shared_expert is not None:
        gate_proj, up_proj, down_proj, logits = shared_expert
        shared = linear(fused_linear(x, [gate_proj, up_proj], activation="silu"), down_proj)
        y += shared if logits is None else logits.sigmoid()[:, None] * shared
    return y if residual is None else y + residual


def fused_moe(
    x: Tensor,
    router_logits: Tensor | RouterWeights,
    w13: Tensor,
    w2: Tensor,
    topk: int,
    renormalize: bool = True,
    *,
    expert_start: int = 0,
    shared_expert: SharedExpert | None = None,
    residual: Tensor | None = None,
    activation: str | ClampedSwiGLU = "silu",
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    interleaved: bool = False,
    routing: RoutingRule | None = None,
) -> Tensor:
    if isinstance(router := router_logits, RouterWeights):
        x = rms_norm(x, router.norm_weight, router.eps, weight_offset=router.weight_offset)
        inputs = wide(x) if routing and routing.scoring == "sigmoid" else x
        logits = linear(inputs, router.weight)
        if shared_expert and router.shared_weight is not None:
            shared_logits = linear(inputs, router.shared_weight)[:, 0]
            shared_expert = shared_expert._replace(logits=shared_logits)
    else:
        logits = router
    weights, ids = topk_softmax(logits, topk, renormalize, routing=routing)
    return fused_experts(
        x,
        weights,
        ids,
        w13,
        w2,
        expert_start=expert_start,
        shared_expert=shared_expert,
        residual=residual,
        activation=activation,
        w13_bias=w13_bias,
        w2_bias=w2_bias,
        interleaved=interleaved,
    )
