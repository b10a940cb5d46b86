"""RMS norms."""

from torch import Tensor

from hotops._native import native_op
from hotops._ops.missing import require_tensors

_rms_norm = native_op("rms_norm")
_fused_add_rms_norm = native_op("fused_add_rms_norm")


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
    """`x / rms(x) * (weight + weight_offset)` over the last axis, times `silu(gate)` if given.

    In place of a gate, `residual` is added to that, and `scale`, `[1]`, may multiply the sum.
    """
    if out is None:
        require_tensors("rms_norm", x=x)
        out = x.new_empty(x.shape)
    _rms_norm(out, x, weight, eps, weight_offset, gate, residual, scale)
    return out


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """In place: `residual += x`, then `x = rms_norm(residual)`. Returns `(x, residual)`."""
    _fused_add_rms_norm(x, residual, weight, eps, weight_offset)
    return x, residual
