"""The engine's settings that only vLLM's own code honours, by the part that each one costs."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm import envs
from vllm.config import CompilationMode

from hotops import _control
from hotops._layers.families import family_of
from hotops._loading.schemes import Scheme, UnknownSchemeError, require_loadable
from hotops._ops.lora import MOST_RANK
from hotops._vllm import releases

FP8_CACHES = ("fp8", "fp8_e4m3")  # vLLM's names for e4m3
RANDOM_WEIGHTS = "hotops_random"  # the load format of `hotops bench vllm`
_PACKABLE_LOAD_FORMATS = ("auto", "hf", "safetensors", RANDOM_WEIGHTS)
WORKER = "hotops._vllm.runner.Worker"
MTP_LAYERS = ("qwen3_5_mtp", "qwen3_next_mtp")  # by the `model_type` that vLLM gives them
# These have no weights, or load them by a config of their own.
_INDEPENDENT_DRAFTERS = ("ngram", "ngram_gpu", "suffix", "eagle", "eagle3", "draft_model")
_OUTSIDE_EXPERTS = frozenset(
    """
    q_proj k_proj v_proj qkv_proj o_proj out_proj in_proj_qkv in_proj_z in_proj_qkvz in_proj_b
    in_proj_a in_proj_ba q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj fused_qkv_a_proj
    embed_tokens lm_head
    """.split()  # noqa: SIM905
)
_UNFOLLOWED_SPECULATION = (
    "enable_adaptive_verification",
    "prefill_context_kv_only",
    "prefill_skip_draft_verification",
)


def model_obstacle(config: Any) -> str | None:
    parallel, offload = config.parallel_config, config.offload_config
    unpackable = config.model_config.quantization and _packing_obstacle(config)
    return _those_that_hold(
        {
            f"the weights are quantised, and {unpackable}": unpackable,
            **_lora_obstacles(config),
            **_speculation_obstacles(config),
            "torch.compile of the whole model was chosen": config.compilation_config.mode
            == CompilationMode.STOCK_TORCH_COMPILE,
            "batch invariance is on": envs.VLLM_BATCH_INVARIANT,
            "weights are offloaded": offload.uva.cpu_offload_gb
            or offload.prefetch.offload_group_size,
            "batches are split to overlap": parallel.use_ubatching,
            "a prompt is split between ranks": parallel.prefill_context_parallel_size > 1
            or (config.model_config.is_moe and parallel.use_sequence_parallel_moe),
        }
    )


def device_obstacle(config: Any) -> str | None:
    try:
        _control.hardware(config.device_config.device)
    except RuntimeError as error:
        return str(error)
    return None


def attention_obstacle(config: Any) -> str | None:
    """Why attention over the cache stays vLLM's. Its projections, norms and rope need not."""
    return _those_that_hold(
        {
            **_cache_obstacles(config),
            **_scale_obstacles(config),
            "has the back end that you chose": config.attention_config.backend is not None,
            "is not causal": config.attention_config.use_non_causal,
            "lets an image's tokens see each other": config.model_config.is_mm_prefix_lm,
            "has its cache split between ranks": (
                config.parallel_config.decode_context_parallel_size > 1
            ),
        }
    )


def has_latent_attention(config: Any) -> bool:
    family = family_of(config.model_config.hf_text_config)
    return family is not None and family.latent_attention


def latent_obstacle(config: Any) -> str | None:
    """Why the whole block stays vLLM's, whose own back ends need its projections too."""
    if not releases.installed().runs_latent_attention:
        return f"is latent attention, which hotops does not run in vLLM {releases.version()}"
    model, cache, lora = config.model_config, config.cache_config.cache_dtype, config.lora_config
    targets = lora and lora.target_modules
    return attention_obstacle(config) or _those_that_hold(
        {
            "is built without its latent cache": not model.use_mla,
            "has the prefill back end that you chose": config.attention_config.mla_prefill_backend,
            f"has a KV cache in {cache}": cache not in ("auto", str(model.dtype).split(".")[1]),
            "scales its result down in float16": model.dtype == torch.float16,
            "may be given LoRA adapters on kv_b_proj; --lora-target-modules can rule that out": (
                lora and (targets is None or any(x.endswith("kv_b_proj") for x in targets))
            ),
        }
    )


def delta_net_obstacle(config: Any) -> str | None:
    replays = getattr(config.cache_config, "use_replayssm", False)
    obstacles = {**_cache_obstacles(config), "uses --use-replayssm": replays}
    if drafts := config.speculative_config:
        taps = config.model_config.hf_text_config.linear_conv_kernel_dim
        obstacles |= {
            "verifies drafts without hotops' worker": config.parallel_config.worker_cls != WORKER,
            "verifies more than 63 drafts": drafts.num_speculative_tokens > 63,
            "verifies drafts with a convolution of more than 4 taps": taps > 4,
        }
    return _those_that_hold(obstacles)


def experts_obstacle(config: Any) -> str | None:
    parallel = config.parallel_config
    return _those_that_hold(
        {
            "has the MoE back end that you chose": config.kernel_config.moe_backend != "auto",
            "may be given LoRA adapters; --lora-target-modules can rule that out": (
                _may_adapt_experts(config.lora_config)
            ),
            "returns its routing": releases.returns_routed_experts(config),
            "moves its experts between ranks": parallel.enable_eplb,
            "exchanges tokens with other data-parallel ranks": parallel.data_parallel_size > 1,
        }
    )


def drafter_obstacle(config: Any) -> str | None:
    """Why the drafts are made by vLLM's code. The model that verifies them need not be."""
    if not _drafts_with_mtp_layer(config):
        return "hotops runs no drafter but the MTP layer of Qwen3.5/3.6 and Qwen3-Next"
    has_several = config.speculative_config.use_multi_module_mtp()
    return "each draft has an MTP layer of its own" if has_several else None


def is_drafter(model_config: Any) -> bool:
    return bool(model_config.runner_type == "draft")


def _drafts_with_mtp_layer(config: Any) -> bool:
    drafts = config.speculative_config
    return drafts.method == "mtp" and drafts.draft_model_config.hf_config.model_type in MTP_LAYERS


def _may_adapt_experts(lora: Any) -> bool:
    """Or their router, or a shared expert."""
    if lora is None:
        return False
    targets = getattr(lora, "target_modules", None)
    return targets is None or not all(x.rpartition(".")[2] in _OUTSIDE_EXPERTS for x in targets)


def _lora_obstacles(config: Any) -> dict[str, object]:
    if (lora := config.lora_config) is None:
        return {}
    if not releases.installed().runs_adapters:
        return {f"hotops' LoRA is not tested with vLLM {releases.version()}": True}
    dtypes = "auto", config.model_config.dtype, torch.float32
    return {
        "LoRA is on together with speculative decoding": config.speculative_config,
        "LoRA adapters are fully sharded": lora.fully_sharded_loras,
        f"LoRA adapters are in {lora.lora_dtype}, unlike the model": lora.lora_dtype not in dtypes,
        f"LoRA ranks may exceed {MOST_RANK}": lora.max_lora_rank > MOST_RANK,
    }


def _speculation_obstacles(config: Any) -> dict[str, object]:
    if (drafts := config.speculative_config) is None:
        return {}
    if not releases.installed().verifies_drafts:
        return {f"hotops' speculative decoding is not tested with vLLM {releases.version()}": True}
    parallel = config.parallel_config
    return {
        "speculative decoding is on under pipeline or data parallelism": (
            parallel.pipeline_parallel_size > 1 or parallel.data_parallel_size > 1
        ),
        **{f"speculative decoding has {x}": getattr(drafts, x) for x in _UNFOLLOWED_SPECULATION},
    }


def _drafter_packing_obstacles(config: Any) -> dict[str, object]:
    if (drafts := config.speculative_config) is None or not releases.installed().verifies_drafts:
        return {}
    is_known = drafts.method in _INDEPENDENT_DRAFTERS or _drafts_with_mtp_layer(config)
    return {
        f"hotops' loader is not tested with this {drafts.method} drafter": not is_known,
        "vLLM quantises the drafter's head": drafts.draft_lm_head_quantization,
    }


def is_packed(config: Any) -> bool:
    return config.quant_config is not None and config.quant_config.get_name() == "hotops"


def scheme_of(config: Any) -> Scheme:
    """Raises `UnknownSchemeError` for a format that hotops does not read."""
    described = config.model_config.model_arch_config.quantization_config
    if not described or getattr(config.model_config, "quantization_config", None):
        raise UnknownSchemeError("vLLM quantises them as it loads them")
    if described["quant_method"].startswith("modelopt"):  # vLLM appends the algorithm.
        described = described | {"quant_method": "modelopt"}
    text = config.model_config.hf_text_config
    require_loadable(text, getattr(text, "quantization_config", None))
    return Scheme(described)


def _packing_obstacle(config: Any) -> str | None:
    if not releases.installed().packs_weights:
        return f"hotops' loader is not tested with vLLM {releases.version()}"
    try:
        scheme_of(config)
    except UnknownSchemeError as reason:
        return str(reason)
    load_format, cache = config.load_config.load_format, config.cache_config.cache_dtype
    experts = config.model_config.is_moe and experts_obstacle(config)
    latent = has_latent_attention(config) and latent_obstacle(config)
    return _those_that_hold(
        {
            f"the load format is {load_format}": load_format not in _PACKABLE_LOAD_FORMATS,
            f"the KV cache is {cache}": cache not in ("auto", "float16", "bfloat16", *FP8_CACHES),
            **{f"attention {why}": holds for why, holds in _scale_obstacles(config).items()},
            f"a block {experts}": experts,
            f"attention {latent}": latent,
            **_drafter_packing_obstacles(config),
            "vLLM has chosen their kernels": config.quant_config and not is_packed(config),
        }
    )


def cache_scheme(config: Any) -> Mapping[str, Any]:
    """How the checkpoint asks to have its KV cache quantised."""
    described = config.model_config.model_arch_config.quantization_config or {}
    scheme = described.get("kv_cache_scheme")
    return scheme if isinstance(scheme, Mapping) else {}


def _scale_obstacles(config: Any) -> dict[str, object]:
    if config.cache_config.cache_dtype not in FP8_CACHES:
        return {}
    return {
        "has a cache scale for each head": cache_scheme(config).get("strategy") == "attn_head",
        "calculates its cache's scales": getattr(config.cache_config, "calculate_kv_scales", False),
    }


def _cache_obstacles(config: Any) -> dict[str, object]:
    unknown = ", ".join(releases.unknown_fields())
    return {
        "has its cache transferred or offloaded": config.kv_transfer_config is not None,
        f"may be given {unknown}, which hotops does not know": unknown,
    }


def _those_that_hold(obstacles: Mapping[str, object]) -> str | None:
    return "; ".join(reason for reason, holds in obstacles.items() if holds) or None
