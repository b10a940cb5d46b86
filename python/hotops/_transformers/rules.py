"""Reads the logits processors and stopping criteria that `generate` has prepared."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process, stopping_criteria

from hotops._layers import UnsupportedError

# The processors that the fast loop has, in the order in which it applies them.
_PROCESSORS = (
    logits_process.RepetitionPenaltyLogitsProcessor,
    logits_process.MinLengthLogitsProcessor,
    logits_process.MinNewTokensLengthLogitsProcessor,
    logits_process.SuppressTokensLogitsProcessor,
    logits_process.TemperatureLogitsWarper,
    logits_process.TopKLogitsWarper,
    logits_process.TopPLogitsWarper,
    logits_process.MinPLogitsWarper,
)


@dataclass
class Choice:
    """How a token is chosen."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    penalised_from: int | Tensor = 0  # the first column of each prompt that counts as seen
    banned: dict[int, int] = field(default_factory=dict)  # token: for how many new tokens

    def ban(self, tokens: Any, count: int) -> None:
        for token in tokens.flatten().tolist():
            if count > self.banned.get(token, 0):
                self.banned[token] = count


@dataclass
class Stop:
    """When a sequence ends."""

    max_new_tokens: int = sys.maxsize
    deadline: float = math.inf
    eos_tokens: set[int] = field(default_factory=set)
    pad_token: int | None = None  # what follows a sequence's end, if there are end tokens
    strings: list[Callable[..., Any]] = field(default_factory=list)


def read_choice(processors: Any, do_sample: bool, prompt_length: int) -> Choice:
    choice = Choice()
    expected = iter(_PROCESSORS)
    for processor in processors:
        is_usual = getattr(processor, "min_tokens_to_keep", 1) == 1
        is_usual &= getattr(processor, "filter_value", -math.inf) == -math.inf
        if type(processor) not in expected or not is_usual:
            raise UnsupportedError(f"of the logits processor {type(processor).__name__}")
        match processor:
            case logits_process.RepetitionPenaltyLogitsProcessor():
                choice.repetition_penalty = processor.penalty
                if processor.prompt_ignore_length is not None:
                    choice.penalised_from = processor.prompt_ignore_length
            case logits_process.MinLengthLogitsProcessor():
                choice.ban(processor.eos_token_id, processor.min_length - prompt_length)
            case logits_process.MinNewTokensLengthLogitsProcessor():
                length = processor.prompt_length_to_skip + processor.min_new_tokens
                choice.ban(processor.eos_token_id, length - prompt_length)
            case logits_process.SuppressTokensLogitsProcessor():
                choice.ban(processor.suppress_tokens, sys.maxsize)
            case logits_process.TemperatureLogitsWarper():
                choice.temperature = processor.temperature
            case logits_process.TopKLogitsWarper():
                choice.top_k = processor.top_k
            case logits_process.TopPLogitsWarper() if processor.top_p == 0:
                choice.top_k = 1
            case logits_process.TopPLogitsWarper():
                choice.top_p = processor.top_p
            case logits_process.MinPLogitsWarper():
                choice.min_p = processor.min_p
    if torch.as_tensor(choice.penalised_from).max() > prompt_length:
        raise UnsupportedError("the repetition penalty ignores more than the prompt")
    if not do_sample:
        choice.temperature = 0.0
    return choice


def read_stop(criteria: Any, pad_token: Any, prompt_length: int) -> Stop:
    stop = Stop()
    for criterion in criteria:
        if type(criterion) is stopping_criteria.MaxLengthCriteria:
            stop.max_new_tokens = min(stop.max_new_tokens, criterion.max_length - prompt_length)
        elif type(criterion) is stopping_criteria.MaxTimeCriteria:
            stop.deadline = min(stop.deadline, criterion.initial_timestamp + criterion.max_time)
        elif type(criterion) is stopping_criteria.EosTokenCriteria and pad_token is not None:
            stop.eos_tokens.update(criterion.eos_token_id.flatten().tolist())
            stop.pad_token = int(pad_token)
        elif type(criterion) is stopping_criteria.StopStringCriteria:
            stop.strings.append(criterion)
        else:
            raise UnsupportedError(f"of the stopping criterion {type(criterion).__name__}")
    return stop
