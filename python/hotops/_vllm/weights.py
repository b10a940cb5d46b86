"""Keeps the weights that hotops reads in the layout of the checkpoint."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from hotops._layers import Decoder
from hotops._layers.obstacles import require
from hotops._ops.linear import linear
from hotops._ops.moe import ClampedSwiGLU

# vLLM's gpt-oss has these constants, whatever the config says.
_ACTIVATIONS = {"silu": "silu", "gelu_tanh": "gelu_tanh", "swigluoai": ClampedSwiGLU(1.702, 7.0)}


def epilogue_of(experts: Any) -> dict[str, Any]:
    """The arguments with which the fused ops finish the products of vLLM's routed experts."""
    name = experts.activation.value
    require(
        name in _ACTIVATIONS, experts, f"has the activation {name}, for which there is no kernel"
    )
    biases = {bias: getattr(experts, bias, None) for bias in ("w13_bias", "w2_bias")}
    return {"activation": _ACTIVATIONS[name], "interleaved": name == "swigluoai", **biases}


def keep_as_loaded(module: Any) -> None:
    """vLLM would repack its weights for its own kernels, and drop the originals."""
    module.quant_method.process_weights_after_loading = lambda layer: None


def multiply_with_hotops(module: Any) -> None:
    """For a head or a linear layer that vLLM's code calls."""
    keep_as_loaded(module)
    module.quant_method.apply = _product
    if hasattr(module, "process_weights_after_loading"):  # On a CPU, a head repacks itself.
        module.process_weights_after_loading = lambda: None


def _product(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(x, layer.weight, bias)


def keep_weights_of(decoder: Decoder, source: nn.Module) -> None:
    used = {id(tensor if tensor._base is None else tensor._base) for tensor in _tensors(decoder)}
    for module in source.modules():
        weights = module.parameters(recurse=False)
        if hasattr(module, "quant_method") and not used.isdisjoint(map(id, weights)):
            keep_as_loaded(module)
            if hasattr(module, "w13_weight"):
                _unpad(module)


def _unpad(experts: Any) -> None:
    """Some of vLLM's kernels pad the experts' sizes, and zero that padding only as they repack."""
    sizes = experts.moe_config
    hidden, inner = sizes.hidden_dim_unpadded, sizes.intermediate_size_per_partition_unpadded
    for weight, shape in (
        (experts.w13_weight, (2 * inner, hidden)),
        (experts.w2_weight, (hidden, inner)),
        (getattr(experts, "w13_bias", None), (2 * inner,)),
        (getattr(experts, "w2_bias", None), (hidden,)),
    ):
        if weight is not None and weight.shape[1:] != shape:
            weight.data = weight.new_empty(len(weight), *shape)


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)
