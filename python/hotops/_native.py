"""Loads the native libraries and hands out their torch ops."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

LIBRARY_FOLDER = Path(__file__).parent / "lib"

try:
    torch.ops.load_library(str(LIBRARY_FOLDER / "libhotops_torch.so"))
except OSError as error:
    raise ImportError(
        f"hotops cannot load its native library: {error.__cause__ or error}"
    ) from error


def native_op(name: str) -> Callable[..., None]:
    """Returns `torch.ops.hotops.<name>`, made traceable.

    Native ops only write into their arguments, so a fake call has nothing to compute.
    """

    def fake(*arguments: Any) -> None:
        # One meta tensor among real ones sends a call here; it must not pass for done.
        devices = {str(x.device) for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)}
        if len(devices) > 1:
            raise ValueError(f"{name}: tensors are on {sorted(devices)}, need one device")

    torch.library.register_fake(f"hotops::{name}", fake)
    op: Callable[..., None] = getattr(torch.ops.hotops, name).default
    return op
