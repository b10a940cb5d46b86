"""Drafters that need nothing of the host, so that a graph can hold them.

They follow sequences that grow by different numbers of tokens.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hotops._layers import Norm
from hotops._ops.linear import linear
from hotops._transformers.cache import Past
from hotops._transformers.graphs import Recording
from hotops._transformers.reading import Reading
from hotops._transformers.stretch import Stretch

# Picks each sequence's draft from logits. The number says how many drafts come before it.
Draw = Callable[[Tensor, int], Tensor]


class ResidentDrafter(ABC):
    is_free = False  # then it guesses in plain steps too, to show whether drafts would pay

    @abstractmethod
    def open(self, columns: int) -> None:
        """Makes room for so many more tokens. No part of a graph, and nor is `close`."""

    @abstractmethod
    def close(self) -> None:
        """All sequences that have not ended are equally long again."""

    @abstractmethod
    def propose(self, count: int, draw: Draw) -> list[Tensor]:
        """`count` columns of drafts, in pieces."""

    @abstractmethod
    def follow(self, tokens: Tensor, states: Tensor, kept: Tensor) -> None:
        """Each text grows by its first `kept` tokens, chosen from the states in their places."""


class ResidentLookup(ResidentDrafter):
    """Continues a text as it went on after the longest, and then latest, match of its end."""

    is_free = True

    def __init__(self, text: Tensor, longest_match: int) -> None:
        self._text = pad(text, (longest_match - 1, 0), value=-1)
        self._backwards = torch.arange(longest_match - 1, -1, -1, device=text.device)
        self._last = torch.full_like(text[:, :1], text.shape[1] - 1)  # the last token's place

    def open(self, columns: int) -> None:
        self._text = pad(self._text, (0, columns))
        self._windows = self._text.unfold(1, len(self._backwards), 1)  # each ends at its place
        self._places = torch.arange(self._windows.shape[1], device=self._text.device)

    def close(self) -> None:
        self._text = self._text[:, : int(self._last.max()) + len(self._backwards)]

    def propose(self, count: int, draw: Draw) -> list[Tensor]:
        longest, tokens = len(self._backwards), self._windows[..., -1]
        end = self._windows.gather(1, self._last[..., None].expand(-1, 1, longest))
        matched = torch.where(self._windows == end, longest, self._backwards).amin(2)
        ranks = torch.add(self._places, matched, alpha=len(self._places))
        best = ranks.masked_fill_(self._places >= self._last, -1).argmax(1, keepdim=True)
        # A sequel that reaches the end of the text is a period of it.
        steps = self._places[:count] % (self._last - best).clamp(min=1) if count > 1 else 0
        return [tokens[:, 1:].gather(1, best + steps)]

    def follow(self, tokens: Tensor, states: Tensor, kept: Tensor) -> None:
        places = self._last + self._places[: tokens.shape[1]]
        self._text[:, len(self._backwards) :].scatter_(1, places, tokens)
        self._last.add_(kept[:, None])


class ResidentPrediction(ResidentDrafter):
    """An MTP layer. It reads each round's tokens at once, which gives the first draft's state."""

    def __init__(
        self,
        layer: Any,
        reading: Reading,
        head: Callable[[Tensor], Tensor],
        cache: Any,
        live: Tensor,
        state: Tensor,
    ) -> None:
        """`cache` holds the columns of `live`, and `state` is the result of their last."""
        self._reading, self._head, self._live = reading, head, live
        self._past, self._state = Past(reading, cache, len(live)), state.clone()
        self._join = layer.eh_proj.weight
        offset, eps = reading.family.norm_offset, reading.config.rms_norm_eps
        self._norms = [Norm(norm.weight, eps, offset) for norm in (layer.enorm, layer.hnorm)]

    def open(self, columns: int) -> None:
        self._past.reserve(columns)
        positions = self._live.sum(1, keepdim=True) + torch.arange(columns, device="cpu")
        positions = positions.to(self._reading.device)
        self._stretch = Stretch(
            self._reading, self._past, self._live, positions, 0, columns, Recording()
        )

    def close(self) -> None:
        self._past.commit(columns := int(self._stretch.counts.max()))
        self._live = pad(self._live, (0, columns), value=True)

    def propose(self, count: int, draw: Draw) -> list[Tensor]:
        drafts: list[Tensor] = []
        state = self._state
        for index in range(count):
            if drafts:  # These keys are overwritten by those of the tokens that are kept.
                state = self._run(drafts[-1], state, range(index - 1, index))
            drafts.append(draw(self._head(state), index)[:, None])
        return drafts

    def follow(self, tokens: Tensor, states: Tensor, kept: Tensor) -> None:
        width = tokens.shape[1]
        last = kept + self._stretch.numbers(range(-1, tokens.numel() - 1, width))
        results = self._run(tokens, states.flatten(0, 1), range(width), last)
        torch.where(kept[:, None] > 0, results, self._state, out=self._state)
        self._stretch.counters.add_(kept)

    def _run(
        self, tokens: Tensor, states: Tensor, places: range, rows: Tensor | None = None
    ) -> Tensor:
        decoder = self._reading.decoder
        joined = states.new_empty(len(states), 2, states.shape[1])
        self._norms[0](self._reading.embed(tokens.flatten()), out=joined[:, 0])
        self._norms[1](states, out=joined[:, 1])
        inputs = linear(joined.flatten(1), self._join), *self._stretch.ahead(places)
        hidden = decoder(*inputs) if rows is None else decoder.at_rows(*inputs, rows)
        assert decoder.norm is not None
        return decoder.norm(hidden)
