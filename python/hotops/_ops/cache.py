"""Writes to a paged cache, which is `[blocks, block_size, kv_heads, D]`."""

from torch import Tensor

from hotops._native import native_op

_reshape_and_cache = native_op("reshape_and_cache")
_copy_blocks = native_op("copy_blocks")


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    """Stores token t of `key` and `value`, `[T, kv_heads, D]`, in slot `slot_mapping[t]`.

    A slot is `block * block_size + offset`; negative slots are skipped. FP8 caches get
    `key / k_scale` and `value / v_scale`.
    """
    _reshape_and_cache(key, value, key_cache, value_cache, slot_mapping, k_scale, v_scale)


def copy_blocks(cache: Tensor, pairs: Tensor) -> None:
    """Copies blocks within `cache`, for each (from, to) row of `pairs`.

    All blocks are read before any is written.
    """
    _copy_blocks(cache, pairs)
