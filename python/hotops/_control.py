"""How tools and tests look into the core: hardware, settings, and the launches that ops make."""

import ctypes
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from hotops._native import LIBRARY_FOLDER

_core = ctypes.CDLL(str(LIBRARY_FOLDER / "libhotops.so"))


@dataclass(frozen=True)
class Launch:
    """One kernel that an op ran. A CPU kernel has no policy."""

    op: str
    kernel: str
    target: str
    shape: str
    policy: str
    why: str
    threads: int
    registers: int
    shared_bytes: int
    candidates: list[str]

    @property
    def key(self) -> str:
        """What a tuned table, and `forced`, know it by."""
        return f"{self.kernel} {self.shape}"


def ask(name: str, *arguments: str | int | None, library: ctypes.CDLL = _core) -> Any:
    """Calls the core's `hotops_<name>` and returns its answer, or raises its error."""
    function = getattr(library, f"hotops_{name}")
    function.restype = ctypes.c_char_p
    reply = function(*(os.fsencode(x) if isinstance(x, str) else x for x in arguments))
    answer = json.loads(os.fsdecode(reply))
    if "error" in answer:
        raise (ValueError if answer["bad_input"] else RuntimeError)(answer["error"])
    return answer["value"]


def hardware(device: str | torch.device = "cpu") -> dict[str, Any]:
    """The CPU's instruction set, or a card as policies see it."""
    device = torch.device(device)
    if device.type == "cpu":
        return dict(ask("hardware", -1))
    ordinal = torch.cuda.current_device() if device.index is None else device.index
    return dict(ask("hardware", ordinal))


def profile(name_or_path: str) -> dict[str, Any]:
    """A named profile's figures, or a profile file's."""
    return dict(ask("profile", name_or_path))


def profile_sources() -> dict[str, str]:
    """Each named profile, and where its figures come from."""
    return dict(ask("profile_sources"))


def cub_tiles(card: str) -> dict[str, Any]:
    """What hotops/cub.h chooses for a profile or "cuda:N", and for which compute capability."""
    if not card.startswith("cuda:"):
        return dict(ask("cub_tiles", card, 0))
    major, minor = torch.cuda.get_device_capability(card)
    return dict(ask("cub_tiles", card, 10 * major + minor))


def kernels() -> dict[str, dict[str, list[str]]]:
    """Each kernel's "cpu" instruction sets and, if the GPU library loads, its "gpu" tiers."""
    with suppress(RuntimeError):  # Asking about a card loads that library.
        ask("hardware", 0)
    return dict(ask("kernels"))


def is_batch_invariant() -> bool:
    return os.environ.get("HOTOPS_BATCH_INVARIANT") == "1"


@contextmanager
def settings(**values: str | bool | os.PathLike[str] | None) -> Iterator[None]:
    """Sets `HOTOPS_<NAME>` for each keyword while the block runs. None and False unset it."""

    def apply(variables: Mapping[str, str | None]) -> None:
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        ask("reload_settings")

    wanted = {
        f"HOTOPS_{name.upper()}": "1" if value is True else os.fspath(value) if value else None
        for name, value in values.items()
    }
    before = {name: os.environ.get(name) for name in wanted}
    try:
        apply(wanted)
        yield
    finally:
        apply(before)


@contextmanager
def trace(plan_for: str | None = None, *, methods: bool = False) -> Iterator[list[Launch]]:
    """Gives a list that holds this thread's launches once the block ends.

    With `plan_for`, a hardware profile or "cuda:N", ops choose their launches for it and run
    nothing. With `methods`, the list also holds each choice among the ways to build an op from
    kernels. Its target is "method", and it can be forced and tuned as a launch can.
    """
    launches: list[Launch] = []
    ask("begin_trace", plan_for)
    try:
        yield launches
    finally:
        records = (Launch(**record) for record in ask("end_trace"))
        launches.extend(x for x in records if methods or x.target != "method")


@contextmanager
def forced(policies: Mapping[str, str]) -> Iterator[None]:
    """Makes each kernel, or "kernel shape", run the given policy wherever it is a candidate."""
    before = {kernel: ask("force", kernel, policy) for kernel, policy in policies.items()}
    try:
        yield
    finally:
        for kernel, policy in before.items():
            ask("force", kernel, policy)
