"""Rotary position embeddings."""

from torch import Tensor

from hotops.reference._cache import reshape_and_cache
from hotops.reference._common import wide
from hotops.reference._norm import rms_norm


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> None:
    cos, sin = wide(cos_sin_cache[positions, None]).tensor_split(2, dim=-1)
    half = cos.shape[-1]
    for x in (query,) if key is None else (query, key):
        heads = x if x.dim() == 3 else x.unflatten(1, (x.shape[1] // head_size, head_size))
        if is_neox:
            real, imaginary = heads[..., :half], heads[..., half : 2 * half]
        else:
            real, imaginary = heads[..., 0 : 2 * half : 2], heads[..., 1 : 2 * half : 2]
        real[...], imaginary[...] = real * cos - imaginary * sin, imaginary * cos + real * sin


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
    key, value = key.clone(), value.clone()
    for x, weight in (query, query_norm), (key, key_norm), (value, value_norm):
        if weight is not None:
            rms_norm(x, weight, eps, weight_offset=weight_offset, out=x)
    rotary_embedding(positions, query, key, query.shape[-1], cos_sin_cache, is_neox)
    reshape_and_cache(
        key, value, key_cache, value_cache, slot_mapping, k_scale=k_scale, v_scale=v_scale
    )
