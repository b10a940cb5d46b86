"""Lets vLLM's CUDA build be imported without its compiled libraries.

This runs while vLLM detects its platform, so it may import nothing that asks for the platform.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

_EXTENSION = "vllm._C_stable_libtorch"
_FLASH_ATTENTION = "vllm.vllm_flash_attn"
_FLASH_ATTENTION_KERNELS = f"{_FLASH_ATTENTION}._vllm_fa2_C"


class _Stub(ModuleType):
    """Stands where a library would, whose only job on import is to register ops."""


def stub_missing_libraries() -> None:
    from vllm.platforms import cuda_platform_plugin

    if not cuda_platform_plugin() or _loads(_EXTENSION):
        return
    sys.modules[_EXTENSION] = _Stub(_EXTENSION)
    for name, function in _HELPERS.items():
        setattr(torch.ops._C, name, function)
    if not _loads(_FLASH_ATTENTION):
        sys.modules.pop(f"{_FLASH_ATTENTION}.flash_attn_interface", None)  # It noted the failure.
        sys.modules[_FLASH_ATTENTION_KERNELS] = _Stub(_FLASH_ATTENTION_KERNELS)


def lacks_flash_attention() -> bool:
    return isinstance(sys.modules.get(_FLASH_ATTENTION_KERNELS), _Stub)


def _loads(module: str) -> bool:
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True


class _PinnedBytes:
    """Under unified addressing, the card reaches pinned memory at the host's own address."""

    def __init__(self, tensor: Tensor) -> None:
        self._owner = tensor
        self.__cuda_array_interface__ = {
            "shape": (tensor.nbytes,),
            "typestr": "|u1",
            "data": (tensor.data_ptr(), False),
            "version": 2,
        }


def _view_on_the_card(tensor: Tensor) -> Tensor:
    pinned = _PinnedBytes(tensor.contiguous().pin_memory())
    return torch.as_tensor(pinned, device="cuda").view(tensor.dtype).view(tensor.shape)


def _penalise_repetitions(*arguments: Tensor) -> None:
    from vllm._custom_ops import apply_repetition_penalties_torch

    apply_repetition_penalties_torch(*arguments)


def _unsupported(capability: int) -> bool:
    return False


# What the engine itself asks of the extension, whatever the model.
_HELPERS: dict[str, Any] = {
    "apply_repetition_penalties_": _penalise_repetitions,
    "cutlass_scaled_mm_supports_block_fp8": _unsupported,
    "cutlass_scaled_mm_supports_fp4": _unsupported,
    "cutlass_scaled_mm_supports_fp8": _unsupported,
    "get_cuda_view_from_cpu_tensor": _view_on_the_card,
    "weak_ref_tensor": Tensor.detach,  # A strong one only keeps a graph's output alive.
}
