"""Times a model through `model.generate`: patched, unpatched, and against the device's limit."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from hotops._bench import llama_cpp
from hotops._bench.breakdown import break_down, profiler
from hotops._bench.ceilings import Ceilings
from hotops._bench.repeating import repeating_task, time_repeating
from hotops._bench.step_times import generate, model_seconds_per_step
from hotops._bench.steps import Step, observe_step
from hotops._bench.vllm_drafts import DRAFTS, TOKENS_PER_STEP
from hotops._measuring.requests import Request
from hotops._measuring.timing import attempt
from hotops._models.loading import require_patch, weight_bytes
from hotops._packed import PackedWeight
from hotops._transformers import unpatch
from hotops._transformers.rounds import synthetic_acceptance

DEFAULT_REQUESTS = {
    "cuda": [
        Request("decode", 1, 1024),
        Request("decode", 1, 32768),
        Request("decode", 16, 1024),
        Request("decode", 64, 1024),
        Request("prefill", 1, 8192),
    ],
    "cpu": [Request("decode", 1, 128), Request("prefill", 1, 512)],
}
DEFAULT_STEPS = {"cuda": 192, "cpu": 64}
# On a GPU the unpatched model waits for Python, tens of milliseconds a step.
_MAX_UNPATCHED_GPU_STEPS = 24
# These are stored as peers, so that tables and plots show them and the format stays the same.
WITH_CRITERION = "hotops with a criterion"
WITH_DRAFTS = f"hotops with drafts, synthetic acceptance of {TOKENS_PER_STEP} tokens per step"


def bench_model(
    model: Any,
    requests: Sequence[Request],
    ceilings: Ceilings,
    *,
    steps: int | None = None,
    with_peers: bool = False,
    with_breakdown: bool = False,
    with_criterion: bool = False,
    with_drafts: bool = False,
    progress: Callable[[str], None] = print,
) -> list[dict[str, Any]]:
    """A row for each request; whatever fails has an "error". It leaves the model unpatched."""
    steps = steps or DEFAULT_STEPS[model.device.type]

    observed: dict[Request, Step] = {}
    variants: dict[str, dict[str, Any]] = {}
    if with_criterion:
        variants[WITH_CRITERION] = {"stopping_criteria": [_never_stop]}
    if with_drafts:
        variants[WITH_DRAFTS] = {"use_mtp": True, "num_assistant_tokens": DRAFTS}

    def run(who: str, measure: Callable[[Request], dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for number, request in enumerate(requests, 1):
            result = attempt(partial(measure, request))
            outcome = result.get("error") or f"{result['tokens_per_s']:,.1f} tokens/s"
            progress(f"[{number}/{len(requests)}] {who}, {request.name}: {outcome}")
            yield result

    def patched(request: Request) -> dict[str, Any]:
        observed[request] = step = observe_step(model, request)  # This is also the warm-up.
        result = _timed(model, request, steps) | _describe(request, step, ceilings)
        # Straight after the plain loop, because a machine's speed drifts.
        for name, options in variants.items() if request.phase == "decode" else ():
            timed = partial(_timed_with, _Preset(model, **options), request, steps)
            result.setdefault("peers", {})[name] = attempt(timed)
        return result

    is_packed = any(isinstance(weight, PackedWeight) for weight in model.parameters())
    suits_llama_cpp = model.device.type == "cpu" and (not is_packed or llama_cpp.gguf_bytes(model))
    suits_llama_cpp = suits_llama_cpp and not hasattr(model, "peft_config")
    rows: list[dict[str, Any]] = []
    with _patch(model), llama_cpp.runner(model, steps) as run_llama_cpp:
        # A machine's speed drifts, so llama.cpp takes each row between two turns of hotops. It
        # has two turns too, one for each setting of flash attention.
        in_llama_cpp = run("llama.cpp", run_llama_cpp)
        once_more = run("hotops again", partial(_timed, model, steps=steps))
        for request, result in zip(requests, run("hotops", patched), strict=True):
            rows.append({"name": request.name, **request._asdict(), "peers": {}, **result})
            if with_peers and suits_llama_cpp and llama_cpp.is_installed():
                rows[-1]["peers"]["llama.cpp"] = next(in_llama_cpp)
                again = next(once_more)
                if again.get("tokens_per_s", 0) > result.get("tokens_per_s", math.inf):
                    rows[-1] |= again
    # Unpatched, packed weights would still run on hotops' products.
    if with_peers and not is_packed:
        in_transformers = run("transformers", partial(_unpatched, model, steps))
        for row, result in zip(rows, in_transformers, strict=True):
            row["peers"] = {"transformers": result} | row["peers"]
    # Last, because launches stay slower once a profiler has attached to the GPU.
    if with_breakdown:
        with _patch(model):
            for request, row in zip(requests, rows, strict=True):
                if "error" not in row:
                    progress(f"Profiling {request.name}")
                    step = observed[request]
                    row["breakdown"] = attempt(partial(break_down, model, request, step, ceilings))
    return rows


def bench_repeating(
    model: Any, tokenizer: Any, ceilings: Ceilings, steps: int | None = None
) -> dict[str, Any]:
    """The row of `--draft lookup`. Its limit is that of a first step without drafts."""
    prompt, length = repeating_task(tokenizer)
    request, new_tokens = Request("decode", *prompt.shape), steps + 1 if steps else length

    def measure() -> dict[str, Any]:
        limits = _describe(request, observe_step(model, request), ceilings)
        return limits | time_repeating(model, prompt, new_tokens)

    with _patch(model):
        name = f"repeat {new_tokens} tokens"
        return {"name": name, **request._asdict(), "peers": {}, **attempt(measure)}


@contextmanager
def _patch(model: Any) -> Iterator[None]:
    try:
        require_patch(model)
        yield
    finally:
        unpatch(model)


def _describe(request: Request, step: Step, ceilings: Ceilings) -> dict[str, Any]:
    return {
        "limit_tokens_per_s": request.tokens_per_step / ceilings.limit_us(step.cost) * 1e6,
        "step_bytes": step.cost.moved,
        "step_flops": step.cost.flops,
        "experts_touched": step.experts,
        "past_bytes": step.past_bytes,
        "working_bytes": step.working_bytes,
    }


def _unpatched(model: Any, steps: int, request: Request) -> dict[str, Any]:
    if model.device.type == "cuda":
        steps = min(steps, _MAX_UNPATCHED_GPU_STEPS)
    generate(model, request, min(request.shortest_output, 2))
    return _timed(model, request, steps)


class _Preset:
    """The model, with more options in each call of `generate`."""

    def __init__(self, model: Any, **options: Any) -> None:
        self._model = model
        self.generate = partial(model.generate, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _never_stop(tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
    """As a cancel button is, until it is pressed."""
    return tokens.new_zeros(len(tokens), dtype=torch.bool)


def _timed_with(model: _Preset, request: Request, steps: int) -> dict[str, Any]:
    # Random weights would accept no draft. A fallback would time another loop under this name.
    with synthetic_acceptance(int(TOKENS_PER_STEP)), warnings.catch_warnings():
        warnings.filterwarnings("error", message="hotops.* loop")
        generate(model, request, request.shortest_output)
        return _timed(model, request, steps)


def _timed(model: Any, request: Request, steps: int) -> dict[str, Any]:
    if model.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        seconds = model_seconds_per_step(model, request, steps)
        peak = torch.cuda.max_memory_allocated()
    else:
        seconds = model_seconds_per_step(model, request, steps)
        peak = weight_bytes(model) + _cpu_peak_bytes(model, request)
    speed = request.tokens_per_step / seconds
    return {"tokens_per_s": speed, "step_us": seconds * 1e6, "peak_bytes": peak}


def _cpu_peak_bytes(model: Any, request: Request) -> int:
    """The CPU's allocator keeps no statistics, but it tells a profiler."""
    with profiler(profile_memory=True) as profile:
        generate(model, request, request.shortest_output)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return int(max(accumulate(event.nbytes() for event in events if event.name() == "[memory]")))
