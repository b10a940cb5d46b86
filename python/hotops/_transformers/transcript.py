"""The host's side of decoding: it reads the tokens a few steps after the device chose them."""

import math
from typing import Any

import torch
from torch import Tensor

from hotops._transformers.callbacks import Criteria
from hotops._transformers.choosing import Chooser
from hotops._transformers.fallback import warn
from hotops._transformers.mailbox import Mailbox
from hotops._transformers.rules import Stop


class Transcript:
    """Collects the new tokens, streams them, and finds where each sequence ends."""

    def __init__(
        self,
        chooser: Chooser,
        stop: Stop,
        criteria: Criteria | None,
        prompt: Tensor,
        streamer: Any,
        lag: int,
    ) -> None:
        self._chooser = chooser
        self._stop = stop
        self._criteria = criteria
        self._prompt = prompt
        self._streamer = streamer
        self._lag = lag
        self.ended = [False] * len(prompt)
        self._has_warned = False
        self._steps: list[list[int]] = []
        self._mailbox = Mailbox(chooser.outcome, lag)

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def is_complete(self) -> bool:
        return all(self.ended)

    @property
    def padded(self) -> list[bool]:
        """Without a pad token, a sequence that has ended goes on like the others."""
        return [False] * len(self.ended) if self._stop.pad_token is None else self.ended

    def add(self) -> None:
        """Starts to fetch the chooser's tokens, and reads those that were added `lag` steps ago."""
        self._mailbox.send()
        # Someone is waiting for the first token, and the next step may have to be captured.
        is_awaited = self._streamer is not None and not self._steps
        if len(self._mailbox) > self._lag or is_awaited:
            self._read_oldest()

    def catch_up(self) -> None:
        while self._mailbox:
            self._read_oldest()

    def sequences(self) -> Tensor:
        new_tokens = torch.tensor(self._steps, device=self._prompt.device)
        return torch.cat([self._prompt, new_tokens.T], dim=1)

    def append(self, tokens: list[int], peaks: list[float]) -> None:
        """One more token of each sequence, and the largest logit that it was chosen from."""
        self._check_logits(tokens, peaks)
        if (pad := self._stop.pad_token) is not None:
            tokens = [pad if end else token for token, end in zip(tokens, self.ended, strict=True)]
        self._steps.append(tokens)
        self._note_ends([token in self._stop.eos_tokens for token in tokens])
        if self._criteria is not None and self._note_ends(self._criteria(tokens)):
            self._chooser.end(self.ended)
        if self._streamer is not None:
            self._streamer.put(torch.tensor(tokens, device="cpu"))

    def _read_oldest(self) -> None:
        tokens, peaks = self._chooser.split(self._mailbox.receive())
        if not self.is_complete:  # or else the device ran past the end
            self.append(tokens.tolist(), peaks.tolist())

    def _check_logits(self, tokens: list[int], peaks: list[float]) -> None:
        is_padded = self._stop.pad_token is not None
        for row, (token, peak) in enumerate(zip(tokens, peaks, strict=True)):
            if math.isfinite(peak) or (is_padded and self.ended[row]):
                continue
            if self._chooser.samples:
                found = "no token is allowed" if peak < 0 else f"a logit is {_name_of(peak)}"
                raise RuntimeError(
                    "probability tensor contains either `inf`, `nan` or element < 0: "
                    f"{found} for new token {len(self._steps)} of sequence {row}"
                )
            # Greedy search goes on in transformers too. With NaN everywhere, both choose token 0.
            if math.isnan(peak) and token and not self._has_warned:
                self._has_warned = True
                warn("some logits are NaN; greedy search skips them, where transformers picks one")

    def _note_ends(self, ends: list[bool]) -> bool:
        """Returns whether a sequence is among them that had not ended before."""
        before = self.ended
        self.ended = [was or now for was, now in zip(before, ends, strict=True)]
        return self.ended != before


def _name_of(peak: float) -> str:
    return "NaN" if math.isnan(peak) else "infinite"
