"""Reads PEFT's LoRA wrapper of a linear layer. It does not import PEFT."""

from typing import Any

import torch
from torch import Tensor, nn

from hotops._layers.adapters import LowRank
from hotops._layers.obstacles import ObstacleError, has_hooks, require, require_within
from hotops._ops.lora import MOST_RANK
from hotops._transformers.inspection import head_obstacle
from hotops._transformers.watching import Watch

_HOME = "peft.tuners.lora.layer"


def is_lora_linear(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == (_HOME, "Linear")


def active_slices(wrapper: Any, like: Tensor, watch: Watch) -> list[LowRank]:
    """What the wrapper adds to its `base_layer` at present. Raises if that is not plain LoRA."""
    forward = watch.get(vars(type(wrapper)), "forward")
    is_pefts = getattr(forward, "__globals__", {}).get("__name__") == _HOME
    require(is_pefts and "forward" not in vars(wrapper), wrapper, "has a replaced forward")
    require(not has_hooks(wrapper), wrapper, "has forward hooks, as with adapter_names")
    # PEFT changes these in place.
    for state in (wrapper.merged_adapters, wrapper.active_adapters):
        watch.collection(state)
    for table in (wrapper.scaling, wrapper.lora_variant):
        watch.collection(table.values())

    if wrapper.disable_adapters:
        require(not wrapper.merged, wrapper, "is disabled while merged, so it has to unmerge")
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [_slice(wrapper, x, like) for x in wrapper.active_adapters if x in wrapper.lora_A]


def _slice(wrapper: Any, name: str, like: Tensor) -> LowRank:
    if (variant := wrapper.lora_variant.get(name)) is not None:
        kind = type(variant).__name__
        raise ObstacleError(wrapper, f"has an adapter with a {kind}, for which there is no kernel")
    dropout, a, b = wrapper.lora_dropout[name], wrapper.lora_A[name], wrapper.lora_B[name]
    is_idle = type(dropout) is nn.Dropout and not (dropout.training and dropout.p)
    require(is_idle or type(dropout) is nn.Identity, dropout, "adds dropout in training mode")
    require(not has_hooks(dropout), dropout, "has forward hooks")
    if a.weight.dtype == torch.float32:
        like = like.new_empty(0, dtype=torch.float32)
    for factor in (a, b):
        if reason := head_obstacle(factor, like):
            raise ObstacleError(factor, reason)
        require(type(factor.weight) is nn.Parameter, factor, "is packed")
        require(factor.bias is None, factor, "has a bias")
    require_within(MOST_RANK, wrapper, "a rank", len(a.weight))
    scale = wrapper.scaling[name]
    require(isinstance(scale, int | float), wrapper, "has a scaling that is not a number")
    return LowRank(a.weight.detach()[None], b.weight.detach()[None], scale=float(scale))
