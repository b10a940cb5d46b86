"""Makes transformers' configs of a GGUF file's metadata."""

from typing import Any

import torch
import transformers
from torch import Tensor

from hotops._loading.gguf_files import GgufFiles
from hotops._transformers.fallback import warn

_MODEL_TYPES = {
    "llama": "llama",  # Mistral and Mixtral too
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "gemma3": "gemma3_text",
    "gpt-oss": "gpt_oss",
}
# The shapes of the tensors say the same.
_REDUNDANT = {"vocab_size", "attention.value_length", "rope.scaling.finetuned"}
_YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
    "yarn_truncate": "truncate",
}
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
# Files often name only the token that ends a document, and not the one that ends an answer.
_TURN_ENDS = {
    "<|return|>",
    "<|call|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<|endoftext|>",
}
_CONTROL_TOKEN = 3


class _Settings:
    """The keys under the architecture's name. It remembers which were read."""

    def __init__(self, files: GgufFiles, architecture: str) -> None:
        self._files, self._prefix = files, f"{architecture}."
        keys = [key for key in files.keys() if key.startswith(self._prefix)]  # noqa: SIM118
        self.unread = {key.removeprefix(self._prefix) for key in keys} - _REDUNDANT

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return self._files.get(self._prefix + key, default)

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise ValueError(f"the file lacks {self._prefix}{key}")
        return value


def model_config(files: GgufFiles) -> Any:
    architecture = files.get("general.architecture")
    if architecture not in _MODEL_TYPES:
        raise ValueError(
            f"its architecture is {architecture!r}, not one of {', '.join(_MODEL_TYPES)}"
        )
    if any(key.startswith("prism.hadamard.") for key in files.keys()):  # noqa: SIM118
        raise ValueError("its weights are rotated by a Hadamard transform")
    if "token_embd.weight" not in files.tensors:
        raise ValueError("the file lacks token_embd.weight")
    settings = _Settings(files, architecture)
    width, heads = settings["embedding_length"], settings["attention.head_count"]
    head_size = settings.get("attention.key_length", width // heads)
    config = {
        "model_type": _MODEL_TYPES[architecture],
        "vocab_size": files.tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "num_hidden_layers": settings["block_count"] - settings.get("nextn_predict_layers", 0),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.get("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rms_norm_eps": settings["attention.layer_norm_rms_epsilon"],
        "max_position_embeddings": settings["context_length"],
        "tie_word_embeddings": "output.weight" not in files.tensors,
        "rope_parameters": _rope(files, settings, head_size),
        "bos_token_id": files.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": files.get("tokenizer.ggml.eos_token_id"),
        "pad_token_id": files.get("tokenizer.ggml.padding_token_id"),
    }
    if inner := settings.get("feed_forward_length"):
        config["intermediate_size"] = inner
    if "blk.0.attn_output.bias" in files.tensors:
        config["attention_bias"] = True
    if "blk.0.ffn_down.bias" in files.tensors:
        config["mlp_bias"] = True
    if settings.get("expert_count"):
        config |= _experts(settings, architecture)
    if architecture == "gemma3":
        config |= _gemma3(settings, config)
    if architecture == "gpt-oss":
        config |= _gpt_oss(settings, config)
    if architecture.startswith("qwen35"):
        config |= _delta_net(settings, config)
    elif settings.get("rope.dimension_count", head_size) != head_size:
        raise ValueError("its rope turns only a part of each head")
    if settings.get("attention.causal") is False:
        raise ValueError("its attention is not causal")
    if settings.unread:
        warn(f"ignores these settings of the GGUF file: {', '.join(sorted(settings.unread))}")
    return transformers.AutoConfig.for_model(**config)


def generation_config(files: GgufFiles) -> Any:
    kinds = files.get("tokenizer.ggml.token_type", [])
    controls = [token for token, kind in enumerate(kinds) if kind == _CONTROL_TOKEN]
    ends = [files.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    ends += [x for x in controls if files.get("tokenizer.ggml.tokens", items=x) in _TURN_ENDS]
    ends = [token for token in dict.fromkeys(ends) if token is not None]
    sampling = {name: files.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    sampling = {name: value for name, value in sampling.items() if value is not None}
    return transformers.GenerationConfig(
        bos_token_id=files.get("tokenizer.ggml.bos_token_id"),
        eos_token_id=ends or None,
        pad_token_id=files.get("tokenizer.ggml.padding_token_id", next(iter(ends), None)),
        **(sampling | {"do_sample": True} if sampling.get("temperature") else {}),
    )


def _rope(files: GgufFiles, settings: _Settings, head_size: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base", 10_000.0)}
    if "rope_freqs.weight" in files.tensors:
        divisors = files.rows("rope_freqs.weight", slice(0, 1))
        assert isinstance(divisors, Tensor)
        return rope | _rope_divided_by(divisors[0].float(), rope["rope_theta"], head_size)
    kind = settings.get("rope.scaling.type", "none")
    if kind == "none":
        return rope
    if kind not in ("linear", "yarn"):
        raise ValueError(f"its rope has {kind!r} scaling")
    rope |= {"rope_type": kind, "factor": settings["rope.scaling.factor"]}
    given = {name: settings.get(f"rope.scaling.{key}") for key, name in _YARN.items()}
    return rope | {name: x for name, x in given.items() if x is not None and kind == "yarn"}


def _rope_divided_by(divisors: Tensor, theta: float, head_size: int) -> dict[str, Any]:
    """The file has only what each frequency is divided by, and not the rule that gave it."""
    llama3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "factor": divisors.max().item()}
    turns = (
        8192 * theta ** -(torch.arange(0, head_size, 2, device="cpu") / head_size) / (2 * torch.pi)
    )
    kept = ((turns - 1) / 3).clamp(0, 1)
    if torch.allclose(1 / divisors, kept + (1 - kept) / llama3["factor"], rtol=1e-4):
        return llama3 | {"rope_type": "llama3", "original_max_position_embeddings": 8192}
    lists = dict.fromkeys(["short_factor", "long_factor"], divisors.tolist())
    return lists | {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0}


def _experts(settings: _Settings, architecture: str) -> dict[str, Any]:
    count, config = settings["expert_count"], {"num_experts_per_tok": settings["expert_used_count"]}
    if architecture == "llama":
        return config | {"model_type": "mixtral", "num_local_experts": count}
    if architecture == "gpt-oss":
        width = settings["expert_feed_forward_length"]
        return config | {"num_local_experts": count, "intermediate_size": width}
    config |= {
        "num_experts": count,
        "moe_intermediate_size": settings["expert_feed_forward_length"],
    }
    if architecture == "qwen3moe":
        return config | {"norm_topk_prob": True}
    return config | {
        "shared_expert_intermediate_size": settings["expert_shared_feed_forward_length"]
    }


def _delta_net(settings: _Settings, config: dict[str, Any]) -> dict[str, Any]:
    layers, period = config["num_hidden_layers"], settings.get("full_attention_interval", 4)
    is_recurrent = settings.get("attention.recurrent_layers") or [
        (layer + 1) % period for layer in range(layers)
    ]
    value_heads = settings["ssm.time_step_rank"]
    return {
        "layer_types": [
            "linear_attention" if x else "full_attention" for x in is_recurrent[:layers]
        ],
        "linear_conv_kernel_dim": settings["ssm.conv_kernel"],
        "linear_key_head_dim": settings["ssm.state_size"],
        "linear_num_key_heads": settings["ssm.group_count"],
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": settings["ssm.inner_size"] // value_heads,
        "rope_parameters": config["rope_parameters"]
        | {
            "partial_rotary_factor": settings["rope.dimension_count"] / config["head_dim"],
            "mrope_section": settings["rope.dimension_sections"][:3],
            "mrope_interleaved": True,
        },
    }


def _gpt_oss(settings: _Settings, config: dict[str, Any]) -> dict[str, Any]:
    """llama.cpp builds in that every other layer slides, and the activation's constants."""
    rope = config["rope_parameters"]
    # Older files do not say, and no published model truncates.
    return {
        "sliding_window": settings["attention.sliding_window"],
        "rope_parameters": ({"truncate": False} if rope["rope_type"] == "yarn" else {}) | rope,
    }


def _gemma3(settings: _Settings, config: dict[str, Any]) -> dict[str, Any]:
    layers, window = config["num_hidden_layers"], settings.get("attention.sliding_window")
    slides = settings.get("attention.sliding_window_pattern", 6)
    if isinstance(slides, int):
        slides = [(layer + 1) % slides for layer in range(layers)] if slides else [True] * layers
    local = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", 10_000.0)}
    # The file leaves the scale out. It is the head's size, except in the 27B model of 62 layers.
    width = config["hidden_size"] // config["num_attention_heads"]
    return {
        "layer_types": ["sliding_attention" if x and window else "full_attention" for x in slides],
        "sliding_window": window or config["max_position_embeddings"],
        "query_pre_attn_scalar": width if layers == 62 else config["head_dim"],
        "final_logit_softcapping": settings.get("final_logit_softcapping"),
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": local,
        },
    }
