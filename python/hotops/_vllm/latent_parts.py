"""Runs latent attention on a ragged batch in parts, each by the method that suits its sequences.

A prompt's context is expanded to every head's keys and values. Doing that for a whole batch would
take memory for its longest context times its number of sequences, most of which only decode.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops._layers import Attention, Batch, Decoder, PagedCache, Pages
from hotops._layers.adapters import TokenAdapters
from hotops._vllm.backends import Metadata

# As many cached tokens as vLLM's own prefill expands at once.
_MOST_EXPANDED = 64 * 1024
# Each token of a sequence with so few is decoded alone, since that kernel uses tensor cores.
_MOST_DECODED = 16


class _Part(NamedTuple):
    tokens: slice
    batch: Batch
    pages: Pages


class _Run(NamedTuple):
    """Neighbouring sequences."""

    start: int
    stop: int
    is_decoded: bool
    longest_context: int


class Splitter:
    def __init__(self, config: Any, adapters: TokenAdapters) -> None:
        longest = config.model_config.max_model_len, config.scheduler_config.max_num_batched_tokens
        self.most_expanded = min(max(longest), _MOST_EXPANDED)
        self.adapters = adapters
        # A graph that verifies drafts cannot depend on the lengths that it was captured with.
        self._most_decoded = max(_MOST_DECODED, config.uniform_decode_query_len)

    def split(self, decoder: Decoder, batch: Batch, groups: Sequence[Metadata | None]) -> Decoder:
        """The decoder for one step. `groups` has the metadata of each layer."""
        distinct = {id(group): group for group in groups if group is not None}
        parts = {key: self._parts(batch, group) for key, group in distinct.items()}
        layers = list(decoder.layers)
        for index, (layer, group) in enumerate(zip(decoder.layers, groups, strict=True)):
            if isinstance(layer.mixer, Attention):
                mixer = _InParts(*layer.mixer)
                mixer.parts, mixer.splitter = parts[id(group)], self
                layers[index] = layer._replace(mixer=mixer)
        return decoder._replace(layers=layers)

    def _parts(self, batch: Batch, group: Metadata) -> list[_Part]:
        if group.on_host is None or group.max_seqlen <= self._most_decoded:
            return [_decoded(batch, group, slice(0, len(batch.positions)))]
        starts, contexts = (lengths.tolist() for lengths in group.on_host)
        counts = [stop - start for start, stop in pairwise(starts)]
        parts = []
        for run in self._runs(counts, contexts):
            tokens = slice(starts[run.start], starts[run.stop])
            if run.is_decoded:
                parts.append(_decoded(batch, group, tokens))
            else:
                parts.append(_prompts(batch, group, tokens, run, max(counts[run.start : run.stop])))
        return parts

    def _runs(self, counts: Sequence[int], contexts: Sequence[int]) -> list[_Run]:
        runs: list[_Run] = []
        for index, (count, context) in enumerate(zip(counts, contexts, strict=False)):
            run = _Run(index, index + 1, count <= self._most_decoded, context)
            if runs and (last := runs[-1]).is_decoded == run.is_decoded:
                longest = max(last.longest_context, context)
                if run.is_decoded or (run.stop - last.start) * longest <= self.most_expanded:
                    run = runs.pop()._replace(stop=run.stop, longest_context=longest)
            runs.append(run)
        return runs


def _prompts(batch: Batch, group: Metadata, tokens: slice, run: _Run, max_seqlen: int) -> _Part:
    (slots, block_tables, seq_lens), rows = group.pages, slice(run.start, run.stop)
    batch = batch._replace(
        positions=batch.positions[tokens],
        cu_seqlens=group.cu_seqlens[run.start : run.stop + 1] - tokens.start,
        max_seqlen=max_seqlen,
        longest_context=run.longest_context,
    )
    return _Part(tokens, batch, Pages(slots[tokens], block_tables[rows], seq_lens[rows]))


def _decoded(batch: Batch, group: Metadata, tokens: slice) -> _Part:
    """Each token as a sequence that ends with it. Those that pad a graph's batch are empty."""
    (slots, block_tables, seq_lens), ends = group.pages, group.cu_seqlens[1:]
    own_ends = torch.arange(tokens.start + 1, tokens.stop + 1, dtype=ends.dtype, device=ends.device)
    sequences = torch.searchsorted(ends, own_ends).clamp_(max=len(ends) - 1)
    later_tokens = ends[sequences] - own_ends
    lengths = (seq_lens[sequences] - later_tokens).clamp_(min=0) * (later_tokens >= 0)
    batch = Batch(batch.positions[tokens], batch.tables)
    return _Part(tokens, batch, Pages(slots[tokens], block_tables[sequences], lengths))


class _InParts(Attention):
    parts: list[_Part]
    splitter: Splitter

    def __call__(self, hidden: Tensor, batch: Batch, cache: PagedCache) -> Tensor:
        adapters = self.splitter.adapters
        indices = adapters.indices
        for tokens, part, pages in self.parts:
            adapters.indices = None if indices is None else indices[tokens]
            rows = hidden[tokens]
            rows.copy_(super().__call__(rows, part, cache._replace(pages=pages)))
        adapters.indices = indices
        return hidden

    def _expands(self, batch: Batch) -> bool:
        return batch.longest_context <= self.splitter.most_expanded and super()._expands(batch)
