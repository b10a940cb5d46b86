"""Turns vLLM's caches and metadata into what the layers know of a batch's past."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from hotops._layers import Attention, DeltaNet, PagedCache, Pages, RecurrentState
from hotops._vllm.backends import Metadata, keys_and_values

Past = PagedCache | RecurrentState

_NULL_BLOCK = 0  # vLLM gives it to the rows that pad a batch


def pasts_of(keepers: Sequence[Any], metadata: Sequence[Metadata]) -> list[Past]:
    pasts: list[Past] = []
    slots: dict[int, Tensor] = {}  # layers of one cache group share theirs
    has_state = None
    for keeper, group in zip(keepers, metadata, strict=True):
        if isinstance(keeper.kv_cache, Tensor):
            pasts.append(_paged(keeper.kv_cache, group.pages))
            continue
        if has_state is None:
            has_state = group.pages.seq_lens > (1 if group.is_decode else group.cu_seqlens.diff())
        if id(group) not in slots:
            slots[id(group)] = _state_slots(group)
        convolution, recurrent = keeper.kv_cache
        if not is_conv_state_dim_first():
            convolution = convolution.transpose(1, 2)
        pasts.append(
            RecurrentState(convolution, recurrent, slots[id(group)], has_state, _NULL_BLOCK)
        )
    return pasts


def _paged(cache: Tensor, pages: Pages) -> PagedCache:
    halves = keys_and_values(cache)
    return PagedCache(*halves, *halves, pages)


def _state_slots(group: Metadata) -> Tensor:
    _, block_tables, seq_lens = group.pages
    if block_tables.shape[1] == 1:
        return block_tables[:, 0]
    # With prefix caching, vLLM moves a state on to the block that its last token falls into.
    last = ((seq_lens - 1).clamp_(min=0) // group.block_size).long()
    return block_tables.gather(1, last[:, None])[:, 0]


def throwaway_past(mixer: Attention | DeltaNet, hidden: Tensor) -> Past:
    """For the run in which vLLM measures memory: one sequence, which keeps nothing."""
    nowhere = torch.full((len(hidden),), -1, device=hidden.device)
    if isinstance(mixer, Attention):
        cache = hidden.new_zeros(1, mixer.kv_heads, 16, 2 * mixer.head_size)
        zero = nowhere.new_zeros(1)
        return _paged(cache, Pages(nowhere, zero[None], zero))
    channels, width = mixer.conv_weight.shape
    shape = (1, mixer.value_heads, mixer.value_size, mixer.key_size)
    states = hidden.new_zeros(1, channels, width - 1), hidden.new_zeros(shape, dtype=torch.float32)
    return RecurrentState(*states, nowhere[:1])
