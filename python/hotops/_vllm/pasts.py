"""Turns vLLM's caches and metadata into what the layers know of a batch's past."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from hotops._layers import Attention, DeltaNet, PagedCache, Pages, Past, RecurrentState
from hotops._layers.decoder import Mixer
from hotops._vllm.acceptance import Acceptance
from hotops._vllm.backends import NULL_BLOCK, Metadata, cache_scales, keys_and_values


def pasts_of(
    keepers: Sequence[Any], metadata: Sequence[Metadata | None], acceptance: Acceptance | None
) -> list[Past]:
    pasts: list[Past] = []
    places = None
    for keeper, group in zip(keepers, metadata, strict=True):
        if group is None:
            pasts.append(None)
        elif isinstance(keeper.kv_cache, Tensor):
            pasts.append(_paged(keeper.kv_cache, group.pages, *cache_scales(keeper)))
        else:
            places = places or _StatePlaces(group, acceptance)
            convolution, recurrent = keeper.kv_cache
            if not is_conv_state_dim_first():
                convolution = convolution.transpose(1, 2)
            pasts.append(RecurrentState(convolution, recurrent, **places.of(group)))
    return pasts


def _paged(cache: Tensor, pages: Pages, *scales: float) -> PagedCache:
    halves = keys_and_values(cache)
    return PagedCache(*halves, *halves, pages, *scales)


class _StatePlaces:
    """Where a batch's states lie. The layers of one cache group share their slots."""

    def __init__(self, group: Metadata, acceptance: Acceptance | None) -> None:
        _, block_tables, seq_lens = group.pages
        self._shared: dict[str, Any] = {"pad_slot": NULL_BLOCK}
        if not group.is_uniform:
            self._shared["has_state"] = seq_lens > (
                1 if group.is_decode else group.cu_seqlens.diff()
            )
        if acceptance is not None:
            self._shared["accepted"] = acceptance.counts[: len(seq_lens)]
        width = 1 if acceptance is None else acceptance.slots_per_request
        self._columns = None
        if block_tables.shape[1] > width:
            # With prefix caching, vLLM moves a state on to the block of its last token.
            last_token = (seq_lens - 1).div_(group.block_size, rounding_mode="trunc")[:, None]
            if width == 1:
                self._columns = last_token.long()
            else:  # The states of its drafts lie in the blocks that follow.
                self._columns = last_token + torch.arange(width, device=seq_lens.device)
        self._places: dict[int, dict[str, Any]] = {}

    def of(self, group: Metadata) -> dict[str, Any]:
        """The rest of a `RecurrentState`."""
        if id(group) not in self._places:
            tables = group.pages.block_tables
            slots = tables if self._columns is None else tables.gather(1, self._columns)
            place = self._shared | {"slots": slots[:, 0], "checkpoints": group.checkpoints}
            if "accepted" in place:
                place["draft_slots"] = slots
            self._places[id(group)] = place
        return self._places[id(group)]


def throwaway_past(mixer: Mixer, hidden: Tensor) -> Past:
    """For the run in which vLLM measures memory: one sequence, which keeps nothing."""
    nowhere = torch.full((len(hidden),), -1, device=hidden.device)
    if isinstance(mixer, Attention):
        cache = hidden.new_zeros(1, mixer.kv_heads, 16, 2 * mixer.head_size)
        zero = nowhere.new_zeros(1)
        return _paged(cache, Pages(nowhere, zero[None], zero))
    if not isinstance(mixer, DeltaNet):
        return None
    channels, width = mixer.conv_weight.shape
    shape = (1, mixer.value_heads, mixer.value_size, mixer.key_size)
    states = hidden.new_zeros(1, channels, width - 1), hidden.new_zeros(shape, dtype=torch.float32)
    return RecurrentState(*states, nowhere[:1])
