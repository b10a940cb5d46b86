"""The fast loop: after the prompt, each step is a fixed list of kernels on fixed tensors."""

import time
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hotops._interrupts import inference_mode
from hotops._layers import Decoder, Projection
from hotops._layers.foreign import Function
from hotops._ops.linear import linear
from hotops._ops.screen import pays_to_screen
from hotops._transformers.cache import Past
from hotops._transformers.callbacks import Scoring
from hotops._transformers.choosing import Chooser
from hotops._transformers.graphs import Recorder, Recording
from hotops._transformers.reading import Reading
from hotops._transformers.rules import Stop
from hotops._transformers.stretch import Stretch
from hotops._transformers.transcript import Transcript
from hotops._transformers.workspaces import Workspace

_MAX_STRETCH = 2048
_MIN_STEPS_TO_RECORD = 3
_STEPS_WORTH_A_GRAPH = 256  # whose capture takes as long as three steps
_LEAST_DRAFTED_TOKENS = 512  # in a stretch, since each records its passes anew


class Head(NamedTuple):
    projection: Projection | Function  # the latter where the head stays transformers'
    softcap: float | None
    divisor: float | None

    @property
    def facts(self) -> object:
        """What a graph of it depends on. A decoder's reading does not cover its head."""
        projection = self.projection
        if not isinstance(projection, Projection):
            return None
        weights = [*projection.weights, *projection.biases]
        places = [(x.data_ptr(), x.shape, getattr(x, "_format", None)) for x in weights]
        return places, self.softcap, self.divisor

    @property
    def bare_weight(self) -> Tensor | None:
        """The weight, if its product is all that the head does."""
        projection = self.projection
        if not isinstance(projection, Projection) or projection.biases:
            return None
        return projection.weights[0] if self.softcap is None and self.divisor is None else None

    def project(
        self, hidden: Tensor, decoder: Decoder, logits: Tensor, normed: Tensor | None = None
    ) -> None:
        """Writes `logits`. A native head also writes its input to `normed`, if that is given."""
        assert decoder.norm is not None
        if isinstance(self.projection, Projection):
            self.projection.of_normed(hidden, decoder.norm, norm_out=normed, out=logits)
        else:
            logits.copy_(self.projection(decoder.norm(hidden)))
        self._scale(logits)

    def of_states(self, states: Tensor) -> Tensor:
        """For a native head and normed states. It rounds as the model's `forward` does."""
        assert isinstance(self.projection, Projection)
        logits = linear(states, *self.projection.weights, *self.projection.biases)
        self._scale(logits)
        return logits

    def _scale(self, logits: Tensor) -> None:
        if self.divisor is not None:
            logits.div_(self.divisor)
        if self.softcap is not None:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)


class Drafting(Protocol):
    """Takes the place of the plain steps."""

    @property
    def spare_columns(self) -> int: ...

    def run_stretch(self, count: int, steps: int) -> None: ...


def first_stretch(past: Past, prompt_columns: int, max_new_tokens: int) -> int:
    """The columns that `FastLoop.run` will want. Reserved with the prompt's, they need no move."""
    steps, affordable = max_new_tokens - 1, past.affordable_columns(prompt_columns - past.length)
    # The prompt's activations are yet to come, so its columns count against the free share too.
    if affordable < steps <= _STEPS_WORTH_A_GRAPH:
        return steps if prompt_columns + steps <= past.available_columns() else 0
    return min(steps, affordable, _MAX_STRETCH)


@dataclass
class FastLoop:
    """Decodes in stretches, each as long as the room that the cache can afford to reserve."""

    reading: Reading
    head: Head
    logits: Tensor  # the prompt's, then each step's
    past: Past
    live: Tensor  # the prompt's mask
    last_positions: Tensor  # the prompt's last column of `position_ids`
    chooser: Chooser
    scoring: Scoring | None  # with it, a step ends at the logits, and the choice follows outside
    stop: Stop
    transcript: Transcript
    workspace: Workspace  # whose `step` has `logits` and the chooser's tensors
    recorder: Recorder | None

    @property
    def is_native(self) -> bool:
        return not self.reading.left and isinstance(self.head.projection, Projection)

    @cached_property
    def screened_weight(self) -> Tensor | None:
        """The head's, if a screen serves this call. Each fills it, since the weight may change."""
        weight, needed = self.head.bare_weight, self.chooser.needed_logits
        if weight is None or (self.scoring is not None and self.scoring.calls_processors):
            return None
        if not pays_to_screen(weight, self.reading.weight_bytes, len(self.live), needed):
            return None
        self.workspace.screen.fill(weight)
        return weight

    def choose_first(self) -> None:
        """It needs nothing of the cache."""
        self.choose(self.logits, 0)
        self.transcript.add()

    def run(self, drafting: Drafting | None = None) -> None:
        count = 1
        affordable = self.past.affordable_columns()
        if drafting is not None:
            affordable = max(affordable, _LEAST_DRAFTED_TOKENS // len(self.live))
        while count < self.stop.max_new_tokens and not self.is_over():
            left = self.stop.max_new_tokens - count
            # A large batch affords few columns. Only an open-ended text may yet be that short.
            if affordable < min(left, _STEPS_WORTH_A_GRAPH) and (
                count > 1 or left <= _STEPS_WORTH_A_GRAPH
            ):
                available = min(self.past.available_columns(), _STEPS_WORTH_A_GRAPH)
                affordable = max(affordable, available)
            room = affordable if drafting else self.past.room_at_home or affordable
            steps = min(left, room, _MAX_STRETCH)
            self.past.reserve(steps + (drafting.spare_columns if drafting else 0))
            try:
                (drafting.run_stretch if drafting else self._run_stretch)(count, steps)
                self.transcript.catch_up()
            finally:
                # Steps past the end wrote into spare columns, which the cache never shows.
                self.past.commit(max(len(self.transcript) - count, 0))
            count = len(self.transcript)
        self.transcript.catch_up()

    def stretch(self, count: int, columns: int, recording: Recording, span: int = 0) -> Stretch:
        """For the `columns` after `count` new tokens, with tables for at least `span`."""
        ahead = torch.arange(count, count + max(columns, span), device=self.reading.device)
        live = torch.nn.functional.pad(self.live, (0, count - 1), value=True)
        positions = self.last_positions + ahead
        return Stretch(self.reading, self.past, live, positions, count, columns, recording)

    def is_over(self) -> bool:
        return self.transcript.is_complete or time.time() > self.stop.deadline

    def choose(self, logits: Tensor, count: int) -> None:
        counts = torch.full_like(self.chooser.tokens, count)
        if self.scoring is None:
            self.chooser.choose(logits, counts)
        else:
            self.scoring.choose(self.chooser, logits, counts)

    def take_step(self, step: "Step", index: int, recorder: Recorder | None) -> None:
        self.chooser.prepare(step.count + index)
        step.stretch.prepare(index)
        step.recording.run(step, recorder)
        if self.scoring is not None:
            if self.scoring.calls_processors:
                # None may be called past the end. A GPU has this step to work on meanwhile.
                self.transcript.catch_up()
                if self.transcript.is_complete:
                    return
            self.choose(self.logits, step.count + index)
        self.transcript.add()

    def _run_stretch(self, count: int, steps: int) -> None:
        is_home = self.past.is_home
        recording = self.workspace.step if is_home else Recording()
        # A graph that is kept has tables for the longest stretch that may come.
        span = min(self.past.length + self.past.room_at_home, _MAX_STRETCH) if is_home else steps
        step = Step(self, recording, count, steps, span, may_screen=True)
        recorder = self.recorder if self.is_native and steps >= _MIN_STEPS_TO_RECORD else None
        for index in range(steps):
            self.take_step(step, index, recorder)
            if self.is_over():
                return


class Step:
    """One step, from `chooser.tokens` to the next. It may run `steps` times."""

    def __init__(
        self,
        loop: FastLoop,
        recording: Recording,
        count: int,
        steps: int,
        span: int,
        may_screen: bool = False,
    ) -> None:
        self._loop, self.recording, self.count = loop, recording, count
        self.normed: Tensor | None = None  # receives the input of the head
        self._freezes_states = loop.past.has_states
        self._screened = loop.screened_weight if may_screen else None
        self.stretch = loop.stretch(count, steps, recording, span)
        screen = None if self._screened is None else loop.workspace.screen.codes.data_ptr()
        recording.expect(
            (loop.past.layout, loop.head.facts, loop.chooser.facts, loop.scoring is None, screen)
        )

    def __call__(self) -> None:
        loop, stretch = self._loop, self.stretch
        # What a hook keeps must be an ordinary tensor.
        with inference_mode(True) if loop.is_native else nullcontext():
            if self._freezes_states and loop.chooser.ended is not None:
                # A state cannot be rewound, so steps past the end are made padding.
                loop.past.state_slots.masked_fill_(loop.chooser.ended.all(), -1)
            hidden = loop.reading.embedding_scale(self._embed())
            batch = loop.reading.with_tokens(stretch.batch, loop.chooser.tokens)
            self._project(loop.reading.decoder(hidden, batch, stretch.pasts))
            if loop.scoring is None:
                loop.chooser.choose(loop.logits, stretch.counts)
            stretch.counters.add_(1)

    def _project(self, hidden: Tensor) -> None:
        loop, decoder = self._loop, self._loop.reading.decoder
        if self._screened is None:
            loop.head.project(hidden, decoder, loop.logits, self.normed)
        else:
            assert decoder.norm is not None
            states, top_k = decoder.norm(hidden), loop.chooser.needed_logits
            # Asking for the scores must not change how the deciding ones are rounded.
            whole = loop.scoring is not None
            loop.workspace.screen.logits(states, self._screened, top_k, loop.logits, whole)

    def _embed(self) -> Tensor:
        embed, tokens = self._loop.reading.embed, self._loop.chooser.tokens
        if self._loop.is_native:
            return embed(tokens)
        return embed(tokens[:, None].clone())[:, 0].clone()  # a hook may keep either
