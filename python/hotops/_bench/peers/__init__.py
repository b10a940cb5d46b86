"""Other libraries' versions of the ops.

A peer's module has a function for each op that it offers. That takes the op's keyword arguments,
does what may be done ahead of time, and returns the call to time. For packed weights, its name
starts with `packed_`, and it makes random weights of the same shape in the peer's own layout.
"""

from collections.abc import Callable
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

import torch

from hotops._measuring.timing import Call

_PEERS = {"cuda": ["torch", "flashinfer", "vllm"], "cpu": ["torch"]}


def installed(device: torch.device) -> list[str]:
    return [name for name in _PEERS[device.type] if find_spec(name)]


def version_of(peer: str) -> str:
    try:
        return version("flashinfer-python" if peer == "flashinfer" else peer)
    except PackageNotFoundError:  # A source tree on the path.
        return "unknown"


def adapter(peer: str, op: str) -> Callable[..., Call] | None:
    return getattr(import_module(f"{__name__}.{peer}_ops"), op, None)
