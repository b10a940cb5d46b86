"""Rotary position embeddings."""

from torch import Tensor

from hotops._native import native_op

_rotary_embedding = native_op("rotary_embedding")
_rope_and_cache = native_op("rope_and_cache")


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> None:
    """Rotates `query` and `key`, each `[T, heads * D]` or `[T, heads, D]`, in place.

    A row of `cos_sin_cache` is cosines, then sines; a head's columns past its width are left alone.
    """
    _rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox)


def rope_and_cache(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos_sin_cache: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    is_neox: bool = True,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    value_norm: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    """`rms_norm` of each head (where a weight is given), `rotary_embedding`, `reshape_and_cache`.

    `query`, `key` and `value` are `[T, heads, D]`. Only `query` and the caches change.
    """
    _rope_and_cache(
        positions,
        query,
        key,
        value,
        cos_sin_cache,
        key_cache,
        value_cache,
        slot_mapping,
        is_neox,
        query_norm,
        key_norm,
        eps,
        weight_offset,
        k_scale,
        v_scale,
        value_norm,
    )
