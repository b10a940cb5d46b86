"""The table of model families. A row says what a decoder computes, whichever engine built it."""

from typing import Any, NamedTuple

# Config values that every row explains: the blocks follow them, or they do not bear on a result.
_COMMON_SETTINGS = frozenset(
    """
    attention_bias attention_dropout dtype head_dim hidden_act hidden_size initializer_range
    intermediate_size is_causal layer_types max_position_embeddings mlp_bias model_type
    num_attention_heads num_hidden_layers num_key_value_heads pad_token_id rms_norm_eps
    rope_parameters rope_scaling rope_theta sliding_window tie_word_embeddings use_cache vocab_size
    architectures output_hidden_states return_dict _attn_implementation
    """.split()  # noqa: SIM905
)
_BIASES = "bias bias_o_proj qk_norm qkv_bias"
_GEMMA = """
    attn_logit_softcapping hidden_activation query_pre_attn_scalar use_bidirectional_attention
"""
_EXPERTS = """
    decoder_sparse_step mlp_only_layers moe_intermediate_size norm_topk_prob num_experts
    num_experts_per_tok num_local_experts output_router_logits
"""
_HYBRID = """
    attn_output_gate linear_conv_kernel_dim linear_key_head_dim linear_num_key_heads
    linear_num_value_heads linear_value_head_dim output_gate_type partial_rotary_factor
"""
_SIGMOID_EXPERTS = """
    first_k_dense_replace moe_intermediate_size n_group n_routed_experts n_shared_experts
    norm_topk_prob num_experts_per_tok output_router_logits routed_scaling_factor topk_group
"""
_LATENT = """
    ep_size kv_lora_rank mlp_layer_types moe_layer_freq q_lora_rank qk_head_dim qk_nope_head_dim
    partial_rotary_factor qk_rope_head_dim rope_interleave scoring_func topk_method v_head_dim
"""
_GPT_OSS = """
    experts_per_token num_experts_per_tok num_local_experts output_router_logits quantization_config
    swiglu_alpha swiglu_limit
"""
_GEMMA4 = """
    attention_k_eq_v enable_moe_block expert_intermediate_size hidden_activation
    hidden_size_per_layer_input moe_intermediate_size num_experts num_kv_shared_layers top_k_experts
    use_bidirectional_attention use_double_wide_mlp vocab_size_per_layer_input
"""

_SHARED_EXPERT = " shared_expert_intermediate_size"
_WINDOWS = " max_window_layers use_sliding_window"
_MULTIPLIERS = "attention_multiplier embedding_multiplier logits_scaling residual_multiplier"


class Norms(NamedTuple):
    """The names of a layer's norms, by their places. A norm after a block precedes the sum."""

    before_mixer: str | None = "input_layernorm"
    after_mixer: str | None = None
    before_feed_forward: str | None = "post_attention_layernorm"
    after_feed_forward: str | None = None


_AROUND = Norms(
    after_mixer="post_attention_layernorm",
    before_feed_forward="pre_feedforward_layernorm",
    after_feed_forward="post_feedforward_layernorm",
)
_AFTER = _AROUND._replace(before_mixer=None, before_feed_forward=None)


class Family(NamedTuple):
    name: str
    settings: str = ""  # the config values that this row explains, beyond the common ones
    norm_offset: float = 0.0  # norms multiply by `weight + norm_offset`
    norms: Norms = Norms()
    multipliers: bool = False  # constants scale the embedding, each block's result and the logits
    norms_span_heads: bool = False  # queries and keys are normalised whole, not head by head
    gated_attention: bool = False
    attention_softcap: bool = False
    window_from_config: bool = False  # every layer slides; otherwise each attention module says
    rope_by_layer_type: bool = False
    multimodal_rope: bool = False
    deepstack: bool = False  # the vision tower adds features after each of the first layers
    optional_rope: bool = False  # each attention module says whether it rotates
    queries_grow: bool = False  # with the logarithm of their position
    restarts_cache: bool = False  # `generate` starts over as a text outgrows the original context
    interleaved_delta_net: bool = False  # its projections' columns are grouped by key head
    sinks: bool = False  # each head has a logit that joins only the softmax's denominator
    latent_attention: bool = False
    normalises_values: bool = False  # head by head, without weights
    may_share_cache: bool = False  # the last layers may read the keys and values of earlier ones
    rope_table_repeats: bool = True  # transformers' rotary module gives each angle twice
    sigmoid_routing: bool = False  # with a bias for choosing, groups and a factor
    clamped_experts: bool = False  # with biases, a biased router, and alternating gate and up rows
    transposed_experts: bool = False  # transformers holds their matrices as [in, out]
    layer_ends: bool = False  # a factor ends each layer, perhaps after an embedding of its own
    overflows_float16: bool = False
    needs_wrapper: bool = False  # transformers generates with it only inside a multimodal model

    def unexplained(self, config: Any) -> set[str]:
        """The names of the values in `config` that are set, and that this row knows nothing of."""
        names = {name for name, value in vars(config).items() if value is not None}
        return names.difference(_COMMON_SETTINGS, self.settings.split())

    def is_transposed(self, weight_name: str) -> bool:
        """Whether transformers holds that parameter as `[experts, in, out]`."""
        names = ("experts.gate_up_proj", "experts.down_proj")
        return self.transposed_experts and weight_name.endswith(names)


_GEMMA2 = Family("Gemma 2", _GEMMA, norm_offset=1.0, norms=_AROUND)
_OLMO2 = Family("OLMo 2", norms=_AFTER, norms_span_heads=True)
_QWEN2_VL = Family("Qwen2.5-VL", _BIASES + _WINDOWS, multimodal_rope=True, needs_wrapper=True)
_QWEN3_VL = _QWEN2_VL._replace(name="Qwen3-VL", deepstack=True)
_QWEN3_5 = Family(
    "Qwen3.5/3.6",
    _HYBRID,
    norm_offset=1.0,
    gated_attention=True,
    multimodal_rope=True,
    overflows_float16=True,
)
_DEEPSEEK_V3 = Family(
    "DeepSeek-V3", _SIGMOID_EXPERTS + _LATENT, latent_attention=True, sigmoid_routing=True
)

# By the `model_type` of the decoder's own config.
FAMILIES = {
    "llama": Family("Llama", _BIASES),
    "mistral": Family("Mistral", _BIASES, window_from_config=True),
    "ministral3": Family(
        "Ministral 3", _BIASES + " llama_4_scaling", window_from_config=True, queries_grow=True
    ),
    "mixtral": Family("Mixtral", _EXPERTS + "router_jitter_noise", window_from_config=True),
    "qwen2": Family("Qwen2", _BIASES + _WINDOWS),
    "qwen2_moe": Family("Qwen2-MoE", _EXPERTS + _BIASES + _WINDOWS + _SHARED_EXPERT),
    "qwen3": Family("Qwen3", _BIASES + _WINDOWS),
    "qwen3_moe": Family("Qwen3-MoE", _EXPERTS, window_from_config=True),
    "qwen3_next": _QWEN3_5._replace(
        name="Qwen3-Next",
        settings=_HYBRID + _EXPERTS + _SHARED_EXPERT,
        multimodal_rope=False,
        interleaved_delta_net=True,
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5._replace(
        name="Qwen3.5/3.6-MoE", settings=_HYBRID + _EXPERTS + _SHARED_EXPERT
    ),
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen3_vl_text": _QWEN3_VL,
    "qwen3_vl_moe_text": _QWEN3_VL._replace(name="Qwen3-VL-MoE", settings=_EXPERTS),
    "gemma2": _GEMMA2._replace(attention_softcap=True),
    "gemma3_text": _GEMMA2._replace(
        name="Gemma 3", rope_by_layer_type=True, overflows_float16=True
    ),
    "gemma4_text": Family(
        "Gemma 4",
        _GEMMA4,
        norms=_AROUND,
        rope_by_layer_type=True,
        normalises_values=True,
        may_share_cache=True,
        layer_ends=True,
        overflows_float16=True,
    ),
    "phi3": Family(
        "Phi-3/4",
        "original_max_position_embeddings partial_rotary_factor resid_pdrop",
        window_from_config=True,
        restarts_cache=True,
    ),
    "granite": Family("Granite", _MULTIPLIERS, multipliers=True),
    "olmo2": _OLMO2,
    "olmo3": _OLMO2._replace(name="OLMo 3", rope_by_layer_type=True),
    "smollm3": Family("SmolLM3", "no_rope_layers use_sliding_window", optional_rope=True),
    "gpt_oss": Family(
        "gpt-oss",
        _GPT_OSS,
        sinks=True,
        rope_table_repeats=False,
        clamped_experts=True,
        transposed_experts=True,
        overflows_float16=True,
    ),
    "glm4_moe": Family(
        "GLM-4.5", _SIGMOID_EXPERTS + "partial_rotary_factor use_qk_norm", sigmoid_routing=True
    ),
    "glm4_moe_lite": _DEEPSEEK_V3._replace(name="GLM-4.7-Flash"),
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3._replace(name="Kimi-K2"),
}
# transformers has no classes for these, and builds them with another family's.
BUILT_AS = {"kimi_k2": "deepseek_v3"}

NAMES = ", ".join(family.name for family in FAMILIES.values())


def family_of(config: Any) -> Family | None:
    return FAMILIES.get(getattr(config, "model_type", ""))
