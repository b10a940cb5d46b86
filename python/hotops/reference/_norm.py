"""RMS norms."""

from torch import Tensor
from torch.nn.functional import silu

from hotops.reference._common import rounded, wide


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    y = wide(x)
    y = y * (y.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight.to(y.dtype) + weight_offset)
    if gate is not None:
        y = y * silu(wide(gate))
    if residual is not None:
        y = rounded(y, x) + residual
    if scale is not None:
        y = wide(y) * scale
    return rounded(y, x, out)


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    residual += x
    return rms_norm(residual, weight, eps, weight_offset=weight_offset, out=x), residual
