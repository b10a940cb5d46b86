"""Causal self-attention over a paged cache."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hotops._layers.batch import QUERY_SCALES, Batch, PagedCache
from hotops._layers.dense import AnyNorm, AnyProjection, Norm, Projection
from hotops._layers.latent import Latent, is_worth_expanding
from hotops._ops.attention import flash_attn_with_block_tables, paged_attention
from hotops._ops.cache import reshape_and_cache
from hotops._ops.rope import rope_and_cache, rotary_embedding

# An engine's attention over its own cache, from rotated queries, keys and values.
Attend = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]


class Attention(NamedTuple):
    norm: AnyNorm
    qkv: AnyProjection
    output: AnyProjection
    query_heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: str | None  # names this layer's table in `Batch.tables`, if it rotates
    window: int | None = None  # how many keys a token sees, its own included
    softcap: float = 0.0
    gated: bool = False  # each query head is followed by the logits of its output gate
    query_norm: Norm | None = None
    key_norm: Tensor | None = None  # takes the eps and offset of `query_norm`
    whole_norms: tuple[Norm, ...] = ()  # of queries and of keys, across all their heads
    queries_grow: bool = False
    post_norm: AnyNorm | None = None
    attend: Attend | None = None  # then the cache is the engine's business
    sinks: Tensor | None = None
    value_norm: Norm | None = None
    values_from_keys: bool = False  # before their norm and rope; `qkv` then gives no values
    source: int | None = None  # the layer whose cache this one reads; `qkv` then gives queries only
    latent: Latent | None = None  # then the cache has one head, of half a latent row

    def __call__(self, hidden: Tensor, batch: Batch, cache: PagedCache) -> Tensor:
        if self.latent is not None:
            attended = self._through_latent(self.latent, hidden, batch, cache)
            return self.output.added_to(hidden, attended.flatten(1), self.post_norm)
        query, key, value, gate = self._split(self._project(hidden, batch))
        if self.attend is None:
            self._rotate_and_store(query, key, value, batch, cache)
            attended = self._attend(query, gate, batch, cache).flatten(1)
        else:
            attended = self.attend(*self._rotated(query, key, value, batch))
            attended = attended if gate is None else attended * gate.sigmoid().flatten(1)
        return self.output.added_to(hidden, attended, self.post_norm)

    def at_ends(self, hidden: Tensor, batch: Batch, cache: PagedCache, ends: Tensor) -> Tensor:
        """Stores every key and value, and then decodes each sequence's last token."""
        if self.latent is not None:
            return self(hidden, batch, cache)[ends]
        storing = self._without_queries()
        qkv = storing._project(hidden, batch)
        storing._rotate_and_store(*storing._split(qkv)[:3], batch, cache)
        batch = batch._replace(positions=batch.positions.index_select(0, ends), cu_seqlens=None)
        pages = cache.pages._replace(slot_mapping=torch.full_like(ends, -1))
        return self(hidden.index_select(0, ends), batch, cache._replace(pages=pages))

    def _without_queries(self) -> "Attention":
        """Where they have a weight of their own."""
        qkv = self.qkv
        if not isinstance(qkv, Projection) or len(qkv.weights) == 1:
            return self
        if qkv.adapters.are_active or self.whole_norms:
            return self
        return self._replace(qkv=Projection(qkv.weights[1:], qkv.biases[1:]), query_heads=0)

    def _through_latent(
        self, latent: Latent, hidden: Tensor, batch: Batch, cache: PagedCache
    ) -> Tensor:
        assert self.rope is not None
        projected = self.qkv.of_normed(hidden, self.norm)
        absorbs = not self._expands(batch)
        query = latent.store(projected, batch.positions, batch.tables[self.rope], cache, absorbs)
        if not absorbs:
            expanded = latent.expanded(cache, batch.longest_context)
            return self._attend(query, None, batch, expanded)[..., : latent.value_size]
        return latent.values(self._attend(query, None, batch, latent.compressed(cache)))

    def _expands(self, batch: Batch) -> bool:
        return is_worth_expanding(batch)

    def _project(self, hidden: Tensor, batch: Batch) -> Tensor:
        qkv = self.qkv.of_normed(hidden, self.norm)
        if self.whole_norms or self.queries_grow:
            query, key, _, _ = self._split(qkv)
            for norm, heads in zip(self.whole_norms, (query, key), strict=False):
                norm(heads.flatten(1), out=heads.flatten(1))
            if self.queries_grow:  # Rope is linear, so this may come first.
                query.mul_(batch.tables[QUERY_SCALES].index_select(0, batch.positions)[:, None])
        return qkv

    def _values(self, value: Tensor) -> Tensor:
        return value if self.value_norm is None else self.value_norm(value)

    def _rotate_queries(self, query: Tensor, batch: Batch) -> None:
        if self.query_norm is not None:
            self.query_norm(query, out=query)
        if self.rope is not None:
            rotary_embedding(batch.positions, query, None, self.head_size, batch.tables[self.rope])

    def _rotated(
        self, query: Tensor, key: Tensor, value: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if self.source is not None:
            self._rotate_queries(query, batch)
            return query.flatten(1), None, None
        value = self._values(value)
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.query_norm._replace(weight=self.key_norm)(key)
        if self.rope is not None:
            rotary_embedding(batch.positions, query, key, self.head_size, batch.tables[self.rope])
        return query.flatten(1), key.flatten(1), value.flatten(1)

    def _rotate_and_store(
        self, query: Tensor, key: Tensor, value: Tensor, batch: Batch, cache: PagedCache
    ) -> None:
        if self.source is not None:
            self._rotate_queries(query, batch)
            return
        slots = cache.key_slots, cache.value_slots, cache.pages.slot_mapping
        if self.rope is None:
            value = self._values(value)
            reshape_and_cache(key, value, *slots, k_scale=cache.k_scale, v_scale=cache.v_scale)
            return
        query_norm, eps, offset = self.query_norm or (None, 0.0, 0.0)
        value_norm = None
        if self.value_norm is not None and self.value_norm[1:] == (eps, offset):
            value_norm = self.value_norm.weight
        else:  # The op has one eps and one offset for all its norms.
            value = self._values(value)
        rope_and_cache(
            batch.positions,
            query,
            key,
            value,
            batch.tables[self.rope],
            *slots,
            query_norm=query_norm,
            key_norm=self.key_norm,
            value_norm=value_norm,
            eps=eps,
            weight_offset=offset,
            k_scale=cache.k_scale,
            v_scale=cache.v_scale,
        )

    def _split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        keys = self.kv_heads if self.source is None else 0
        heads = [
            self.query_heads * (2 if self.gated else 1),
            keys,
            0 if self.values_from_keys else keys,
        ]
        query, key, value = qkv.view(-1, sum(heads), self.head_size).split_with_sizes(heads, 1)
        value = key if self.values_from_keys else value
        if self.gated:
            return query[:, 0::2], key, value, query[:, 1::2]
        return query, key, value, None

    def _attend(
        self, query: Tensor, gate: Tensor | None, batch: Batch, cache: PagedCache
    ) -> Tensor:
        value_size = self.latent.rank if self.latent and cache.values is cache.keys else 0
        out = query.new_empty(*query.shape[:2], value_size or query.shape[2])
        inputs = (query, cache.keys, cache.values, cache.pages.block_tables)
        window_left = -1 if self.window is None else self.window - 1
        if batch.cu_seqlens is None:
            paged_attention(
                *inputs,
                cache.pages.seq_lens,
                scale=self.scale,
                window_left=window_left,
                softcap=self.softcap,
                sinks=self.sinks,
                gate=gate,
                out=out,
                k_scale=cache.k_scale,
                v_scale=cache.v_scale,
                value_size=value_size,
            )
        else:
            flash_attn_with_block_tables(
                *inputs,
                batch.cu_seqlens,
                cache.pages.seq_lens,
                batch.max_seqlen,
                max_seqlen_k=batch.longest_context,
                scale=self.scale,
                window_left=window_left,
                softcap=self.softcap,
                sinks=self.sinks,
                gate=gate,
                out=out,
                k_scale=cache.k_scale,
                v_scale=cache.v_scale,
                value_size=value_size,
            )
        return out
