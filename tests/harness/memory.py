"""Puts a call's tensors where a stray read or write shows."""

import contextlib
import ctypes
import math

import torch
from torch.overrides import TorchFunctionMode

# NaN in every float dtype, though not the NaN that arithmetic makes, and a huge index.
POISON = 0x7FE5
GUARD_BYTES = 512
LIBC, M_PERTURB = ctypes.CDLL(None), -6

LAYOUTS = {
    "dense": "contiguous and aligned",
    "sliced": "aligned slices of larger tensors, with int32 and int64 indices swapped",
    "shifted": "odd strides, one element off alignment",
    "permuted": "two axes swapped in memory",
}
STATES = {"state", "conv_state"}
ALWAYS_INT64 = {"seeds", "offsets"}
OTHER_INDEX_DTYPE = {torch.int32: torch.int64, torch.int64: torch.int32}


def round_up(size, multiple):
    return -(-size // multiple) * multiple


def poisoned_bytes(size, device):
    halves = torch.full([round_up(size, 8) // 2], POISON, dtype=torch.int16, device=device)
    return halves.view(torch.uint8)


def strides_for(layout, name, shape):
    """(strides, elements spanned) of a tensor of `shape`."""
    extents, axes = [max(size, 1) for size in shape], list(range(len(shape)))
    if layout == "sliced" and shape:
        extents = [size + 1 for size in shape[:-1]] + [round_up(shape[-1] + 1, 16)]
    elif layout == "shifted" and shape:
        extents[-1] = (shape[-1] + 1) | 1
    elif layout == "permuted" and len(shape) >= 3:
        inner = -1 if name in STATES else -2
        axes[inner - 1], axes[inner] = axes[inner], axes[inner - 1]
    strides, span = [0] * len(shape), 1
    for axis in reversed(axes):
        strides[axis] = span
        span *= extents[axis]
    return strides, span


class Arena:
    """One poisoned buffer that holds a copy of each tensor of a call, in one of `LAYOUTS`."""

    def __init__(self, call, layout, device):
        self.places = {}
        size = GUARD_BYTES

        def plan(name, x):
            nonlocal size
            swap = layout == "sliced" and name not in ALWAYS_INT64
            dtype = OTHER_INDEX_DTYPE.get(x.dtype, x.dtype) if swap else x.dtype
            strides, span = strides_for(layout, name, x.shape)
            self.places[name] = (
                dtype,
                x.shape,
                strides,
                size // dtype.itemsize + (layout == "shifted"),
            )
            size += round_up(span * dtype.itemsize, GUARD_BYTES) + GUARD_BYTES

        call.map(plan)
        self.bytes = poisoned_bytes(size, device)
        self.call = call.map(lambda name, x: self.view(self.bytes, name).copy_(x))
        self.original = self.bytes.clone()

    def view(self, buffer, name):
        dtype, *geometry = self.places[name]
        return buffer.view(dtype).as_strided(*geometry)

    def restore(self):
        self.bytes.copy_(self.original)

    def strays(self, written):
        """A mask of the bytes that changed outside the tensors named in `written`."""
        now = self.bytes.clone()
        for name in written & self.places.keys():
            self.view(now, name).copy_(self.view(self.original, name))
        return now != self.original

    def describe(self, byte):
        def elements_past(name):
            dtype, _, _, start = self.places[name]
            return byte // dtype.itemsize - start, dtype.itemsize

        begun = [
            name for name in self.places if math.prod(elements_past(name)) >= -GUARD_BYTES // 2
        ]
        name = begun[-1] if begun else next(iter(self.places))
        return f"element {elements_past(name)[0]} from `{name}` (strides {self.places[name][2]})"


class GuardedResults(TorchFunctionMode):
    """Gives the results that an op's wrapper allocates poisoned contents and guards."""

    def __init__(self):
        super().__init__()
        self.guards = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        x = function(*arguments, **keywords or {})
        if function not in (torch.Tensor.new_empty, torch.empty_like):
            return x
        buffer = poisoned_bytes(x.nbytes + 2 * GUARD_BYTES, x.device)
        before, inside, after = buffer.tensor_split([GUARD_BYTES, GUARD_BYTES + x.nbytes])
        self.guards += [before, after]
        return inside.view(x.dtype).view(x.shape)

    def intact(self):
        return [(guard.view(torch.int16) == POISON).all() for guard in self.guards]


@contextlib.contextmanager
def dirty_workspaces():
    """New memory is filled with NaN: by torch's deterministic mode on the GPU, else by malloc."""

    def switch(on):
        # The public switch imports the compiler, which takes seconds.
        torch._C._set_deterministic_algorithms(on, warn_only=True)
        LIBC.mallopt(M_PERTURB, 0x100 * on)  # Fills with the complement of the low byte.

    switch(True)
    try:
        yield
    finally:
        switch(False)
