"""The hooks that the adapter hangs on, and whether the installed vLLM has them."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

import vllm

TESTED_VERSIONS = ("0.25.1", "0.32.0")

# Each object, and the parameters or fields of it that hotops uses.
_HOOKS = {
    "vllm.config:VllmConfig.try_verify_and_update_config": (),
    "vllm.model_executor.models.registry:_BaseRegisteredModel.inspect_model_cls": (),
    "vllm.model_executor.models.registry:_BaseRegisteredModel.load_model_cls": (),
    "vllm.forward_context:ForwardContext": ("attn_metadata",),
    "vllm.v1.attention.backend:AttentionBackend.is_ssm": (),
    "vllm.v1.attention.backend:AttentionCGSupport.ALWAYS": (),
    "vllm.v1.attention.backend:AttentionMetadataBuilder.build": ("common_attn_metadata",),
    "vllm.v1.attention.backend:CommonAttentionMetadata": (
        "block_table_tensor",
        "max_query_len",
        "num_actual_tokens",
        "num_reqs",
        "query_start_loc",
        "seq_lens",
        "slot_mapping",
    ),
    "vllm.v1.attention.backends.registry:register_backend": ("backend", "class_path"),
    "vllm.model_executor.layers.mamba.mamba_utils:is_conv_state_dim_first": (),
}


def is_tested() -> bool:
    return vllm.__version__.partition("+")[0] in TESTED_VERSIONS


def misfit() -> str | None:
    """Why hotops must leave this vLLM alone, if it must."""
    from vllm.platforms import current_platform

    if not (current_platform.is_cpu() or current_platform.is_cuda()):
        return f"vLLM's platform is {type(current_platform).__name__}, not the CPU or CUDA"
    if not is_tested() and (missing := _missing_hooks()):
        return (
            f"vLLM {vllm.__version__} lacks {', '.join(missing)}; "
            f"the tested versions are {' and '.join(TESTED_VERSIONS)}"
        )
    return None


def adjust_every_config(adjust: Callable[[Any], None]) -> None:
    """Runs `adjust` after the model's own changes to a config, and before defaults fill it."""
    from vllm.config import VllmConfig

    update = VllmConfig.try_verify_and_update_config

    def update_and_adjust(config: Any) -> None:
        update(config)
        adjust(config)

    VllmConfig.try_verify_and_update_config = update_and_adjust


def _missing_hooks() -> list[str]:
    missing = []
    for path, names in _HOOKS.items():
        try:
            hook = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            missing.append(path)
            continue
        missing += [
            f"{path}({name})" for name in names if name not in inspect.signature(hook).parameters
        ]
    return missing
