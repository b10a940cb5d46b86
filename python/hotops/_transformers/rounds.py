"""Speculation that stays on the device: drafting, verifying and accepting are one graph.

Each sequence accepts its own number of drafts. The host reads the rounds a little later, and hands
the transcript a token of every sequence at a time, as plain decoding does.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import torch
from torch import Tensor

from hotops._interrupts import inference_mode
from hotops._transformers.decoding import FastLoop
from hotops._transformers.graphs import Recording
from hotops._transformers.mailbox import Mailbox
from hotops._transformers.pacing import Pace, tally
from hotops._transformers.resident_drafters import ResidentDrafter
from hotops._transformers.verifying import Verifier

# How many rounds the device may be ahead of the host, which chooses their number of drafts.
LAG = {"cpu": 0, "cuda": 1}

_synthetic: ContextVar[int | None] = ContextVar("hotops_synthetic", default=None)


@contextmanager
def synthetic_acceptance(tokens: int) -> Iterator[None]:
    """For timing random weights: each round drafts all it may, and keeps this many tokens."""
    token = _synthetic.set(tokens)
    try:
        yield
    finally:
        _synthetic.reset(token)


def is_synthetic() -> bool:
    return _synthetic.get() is not None


class Rounds:
    """One stretch, at whose end every sequence that has not ended has `steps` more tokens."""

    def __init__(
        self, loop: FastLoop, drafter: ResidentDrafter, pace: Pace, count: int, steps: int
    ) -> None:
        self._loop, self._drafter, self._pace = loop, drafter, pace
        self._end, self._synthetic = count + steps, _synthetic.get()
        sequences, width = len(loop.live), pace.limit + 1
        self._stretch = loop.stretch(count, steps + width, Recording())
        self._verifier = Verifier(loop, self._stretch, width)
        drafter.open(steps + width)

        # The tokens, their largest logits, and then how many are kept and if a probe was right.
        self._outcome = loop.chooser.tokens.new_zeros(3, sequences, max(width, 2))
        self._lag = LAG[loop.reading.device.type]
        self._mailbox = Mailbox(self._outcome, self._lag)
        self._drafts_in_flight: deque[int] = deque()
        self._unread: list[deque[tuple[int, float]]] = [deque() for _ in range(sequences)]

    def run(self) -> None:
        loop, recordings = self._loop, defaultdict[int, Recording](Recording)
        while len(loop.transcript) < self._end and not loop.is_over():
            most_to_come = sum(drafts + 1 for drafts in self._drafts_in_flight)
            if len(self._mailbox) > self._lag or len(loop.transcript) + most_to_come >= self._end:
                self._read_oldest()
                continue
            drafts = self._pace.limit if self._synthetic else self._pace.drafts()
            recordings[drafts].run(partial(self._round, drafts), loop.recorder)
            self._mailbox.send()
            self._drafts_in_flight.append(drafts)
        while self._mailbox:
            self._read_oldest()
        self._verifier.close()
        self._drafter.close()

    def _round(self, drafts: int) -> None:
        chooser, counts = self._loop.chooser, self._stretch.counts

        def draw(logits: Tensor, index: int) -> Tensor:
            # With the target's own random numbers, similar models draw the same token.
            return chooser.draw(logits, counts + index if index else counts)

        with inference_mode(True):
            tokens = chooser.tokens[:, None]
            guesses = self._drafter.propose(drafts or int(self._drafter.is_free), draw)
            if drafts:
                tokens = torch.cat([tokens, *guesses], 1)
            room = self._end - counts
            if chooser.ended is not None:
                room.masked_fill_(chooser.ended, 0)
            states, logits = self._verifier.run(tokens, room == 0)

            peaks = self._outcome[1].view(torch.float32)[:, : drafts + 1]
            drawn, kept = chooser.choose_among(logits, tokens, counts, peaks)
            kept = (
                room.clamp(max=min(self._synthetic, drafts + 1))
                if self._synthetic
                else kept.minimum(room)
            )
            kept = chooser.keep(drawn, kept)
            self._drafter.follow(drawn, states, kept)
            self._verifier.keep(kept)

            self._outcome[0, :, : drafts + 1] = drawn
            self._outcome[2, :, 0] = kept
            if guesses and not drafts:
                self._outcome[2, :, 1:2] = guesses[0] == drawn

    def _read_oldest(self) -> None:
        outcome, drafts = self._mailbox.receive(), self._drafts_in_flight.popleft()
        tokens, _, verdicts = outcome.tolist()
        peaks = outcome[1].view(torch.float32)[:, : outcome.shape[2]].tolist()
        for unread, (kept, *_), *row in zip(self._unread, verdicts, tokens, peaks, strict=True):
            unread.extend(list(zip(*row, strict=True))[:kept])
        if busy := [verdict for verdict in verdicts if verdict[0]]:
            tally(sum(kept for kept, *_ in busy) / len(busy))
            if drafts or not self._drafter.is_free:
                self._pace.note(drafts, *(kept - 1 for kept, *_ in busy))
            else:
                self._pace.note(1, *(is_right for _, is_right, *_ in busy))
        self._transcribe()

    def _transcribe(self) -> None:
        transcript = self._loop.transcript
        while not transcript.is_complete and any(self._unread):
            rows = list(zip(self._unread, transcript.padded, strict=True))
            if not all(unread or is_padded for unread, is_padded in rows):
                return
            column = [unread.popleft() if unread else (0, 0.0) for unread, _ in rows]
            transcript.append([token for token, _ in column], [peak for _, peak in column])
