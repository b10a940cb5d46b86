"""Brings a tensor to the host after each step, without making the device wait."""

from collections import deque

import torch
from torch import Tensor


class Mailbox:
    """Its length is the number of copies that have been sent and not yet received."""

    def __init__(self, outcome: Tensor, lag: int) -> None:
        """At most `lag` copies may be under way when another is sent."""
        self._outcome, is_gpu = outcome, outcome.is_cuda
        ring = torch.empty(
            lag + 1, *outcome.shape, dtype=outcome.dtype, device="cpu", pin_memory=is_gpu
        )
        self._idle = deque((row, torch.cuda.Event() if is_gpu else None) for row in ring)
        self._in_flight: deque[tuple[Tensor, torch.cuda.Event | None]] = deque()

    def __len__(self) -> int:
        return len(self._in_flight)

    def send(self) -> None:
        copy, arrived = slot = self._idle.popleft()
        copy.copy_(self._outcome, non_blocking=True)
        if arrived is not None:
            arrived.record()
        self._in_flight.append(slot)

    def receive(self) -> Tensor:
        """The oldest copy, which stays as it is until the next is sent."""
        copy, arrived = slot = self._in_flight.popleft()
        self._idle.append(slot)
        if arrived is not None:
            arrived.synchronize()
        return copy
