"""Finds the modules whose work the kernels would not reproduce."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from hotops._transformers.subclassing import original_class

ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}

_PLAIN_CLASSES = (nn.Linear, nn.Embedding, nn.Conv1d, nn.ModuleList)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def obstacles(decoder: nn.Module, like: Tensor) -> Iterator[tuple[str, str]]:
    """Each module of `decoder` that is in the way, by name, with the reason."""
    home = type(decoder).__module__
    pending = list(decoder._modules.items())
    for name, module in pending:
        if module is None:
            continue
        if reason := obstacle(module, like, home):
            yield name, reason
        else:
            pending += [(f"{name}.{key}", child) for key, child in module._modules.items()]


def obstacle(module: nn.Module, like: Tensor, home: str | None = None) -> str | None:
    """Why `module` is no plain layer, nor one from the file `home`, with weights such as `like`."""
    cls = original_class(module)
    if cls not in _PLAIN_CLASSES and cls.__module__ != home and cls.__name__ not in ACTIVATIONS:
        return f"is a {cls.__module__}.{cls.__name__}, for which there is no kernel"
    for name, weight in module._parameters.items():
        if weight is not None and (reason := _weight_obstacle(weight, like, cls is nn.Linear)):
            return f"has a {name} that {reason}"
    return interception(module)


def interception(module: nn.Module) -> str | None:
    """Why someone would notice if `module` were no longer called."""
    if "forward" in vars(module):
        return "has a replaced forward, as after offloading or dispatch over devices"
    if module._forward_hooks or module._forward_pre_hooks:
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        # transformers leaves its own hooks in place, idle, once it has recorded outputs.
        if any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks):
            return "has forward hooks"
    return None


def _weight_obstacle(weight: Tensor, like: Tensor, is_projection: bool) -> str | None:
    if type(weight) is not nn.Parameter:
        return f"is a {type(weight).__name__}, as after quantisation or sharding"
    if weight.device != like.device:
        return f"is on {weight.device}, while the embedding is on {like.device}"
    if not (weight.is_cpu or weight.is_cuda):
        return f"is on {weight.device}, not on the CPU or a CUDA device"
    if weight.dtype not in _DTYPES:
        return f"is {weight.dtype}, not bfloat16, float16 or float32"
    may_be_float32 = weight.ndim == 1 and not is_projection
    if weight.dtype != like.dtype and not (may_be_float32 and weight.dtype == torch.float32):
        return f"is {weight.dtype}, while the embedding is {like.dtype}"
    if not weight.is_contiguous():
        return "is not contiguous"
    return None
