"""Dense projections."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from hotops.reference._activation import gelu_and_mul, silu_and_mul
from hotops.reference._common import rounded, wide
from hotops.reference._norm import rms_norm

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu_and_mul,
    "gelu": gelu_and_mul,
    "gelu_tanh": partial(gelu_and_mul, approximate="tanh"),
}


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    y = wide(x) @ wide(weight).T
    return rounded(y if bias is None else y + bias, x, out)


def fused_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor] = (),
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    norm_out: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    if norm_weight is not None:
        x = rms_norm(x, norm_weight, eps, weight_offset=weight_offset, out=norm_out)
    y = linear(x, torch.cat(list(weights)), torch.cat(list(biases)) if biases else None)
    if activation:
        y = _ACTIVATIONS[activation](y)
    return rounded(y if residual is None else y + residual, x, out)
