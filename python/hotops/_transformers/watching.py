"""Notices, at the speed of C, that something which was read has changed since."""

from collections.abc import Callable, Iterable, KeysView, Mapping
from itertools import chain
from operator import attrgetter, getitem, is_
from typing import Any

import torch
from torch import Tensor, nn

from hotops._packed import PackedWeight

# `weight.data = ...` changes these and leaves the weight the same object.
_MEMORY: tuple[Callable[[Tensor], object], ...] = (Tensor.data_ptr, attrgetter("nbytes"))
_LAYOUT: tuple[Callable[[Tensor], object], ...] = (
    *_MEMORY,
    Tensor.is_contiguous,
    attrgetter("dtype"),
    attrgetter("shape"),
)
_CONTAINERS = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")


class _Lookups:
    """Names and their values. Most names were looked for in a class that does not have them."""

    def __init__(self, bindings: Iterable[tuple[Mapping[str, Any], str, object]]) -> None:
        present = []
        absent: dict[int, tuple[KeysView[str], set[str]]] = {}
        for space, name, value in bindings:
            if value is not None or name in space:
                present.append((space, name, value))
            else:
                absent.setdefault(id(space), (space.keys(), set()))[1].add(name)
        self._spaces, self._names, self._values = ([x[i] for x in present] for i in range(3))
        self._absent = list(absent.values())

    def hold(self) -> bool:
        found: Iterable[object] = map(getitem, self._spaces, self._names)  # type: ignore[arg-type]
        try:
            return all(map(is_, found, self._values)) and all(
                keys.isdisjoint(names) for keys, names in self._absent
            )
        except KeyError:
            return False


class Watch:
    """Remembers which objects lay where. It keeps them alive, so identity is proof."""

    def __init__(self) -> None:
        self._empty: list[Any] = []  # most are, and those need no iterator
        self._collections: list[Any] = []
        self._contents: list[object] = []
        self._sizes: list[int] = []
        self._bindings: dict[tuple[int, str], tuple[Mapping[str, Any], str, object]] = {}
        self._lookups: _Lookups | None = None  # `_bindings`, as they are quickest to check
        self._modules: list[nn.Module] = []
        self._classes: list[type] = []
        self._weights: list[Tensor] = []
        self._layouts: list[list[object]] = [[] for _ in _LAYOUT]
        self._packed: list[PackedWeight] = []  # `.to()` gives these other bytes, and keeps them
        self._packed_addresses: list[int] = []

    def holds(self) -> bool:
        lookups = self._lookups = self._lookups or _Lookups(self._bindings.values())
        return (
            not any(self._empty)
            and list(map(len, self._collections)) == self._sizes
            and all(map(is_, chain.from_iterable(self._collections), self._contents))
            and lookups.hold()
            and list(map(type, self._modules)) == self._classes
            and self._weights_agree(len(_LAYOUT))
        )

    def weights_are_in_place(self) -> bool:
        """Whether the memory that a graph reads is still that of the weights."""
        return self._weights_agree(len(_MEMORY))

    def _weights_agree(self, facts: int) -> bool:
        layouts = [list(map(read, self._weights)) for read in _LAYOUT[:facts]]
        addresses = list(map(PackedWeight.data_ptr, self._packed))
        return layouts == self._layouts[:facts] and addresses == self._packed_addresses

    def get(self, space: Mapping[str, Any], name: str) -> Any:
        """Looks a name up, and watches it."""
        value = space.get(name)
        self._bindings[id(space), name] = space, name, value
        self._lookups = None
        return value

    def include_bindings(self, other: "Watch") -> None:
        self._bindings.update(other._bindings)
        self._lookups = None

    def collection(self, live: Iterable[object]) -> None:
        """Watches a list, or the values of a dict."""
        if not (contents := list(live)):
            self._empty.append(live)
            return
        self._collections.append(live)
        self._contents += contents
        self._sizes.append(len(contents))

    def settings(self, values: dict[str, Any] | list[Any]) -> None:
        """Watches a config's values, however deep they lie."""
        live = values.values() if isinstance(values, dict) else values
        self.collection(live)
        for value in live:
            if isinstance(value, dict | list):
                self.settings(value)

    def module(self, module: nn.Module, attributes: Iterable[str] | None = None) -> None:
        """Watches a module apart from its children: all of it, or its hooks and `attributes`."""
        state = vars(module)
        self._modules.append(module)
        self._classes.append(type(module))
        if attributes is None:
            self.collection(state.values())
        for name in attributes or ():
            self.get(state, name)
        for name in _CONTAINERS if attributes is None else _CONTAINERS[-2:]:
            self.collection(state[name].values())
        weights: list[Any] = list(module._parameters.values())
        weights += module._buffers.values() if attributes is None else ()
        for weight in weights:
            if type(weight) in (nn.Parameter, Tensor) and torch._C._has_storage(weight):
                self._weights.append(weight)
                for layouts, read in zip(self._layouts, _LAYOUT, strict=True):
                    layouts.append(read(weight))
            elif isinstance(weight, PackedWeight):
                self._packed.append(weight)
                self._packed_addresses.append(weight.data_ptr())
