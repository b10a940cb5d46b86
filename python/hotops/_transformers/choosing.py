"""From logits to the next tokens, in tensors that stay in place so that a graph can hold them."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hotops._ops.sampling import rejection_sample, sample
from hotops._transformers.graphs import Recording
from hotops._transformers.rules import Choice, Stop

_FILTERS = ("temperature", "top_k", "top_p", "min_p")


class Chooser:
    """Writes each step's choice into `tokens`, and each row's largest logit beside it.

    With `ends`, it also follows on the device which sequences have ended, and pads them.
    """

    def __init__(
        self, choice: Choice, ends: Stop | None, prompt: Tensor, logits: Tensor, step: Recording
    ) -> None:
        """`logits` is shaped and typed like those that `choose` will get."""
        sequences, vocabulary = logits.shape
        self._choice = choice
        self._filters: dict[str, Any] = {name: getattr(choice, name) for name in _FILTERS}
        self.samples = choice.temperature != 0
        # One tensor, so that the host learns of NaN in the copy that brings it the tokens.
        self.outcome = step.fixed("outcome", logits.new_zeros(2, sequences, dtype=torch.int64))
        self._dtype = logits.dtype
        self.tokens, self._peaks = self.split(self.outcome)
        self._seeds = step.fixed("seeds", torch.zeros_like(self.tokens))
        if choice.temperature:
            self._seeds.random_()

        self._penalties = None
        if choice.repetition_penalty != 1:
            # A spare column takes what is ignored, and images' placeholders past the vocabulary.
            first = torch.as_tensor(choice.penalised_from).to(logits.device, non_blocking=True)
            is_ignored = torch.arange(prompt.shape[1], device=logits.device) < first.view(-1, 1)
            seen = prompt.to(self.tokens).clamp(max=vocabulary).masked_fill(is_ignored, vocabulary)
            penalties = logits.new_ones(sequences, vocabulary + 1, dtype=torch.float32)
            penalties.scatter_(1, seen, choice.repetition_penalty)
            self._penalties = step.fixed("penalties", penalties)[:, :-1]

        banned = {token: n for token, n in choice.banned.items() if 0 <= token < vocabulary}
        self._ban_ends = set(banned.values())
        self._banned_tokens = step.fixed("banned", self._upload(list(banned)))
        self._ban_lengths = self._upload(list(banned.values()))
        self._bans = step.fixed("bans", logits.new_full((sequences, len(banned)), -math.inf))

        self.ended = None
        if ends is not None and ends.pad_token is not None:
            self.ended = step.fixed("ended", torch.zeros_like(self.tokens, dtype=torch.bool))
            self._eos_tokens = step.fixed("eos", self._upload(sorted(ends.eos_tokens) or [-1]))
            self._pad_token = step.fixed("pad", self._upload([ends.pad_token]))

    @property
    def facts(self) -> object:
        """What a graph of `choose` depends on, apart from its tensors."""
        return replace(self._choice, penalised_from=0, banned={}), self._dtype, self.ended is None

    @property
    def needed_logits(self) -> int:
        """How many of a row's largest logits decide its token, or 0 if any may."""
        top_k = self._choice.top_k if self.samples else 1
        return top_k + len(self._banned_tokens) if top_k and self._penalties is None else 0

    def split(self, outcome: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens and the largest logits in `outcome`, or in a copy of it."""
        return outcome[0], outcome[1].view(torch.float32)[: outcome.shape[1]]

    def end(self, ended: list[bool]) -> None:
        """Pads sequences that the host has ended. No part of a graph."""
        if self.ended is not None:
            self.ended.logical_or_(self._upload([int(end) for end in ended]))

    def prepare(self, count: int) -> None:
        """Call before choosing the token that follows `count` new ones. No part of a graph."""
        if count in self._ban_ends:
            self._bans.masked_fill_(self._ban_lengths <= count, 0)

    def choose(self, logits: Tensor, counts: Tensor) -> Tensor:
        """Overwrites `logits`, and returns the tokens as drawn, before any is padded.

        `counts` holds, for each sequence, how many new tokens there are.
        """
        choice = self._choice
        if self._ban_ends:
            logits.index_add_(1, self._banned_tokens, self._bans)
        if self._penalties is not None:
            logits = _penalised(logits, self._penalties)
        out = self.tokens if self.ended is None else None
        tokens = sample(logits, self._seeds, counts, **self._filters, peaks=self._peaks, out=out)
        if self._penalties is not None:
            self._penalties.scatter_(1, tokens[:, None], choice.repetition_penalty)
        if self.ended is not None:
            torch.where(self.ended, self._pad_token, tokens, out=self.tokens)
            self.ended.logical_or_((tokens[:, None] == self._eos_tokens).any(1))
        return tokens

    def choose_among(
        self, logits: Tensor, tokens: Tensor, counts: Tensor, peaks: Tensor
    ) -> tuple[Tensor, Tensor]:
        """What `choose` would draw after each of `tokens`, of which all but the first are drafts.

        Also returns how many of the draws follow right drafts, and writes each row's largest logit
        to `peaks`. It overwrites `logits`, and `keep` must follow.
        """
        if self._ban_ends or self._penalties is not None:
            places = torch.arange(tokens.shape[1], device=tokens.device)
        if self._ban_ends:
            is_banned = (counts[:, None] + places)[..., None] < self._ban_lengths
            bans = torch.where(is_banned, -math.inf, 0).to(logits.dtype)
            logits.index_add_(2, self._banned_tokens, bans)
        if self._penalties is not None:
            seen = torch.where(places <= places[:, None], tokens[:, None], tokens[:, None, :1])
            penalties = self._penalties[:, None].repeat(1, len(places), 1)
            logits = _penalised(
                logits, penalties.scatter_(2, seen, self._choice.repetition_penalty)
            )
        drafts = tokens[:, 1:]
        return rejection_sample(logits, drafts, self._seeds, counts, **self._filters, peaks=peaks)

    def keep(self, drawn: Tensor, counts: Tensor) -> Tensor:
        """Takes each sequence's first `counts` tokens up to its end, and returns how many."""
        if self.ended is not None:
            is_end = (drawn[..., None] == self._eos_tokens).any(2)
            through_end = (is_end.cumsum(1) == 0).sum(1) + 1
            self.ended.logical_or_(through_end <= counts)
            counts = counts.minimum(through_end)
        text = torch.cat([self.tokens[:, None], drawn], 1)
        if self._penalties is not None:
            places = torch.arange(text.shape[1], device=text.device).minimum(counts[:, None])
            self._penalties.scatter_(1, text.gather(1, places), self._choice.repetition_penalty)
        torch.gather(text, 1, counts[:, None], out=self.tokens[:, None])
        return counts

    def draw(self, logits: Tensor, counts: Tensor) -> Tensor:
        """Without bans and penalties. It changes nothing."""
        return sample(logits, self._seeds, counts, **self._filters)

    def _upload(self, numbers: list[int]) -> Tensor:
        on_host = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        return on_host.to(self.tokens.device, non_blocking=True)


def _penalised(logits: Tensor, penalties: Tensor) -> Tensor:
    return torch.where(logits < 0, logits * penalties, logits / penalties)
