"""Turns a decode step or a prompt into a CUDA graph or, on the CPU, a tape."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

from hotops._graph import GraphRecorder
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


def is_eager() -> bool:
    return _is_eager.get()


Recorder = GraphRecorder | TapeRecorder


class Recording:
    """Work that is recorded once, and then repeated on new values in the same tensors."""

    def __init__(self) -> None:
        self._facts: object = None
        self._tensors: dict[Hashable, Tensor] = {}
        self._replay: Callable[[], None] | None = None

    def expect(self, facts: object) -> None:
        """`facts` are all that the work depends on, apart from the tensors of `fixed`."""
        if facts != self._facts:
            self._replay, self._facts = None, facts

    def fixed(self, name: Hashable, tensor: Tensor) -> Tensor:
        """The values of `tensor`, where the work finds them. `tensor` may become that place."""
        kept = self._tensors.get(name)
        if kept is not None and (kept.shape, kept.dtype) == (tensor.shape, tensor.dtype):
            return kept.copy_(tensor)
        self._replay, self._tensors[name] = None, tensor
        return tensor

    def run(self, work: Callable[[], None], recorder: Recorder | None) -> None:
        if self._replay is not None:
            self._replay()
        elif recorder is not None:
            self._replay = recorder.run_and_record(work)
        else:
            work()
