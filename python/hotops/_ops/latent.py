"""The steps of latent attention (MLA) on both sides of the attention ops."""

from torch import Tensor

from hotops._native import native_op
from hotops._ops.missing import require_tensors

_latent_rope_and_cache = native_op("latent_rope_and_cache")
_head_linear = native_op("head_linear")


def latent_rope_and_cache(
    positions: Tensor,
    query: Tensor,
    rows: Tensor,
    norm_weight: Tensor,
    cos_sin_cache: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    *,
    is_neox: bool = True,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """Returns `query`, `[T, heads, R]`, rotated, and stores `rows`, `[T, rank + R]`, in `cache`.

    Each row's latent is normalised on the way, and its last R columns are rotated. Without
    `is_neox`, neighbours rotate together, and the even ones come first in both results.
    """
    if out is None:
        require_tensors("latent_rope_and_cache", query=query)
        out = query.new_empty(query.shape)
    tensors = positions, query, rows, norm_weight, cos_sin_cache, cache, slot_mapping
    _latent_rope_and_cache(out, *tensors, is_neox, eps, weight_offset)
    return out


def head_linear(
    x: Tensor, weight: Tensor, *, transposed: bool = False, out: Tensor | None = None
) -> Tensor:
    """Multiplies each head of `x`, `[T, heads, K]`, by a weight of its own.

    `weight` is `[heads, N, K]`, or `[heads, K, N]` if `transposed`. The result is `[T, heads, N]`.
    """
    if out is None:
        require_tensors("head_linear", x=x, weight=weight)
        out = x.new_empty(x.shape[:2] + (weight.shape[2:3] if transposed else weight.shape[1:2]))
    _head_linear(out, x, weight, transposed)
    return out
