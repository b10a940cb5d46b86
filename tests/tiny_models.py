"""Tiny models of every family, at awkward sizes and with every parameter random."""

import copy
import warnings
from collections import Counter
from contextlib import contextmanager

import torch
import transformers

import hotops
from hotops._models.published import config_for

VOCABULARY = 131
PAD = 0

_TEXT = dict(
    vocab_size=VOCABULARY,
    hidden_size=72,
    intermediate_size=100,
    num_hidden_layers=2,
    num_attention_heads=6,
    num_key_value_heads=2,
    head_dim=24,
    max_position_embeddings=256,
    pad_token_id=PAD,
    bos_token_id=None,
    eos_token_id=None,
)
_HALF_SLIDING = dict(sliding_window=5, layer_types=["sliding_attention", "full_attention"])
_GEMMA = dict(_HALF_SLIDING, query_pre_attn_scalar=20, final_logit_softcapping=3.0)
_EXPERTS = dict(num_experts=5, num_experts_per_tok=2, moe_intermediate_size=44)
_SHARED_EXPERTS = dict(_EXPERTS, shared_expert_intermediate_size=52)
_HALF_ROPE = dict(rope_type="default", rope_theta=100.0, partial_rotary_factor=0.5)
_YARN = dict(rope_type="yarn", rope_theta=100.0, factor=32.0, original_max_position_embeddings=8)
_HYBRID = dict(
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=16,
    linear_value_head_dim=24,
    rope_parameters=dict(_HALF_ROPE, mrope_section=[2, 2, 2]),
)
_SIGMOID = dict(
    n_routed_experts=12,
    num_experts_per_tok=3,
    moe_intermediate_size=44,
    n_group=4,
    topk_group=2,
    routed_scaling_factor=1.7,
    first_k_dense_replace=1,
    n_shared_experts=2,
)
_LATENT = dict(
    _SIGMOID,
    num_key_value_heads=6,
    head_dim=8,
    qk_rope_head_dim=8,
    qk_nope_head_dim=20,
    v_head_dim=12,
    kv_lora_rank=26,
    q_lora_rank=34,
    attention_bias=True,
    rope_parameters=dict(_YARN, mscale=0.7, mscale_all_dim=1.3),
    scoring_func="sigmoid",
    topk_method="noaux_tc",  # as vLLM reads them
)
_GEMMA4 = dict(
    num_hidden_layers=4,
    sliding_window=5,
    layer_types=2 * _HALF_SLIDING["layer_types"],
    num_kv_shared_layers=2,
    use_double_wide_mlp=True,
    global_head_dim=48,
    attention_k_eq_v=True,
    num_global_key_value_heads=1,
    attention_bias=True,
    vocab_size_per_layer_input=VOCABULARY,
    hidden_size_per_layer_input=10,
    enable_moe_block=True,
    num_experts=5,
    top_k_experts=2,
    moe_intermediate_size=44,
    final_logit_softcapping=3.0,
    use_bidirectional_attention="vision",
    rope_parameters=dict(
        full_attention=dict(_HALF_ROPE, rope_type="proportional"),
        sliding_attention=dict(rope_type="default", rope_theta=50.0),
    ),
)

FAMILIES = {
    "llama": dict(attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
    "mistral": dict(sliding_window=5),
    "mixtral": dict(num_local_experts=3, num_experts_per_tok=2),
    "qwen2": dict(_HALF_SLIDING, use_sliding_window=True),
    "qwen3": dict(),
    "qwen3_moe": dict(_EXPERTS, norm_topk_prob=False, mlp_only_layers=[0]),
    "gemma2": dict(_GEMMA, attn_logit_softcapping=2.0),
    "gemma3_text": _GEMMA,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": dict(_HYBRID, **_SHARED_EXPERTS),
    "qwen3_next": _HYBRID
    | _SHARED_EXPERTS
    | dict(rope_parameters=_HALF_ROPE, norm_topk_prob=False),
    "qwen2_moe": dict(
        _SHARED_EXPERTS, **_HALF_SLIDING, use_sliding_window=True, norm_topk_prob=True
    ),
    "ministral3": dict(
        sliding_window=5,
        rope_parameters=dict(_YARN, llama_4_scaling_beta=0.4),
        llama_4_scaling=dict(beta=0.4, original_max_position_embeddings=8),  # as vLLM reads it
    ),
    "phi3": dict(sliding_window=5, rope_parameters=_HALF_ROPE, resid_pdrop=0.1),
    "granite": dict(
        embedding_multiplier=3.0,
        residual_multiplier=0.4,
        attention_multiplier=0.3,
        logits_scaling=0.8,
        attention_bias=True,
        mlp_bias=True,
    ),
    "olmo2": dict(attention_bias=True),
    "olmo3": dict(
        _HALF_SLIDING,
        rope_parameters=dict(
            full_attention=_YARN, sliding_attention=dict(rope_type="default", rope_theta=50.0)
        ),
    ),
    "smollm3": dict(_HALF_SLIDING, use_sliding_window=True, no_rope_layer_interval=2),
    "gemma4_text": _GEMMA4,
    "gpt_oss": dict(
        _HALF_SLIDING,
        num_local_experts=5,
        num_experts_per_tok=2,
        swiglu_alpha=1.3,
        swiglu_limit=0.9,
        rope_parameters=dict(_YARN, beta_fast=16.0, beta_slow=0.5, truncate=False),
    ),
    "glm4_moe": dict(
        _SIGMOID,
        rope_parameters=_HALF_ROPE,
        attention_bias=True,
        use_qk_norm=True,
        norm_topk_prob=False,
    ),
    "glm4_moe_lite": dict(
        _LATENT, v_head_dim=28, n_group=1, topk_group=1, n_shared_experts=1, rope_interleave=False
    ),
    "deepseek_v3": _LATENT,
    "kimi_k2": dict(_LATENT, q_lora_rank=None, attention_bias=False, norm_topk_prob=False),
}
_THREE_AXES = dict(rope_type="default", rope_theta=100.0, mrope_section=[4, 4, 4])
_QWEN3_VL = dict(rope_parameters=dict(_THREE_AXES, mrope_interleaved=True), attention_bias=True)
# These generate only inside a multimodal model.
VISION_FAMILIES = {
    "qwen2_5_vl_text": dict(
        _HALF_SLIDING, use_sliding_window=True, hidden_size=144, rope_parameters=_THREE_AXES
    ),
    "qwen3_vl_text": _QWEN3_VL,
    "qwen3_vl_moe_text": dict(_QWEN3_VL, **_EXPERTS, mlp_only_layers=[0]),
}
# No other attention applies a soft cap, or sinks.
ONLY_EAGER = ("gemma2", "gpt_oss")
# One of each kind of cache: full, sliding beside full, and recurrent beside full.
CACHE_KINDS = ["llama", "gemma3_text", "qwen3_5_moe_text"]


def text_options(family, **changes):
    return copy.deepcopy({**_TEXT, **(FAMILIES | VISION_FAMILIES)[family], **changes})


def text_config(family, **changes):
    return config_for(family, **text_options(family, **changes))


def randomised(model):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if weight.ndim > 1:
                weight.copy_(noise * weight.shape[-1] ** -0.5)
            else:
                is_one = ("norm" in name or "scale" in name) and bool((weight == 1).all())
                weight.copy_(noise * 0.3 + is_one)
        for name, buffer in model.named_buffers():
            if name.endswith(("e_score_correction_bias", "layer_scalar")):
                buffer.add_(torch.randn(buffer.shape, generator=generator) * 0.2)
    return model.eval()


def build(family, device="cpu", **changes):
    attention = "eager" if family in ONLY_EAGER else "sdpa"
    config = text_config(family, **changes)
    # Grouped experts refuse these sizes.
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention, experts_implementation="eager"
    )
    return randomised(model).to(device)


def patched(model):
    """A patched copy."""
    model = copy.deepcopy(model)
    assert hotops.patch(model).replaced
    return model


def prompts(lengths, device="cpu", seed=1):
    """Left-padded `input_ids` and `attention_mask`."""
    width = max(lengths)
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(1, 120, (len(lengths), width), generator=generator)
    mask = (torch.arange(width) >= width - torch.tensor(lengths)[:, None]).long()
    return dict(input_ids=(ids * mask).to(device), attention_mask=mask.to(device))


def logits_in_pieces(model, inputs, pieces, cache=None):
    """The logits of the unmasked tokens, fed `pieces` columns at a time, and the cache."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    start = 0 if cache is None else int(cache.get_seq_length())
    logits = []
    for piece in pieces:
        stop = start + piece
        output = model(ids[:, start:stop], mask[:, :stop], past_key_values=cache, use_cache=True)
        logits.append(output.logits[mask[:, start:stop].bool()].float())
        cache, start = output.past_key_values, stop
    return torch.cat(logits), cache


def assert_close(actual, expected):
    """For float32 models, whose logits are of order 1."""
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@contextmanager
def announced(reason):
    """Expects hotops to hand work back to transformers, and to say `reason` exactly once."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(warning.message) for warning in caught]
    assert sum(m.startswith("hotops") and reason in m for m in messages) == 1, messages


@contextmanager
def native_calls():
    """Counts the calls of hotops' ops by name. A replayed step makes none."""
    counts = Counter()
    with torch.autograd.profiler.profile(use_kineto=True) as profile:
        yield counts
    names = (event.name() for event in profile.kineto_results.events())
    counts.update(name[8:] for name in names if name.startswith("hotops::"))


def plain_inputs(length=7, device="cpu"):
    """Two sequences without a mask."""
    return dict(input_ids=prompts([length, length], device)["input_ids"])
