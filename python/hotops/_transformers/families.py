"""The model families, and what sets each apart that its modules do not show."""

from typing import NamedTuple

from torch import nn

from hotops._transformers.subclassing import original_class


class Family(NamedTuple):
    norm_offset: float = 0.0
    window_from_config: bool = False  # every layer slides; otherwise each attention module says
    post_norms: bool = False
    attention_softcap: bool = False
    rope_by_layer_type: bool = False
    gated_attention: bool = False
    multimodal_rope: bool = False


_QWEN3_5 = Family(norm_offset=1.0, gated_attention=True, multimodal_rope=True)

_DECODERS = {
    "LlamaModel": Family(),
    "MistralModel": Family(window_from_config=True),
    "MixtralModel": Family(window_from_config=True),
    "Qwen2Model": Family(),
    "Qwen3Model": Family(),
    "Qwen3MoeModel": Family(window_from_config=True),
    "Gemma2Model": Family(norm_offset=1.0, post_norms=True, attention_softcap=True),
    "Gemma3TextModel": Family(norm_offset=1.0, post_norms=True, rope_by_layer_type=True),
    "Qwen3_5TextModel": _QWEN3_5,
    "Qwen3_5MoeTextModel": _QWEN3_5,
}

NAMES = "Llama, Mistral, Mixtral, Qwen2, Qwen3, Qwen3-MoE, Qwen3.5, Gemma 2 and Gemma 3"


def class_name(module: nn.Module) -> str:
    """The name of a class that transformers ships; empty for any other, whatever it is called."""
    cls = original_class(module)
    return cls.__name__ if cls.__module__.startswith("transformers.models.") else ""


def family_of(module: nn.Module) -> Family | None:
    """The family of a stack of decoder layers; None for any other module."""
    return _DECODERS.get(class_name(module))


def path_to_decoder(module: nn.Module) -> list[nn.Module]:
    """The modules from a family's generating class down to its decoder; empty for any other."""
    if not class_name(module).endswith(("ForCausalLM", "ForConditionalGeneration")):
        return []
    path = [module]
    for name in ("model", "language_model"):
        child = path[-1]._modules.get(name)
        if child is None or type(child).__module__ != type(module).__module__:
            break
        path.append(child)
    return path if family_of(path[-1]) else []
