"""Writes to a paged cache."""

from torch import Tensor


def reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> None:
    live = slot_mapping >= 0
    slots, block_size = slot_mapping[live], key_cache.shape[1]
    key_cache[slots // block_size, slots % block_size] = key[live]
    value_cache[slots // block_size, slots % block_size] = value[live]


def copy_blocks(cache: Tensor, pairs: Tensor) -> None:
    cache[pairs[:, 1]] = cache[pairs[:, 0]]
