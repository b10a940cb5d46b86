"""Overrides methods of one module, by giving it a subclass of its own class.

Unlike a function stored on the instance, this makes no reference cycle, so `del model` frees the
weights at once. No class of transformers is changed. The overrides lie directly above transformers'
class, so the methods of a user's subclass still run first, and reach them through `super()`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hotops._transformers.fallback import announce_compilation

# A method's name, and what runs instead: `override(module, original_method, *args, **kwargs)`.
Overrides = tuple[tuple[str, Callable[..., Any]], ...]

# The attribute in which an overridden module keeps what was read from it. No copy inherits it.
NOTES = "_hotops_notes"


def override(module: nn.Module, **overrides: Callable[..., Any]) -> None:
    original: Any = original_class(module)
    module.__class__ = _subclass(original, tuple(overrides.items()))


def restore(module: nn.Module) -> None:
    vars(module).pop(NOTES, None)
    if is_overridden(module):
        module.__class__ = original_class(module)


def is_overridden(module: nn.Module) -> bool:
    return original_class(module) is not type(module)


def original_class(module: nn.Module) -> type[nn.Module]:
    original: type[nn.Module] = vars(type(module)).get("_hotops_original", type(module))
    return original


def shipped_class(module: nn.Module) -> Any:
    """The class of transformers' models that `module` is an instance of, if any."""
    return _shipped_base(type(module))


def _shipped_base(cls: type) -> Any:
    for base in cls.__mro__:
        is_in_models = base.__module__.startswith("transformers.models.")
        if is_in_models and "_hotops_original" not in vars(base):
            return base
    return None


@functools.cache
def _subclass(original: Any, overrides: Overrides) -> type[nn.Module]:
    def reduce(module: Any, protocol: int) -> tuple[Any, ...]:
        state = {name: value for name, value in module.__getstate__().items() if name != NOTES}
        return _new_instance, (original, overrides), state

    # transformers looks classes up by name, and writes the name into saved configs.
    members = {
        "__module__": original.__module__,
        "_hotops_original": original,
        "__reduce_ex__": reduce,
    }
    if (shipped := _shipped_base(original) or original) is not original:
        return type(original.__name__, (original, _subclass(shipped, overrides)), members)
    members |= {name: _method(original, name, function) for name, function in overrides}
    return type(original.__name__, (original,), members)


def _new_instance(original: Any, overrides: Overrides) -> nn.Module:
    """Pickled models name this function, so it keeps its name and place."""
    return object.__new__(_subclass(original, overrides))


def _method(cls: type, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(getattr(cls, name))
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        original = getattr(cls, name)  # it may have been replaced since
        if torch.compiler.is_compiling():
            announce_compilation()
            return original(self, *args, **kwargs)
        return function(self, original, *args, **kwargs)

    # `generate` asks for signatures half a dozen times in each call.
    vars(method)["__signature__"] = inspect.signature(method)
    return method
