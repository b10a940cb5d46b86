"""Latent attention, in which all heads make their keys and values from one short row a token.

That row is the normalised latent, and then the rotated part of the key. A cache holds its first
half as the key of a single head, and its second half as the value, which must lie right behind it.
"""

import os
from typing import NamedTuple

import torch
from torch import Tensor

from hotops._layers.batch import Batch, PagedCache, Pages
from hotops._layers.dense import AnyNorm, AnyProjection, Norm
from hotops._ops.cache import reshape_and_cache
from hotops._ops.linear import linear
from hotops._ops.rope import rotary_embedding

# With fewer new tokens a sequence, making every head's keys and values costs more than it saves.
# DeepSeek-V3's arithmetic breaks even at 171; the kernels for narrow heads are the faster ones.
_LEAST_TOKENS_TO_EXPAND = 64


def _whole_rows(keys: Tensor) -> Tensor:
    return keys.as_strided((*keys.shape[:-1], 2 * keys.shape[-1]), keys.stride())


def is_worth_expanding(batch: Batch) -> bool:
    if batch.cu_seqlens is None or not batch.longest_context:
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
        self, projected: Tensor, positions: Tensor, table: Tensor, cache: PagedCache
    ) -> tuple[Tensor, Tensor]:
        """Caches the new rows, and returns the queries' plain and rotated columns."""
        if os.environ.get("HOTOPS_BATCH_INVARIANT") == "1":  # torch multiplies each head.
            raise ValueError("HOTOPS_BATCH_INVARIANT=1 does not cover latent attention")
        width = self.rank + self.rotated
        query, row = projected[:, :-width], projected[:, None, -width:]
        if self.query_up is not None:
            query = self.query_up[1].of_normed(query, self.query_up[0])
        query = query.view(len(query), len(self.up), -1)
        plain, turned = query.split_with_sizes([self.key_size, self.rotated], 2)
        latent, key = row.split_with_sizes([self.rank, self.rotated], 2)
        self.norm(latent, out=latent)
        rotary_embedding(positions, turned, key, self.rotated, table, not self.rotates_neighbours)
        first, second = (self.joined(latent, key) if self.rotates_neighbours else row).chunk(2, 2)
        slots = cache.key_slots, cache.value_slots, cache.pages.slot_mapping
        reshape_and_cache(first, second, *slots)
        return plain, turned

    def joined(self, plain: Tensor, turned: Tensor) -> Tensor:
        """In the cache's order. Of neighbours that turn together, transformers puts evens first."""
        parts = [turned[..., 0::2], turned[..., 1::2]] if self.rotates_neighbours else [turned]
        return torch.cat([plain, *parts], dim=2)

    def absorbed(self, plain: Tensor) -> Tensor:
        """Queries that score the latents as these would score each head's keys."""
        return torch.bmm(plain.transpose(0, 1), self.up[:, : self.key_size]).transpose(0, 1)

    def compressed(self, cache: PagedCache) -> PagedCache:
        rows = _whole_rows(cache.keys)
        return cache._replace(keys=rows, values=rows)

    def values(self, attended: Tensor) -> Tensor:
        """Each head's result, from its weighted sum of latents."""
        out = attended.new_empty(*attended.shape[:2], self.value_size)
        torch.bmm(attended.transpose(0, 1), self.up[:, self.key_size :].mT, out=out.transpose(0, 1))
        return out

    def expanded(self, cache: PagedCache, length: int) -> PagedCache:
        """Every head's keys and values, in one page of `length` for each sequence.

        Values are padded to the keys' width, which is what the tensor-core kernels take.
        """
        _, tables, seq_lens = cache.pages
        page_size, columns = cache.keys.shape[1], torch.arange(length, device=tables.device)
        columns = columns.minimum((seq_lens[:, None] - 1).clamp(min=0))  # No others are readable.
        rows = _whole_rows(cache.keys)[tables.gather(1, columns // page_size), columns % page_size]
        heads = linear(rows[:, :, 0, : self.rank], self.up.flatten(0, 1))
        heads = heads.view(*columns.shape, *self.up.shape[:2])
        turned = rows[..., self.rank :].expand(-1, -1, len(self.up), -1)
        keys = torch.cat([heads[..., : self.key_size], turned], dim=3)
        values = heads[..., self.key_size :]
        if missing := keys.shape[3] - self.value_size:
            values = torch.nn.functional.pad(values, (0, missing))
        own_pages = torch.arange(len(tables), device=tables.device)[:, None]
        return cache._replace(
            keys=keys, values=values, pages=Pages(cache.pages.slot_mapping, own_pages, seq_lens)
        )
