"""Latent attention, in which all heads make their keys and values from one short row a token.

That row is the normalised latent, and then the rotated part of the key. A cache holds its first
half as the key of a single head, and its second half as the value, which must lie right behind it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hotops._control import is_batch_invariant
from hotops._layers.batch import Batch, PagedCache, Pages
from hotops._layers.dense import AnyNorm, AnyProjection, Norm
from hotops._ops.latent import head_linear, latent_rope_and_cache
from hotops._ops.linear import linear

# With fewer new tokens a sequence, making every head's keys and values costs more than it saves.
# DeepSeek-V3's arithmetic breaks even at 171; the kernels for narrow heads are the faster ones.
_LEAST_TOKENS_TO_EXPAND = 64
# With more, the product of each head is bound by arithmetic, and goes to torch's BLAS.
_MOST_TOKENS_BY_HEAD = 64


def _whole_rows(keys: Tensor) -> Tensor:
    return keys.as_strided((*keys.shape[:-1], 2 * keys.shape[-1]), keys.stride())


def _multiply_heads(x: Tensor, weight: Tensor, out: Tensor, *, transposed: bool = False) -> None:
    if len(x) <= _MOST_TOKENS_BY_HEAD or is_batch_invariant():
        head_linear(x, weight, transposed=transposed, out=out)
    else:
        torch.bmm(x.transpose(0, 1), weight if transposed else weight.mT, out=out.transpose(0, 1))


def is_worth_expanding(batch: Batch) -> bool:
    if batch.cu_seqlens is None or not batch.longest_context or is_batch_invariant():
        return False
    return len(batch.positions) >= _LEAST_TOKENS_TO_EXPAND * (len(batch.cu_seqlens) - 1)


class Latent(NamedTuple):
    norm: Norm
    up: Tensor  # `[heads, key_size + value_size, rank]`
    key_size: int  # without the rotated part
    rotated: int
    rotates_neighbours: bool
    query_up: tuple[AnyNorm, AnyProjection] | None  # where queries pass through a low rank too

    @property
    def rank(self) -> int:
        return self.up.shape[2]

    @property
    def value_size(self) -> int:
        return self.up.shape[1] - self.key_size

    def store(
        self, projected: Tensor, positions: Tensor, table: Tensor, cache: PagedCache, absorbs: bool
    ) -> Tensor:
        """Caches the new rows, and returns the rotated queries.

        If it `absorbs`, these score the latents as the others would score each head's keys.
        """
        width = self.rank + self.rotated
        query, rows = projected[:, :-width], projected[:, -width:]
        if self.query_up is not None:
            query = self.query_up[1].of_normed(query, self.query_up[0])
        query = query.view(len(query), len(self.up), self.key_size + self.rotated)
        out = query.new_empty(*query.shape[:2], width) if absorbs else query
        latent_rope_and_cache(
            positions,
            query[..., self.key_size :],
            rows,
            self.norm.weight,
            table,
            _whole_rows(cache.key_slots),
            cache.pages.slot_mapping,
            is_neox=not self.rotates_neighbours,
            eps=self.norm.eps,
            weight_offset=self.norm.offset,
            out=out[..., -self.rotated :],
        )
        if absorbs:
            plain, weight = query[..., : self.key_size], self.up[:, : self.key_size]
            _multiply_heads(plain, weight, out[..., : self.rank], transposed=True)
        return out

    def compressed(self, cache: PagedCache) -> PagedCache:
        rows = _whole_rows(cache.keys)
        return cache._replace(keys=rows, values=rows)

    def values(self, attended: Tensor) -> Tensor:
        """Each head's result, from its weighted sum of latents."""
        out = attended.new_empty(*attended.shape[:2], self.value_size)
        _multiply_heads(attended, self.up[:, self.key_size :], out)
        return out

    def expanded(self, cache: PagedCache, length: int) -> PagedCache:
        """Every head's keys and values, in one page of `length` for each sequence.

        The tensor-core kernels take values as wide as the keys, so a value runs on into its key.
        """
        _, tables, seq_lens = cache.pages
        page_size, columns = cache.keys.shape[1], torch.arange(length, device=tables.device)
        columns = columns.minimum((seq_lens[:, None] - 1).clamp(min=0))  # No others are readable.
        rows = _whole_rows(cache.keys)[tables.gather(1, columns // page_size), columns % page_size]
        # Leaving room in the weights for the rotated key is cheaper than moving the results.
        room = self.up.new_zeros(len(self.up), self.rotated, self.rank)
        weight = torch.cat([self.up[:, self.key_size :], self.up[:, : self.key_size], room], dim=1)
        heads = linear(rows[:, :, 0, : self.rank], weight.flatten(0, 1))
        heads = heads.view(*columns.shape, *weight.shape[:2])
        heads[..., -self.rotated :] = rows[..., self.rank :]
        keys, values = heads[..., self.value_size :], heads[..., : -self.value_size]
        own_pages = torch.arange(len(tables), device=tables.device)[:, None]
        return cache._replace(
            keys=keys, values=values, pages=Pages(cache.pages.slot_mapping, own_pages, seq_lens)
        )
