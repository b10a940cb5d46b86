"""The steps of latent attention (MLA) on both sides of the attention ops."""

import torch
from torch import Tensor

from hotops.reference._common import rounded, wide
from hotops.reference._norm import rms_norm
from hotops.reference._rope import rotary_embedding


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
    rank, rotated = len(norm_weight), query.shape[2]
    heads = torch.cat([query, rows[:, None, rank:]], dim=1)
    if not is_neox:
        heads = torch.cat([heads[..., 0::2], heads[..., 1::2]], dim=2)
    rotary_embedding(positions, heads, None, rotated, cos_sin_cache)
    latents = rms_norm(rows[:, :rank], norm_weight, eps, weight_offset=weight_offset)
    live = slot_mapping >= 0
    slots, block_size = slot_mapping[live], cache.shape[1]
    cache[slots // block_size, slots % block_size, 0] = torch.cat([latents, heads[:, -1]], 1)[live]
    return rounded(heads[:, :-1], query, out)


def head_linear(
    x: Tensor, weight: Tensor, *, transposed: bool = False, out: Tensor | None = None
) -> Tensor:
    matrices = wide(weight if transposed else weight.mT)
    return rounded((wide(x).transpose(0, 1) @ matrices).transpose(0, 1), x, out)
