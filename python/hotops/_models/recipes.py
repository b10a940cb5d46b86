"""How published checkpoints are quantised: which layers, in which format, under which config."""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

Kind = Literal["block fp8", "tensor fp8", "nvfp4", "mxfp4", "int4"]

GROUP_SIZE = 128

_ATTENTION = [f"self_attn.{role}_proj" for role in "qkvo"]
_DELTA_NET = [f"linear_attn.{role}" for role in ("in_proj_qkv", "in_proj_z", "out_proj")]
_ROLES = ("gate_proj", "up_proj", "down_proj")
# These match transformers' names, and vLLM's names of the weights that it fuses.
_MIXER = re.compile(r"\.(self_attn\.\w+_proj|linear_attn\.(in_proj_(qkv|z)+|out_proj))\.weight$")
_FEED_FORWARD = re.compile(r"\.mlp\.(.*\.)?(\w+_proj(\.weight)?|w13_weight|w2_weight)$")


class Recipe(NamedTuple):
    mixers: Kind | None
    feed_forward: Kind
    head: Kind | None
    quantization_config: Callable[[Any], dict[str, Any]]  # from the decoder's config

    def kind_of(self, weight_name: str) -> Kind | None:
        """None for a weight that keeps 16 bits."""
        if weight_name.endswith("lm_head.weight"):
            return self.head
        if "visual." in weight_name:
            return None
        if _MIXER.search(weight_name):
            return self.mixers
        return self.feed_forward if _FEED_FORWARD.search(weight_name) else None


def _hybrid_layers(config: Any) -> dict[str, str]:
    return {f"model.language_model.layers.{i}": kind for i, kind in enumerate(config.layer_types)}


def _qwen_fp8(config: Any) -> dict[str, Any]:
    plain = ("mlp.gate", "mlp.shared_expert_gate", "linear_attn.in_proj_a", "linear_attn.in_proj_b")
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [GROUP_SIZE, GROUP_SIZE],
        "modules_to_not_convert": [
            "lm_head",
            *(f"{layer}.{name}" for layer in _hybrid_layers(config) for name in plain),
        ],
    }


def _qwen_nvfp4(config: Any) -> dict[str, Any]:
    nvfp4 = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    experts = ["mlp.experts", *(f"mlp.shared_expert.{role}" for role in _ROLES)]
    layers: dict[str, Any] = {"lm_head": nvfp4}
    for layer, kind in _hybrid_layers(config).items():
        mixer = _ATTENTION if kind == "full_attention" else _DELTA_NET
        layers |= {f"{layer}.{name}": {"quant_algo": "FP8"} for name in mixer}
        layers |= {f"{layer}.{name}": nvfp4 for name in experts}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def _llama_gptq(config: Any) -> dict[str, Any]:
    return {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": GROUP_SIZE,
        "sym": True,
        "desc_act": False,
        "lm_head": False,
        "modules_in_block_to_quantize": [_ATTENTION, [f"mlp.{role}" for role in _ROLES]],
    }


def _gpt_oss_mxfp4(config: Any) -> dict[str, Any]:
    plain = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    return {"quant_method": "mxfp4", "modules_to_not_convert": plain}


RECIPES = {
    "qwen-fp8": Recipe("block fp8", "block fp8", None, _qwen_fp8),
    "nvidia-nvfp4": Recipe("tensor fp8", "nvfp4", "nvfp4", _qwen_nvfp4),
    "gptq-int4": Recipe("int4", "int4", None, _llama_gptq),
    "gpt-oss-mxfp4": Recipe(None, "mxfp4", None, _gpt_oss_mxfp4),
}


def recipe_of(config: Any) -> Recipe | None:
    """Only the config of a built-in quantised shape has one."""
    return RECIPES.get(getattr(config, "hotops_recipe", ""))
