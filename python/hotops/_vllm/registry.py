"""Entries in vLLM's model registry, which offer each model to hotops once it is built."""

import functools
from dataclasses import dataclass
from typing import Any

from vllm.model_executor.models.registry import ModelRegistry, _BaseRegisteredModel

from hotops._vllm.report import FAMILIES, logger

ARCHITECTURES = (
    "Gemma2ForCausalLM",
    "Gemma3ForCausalLM",
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "MixtralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
    "Qwen3_5ForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
)


def offer_models() -> None:
    for architecture in ARCHITECTURES:
        entry = ModelRegistry.models.get(architecture)
        # An entry that is ours already, or another plugin's, stays.
        if getattr(entry, "module_name", "").startswith("vllm."):
            ModelRegistry.models[architecture] = _Offering(entry)
    logger.info("hotops covers %s; other models stay vLLM's", FAMILIES)


def is_offered(architecture: str) -> bool:
    return isinstance(ModelRegistry.models.get(architecture), _Offering)


@dataclass(frozen=True)
class _Offering(_BaseRegisteredModel):
    """`register_model` would cost each start a subprocess, to inspect a class that vLLM knows."""

    original: Any

    def inspect_model_cls(self) -> Any:
        return self.original.inspect_model_cls()

    def load_model_cls(self) -> type:
        return _offering_subclass(self.original.load_model_cls())


@functools.cache
def _offering_subclass(original: Any) -> type:
    def build(self: Any, *, vllm_config: Any, prefix: str = "", **options: Any) -> None:
        from hotops._vllm.adoption import adopt

        original.__init__(self, vllm_config=vllm_config, prefix=prefix, **options)
        self.hotops_report = adopt(self, vllm_config, prefix)
        if vllm_config.parallel_config.rank == 0:
            self.hotops_report.log(original.__name__)

    members = {"__init__": build, "__module__": original.__module__}
    return type(original.__name__, (original,), members)
