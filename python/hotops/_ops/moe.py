"""Mixture of experts: the five steps, and the ops that fuse them."""

from typing import NamedTuple

import torch
from torch import Tensor

from hotops._native import native_op
from hotops._ops.activation import activation_code
from hotops._ops.missing import require_tensors

_topk_softmax = native_op("topk_softmax")
_moe_compute_token_index = native_op("moe_compute_token_index")
_moe_expand_input = native_op("moe_expand_input")
_moe_group_gemm = native_op("moe_group_gemm")
_moe_output_reduce_sum = native_op("moe_output_reduce_sum")
_fused_experts = native_op("fused_experts")
_fused_moe = native_op("fused_moe")


class SharedExpert(NamedTuple):
    """A SwiGLU MLP that every token takes, scaled by the sigmoid of `logits` (`[T]`) if given."""

    gate_proj: Tensor
    up_proj: Tensor
    down_proj: Tensor
    logits: Tensor | None = None


class RoutingRule(NamedTuple):
    """How a token's logits become its experts and their weights. The default is a plain softmax."""

    scoring: str = "softmax"  # or "sigmoid"
    selection_bias: Tensor | None = None  # `[E]`; added to sigmoid scores, for choosing only
    groups: int = 1  # of neighbouring experts, each ranked by its two best sigmoid scores
    topk_groups: int = 1  # only so many of the best groups are chosen from
    scale: float = 1.0  # of the weights, once they are renormalised
    expert_scales: Tensor | None = None  # `[E]`; the same, for each expert
    logit_scale: float = 1.0  # positive; multiplies the logits of a softmax


class RouterWeights(NamedTuple):
    """Takes the place of the logits. The experts then take the normalised `x` too."""

    weight: Tensor  # `[E, H]`
    norm_weight: Tensor
    shared_weight: Tensor | None = None  # `[1, H]`; gives the shared expert's logits
    eps: float = 1e-6
    weight_offset: float = 0.0


class ClampedSwiGLU(NamedTuple):
    """`g * sigmoid(alpha * g) * (u + 1)`, for a gate g of at most `limit`, and u within ±limit."""

    alpha: float = 1.702
    limit: float = 7.0


_NO_ROUTER = (None, None, None, 0.0, 0.0)


def _rule_arguments(op: str, routing: RoutingRule | None) -> tuple[object, ...]:
    scoring, *rest = routing or RoutingRule()
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"{op}: routing.scoring is {scoring!r}, needs 'softmax' or 'sigmoid'")
    return scoring == "sigmoid", *rest


def _activation_arguments(op: str, activation: str | ClampedSwiGLU) -> tuple[object, ...]:
    allowed = ("silu", "gelu_tanh")
    if isinstance(activation, ClampedSwiGLU):
        return activation_code(op, "silu", allowed), *activation
    return activation_code(op, activation, allowed), None, 0.0


def topk_softmax(
    logits: Tensor, topk: int, renormalize: bool = True, *, routing: RoutingRule | None = None
) -> tuple[Tensor, Tensor]:
    """Each token's `topk` best experts, the best first: (float32 weights, int32 ids)."""
    require_tensors("topk_softmax", logits=logits)
    shape = [*logits.shape[:1], max(topk, 0)]
    weights = logits.new_empty(shape, dtype=torch.float32)
    ids = logits.new_empty(shape, dtype=torch.int32)
    _topk_softmax(
        weights, ids, logits, topk, renormalize, *_rule_arguments("topk_softmax", routing)
    )
    return weights, ids


def moe_compute_token_index(
    topk_ids: Tensor, num_experts: int, expert_start: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts the (token, k) choices by local expert: int32 `(src_dst, dst_src, expert_sizes)`."""
    require_tensors("moe_compute_token_index", topk_ids=topk_ids)
    src_dst = topk_ids.new_empty(topk_ids.numel(), dtype=torch.int32)
    dst_src = torch.empty_like(src_dst)
    expert_sizes = src_dst.new_empty(max(num_experts, 0))
    _moe_compute_token_index(src_dst, dst_src, expert_sizes, topk_ids, num_experts, expert_start)
    return src_dst, dst_src, expert_sizes


def moe_expand_input(x: Tensor, dst_src: Tensor, topk: int) -> Tensor:
    """Row i is `x[dst_src[i] // topk]`, or unspecified where `dst_src[i]` is negative."""
    require_tensors("moe_expand_input", x=x, dst_src=dst_src)
    out = x.new_empty(dst_src.shape[:1] + x.shape[1:])
    _moe_expand_input(out, x, dst_src, topk)
    return out


def moe_group_gemm(x: Tensor, weights: Tensor, expert_sizes: Tensor) -> Tensor:
    """Multiplies each run of `expert_sizes[e]` rows by `weights[e].T`."""
    require_tensors("moe_group_gemm", x=x, weights=weights)
    out = x.new_empty(x.shape[:1] + weights.shape[1:2])
    _moe_group_gemm(out, x, weights, expert_sizes)
    return out


def moe_output_reduce_sum(
    y: Tensor, topk_weights: Tensor, src_dst: Tensor, scale: float = 1.0
) -> Tensor:
    """`scale * sum_k topk_weights[t, k] * y[src_dst[t * K + k]]`, in the order of k."""
    require_tensors("moe_output_reduce_sum", y=y, topk_weights=topk_weights)
    out = y.new_empty(topk_weights.shape[:1] + y.shape[1:])
    _moe_output_reduce_sum(out, y, topk_weights, src_dst, scale)
    return out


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
    """The weighted sum of each token's experts, plus `shared_expert` and `residual`.

    `activation` is "silu", "gelu_tanh" or a `ClampedSwiGLU`. With `interleaved`, gate and up rows
    alternate in `w13` and its bias. Neither applies to the shared expert.
    """
    require_tensors("fused_experts", x=x)
    out = x.new_empty(x.shape)
    shared = (None,) * 4 if shared_expert is None else shared_expert
    epilogue = *_activation_arguments("fused_experts", activation), w13_bias, w2_bias, interleaved
    _fused_experts(
        out, x, topk_weights, topk_ids, w13, w2, expert_start, *shared, residual, *epilogue
    )
    return out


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
    """`topk_softmax`, then `fused_experts`."""
    require_tensors("fused_moe", x=x)
    out = x.new_empty(x.shape)
    shared = (None,) * 4 if shared_expert is None else shared_expert
    epilogue = *_activation_arguments("fused_moe", activation), w13_bias, w2_bias, interleaved
    rest = expert_start, *shared, residual, *epilogue, *_rule_arguments("fused_moe", routing)
    if isinstance(router_logits, RouterWeights):
        _fused_moe(out, x, None, w13, w2, topk, renormalize, *rest, *router_logits)
    else:
        _fused_moe(out, x, router_logits, w13, w2, topk, renormalize, *rest, *_NO_ROUTER)
    return out
