"""A model's timed answers to a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from hotops._measuring.requests import SHORT_OUTPUT
from hotops._measuring.timing import Stopwatch
from hotops._transformers.pacing import tokens_of_each_step

Options = dict[str, Any]

TIMED_TOKENS = 64
_WARM_UP_TOKENS = 4
# On a GPU the first tokens wait for the graph's capture and then come at once, so they would
# overstate the speed.
_UNTIMED_TOKENS = {"cpu": 1, "cuda": SHORT_OUTPUT}


@dataclass
class Answer:
    tokens: list[int]
    first_token_ms: float
    tokens_per_s: float | None  # None if the answer is too short to time
    tokens_per_step: float | None = None  # with drafts

    def speed(self) -> dict[str, float | None]:
        speed = {"first_token_ms": self.first_token_ms, "tokens_per_s": self.tokens_per_s}
        return speed | ({"tokens_per_step": self.tokens_per_step} if self.tokens_per_step else {})


def answer(model: Any, prompt: Sequence[int], options: Options, printer: Any = None) -> Answer:
    """`options` are those of `model.generate`."""
    inputs = torch.tensor([prompt], device=model.device)
    stopwatch = Stopwatch(printer)
    with tokens_of_each_step() as steps:
        (sequence,) = model.generate(
            inputs, attention_mask=torch.ones_like(inputs), streamer=stopwatch, **options
        )
    start, *arrivals = stopwatch.times
    timed = arrivals[_UNTIMED_TOKENS[model.device.type] - 1 :]
    return Answer(
        sequence[len(prompt) :].tolist(),
        first_token_ms=(arrivals[0] - start) * 1e3,
        tokens_per_s=(len(timed) - 1) / (timed[-1] - timed[0]) if len(set(timed)) > 1 else None,
        tokens_per_step=fmean(steps) if steps else None,
    )


def warm_up(model: Any, prompt: Sequence[int], options: Options) -> None:
    """The first call pays for loading kernels and for paging the weights in."""
    answer(model, prompt[:_WARM_UP_TOKENS], options | {"max_new_tokens": _WARM_UP_TOKENS})


def steady_speed(model: Any, prompt: Sequence[int], options: Options) -> dict[str, float | None]:
    """Times `TIMED_TOKENS` tokens, however early the answer would end."""
    length = _UNTIMED_TOKENS[model.device.type] + TIMED_TOKENS
    options = options | {"min_new_tokens": length, "max_new_tokens": length}
    # A whole run warms up, because torch may plan its attention anew for each length.
    answer(model, prompt, options)
    return answer(model, prompt, options).speed()


@torch.no_grad()
def logits_of(model: Any, prompt: Sequence[int], tokens: Sequence[int]) -> Tensor:
    """The model's logits at each step of an answer."""
    inputs = torch.tensor([[*prompt, *tokens[:-1]]], device=model.device)
    logits: Tensor = model(inputs, logits_to_keep=len(tokens)).logits[0].float()
    return logits


def logit_difference(ours: Tensor, theirs: Tensor) -> dict[str, float]:
    return {
        "largest": float((ours - theirs).abs().max()),
        "relative": float(torch.dist(ours, theirs) / torch.linalg.norm(theirs)),
        "same_likeliest": float((ours.argmax(1) == theirs.argmax(1)).float().mean()),
    }
