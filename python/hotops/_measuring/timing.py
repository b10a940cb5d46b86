"""How long a call takes: in replays of a CUDA graph, or by the clock on the CPU."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch

from hotops._graph import GraphRecorder

Call = Callable[[], object]

# A replay this long, or of this many calls, hides the microseconds that launching it takes.
_REPLAY_US = 1000
_MAX_REPEATED_CALLS = 512
# Each measurement takes about this long, within these counts of samples.
_BUDGET_US = {"cuda": 20_000, "cpu": 200_000}
_MIN_SAMPLES, _MAX_SAMPLES = 5, 15


def time_calls(calls: Sequence[Call], device: str | torch.device = "cuda") -> float:
    """Microseconds a call: the median over several passes through `calls`."""
    device = torch.device(device)
    time_passes = _graph_timer if device.type == "cuda" else _clock_timer
    measure = time_passes(calls, 1)
    (once,) = measure(1)
    repeats = max(1, min(math.ceil(_REPLAY_US / once), _MAX_REPEATED_CALLS // len(calls)))
    if repeats > 1:
        measure = time_passes(calls, repeats)
    affordable = int(_BUDGET_US[device.type] / (once * repeats))
    samples = measure(min(max(affordable, _MIN_SAMPLES), _MAX_SAMPLES))
    return statistics.median(samples) / (repeats * len(calls))


class Stopwatch:
    """A streamer that notes when the prompt and then each token come, and passes them on."""

    def __init__(self, printer: Any = None) -> None:
        self._printer = printer
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        # transformers' own loop hands over a step's accepted drafts together.
        count = tokens.shape[1] if self.times and tokens.ndim == 2 else 1
        self.times += [time.perf_counter()] * count
        if self._printer is not None:
            self._printer.put(tokens)

    def end(self) -> None:
        if self._printer is not None:
            self._printer.end()


def attempt(measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """One measurement that fails must not cost a long run all the others."""
    try:
        return measure()
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}".strip().splitlines()[0]}


def _passes(calls: Sequence[Call], repeats: int) -> Callable[[], None]:
    def run() -> None:
        for _ in range(repeats):
            # Results live to the end of a pass, so that they rotate like the inputs.
            results = [call() for call in calls]
            del results

    return run


def _clock_timer(calls: Sequence[Call], repeats: int) -> Callable[[int], list[float]]:
    run = _passes(calls, repeats)

    def once() -> float:
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) * 1e6

    return lambda samples: [once() for _ in range(samples)]


@cache
def _recorder(ordinal: int) -> GraphRecorder:
    return GraphRecorder(torch.device("cuda", ordinal))


def _graph_timer(calls: Sequence[Call], repeats: int) -> Callable[[int], list[float]]:
    try:
        replay = _recorder(torch.cuda.current_device()).run_and_record(_passes(calls, repeats))
    except BaseException:
        _recorder.cache_clear()
        raise

    def measure(samples: int) -> list[float]:
        replay()  # Uploads the graph, and keeps the device busy while the rest is queued.
        events = [_new_event() for _ in range(samples + 1)]
        events[0].record()
        for event in events[1:]:
            replay()
            event.record()
        events[-1].synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in pairwise(events)]

    return measure


def _new_event() -> Any:
    return torch.cuda.Event(enable_timing=True)
