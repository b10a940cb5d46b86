"""Brings a tensor to the host after each step, without making the device wait."""

from collections import deque
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hotops._interrupts import then_always


class _Slot(NamedTuple):
    copy: Tensor
    on_device: Tensor  # what is being copied, which later steps leave alone
    arrived: torch.cuda.Event | None

    def fill(self, source: Tensor, stream: torch.cuda.Stream | None = None) -> None:
        if stream is not None:
            torch.cuda.set_stream(stream)
        self.copy.copy_(source, non_blocking=True)
        if self.arrived is not None:
            self.arrived.record()


class Mailbox:
    """Its length is the number of copies that have been sent and not yet received."""

    def __init__(self, outcome: Tensor, lag: int) -> None:
        """At most `lag` copies may be under way when another is sent."""
        self._outcome, is_gpu = outcome, outcome.is_cuda
        shape = lag + 1, *outcome.shape
        ring = torch.empty(shape, dtype=outcome.dtype, device="cpu", pin_memory=is_gpu)
        self._idle = deque(
            _Slot(row, on_device, torch.cuda.Event() if is_gpu else None)
            for row, on_device in zip(ring, outcome.new_empty(shape), strict=True)
        )
        self._in_flight: deque[_Slot] = deque()
        # Between two steps, a copy to the host holds the second up for 7 us on an H200. The
        # priority keeps this stream apart from those that capture graphs.
        self._aside = torch.cuda.Stream(outcome.device, priority=-1) if is_gpu and lag else None

    def __len__(self) -> int:
        return len(self._in_flight)

    def send(self) -> None:
        slot = self._idle.popleft()
        if self._aside is None:
            slot.fill(self._outcome)
        else:
            torch.add(self._outcome, 0, out=slot.on_device)  # a kernel, which `copy_` is not
            self._aside.wait_stream(own := torch.cuda.current_stream())
            fill = partial(slot.fill, slot.on_device, self._aside)
            then_always(fill, partial(torch.cuda.set_stream, own))
        self._in_flight.append(slot)

    def receive(self) -> Tensor:
        """The oldest copy, which stays as it is until the next is sent."""
        copy, _, arrived = slot = self._in_flight.popleft()
        self._idle.append(slot)
        if arrived is not None:
            arrived.synchronize()
        return copy
