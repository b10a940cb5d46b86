"""Captures a step as a CUDA graph, while the device goes on with its work."""

import gc
from collections.abc import Callable
from contextlib import suppress

import torch

from hotops._interrupts import inference_mode, then_always


class GraphRecorder:
    """Captures graphs into one memory pool, so each may overwrite whatever another allocates.

    `torch.cuda.graph` would wait for the device and empty the allocator's cache each time.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._first: torch.cuda.CUDAGraph | None = None  # keeps the pool alive

    def run_and_record(self, step: Callable[[], None]) -> Callable[[], None]:
        """Runs `step` once, which warms its kernels up, and returns what runs it again."""
        # torch has BLAS memory for each stream, which it may free while graphs still use it. Our
        # stream does nothing but capture, so that memory comes from the pool, and stays there.
        step()
        stream = torch.cuda.current_stream()
        # Kernels stay in the green context of the stream that captured them, so the caller's is
        # used; only the default stream cannot capture.
        capturing = self._stream if stream == torch.cuda.default_stream() else stream

        def record() -> Callable[[], None]:
            capturing.wait_stream(stream)
            torch.cuda.set_stream(capturing)
            try:
                return self._capture(step)
            except torch.OutOfMemoryError:
                pass
            # While it captures, the allocator cannot give cached memory back to make room.
            torch.cuda.empty_cache()
            return self._capture(step)

        def come_back() -> None:
            torch.cuda.set_stream(stream)
            stream.wait_stream(capturing)

        return then_always(record, come_back)

    def _capture(self, step: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        pool = None if self._first is None else self._first.pool()
        was_collecting = gc.isenabled()

        def capture() -> None:
            gc.disable()  # freeing a stray graph or event in the middle would spoil the capture
            # This makes the random generator's tensors, which must serve in any mode later.
            with inference_mode(False):
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            step()
            graph.capture_end()

        def clean_up() -> None:
            if torch.cuda.is_current_stream_capturing():
                with suppress(RuntimeError):  # it would hide the cause
                    graph.capture_end()
            if was_collecting:
                gc.enable()

        then_always(capture, clean_up)
        self._first = self._first or graph
        return graph.replay
