"""Gated activations."""

from torch import Tensor

from hotops._native import native_op

_silu_and_mul = native_op("silu_and_mul")
_gelu_and_mul = native_op("gelu_and_mul")


def _half_as_wide(x: Tensor) -> Tensor:
    return x.new_empty([*x.shape[:-1], *(width // 2 for width in x.shape[-1:])])


def silu_and_mul(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`silu(x[..., :d]) * x[..., d:]` for `x` of shape `[..., 2d]`."""
    if out is None:
        out = _half_as_wide(x)
    _silu_and_mul(out, x)
    return out


def gelu_and_mul(x: Tensor, *, approximate: str = "none", out: Tensor | None = None) -> Tensor:
    """`gelu(x[..., :d]) * x[..., d:]`; `approximate` is "none" or "tanh"."""
    if out is None:
        out = _half_as_wide(x)
    _gelu_and_mul(out, x, approximate)
    return out
