"""Handing a call back to transformers, and saying so."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakKeyDictionary

import torch
from torch import nn

from hotops._layers import UnsupportedError

_announced: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()
_standing_reason: ContextVar[str | None] = ContextVar("hotops_standing_reason", default=None)


def announce(module: nn.Module, what_runs: str, reason: object) -> None:
    """Warns once for each module and reason."""
    message = f"hotops: {what_runs}, because {reason}"
    announced = _announced.setdefault(module, set())
    if message not in announced:
        announced.add(message)
        warnings.warn(message, stacklevel=2)


def announce_compilation() -> None:
    warnings.warn("hotops: torch.compile traces transformers' own layers", stacklevel=2)


# What `torch.compiler.assume_constant_result` sets, without its slow import of the compiler: the
# function then runs while a model is traced, and does not break the graph.
announce_compilation._dynamo_marked_constant = True  # type: ignore[attr-defined]


@contextmanager
def original_layers(reason: str) -> Iterator[None]:
    """Makes decoders decline, for a reason that only their caller can see."""
    token = _standing_reason.set(reason)
    try:
        yield
    finally:
        _standing_reason.reset(token)


def check_context(device: torch.device, dtype: torch.dtype) -> None:
    """Raises if the surrounding `with` blocks ask for something that the kernels do not do."""
    if reason := _standing_reason.get():
        raise UnsupportedError(reason)
    if torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) != dtype:
        raise UnsupportedError("autocast asks for another dtype than the weights have")
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise UnsupportedError("global forward hooks are registered")
