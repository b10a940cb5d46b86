"""The fast loop with drafts: one pass gives the logits after each of several guessed tokens.

Tokens are then chosen from those logits one by one, exactly as without drafts, until one differs
from its draft. So the drafts cannot change the distribution, nor the random numbers that are drawn.
"""

import torch
from torch import Tensor

from hotops._interrupts import inference_mode
from hotops._transformers.decoding import FastLoop, Step
from hotops._transformers.drafters import Drafter
from hotops._transformers.graphs import Recording
from hotops._transformers.pacing import Pace, affordable_drafts, tally, verification_cost
from hotops._transformers.resident_drafters import ResidentDrafter
from hotops._transformers.rounds import Rounds
from hotops._transformers.verifying import Verifier


class Speculation:
    """Takes the place of the fast loop's plain steps."""

    def __init__(
        self,
        loop: FastLoop,
        drafter: Drafter,
        prompt: Tensor,
        states: list[Tensor],
        may_run_ahead: bool,
    ) -> None:
        """`may_run_ahead` says that nobody would notice tokens that the host has not yet seen."""
        self._loop, self._drafter = loop, drafter
        self._prompt, self._prompts_states = prompt, states
        self._may_run_ahead = may_run_ahead
        self._resident: ResidentDrafter | None = None
        limit = min(drafter.limit, affordable_drafts(loop.reading, len(prompt)))
        self._pace = Pace(limit, drafter.cost + verification_cost(loop.reading, len(prompt)))

    @property
    def spare_columns(self) -> int:
        """A pass may write so many past the end of its stretch."""
        return self._pace.limit + 1

    def run_stretch(self, count: int, steps: int) -> None:
        if count == 1:
            self._start_drafter()
        if self._resident is not None:
            Rounds(self._loop, self._resident, self._pace, count, steps).run()
        else:
            _Lockstep(self._loop, self._drafter, self._pace, count, steps).run()

    def _start_drafter(self) -> None:
        loop = self._loop
        # An image's placeholder may lie past the vocabulary.
        prompt = self._prompt.to(loop.chooser.tokens).clamp(0, loop.logits.shape[1] - 1)
        text = torch.cat([prompt, loop.chooser.tokens[:, None]], 1)
        self._drafter.start(text, loop.live, self._prompts_states)
        self._prompts_states.clear()
        if self._may_run_ahead:
            self._resident = self._drafter.resident(text)


class _Pass:
    """A verifier's run on a fixed number of tokens, in tensors that stay in place."""

    def __init__(self, verifier: Verifier, tokens: Tensor) -> None:
        self._verifier, self._tokens, self._recording = verifier, tokens, Recording()
        with inference_mode(True):
            self.results = verifier.run(tokens)

    def again(self, tokens: Tensor, loop: FastLoop) -> None:
        self._tokens.copy_(tokens)
        self._recording.run(self._run, loop.recorder)

    def _run(self) -> None:
        with inference_mode(True):
            for kept, result in zip(self.results, self._verifier.run(self._tokens), strict=True):
                kept.copy_(result)


class _Lockstep:
    """One stretch in which the host chooses each token. All sequences accept equally many."""

    def __init__(
        self, loop: FastLoop, drafter: Drafter, pace: Pace, count: int, steps: int
    ) -> None:
        self._loop, self._drafter, self._pace = loop, drafter, pace
        self._count, self._steps = count, steps
        self._step = Step(loop, Recording(), count, steps, steps)
        self._verifier = Verifier(loop, self._step.stretch, pace.limit + 1)
        self._passes: dict[int, _Pass] = {}

    def run(self) -> None:
        loop = self._loop
        normed = loop.reading.like.new_empty(len(loop.live), 1, loop.reading.config.hidden_size)
        self._step.normed = normed[:, 0]
        try:
            while len(loop.transcript) < self._count + self._steps and not loop.is_over():
                self._round(len(loop.transcript) - self._count, normed)
        finally:
            self._verifier.close()

    def _round(self, index: int, normed: Tensor) -> None:
        loop = self._loop
        wanted = self._pace.drafts(self._steps - index - 1)
        # A draft that costs nothing shows whether drafts would pay, without being verified.
        drafts = self._propose(wanted or 1) if wanted or not self._drafter.cost else None
        if wanted and drafts is not None:
            states, logits = self._verify(torch.cat([loop.chooser.tokens[:, None], drafts], 1))
            chosen = self._choose(logits.clone(), drafts)
            self._verifier.keep(torch.full_like(loop.chooser.tokens, chosen.shape[1]))
            self._pace.note(wanted, chosen.shape[1] - 1)
        else:
            loop.take_step(self._step, index, loop.recorder)
            self._verifier.follow_plain_step()
            chosen, states = loop.chooser.tokens[:, None], normed
            self._pace.note(drafts is not None, drafts is not None and torch.equal(drafts, chosen))
        self._drafter.follow(chosen, states[:, : chosen.shape[1]])
        tally(chosen.shape[1])

    def _verify(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        # A width may never come again, so it is recorded only the second time.
        if (width := tokens.shape[1]) in self._passes:
            self._passes[width].again(tokens, self._loop)
        else:
            self._passes[width] = _Pass(self._verifier, tokens)
        return self._passes[width].results

    def _propose(self, count: int) -> Tensor | None:
        chooser, transcript = self._loop.chooser, self._loop.transcript

        def draw(logits: Tensor, index: int) -> Tensor:
            # With the target's own random numbers, similar models draw the same token.
            return chooser.draw(logits, torch.full_like(chooser.tokens, len(transcript) + index))

        if (drafts := self._drafter.propose(count, draw, transcript.padded)) is None:
            return None
        drafts = drafts.to(chooser.tokens.device)
        if (pad_token := self._loop.stop.pad_token) is not None:
            drafts[transcript.padded] = pad_token
        return drafts

    def _choose(self, logits: Tensor, drafts: Tensor) -> Tensor:
        """The accepted drafts and one more token, all of which are added to the text."""
        loop, chosen = self._loop, []
        for place in range(logits.shape[1]):
            loop.chooser.prepare(len(loop.transcript))
            loop.choose(logits[:, place], len(loop.transcript))
            loop.transcript.add()
            chosen.append(loop.chooser.tokens.clone())
            is_last = place == drafts.shape[1] or loop.is_over()
            if is_last or not torch.equal(chosen[-1], drafts[:, place]):
                break
        return torch.stack(chosen, 1)
