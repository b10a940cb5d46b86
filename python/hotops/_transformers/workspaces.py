"""What a decoder keeps from one `generate` call to the next: graphs, and the memory that they use.

A graph holds addresses. So a cache that is small enough lies in a workspace's home while it is in
use, and moves out if the caller keeps it.
"""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn
from torch.utils._device import DeviceContext

from hotops._graph import GraphRecorder
from hotops._ops.screen import Screen
from hotops._tape import TapeRecorder
from hotops._transformers.buffers import Home, sequence_bytes
from hotops._transformers.graphs import Recorder, Recording, is_eager

if TYPE_CHECKING:  # These import transformers.
    from hotops._transformers.cache import Past
    from hotops._transformers.reading import Reading

# The homes of one decoder may take this share of a GPU's memory, up to a limit.
_KEPT_SHARE = 0.02
_KEPT_BYTES = 1 << 30
_MOST_KEPT = 4
# A larger home needs new graphs, so the first has room for most texts, and each doubles the last.
_LEAST_CAPACITY = 1024
_LEAST_STEPS = 16


class Need(NamedTuple):
    sequences: int
    prompt_columns: int  # with those that are cached already
    steps: int  # worth reserving ahead


class Workspace:
    """Without a home, it serves one call."""

    screen: Screen  # its shelf's

    def __init__(self, home: Home | None = None) -> None:
        self.home = home
        self.prompts: dict[int, Recording] = defaultdict(Recording)  # by their number of rows
        self.step = Recording()
        self.head_start: object = None  # whose prompt lies in the home, and has not been used
        self.empty_past: Past | None = None  # that head starts write through
        self.defeats_head_starts = False  # One was in vain, for a reason that may well recur.


class _Shelf:
    """All graphs on it share one memory pool, so only one thread at a time may have it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.recorder = GraphRecorder(device) if device.type == "cuda" else None
        self.aside = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self.screen = Screen()
        self._circumstances: Hashable = None
        self._workspaces: dict[int, Workspace] = {}  # by number of sequences, the latest last

    def workspace(self, reading: "Reading", need: Need) -> Workspace:
        if (circumstances := _circumstances(reading)) != self._circumstances:
            self._circumstances, self._workspaces = circumstances, {}
        mixers, budget = [layer.mixer for layer in reading.decoder.layers], _budget(self.device)
        state_bytes, column_bytes = sequence_bytes(mixers, reading.like)
        affordable = (budget // need.sequences - state_bytes) // column_bytes
        # Padded prompts round differently, so nothing but the prompt may decide this.
        if affordable < need.prompt_columns + _LEAST_STEPS:
            return Workspace()
        wanted = max(need.prompt_columns + need.steps, _LEAST_CAPACITY)
        capacity = min(1 << (wanted - 1).bit_length(), affordable)

        workspace = self._take(need.sequences, capacity)
        if workspace is None:
            self._make_room(budget - need.sequences * (state_bytes + capacity * column_bytes))
            workspace = Workspace(Home(mixers, reading.like, need.sequences, capacity))
        self._workspaces[need.sequences] = workspace
        return workspace

    def vacant_workspace(
        self, reading: "Reading", sequences: int, columns: int
    ) -> Workspace | None:
        """One in which a prompt may get a head start. Nothing is allocated for a guess."""
        workspace = self._workspaces.get(sequences)
        if workspace is None or workspace.head_start or workspace.defeats_head_starts:
            return None
        home = workspace.home
        has_room = home and not home.tenants and home.capacity >= columns + _LEAST_STEPS
        is_current = _may_keep(reading) and _circumstances(reading) == self._circumstances
        return workspace if has_room and is_current else None

    def recorder_for(self, runs_alone: bool) -> Recorder:
        return self.recorder or TapeRecorder(runs_alone)

    def await_head_starts(self) -> None:
        """Their graphs may still be using the pool, on the default stream."""
        if self.device.type == "cuda" and any(x.head_start for x in self._workspaces.values()):
            torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())

    def _take(self, sequences: int, capacity: int) -> Workspace | None:
        workspace = self._workspaces.pop(sequences, None)
        home = workspace and workspace.home
        return workspace if home and home.capacity >= capacity and not home.tenants else None

    def _make_room(self, may_stay_bytes: int) -> None:
        kept = self._workspaces
        while kept and (
            len(kept) >= _MOST_KEPT
            or sum(x.home.nbytes for x in kept.values() if x.home) > may_stay_bytes
        ):
            del kept[next(iter(kept))]


def _budget(device: torch.device) -> int:
    if device.type != "cuda":  # There, arithmetic outweighs Python, and a tape holds activations.
        return 0
    total = torch.cuda.get_device_properties(device).total_memory
    return int(min(total * _KEPT_SHARE, _KEPT_BYTES))


def _circumstances(reading: "Reading") -> Hashable:
    """All that a graph of the decoder depends on. Any change to the model makes a new reading."""
    blas = torch.backends.cuda.matmul
    return (
        weakref.ref(reading.watch),
        torch.is_inference_mode_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        blas.fp32_precision,
        blas.allow_fp16_accumulation,
        blas.allow_fp16_reduced_precision_reduction,
        blas.allow_bf16_reduced_precision_reduction,
    )


def _may_keep(reading: "Reading") -> bool:
    modes = torch.overrides._get_current_function_mode_stack()
    is_watched = any(not isinstance(mode, DeviceContext) for mode in modes)
    if reading.left or is_watched or torch._C._len_torch_dispatch_stack():
        return False
    # Any other stream captures its own graphs, and torch may free the BLAS memory that they use.
    device = reading.device
    return device.type != "cuda" or (
        torch.cuda.current_stream(device) == torch.cuda.default_stream(device)
    )


_idle_shelves: weakref.WeakKeyDictionary[nn.Module, _Shelf] = weakref.WeakKeyDictionary()


@contextmanager
def workspace_for(
    decoder: nn.Module, reading: "Reading", need: Need, runs_alone: bool
) -> Iterator[tuple[Workspace, Recorder | None]]:
    """Lends a workspace and a recorder to one generation. After a failure, nothing is kept."""
    device, keeps = reading.device, not is_eager()
    with on_device(device):
        shelf = _idle_shelves.pop(decoder, None) if keeps else None
        if shelf is None or shelf.device != device:
            shelf = _Shelf(device)
        if _may_keep(reading):
            workspace = shelf.workspace(reading, need)
        else:
            workspace = Workspace()
            shelf.await_head_starts()
        workspace.screen = shelf.screen
        try:
            yield workspace, shelf.recorder_for(runs_alone) if keeps else None
        finally:
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()
        if keeps:
            _idle_shelves[decoder] = shelf


def has_shelf(decoder: nn.Module) -> bool:
    return decoder in _idle_shelves and not is_eager()


@contextmanager
def idle_shelf(decoder: nn.Module) -> Iterator[_Shelf | None]:
    """Lends what was kept, and takes it back without waiting for the device."""
    shelf = _idle_shelves.pop(decoder, None)
    yield shelf
    if shelf is not None:
        _idle_shelves[decoder] = shelf


def on_device(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def release(decoder: nn.Module) -> None:
    _idle_shelves.pop(decoder, None)
