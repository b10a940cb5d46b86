"""Runs several tokens of each sequence in one pass, and takes back those that are rejected.

Their keys are simply overwritten later. A delta net keeps a state for each token, and its next
pass resumes from the last one that was kept.
"""

import torch
from torch import Tensor

from hotops._layers import RecurrentState
from hotops._transformers.decoding import FastLoop
from hotops._transformers.stretch import Stretch


class Verifier:
    """Moves a stretch on by up to `width` tokens at a time: `run`, then `keep`, and last `close`.

    Until then, the stretch's recurrent states are the verifier's own. Only `close` is no part of a
    graph.
    """

    def __init__(self, loop: FastLoop, stretch: Stretch, width: int) -> None:
        self._loop, self._stretch = loop, stretch
        sequences = len(stretch.counts)
        self._slots = (
            torch.arange(width * sequences, device=stretch.counts.device).view(width, -1).T
        )
        self._live_slots = self._slots.clone()
        self._accepted = torch.ones_like(stretch.counts)
        self._states: list[tuple[RecurrentState, RecurrentState]] = []
        for index, past in enumerate(stretch.pasts):
            if isinstance(past, RecurrentState):
                self._states.append((past, own := self._widened(past, width)))
                stretch.pasts[index] = own

    def run(self, tokens: Tensor, idle: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each token's normed hidden state and logits. Those of `idle` sequences mean nothing."""
        reading = self._loop.reading
        if idle is not None and self._states:
            self._live_slots.masked_fill_(idle[:, None], -1)
        hidden = reading.embedding_scale(reading.embed(tokens.flatten()))
        batch, pasts = self._stretch.ahead(range(tokens.shape[1]))
        hidden = reading.decoder(hidden, reading.with_tokens(batch, tokens.flatten()), pasts)
        states = torch.empty_like(hidden)
        logits = hidden.new_empty(len(hidden), self._loop.logits.shape[1])
        self._loop.head.project(hidden, reading.decoder, logits, states)
        return states.unflatten(0, tokens.shape), logits.unflatten(0, tokens.shape)

    def keep(self, counts: Tensor) -> None:
        """Keeps so many of each sequence's tokens in the last run, and none of an idle one's."""
        self._stretch.counters.add_(counts)
        if self._states:
            torch.where(counts > 0, counts, self._accepted, out=self._accepted)

    def follow_plain_step(self) -> None:
        self._accepted.fill_(1)

    def close(self) -> None:
        """Gives the cache the states after the tokens that were kept."""
        last = self._accepted[:, None] - 1
        slots = self._slots.gather(1, last)[:, 0]
        for cached, own in self._states:
            torch.index_select(own.recurrent, 0, slots, out=cached.recurrent)
            columns = last + torch.arange(cached.convolution.shape[2], device=last.device)
            columns = columns[:, None].expand_as(cached.convolution)
            cached.convolution.copy_(own.convolution[: len(last)].gather(2, columns))

    def _widened(self, past: RecurrentState, width: int) -> RecurrentState:
        sequences, channels, columns = past.convolution.shape
        convolution = past.convolution.new_empty(width * sequences, channels, columns + width - 1)
        convolution[:sequences, :, :columns] = past.convolution
        recurrent = past.recurrent.new_empty(width * sequences, *past.recurrent.shape[1:])
        recurrent[:sequences] = past.recurrent
        return RecurrentState(
            convolution,
            recurrent,
            past.slots,
            draft_slots=self._live_slots,
            accepted=self._accepted,
        )
