"""Dense projections."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from hotops._packed import PackedWeight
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
    if isinstance(weight, PackedWeight):
        inputs = _rounded_to_int8(x) if weight.int8_activations else wide(x)
        y = inputs @ weight.dequantize(inputs.dtype).T
    else:
        y = wide(x) @ wide(weight).T
    return rounded(y if bias is None else y + bias, x, out)


def _rounded_to_int8(x: Tensor) -> Tensor:
    """Each 32 values share a scale. The codes are found in float32 whatever the dtype is."""
    depth = x.shape[-1]
    runs = torch.unflatten(torch.nn.functional.pad(x.float(), (0, -depth % 32)), -1, (-1, 32))
    largest = runs.abs().amax(-1, keepdim=True)
    scales = (largest / torch.full_like(largest, 127)).clamp(min=torch.finfo(torch.float32).tiny)
    return ((runs / scales).round().to(wide(x).dtype) * scales).flatten(-2)[..., :depth]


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
    if out is not None and out.dtype == torch.float32:
        x = wide(x)
    absent: list[Tensor | None] = [None] * len(weights)
    pairs = zip(weights, biases or absent, strict=True)
    y = torch.cat([linear(x, weight, bias) for weight, bias in pairs], dim=-1)
    if activation:
        y = _ACTIVATIONS[activation](y)
    return rounded(y if residual is None else y + residual, x, out)
