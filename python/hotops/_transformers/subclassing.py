"""Overrides methods of one module, by giving it a subclass of its own class.

Unlike a function stored on the instance, this makes no reference cycle, so `del model` frees the
weights at once. No class of transformers is changed.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hotops._transformers.fallback import announce_compilation

# A method's name, and what runs instead: `override(module, original_method, *args, **kwargs)`.
Overrides = tuple[tuple[str, Callable[..., Any]], ...]


def override(module: nn.Module, **overrides: Callable[..., Any]) -> None:
    original: Any = original_class(module)
    module.__class__ = _subclass(original, tuple(overrides.items()))


def restore(module: nn.Module) -> None:
    if is_overridden(module):
        module.__class__ = original_class(module)


def is_overridden(module: nn.Module) -> bool:
    return original_class(module) is not type(module)


def original_class(module: nn.Module) -> type[nn.Module]:
    original: type[nn.Module] = vars(type(module)).get("_hotops_original", type(module))
    return original


@functools.cache
def _subclass(original: Any, overrides: Overrides) -> type[nn.Module]:
    def reduce(module: Any, protocol: int) -> tuple[Any, ...]:
        return _new_instance, (original, overrides), module.__getstate__()

    members = {name: _method(getattr(original, name), function) for name, function in overrides}
    # transformers looks classes up by name, and writes the name into saved configs.
    identity = {"__module__": original.__module__, "_hotops_original": original}
    return type(original.__name__, (original,), {**members, **identity, "__reduce_ex__": reduce})


def _new_instance(original: Any, overrides: Overrides) -> nn.Module:
    """Pickled models name this function, so it keeps its name and place."""
    return object.__new__(_subclass(original, overrides))


def _method(original: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            announce_compilation()
            return original(self, *args, **kwargs)
        return function(self, original, *args, **kwargs)

    return method
