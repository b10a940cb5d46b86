"""Decides how many tokens to draft, from how many were accepted lately.

It reads no clock: the number of drafts changes rounding, and the same call must give the same text.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from hotops._layers import MixtureOfExperts
from hotops._transformers.buffers import sequence_bytes
from hotops._transformers.reading import Reading

# What one more token adds to a step: 0.3 to 0.4 for SmolLM2 on two cores with AVX2. With experts
# it also brings weights of its own, and that figure is an estimate.
_DENSE_TOKEN_COST = 0.35
_SPARSE_TOKEN_COST = 0.6
# On an H200 a dense step is bound by reading its weights until about this many tokens, and each of
# Qwen3.6's drafts reads 0.3 of a step's bytes in experts, at batch sizes from 1 to 16.
_FREE_GPU_TOKENS = 200
_GPU_DRAFT_COSTS = {"dense": 0.05, "sparse": 0.3}
# A delta net needs a state for each draft. Beyond a few drafts, they get this share of the weights.
_STATE_SHARE = 0.01
_ALWAYS_AFFORDABLE = 3
# While drafts do not pay, this share of the time goes into finding out whether they do again.
_PROBING_SHARE = 0.01
_MEMORY = 0.85  # the weight of the past, at each round
# Each number's pass has to be recorded, so there are few.
_CHOICES = (1, 3, 7, 11)

_tally: ContextVar[list[float] | None] = ContextVar("hotops_tally", default=None)


@contextmanager
def tokens_of_each_step() -> Iterator[list[float]]:
    """Collects how many tokens each step of decoding with drafts gives a mean sequence."""
    counts: list[float] = []
    token = _tally.set(counts)
    try:
        yield counts
    finally:
        _tally.reset(token)


def tally(tokens: float) -> None:
    if (counts := _tally.get()) is not None:
        counts.append(tokens)


def affordable_drafts(reading: Reading, sequences: int) -> int:
    state_bytes, _ = sequence_bytes([mixer for mixer, _ in reading.decoder.layers], reading.like)
    affordable = int(reading.weight_bytes * _STATE_SHARE) // max(sequences * state_bytes, 1)
    return min(max(affordable, _ALWAYS_AFFORDABLE), _CHOICES[-1])


def verification_cost(reading: Reading, sequences: int) -> float:
    """What one more token of each sequence adds to a step, as a share of that step."""
    is_sparse = any(isinstance(block, MixtureOfExperts) for _, block in reading.decoder.layers)
    if reading.device.type != "cpu":
        arithmetic = sequences / (_FREE_GPU_TOKENS + sequences)
        return _GPU_DRAFT_COSTS["sparse" if is_sparse else "dense"] + arithmetic
    token = _SPARSE_TOKEN_COST if is_sparse else _DENSE_TOKEN_COST
    return token * sequences / (1 + token * (sequences - 1))


class Pace:
    def __init__(self, limit: int, cost: float) -> None:
        """`cost` is that of making and verifying one draft, as a share of a plain step."""
        self.limit = limit
        self._choices = sorted({min(drafts, limit) for drafts in _CHOICES}) if cost < 1 else []
        self._cost = cost
        self._accepted = self._rejected = 1.0
        self._plain_steps = math.inf  # since the last rejection

    def drafts(self, room: int = _CHOICES[-1]) -> int:
        """The number, up to `room`, that promises the most tokens per second."""
        rate = self._accepted / (self._accepted + self._rejected)

        def speed(drafts: int) -> float:
            return sum(rate**n for n in range(drafts + 1)) / (1 + self._cost * drafts)

        is_time_to_probe = self._plain_steps * _PROBING_SHARE >= self._cost
        choices = [drafts for drafts in self._choices if drafts <= room]
        return max(choices if is_time_to_probe else [0, *choices], key=speed, default=0)

    def note(self, drafted: int, *accepted: int) -> None:
        """`accepted` has a number for each sequence."""
        if not drafted:
            self._plain_steps += 1
            return
        rejections = sum(count < drafted for count in accepted) / len(accepted)
        self._accepted = self._accepted * _MEMORY + sum(accepted) / len(accepted)
        self._rejected = self._rejected * _MEMORY + rejections
        if rejections:
            self._plain_steps = 0
