"""The engine's settings that only vLLM's own path honours."""

from typing import Any

from vllm import envs
from vllm.config import CompilationMode


def uncovered_settings(config: Any, prefix: str = "") -> list[str]:
    model, parallel, offload = config.model_config, config.parallel_config, config.offload_config
    is_qwen3_5 = model.hf_config.model_type.startswith("qwen3_5")
    obstacles = {
        "the weights are quantised": model.quantization is not None,
        "the cache is quantised": config.cache_config.cache_dtype != "auto",
        "LoRA is on": config.lora_config is not None,
        "speculative decoding is on": config.speculative_config is not None,
        "the model pools, and does not generate": model.runner_type != "generate",
        "the decoder is part of another model": bool(prefix)
        or (model.is_multimodal_model and not is_qwen3_5),
        "an attention back end was chosen": config.attention_config.backend is not None,
        "attention is not causal": config.attention_config.use_non_causal,
        "an MoE back end was chosen": config.kernel_config.moe_backend != "auto",
        "routed experts are returned": getattr(model, "enable_return_routed_experts", False),
        "torch.compile of the whole model was chosen": config.compilation_config.mode
        == CompilationMode.STOCK_TORCH_COMPILE,
        "batch invariance is on": envs.VLLM_BATCH_INVARIANT,
        "weights are offloaded": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "the cache is transferred or offloaded": config.kv_transfer_config is not None,
        "experts are balanced between ranks": parallel.enable_eplb,
        "batches are split to overlap": parallel.use_ubatching,
        "pipeline parallelism is on": parallel.pipeline_parallel_size > 1,
        "data parallelism is on": parallel.data_parallel_size > 1,
        "context parallelism is on": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
    }
    return [reason for reason, holds in obstacles.items() if holds]
