"""The classes that generate: a decoder under an output head, perhaps inside a multimodal model."""

from torch import nn
from transformers import GenerationMixin

from hotops._layers.families import FAMILIES, family_of
from hotops._layers.reading import is_decoder
from hotops._transformers.subclassing import shipped_class

# Multimodal models that, once the prompt is read, do nothing but call their decoder.
_WRAPPERS = (
    "gemma3",
    "gemma4",
    "llava",
    "mistral3",
    "qwen2_5_vl",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
)


def is_known_decoder(module: nn.Module) -> bool:
    return is_decoder(module) and family_of(getattr(module, "config", None)) is not None


def path_to_decoder(module: nn.Module) -> list[nn.Module]:
    """The modules from a generating class down to its decoder; empty for any other module."""
    cls = shipped_class(module)
    if cls is None or not issubclass(cls, GenerationMixin) or "lm_head" not in module._modules:
        return []
    if getattr(module.config, "model_type", None) not in (*FAMILIES, *_WRAPPERS):
        return []
    path = [module]
    for name in ("model", "language_model"):
        if (child := path[-1]._modules.get(name)) is not None:
            path.append(child)
    return path if is_known_decoder(path[-1]) else []
