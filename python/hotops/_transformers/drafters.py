"""Guesses the next tokens: from the text itself, with a smaller model, or with an MTP layer.

A guess decides only how fast the text comes, and never what it is.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicCache

from hotops._layers import UnsupportedError
from hotops._ops.linear import linear
from hotops._packed import stored_bytes
from hotops._transformers import drafting
from hotops._transformers.calling import CACHE
from hotops._transformers.generators import path_to_decoder
from hotops._transformers.lending import branch
from hotops._transformers.reading import current_reading
from hotops._transformers.resident_drafters import (
    Draw,
    ResidentDrafter,
    ResidentLookup,
    ResidentPrediction,
)

_LONGEST_MATCH = 4
_OTHER_METHODS = ("assistant_early_exit", "assistant_ensemble_weight", "speculation_type")


class Drafter(ABC):
    limit: int  # of drafts in a round
    cost = 0.0  # of one draft, as a share of the target's step
    reads_states = False

    @abstractmethod
    def start(self, text: Tensor, live: Tensor, states: list[Tensor]) -> None:
        """`text` ends with the first new token. `live` and `states` end one column earlier.

        `states` are the target's hidden states, after its last norm, in pieces.
        """

    @abstractmethod
    def follow(self, tokens: Tensor, states: Tensor) -> None:
        """The text has grown by `tokens`, each chosen from the state in its place."""

    @abstractmethod
    def propose(self, count: int, draw: Draw, ended: list[bool]) -> Tensor | None:
        """`[sequences, count]`, if it has a guess for every sequence that has not ended."""

    def resident(self, text: Tensor) -> ResidentDrafter | None:
        """What takes its place straight after `start`, if it can do without the host."""
        return None


def find_drafter(model: Any, settings: Any, assistant: Any) -> Drafter:
    """Of several methods that are asked for, it takes the one that transformers would take."""
    for name in _OTHER_METHODS:
        if getattr(settings, name) is not None:
            raise UnsupportedError(f"{name} is set")
    drafter: Drafter
    if settings.prompt_lookup_num_tokens is not None:
        drafter = _Lookup(settings.prompt_lookup_num_tokens, settings.max_matching_ngram_size)
    elif settings.use_mtp:
        drafter = _MultiTokenPrediction(model, settings.num_assistant_tokens)
    else:
        drafter = _Assistant(model, assistant, settings.num_assistant_tokens)
    if drafter.limit < 1:
        raise UnsupportedError(f"the number of drafts is {drafter.limit}")
    return drafter


class _Lookup(Drafter):
    """Continues the text as it went on after the latest earlier occurrence of its end."""

    def __init__(self, limit: int, longest_match: int | None) -> None:
        self.limit, self._longest_match = limit, longest_match or _LONGEST_MATCH
        self._texts: list[str] = []  # a character for each token, so that `rfind` can search

    def start(self, text: Tensor, live: Tensor, states: list[Tensor]) -> None:
        self._texts = ["".join(map(chr, row)) for row in text.tolist()]

    def follow(self, tokens: Tensor, states: Tensor) -> None:
        for index, row in enumerate(tokens.tolist()):
            self._texts[index] += "".join(map(chr, row))

    def propose(self, count: int, draw: Draw, ended: list[bool]) -> Tensor | None:
        pairs = zip(self._texts, ended, strict=True)
        sequels = ["\0" if has_ended else self._sequel(text) for text, has_ended in pairs]
        if not all(sequels):
            return None
        # A sequel that reaches the end of the text is a period of it.
        drafts = [
            [ord(sequel[place % len(sequel)]) for place in range(count)] for sequel in sequels
        ]
        return torch.tensor(drafts, dtype=torch.int64, device="cpu")

    def resident(self, text: Tensor) -> ResidentDrafter:
        return ResidentLookup(text, self._longest_match)

    def _sequel(self, text: str) -> str:
        for size in range(min(self._longest_match, len(text) - 1), 0, -1):
            if (start := text.rfind(text[-size:], 0, -1)) >= 0:
                return text[start + size :]
        return ""


class _Model(Drafter):
    """Has a cache of its own, which catches up with the text when drafts are asked for."""

    def __init__(self, config: Any, limit: int, cost: float) -> None:
        self.limit, self.cost = limit, cost
        self._cache = DynamicCache(config=config)
        self._tokens: list[Tensor] = []
        self._states: list[Tensor] = []
        self._live: Tensor

    def follow(self, tokens: Tensor, states: Tensor) -> None:
        self._tokens.append(tokens.clone())
        self._states += [states.clone()] if self.reads_states else []
        self._live = pad(self._live, (0, tokens.shape[1]), value=True)

    def propose(self, count: int, draw: Draw, ended: list[bool]) -> Tensor:
        tokens, states = self._take_unread()
        cache, drafts = self._cache, []
        for index in range(count):
            cache = branch(cache) if index == 1 else cache  # The cache itself gets no draft.
            logits, states = self._run(tokens, states, self._inputs(tokens, cache, index))
            drafts.append(tokens := draw(logits, index)[:, None])
        return torch.cat(drafts, 1)

    def _take_unread(self) -> tuple[Tensor, list[Tensor]]:
        unread = torch.cat(self._tokens, 1), self._states
        self._tokens, self._states = [], []
        return unread

    def _inputs(self, tokens: Tensor, cache: Any, drafts: int) -> dict[str, Any]:
        live = pad(self._live, (0, drafts), value=True).long().to(tokens.device)
        positions = (live.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        return {"attention_mask": live, "position_ids": positions, "use_cache": True, CACHE: cache}

    @abstractmethod
    def _run(
        self, tokens: Tensor, states: list[Tensor], inputs: dict[str, Any]
    ) -> tuple[Tensor, list[Tensor]]:
        """The logits after the last token, and the states that go with the next."""


class _Assistant(_Model):
    def __init__(self, model: Any, assistant: Any, limit: int) -> None:
        if not path_to_decoder(assistant) or assistant.device != model.device:
            raise UnsupportedError("assistant_model is of another family, or on another device")
        limit = assistant.generation_config.num_assistant_tokens or limit
        cost = _bytes_of_step(assistant) / _bytes_of_step(model)
        super().__init__(assistant.config.get_text_config(), limit, cost)
        self._assistant = assistant

    def start(self, text: Tensor, live: Tensor, states: list[Tensor]) -> None:
        live = pad(live, (0, 1), value=True)
        columns = min(text.shape[1], live.shape[1])
        self._tokens, self._live = [text[:, -columns:]], live[:, -columns:]

    def _run(
        self, tokens: Tensor, states: list[Tensor], inputs: dict[str, Any]
    ) -> tuple[Tensor, list[Tensor]]:
        return self._assistant(input_ids=tokens, logits_to_keep=1, **inputs).logits[:, -1], []


class _MultiTokenPrediction(_Model):
    """Reads a token together with the state that it was chosen from: the target's, or its own."""

    reads_states = True

    def __init__(self, model: Any, limit: int) -> None:
        if not drafting.has_draft_weights(model):
            raise UnsupportedError("use_mtp is set, but hotops.from_pretrained did not load it")
        self._layer, self._decoder = drafting.draft_decoder(model)
        self._head = drafting.draft_head(model)
        head = self._head.weight if self._head.rounded is None else self._head.rounded
        cost = _bytes_read(self._decoder, head) / _bytes_of_step(model)
        super().__init__(self._decoder.config, limit, cost)

    def start(self, text: Tensor, live: Tensor, states: list[Tensor]) -> None:
        # There are no states if transformers' own layers read the prompt.
        zeros = torch.zeros_like(self._layer.hnorm.weight).expand(len(text), 1, -1)
        known = torch.cat(states or [zeros], 1)
        columns = min(text.shape[1], known.shape[1])
        self._tokens, self._live = [text[:, -columns:]], live[:, -columns:]
        self._states = [known[:, -columns:]]

    def resident(self, text: Tensor) -> ResidentDrafter | None:
        if (reading := current_reading(self._decoder)).left:
            return None
        tokens, states = self._take_unread()
        _, (state,) = self._run(tokens, states, self._inputs(tokens, self._cache, 0))
        return ResidentPrediction(
            self._layer, reading, self._head, self._cache, self._live, state[:, 0]
        )

    def _run(
        self, tokens: Tensor, states: list[Tensor], inputs: dict[str, Any]
    ) -> tuple[Tensor, list[Tensor]]:
        layer = self._layer
        halves = layer.enorm(self._decoder.embed_tokens(tokens)), layer.hnorm(torch.cat(states, 1))
        joined = linear(torch.cat(halves, 2).flatten(0, 1), layer.eh_proj.weight)
        output = self._decoder(inputs_embeds=joined.unflatten(0, tokens.shape), **inputs)
        state = output.last_hidden_state[:, -1:]
        return self._head(state[:, 0]), [state]


def _bytes_of_step(model: Any) -> float:
    return _bytes_read(model.get_decoder(), model.lm_head.weight)


def _bytes_read(decoder: Any, head: Tensor) -> float:
    config, total = decoder.config, stored_bytes(head)
    for weight in decoder.layers.parameters():
        are_experts = weight.ndim == 3 and hasattr(config, "num_experts_per_tok")
        share = config.num_experts_per_tok / len(weight) if are_experts else 1
        total += stored_bytes(weight) * share
    return float(total)
