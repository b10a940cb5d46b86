"""A decoder's config in the form in which its checkpoints are published."""

from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hotops._layers.families import BUILT_AS
from hotops._models.recipes import recipe_of

_HYBRID = {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
_INTERLEAVED = {"mrope_section": [24, 20, 20], "mrope_interleaved": True}
# Published configs have these where they apply, and vLLM needs them.
_FOR_VLLM = {"mamba_ssm_dtype": "float32", "norm_topk_prob": True}
_SIGMOID_ROUTER = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_ONLY_FOR_VLLM: dict[str, dict[str, Any]] = {
    "deepseek_v3": _SIGMOID_ROUTER,
    "glm4_moe": {"head_dim": 128},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
}
# The classes' prefix, and what the checkpoints add to the rope's parameters.
_MULTIMODAL: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen2_5_vl_text": ("Qwen2_5_VL", {"mrope_section": [16, 24, 24]}),
    "qwen3_5_text": ("Qwen3_5", _HYBRID),
    "qwen3_5_moe_text": ("Qwen3_5Moe", _HYBRID),
    "qwen3_vl_text": ("Qwen3VL", _INTERLEAVED),
    "qwen3_vl_moe_text": ("Qwen3VLMoe", _INTERLEAVED),
}


def config_for(model_type: str, **settings: Any) -> Any:
    config: Any = transformers.AutoConfig.for_model(
        BUILT_AS.get(model_type, model_type), **settings
    )
    if model_type in BUILT_AS:
        config.model_type = model_type
    return config


def as_published(config: Any) -> Any:
    """Checkpoints name their class and their format, and some families' are always multimodal."""
    published = _with_class(config)
    if recipe := recipe_of(config):
        published.quantization_config = recipe.quantization_config(config)
    return published


def _with_class(config: Any) -> Any:
    if config.model_type not in _MULTIMODAL:
        config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[type(config).model_type]]
        for name, value in _ONLY_FOR_VLLM.get(type(config).model_type, {}).items():
            vars(config).setdefault(name, value)
        return config
    name, rope = _MULTIMODAL[config.model_type]
    config.rope_parameters |= rope
    return getattr(transformers, f"{name}Config")(
        text_config=config.to_dict() | _FOR_VLLM,
        architectures=[f"{name}ForConditionalGeneration"],
    )
