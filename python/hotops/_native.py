"""Loads the native libraries and hands out their torch ops."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree

LIBRARY_FOLDER = Path(__file__).parent / "lib"

# The loader would only name a missing symbol. torch's version compares as a version, not as text.
if torch.__version__ < "2.10":
    raise ImportError(
        f"hotops needs torch 2.10 or later, not {torch.__version__}: pip install 'torch>=2.10'"
    )

try:
    torch.ops.load_library(str(LIBRARY_FOLDER / "libhotops_torch.so"))
except OSError as error:
    raise ImportError(
        f"hotops cannot load its native library: {error.__cause__ or error}"
    ) from error

binding = ctypes.CDLL(str(LIBRARY_FOLDER / "libhotops_torch.so"))
binding.hotops_last_refusal.restype = ctypes.c_char_p


def _as_refused(error: RuntimeError) -> Exception | None:
    """The ValueError or IndexError that the core threw, if torch made this error of it."""
    message = binding.hotops_last_refusal().decode()
    if not message or not str(error).startswith(message):
        return None
    return (IndexError if binding.hotops_refused_an_index() else ValueError)(message)


def native_op(name: str) -> Callable[..., None]:
    """Returns `torch.ops.hotops.<name>`, made traceable.

    Native ops only write into their arguments, so a fake call has nothing to compute.
    """

    def fake(*arguments: Any) -> None:
        # One meta tensor among real ones sends a call here; it must not pass for done.
        leaves = _pytree.tree_leaves(arguments)
        devices = {str(x.device) for x in leaves if isinstance(x, torch.Tensor)}
        if len(devices) > 1:
            raise ValueError(f"{name}: tensors are on {sorted(devices)}, need one device")

    torch.library.register_fake(f"hotops::{name}", fake)
    op = getattr(torch.ops.hotops, name).default

    def call(*arguments: Any) -> None:
        try:
            op(*arguments)
        except RuntimeError as error:
            if refusal := _as_refused(error):
                raise refusal from None
            raise

    return call
