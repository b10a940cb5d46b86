"""Gives padded positions the values that transformers gives them.

A padded position attends to the real tokens before it, and no token attends to it. The kernels know
only sequences whose tokens all count, so they get the real tokens, and PyTorch gets the rest.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotops._layers import Attention, Batch, Decoder, DeltaNet, PagedCache
from hotops._layers.dense import AnyNorm
from hotops._layers.foreign import Foreign

# A layer's keys and values, `[sequences, heads, columns, head_size]`, up to the last new column.
Columns = Callable[[], tuple[Tensor, Tensor]]


def packed_batch(batch: Batch, is_live: Tensor) -> Batch:
    """`batch`, with the sequences cut down to the new tokens that are live."""
    counts = is_live.sum(1)
    cu_seqlens = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    cu_seqlens = cu_seqlens.to(batch.positions.device, non_blocking=True)
    return batch._replace(cu_seqlens=cu_seqlens, max_seqlen=int(counts.max()))


def live_rows(is_live: Tensor, device: torch.device) -> Tensor:
    return is_live.flatten().nonzero().squeeze(1).to(device, non_blocking=True)


class Padding:
    """The padding of one call, whose tokens are the whole rectangle of the batch."""

    def __init__(self, live: Tensor, new: int, batch: Batch, implementation: str | None) -> None:
        device, is_live = batch.positions.device, live[:, -new:]
        self._live, self._new = live, new
        self._rows, self._live_batch = live_rows(is_live, device), packed_batch(batch, is_live)
        self._is_live = is_live.reshape(-1, 1).to(device, non_blocking=True)
        # Eager attention masks with a finite number, so a row that sees no key averages them all.
        self._is_eager = implementation in (None, "eager")
        self._is_zero = "flash" in (implementation or "")
        # Each sequence's padded columns come first; real ones fill the rectangle up.
        self._columns = is_live.byte().argsort(dim=1, stable=True)[:, : (~is_live).sum(1).max()]
        first_rows = torch.arange(len(live), device="cpu")[:, None] * new
        self._padded_rows = (self._columns + first_rows).flatten().to(device, non_blocking=True)
        self._masks: dict[tuple[int, int | None], Tensor | None] = {}

    def around(self, decoder: Decoder, columns: Callable[[int], Columns]) -> Decoder:
        """`decoder`, with mixers that treat this padding as transformers' do."""
        layers = []
        for index, layer in enumerate(decoder.layers):
            mixer = layer.mixer
            if isinstance(mixer, Attention):
                mixer = _PaddedAttention(*mixer)
                mixer.core = partial(self._attend, layer.mixer, columns(index))
            elif isinstance(mixer, DeltaNet) and self._new > 1:
                mixer = mixer._replace(norm=Foreign(partial(self._zeroed, mixer.norm)))
            layers.append(layer._replace(mixer=mixer))
        return decoder._replace(layers=layers)

    def _zeroed(self, norm: AnyNorm, x: Tensor) -> Tensor:
        zeroed: Tensor = norm(x) * self._is_live
        return zeroed

    def _attend(
        self, block: Any, columns: Columns, query: Tensor, gate: Tensor | None, cache: PagedCache
    ) -> Tensor:
        out = query.new_zeros(
            *query.shape[:2], block.latent.rank if block.latent else query.shape[2]
        )
        keys, values = columns()
        if (mask := self._mask(keys.shape[2], block.window)) is not None:
            if block.latent is not None:
                keys, values = torch.cat([keys, values], dim=-1), keys
            padded = query[self._padded_rows].unflatten(0, self._columns.shape).transpose(1, 2)
            padded = self._masked_attention(block, padded, keys, values, mask)
            padded = padded.transpose(1, 2).flatten(0, 1)
            if gate is not None:
                padded = padded * gate[self._padded_rows].sigmoid()
            out[self._padded_rows] = padded
        if len(rows := self._rows):
            live_gate = None if gate is None else gate[rows]
            out[rows] = block._attend(query[rows], live_gate, self._live_batch, cache)
        return out

    def _mask(self, length: int, window: int | None) -> Tensor | None:
        """Which of the last `length` keys each padded row sees; None where all rows are zeros."""
        if (length, window) not in self._masks:
            device = self._rows.device
            live, columns = self._live[:, -length:], self._columns + length - self._new
            sees_a_key = (live.cumsum(1) > 0) & ~live
            mask = None
            if self._is_eager or (sees_a_key[:, -self._new :].any() and not self._is_zero):
                distance = columns.to(device)[..., None] - torch.arange(length, device=device)
                mask = live.to(device)[:, None] & (distance >= 0) & (distance < (window or length))
                mask = mask[:, None]
            self._masks[length, window] = mask
        return self._masks[length, window]

    def _masked_attention(
        self, block: Attention, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor
    ) -> Tensor:
        group = block.query_heads // block.kv_heads
        if block.latent is None:
            keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
        else:  # Its rows are too wide to copy for each head.
            keys, values = keys.expand(-1, group, -1, -1), values.expand(-1, group, -1, -1)
        if self._is_eager or block.softcap or block.sinks is not None:
            scores = query @ keys.mT * block.scale
            if block.softcap:
                scores = (scores / block.softcap).tanh() * block.softcap
            scores = scores + (~mask).to(scores.dtype) * torch.finfo(scores.dtype).min
            if block.sinks is not None:
                sinks = block.sinks[:, None, None].expand(*scores.shape[:-1], 1)
                scores = torch.cat([scores, sinks], dim=-1)
            shares = scores.softmax(-1, dtype=torch.float32)[..., : keys.shape[2]]
            out = shares.to(query.dtype) @ values
        else:
            out = torch.nn.functional.scaled_dot_product_attention(
                query.contiguous(), keys, values, mask, scale=block.scale
            )
        return out if self._is_eager else out.masked_fill(~mask.any(-1, keepdim=True), 0)


class _PaddedAttention(Attention):
    core: Callable[[Tensor, Tensor | None, PagedCache], Tensor]

    def _expands(self, batch: Batch) -> bool:
        return False  # Padded positions attend to the cache as it is.

    def _attend(
        self, query: Tensor, gate: Tensor | None, batch: Batch, cache: PagedCache
    ) -> Tensor:
        return self.core(query, gate, cache)
