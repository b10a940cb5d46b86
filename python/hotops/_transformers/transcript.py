"""The host's side of decoding: it reads the tokens a few steps after the device chose them."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from hotops._transformers.rules import Stop


class Transcript:
    """Collects the new tokens, streams them, and finds where each sequence ends."""

    def __init__(
        self, stop: Stop, prompt: Tensor, streamer: Any, device: torch.device, lag: int
    ) -> None:
        self._stop = stop
        self._prompt = prompt
        self._streamer = streamer
        self._lag = lag
        self._text = prompt.cpu() if stop.strings else None
        self._ended = [False] * len(prompt)
        self._steps: list[list[int]] = []
        self._in_flight: deque[tuple[Tensor, torch.cuda.Event | None]] = deque()
        is_gpu = device.type == "cuda"
        ring = torch.empty(lag + 1, len(prompt), dtype=torch.int64, device="cpu", pin_memory=is_gpu)
        events = [torch.cuda.Event() if is_gpu else None for _ in ring]
        self._idle = deque(zip(ring, events, strict=True))

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def is_complete(self) -> bool:
        return all(self._ended)

    def add(self, tokens: Tensor) -> None:
        """Starts to fetch `tokens`, and reads those that were added `lag` steps ago."""
        row, arrived = self._idle.popleft()
        row.copy_(tokens, non_blocking=True)
        if arrived is not None:
            arrived.record()
        self._in_flight.append((row, arrived))
        if len(self._in_flight) > self._lag:
            self._read_oldest()

    def catch_up(self) -> None:
        while self._in_flight:
            self._read_oldest()

    def sequences(self) -> Tensor:
        new_tokens = torch.tensor(self._steps, device=self._prompt.device)
        return torch.cat([self._prompt, new_tokens.T], dim=1)

    def _read_oldest(self) -> None:
        row, arrived = self._in_flight.popleft()
        self._idle.append((row, arrived))
        if arrived is not None:
            arrived.synchronize()
        if self.is_complete:  # the device ran past the end
            return
        tokens, pad = row.tolist(), self._stop.pad_token
        if pad is not None:
            tokens = [pad if end else token for token, end in zip(tokens, self._ended, strict=True)]
        self._steps.append(tokens)
        self._note_ends([token in self._stop.eos_tokens for token in tokens])
        if self._text is not None:
            self._text = torch.cat([self._text, self._text.new_tensor(tokens)[:, None]], dim=1)
            for criterion in self._stop.strings:
                self._note_ends(criterion(self._text, None).tolist())
        if self._streamer is not None:
            self._streamer.put(row.new_tensor(tokens))

    def _note_ends(self, ends: list[bool]) -> None:
        self._ended = [before or now for before, now in zip(self._ended, ends, strict=True)]
