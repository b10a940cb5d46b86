"""Turns a decode step into a CUDA graph or, on the CPU, a tape."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from weakref import WeakKeyDictionary

import torch
from torch import nn

from hotops._tape import TapeRecorder

_is_eager: ContextVar[bool] = ContextVar("hotops_is_eager", default=False)


@contextmanager
def eager_decoding() -> Iterator[None]:
    """Makes the fast loop launch each kernel by itself, so that traces and profiles see it."""
    token = _is_eager.set(True)
    try:
        yield
    finally:
        _is_eager.reset(token)


class GraphRecorder:
    """Captures one step after another into one memory pool; only the latest may be replayed.

    `torch.cuda.graph` would wait for the device and empty the allocator's cache each time.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device)
        self._latest: torch.cuda.CUDAGraph | None = None  # keeps the pool alive

    def run_and_record(self, step: Callable[[], None]) -> Callable[[], None]:
        """Runs `step` once, which warms its kernels up, and returns what runs it again."""
        stream = torch.cuda.current_stream()
        # Kernels stay in the green context of the stream that captured them, so the caller's is
        # used; only the default stream cannot capture.
        capturing = self._stream if stream == torch.cuda.default_stream() else stream
        capturing.wait_stream(stream)
        try:
            with torch.cuda.stream(capturing):
                step()
        finally:
            stream.wait_stream(capturing)
        with torch.cuda.stream(capturing):
            try:
                return self._capture(step)
            except torch.OutOfMemoryError:
                pass
            # While it captures, the allocator cannot give cached memory back to make room.
            torch.cuda.empty_cache()
            return self._capture(step)

    def _capture(self, step: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        pool = None if self._latest is None else self._latest.pool()
        with _no_collection():
            try:
                # This makes the random generator's tensors, which must serve in any mode later.
                with torch.inference_mode(False):
                    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                step()
            except BaseException:
                with suppress(RuntimeError):  # it would hide the cause
                    graph.capture_end()
                raise
            graph.capture_end()
        self._latest = graph
        return graph.replay


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing a stray graph or event in the middle of a capture would spoil it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


Recorder = GraphRecorder | TapeRecorder

_idle_recorders: WeakKeyDictionary[nn.Module, GraphRecorder] = WeakKeyDictionary()


@contextmanager
def recorder_for(owner: nn.Module, device: torch.device) -> Iterator[Recorder | None]:
    """Lends a recorder to one generation, unless it is to be eager. One that failed is dropped."""
    if device.type != "cuda":
        yield None if _is_eager.get() else TapeRecorder()
        return
    with torch.cuda.device(device):
        if _is_eager.get():
            yield None
            return
        recorder = _idle_recorders.pop(owner, None)
        if recorder is None or recorder.device != device:
            recorder = GraphRecorder(device)
        try:
            yield recorder
        finally:
            torch.cuda.current_stream().synchronize()
        _idle_recorders[owner] = recorder


def release(owner: nn.Module) -> None:
    _idle_recorders.pop(owner, None)
