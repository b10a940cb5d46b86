"""Writes to a paged cache."""

import torch
from torch import Tensor

from hotops.reference._common import wide

_FP8 = torch.finfo(torch.float8_e4m3fn)


def _stored(x: Tensor, scale: float, cache: Tensor) -> Tensor:
    if scale != 1:  # On CUDA, torch would multiply by a Python number's rounded inverse.
        x = wide(x) / torch.full((), scale, device=x.device, dtype=torch.float32)
    if cache.dtype == torch.float8_e4m3fn:
        x = x.clamp(_FP8.min, _FP8.max)
    return x.to(cache.dtype)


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
    live = slot_mapping >= 0
    slots, block_size = slot_mapping[live], key_cache.shape[1]
    key_cache[slots // block_size, slots % block_size] = _stored(key[live], k_scale, key_cache)
    value_cache[slots // block_size, slots % block_size] = _stored(
        value[live], v_scale, value_cache
    )


def copy_blocks(cache: Tensor, pairs: Tensor) -> None:
    cache[pairs[:, 1]] = cache[pairs[:, 0]]
