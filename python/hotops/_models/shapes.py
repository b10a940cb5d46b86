"""The dimensions of well-known models, so that a command can run one without a download."""

from typing import Any

import transformers

SHAPES: dict[str, dict[str, Any]] = {
    "qwen3.6-35b-a3b": {
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 248_320,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "max_position_embeddings": 262_144,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "max_position_embeddings": 40_960,
    },
    "llama-3.1-8b": {
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "intermediate_size": 14_336,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500_000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "max_position_embeddings": 131_072,
    },
    "qwen2.5-7b": {
        "model_type": "qwen2",
        "vocab_size": 152_064,
        "hidden_size": 3584,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "intermediate_size": 18_944,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000.0},
        "max_position_embeddings": 32_768,
    },
    "gemma-3-12b": {
        "model_type": "gemma3_text",
        "vocab_size": 262_208,
        "hidden_size": 3840,
        "num_hidden_layers": 48,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "intermediate_size": 15_360,
        "sliding_window": 1024,
        "max_position_embeddings": 131_072,
    },
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 1024,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": 3072,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000.0},
        "max_position_embeddings": 40_960,
    },
    "smollm2-135m": {
        "model_type": "llama",
        "vocab_size": 49_152,
        "hidden_size": 576,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "intermediate_size": 1536,
        "tie_word_embeddings": True,
        "max_position_embeddings": 8192,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "num_hidden_layers": 24,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "intermediate_size": 2880,
        "max_position_embeddings": 131_072,
    },
    "gemma-4-26b-a4b": {
        "model_type": "gemma4_text",
        "vocab_size": 262_144,
        "hidden_size": 2816,
        "num_hidden_layers": 30,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "sliding_window": 1024,
        "num_global_key_value_heads": 2,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "intermediate_size": 2112,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
        "max_position_embeddings": 262_144,
    },
    "glm-4.7-flash": {
        "model_type": "glm4_moe_lite",
        "vocab_size": 154_880,
        "hidden_size": 2048,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "num_key_value_heads": 20,
        "q_lora_rank": 768,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "intermediate_size": 10_240,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536,
        "routed_scaling_factor": 1.8,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000.0},
        "max_position_embeddings": 202_752,
    },
    "qwen3-vl-8b": {
        "model_type": "qwen3_vl_text",
        "vocab_size": 151_936,
        "hidden_size": 4096,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": 12_288,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5_000_000.0},
        "max_position_embeddings": 262_144,
    },
    "phi-4": {
        "model_type": "phi3",
        "vocab_size": 100_352,
        "hidden_size": 5120,
        "num_hidden_layers": 40,
        "num_attention_heads": 40,
        "num_key_value_heads": 10,
        "intermediate_size": 17_920,
        "rope_parameters": {"rope_type": "default", "rope_theta": 250_000.0},
        "max_position_embeddings": 16_384,
        "original_max_position_embeddings": 16_384,
    },
}
# What each of four tensor-parallel ranks holds. They have a copy of a KV head each.
SHAPES["qwen3.6-35b-a3b-tp4"] = SHAPES["qwen3.6-35b-a3b"] | {
    "vocab_size": 62_080,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
SHAPES |= {
    f"{name}-{suffix}": SHAPES[name] | {"hotops_recipe": recipe}
    for name, suffix, recipe in (
        ("qwen3.6-35b-a3b", "fp8", "qwen-fp8"),
        ("qwen3.6-35b-a3b", "nvfp4", "nvidia-nvfp4"),
        ("llama-3.1-8b", "int4", "gptq-int4"),
        ("gpt-oss-20b", "mxfp4", "gpt-oss-mxfp4"),
    )
}


def for_text(config: Any) -> Any:
    """A config that generates without a vision tower. On text, Qwen3-VL's decoder is Qwen3's."""
    if config.model_type != "qwen3_vl_text":
        return config
    return transformers.AutoConfig.for_model(**config.to_dict() | {"model_type": "qwen3"})


def shape_config(name: str, layers: int | None) -> Any:
    """The config of one of `SHAPES`, or None for any other name."""
    if (shape := SHAPES.get(name.lower())) is None:
        if layers:
            raise ValueError(f"--layers cuts only the built-in shapes: {', '.join(SHAPES)}")
        return None
    shape = shape | ({"num_hidden_layers": layers} if layers else {})
    config = transformers.AutoConfig.for_model(**shape, bos_token_id=None, eos_token_id=None)
    if set(getattr(config, "layer_types", ())) == {"linear_attention"}:
        raise ValueError("--layers must be at least 4 here, to reach the first attention layer")
    return config
