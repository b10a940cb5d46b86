"""Offers each model to hotops once vLLM has built it, whichever class vLLM chose for it."""

import functools
import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from vllm.model_executor.model_loader import utils as loading

from hotops._layers.families import NAMES, family_of
from hotops._vllm import coverage, fp8_cache, releases
from hotops._vllm.coverage import MTP_LAYERS, is_drafter, is_packed, model_obstacle
from hotops._vllm.report import logger


@functools.cache  # so that it happens once
def offer_models() -> None:
    choose = loading.get_model_architecture

    def choose_and_offer(model_config: Any) -> tuple[type, str]:
        original, architecture = choose(model_config)
        is_usual = {"vllm_config", "prefix"} <= inspect.signature(original).parameters.keys()
        if is_drafter(model_config):
            is_mtp = is_usual and model_config.hf_config.model_type in MTP_LAYERS
            return _offering_subclass(original, is_mtp) if is_mtp else original, architecture
        if is_usual and family_of(model_config.hf_text_config):
            return _offering_subclass(original), architecture
        _say_uncovered(model_config.hf_text_config.model_type)
        return original, architecture

    loading.get_model_architecture = choose_and_offer
    releases.adjust_every_config(_choose_packed_weights)


def _choose_packed_weights(config: Any) -> None:
    model = config.model_config
    is_candidate = model and model.quantization and family_of(model.hf_text_config)
    if is_candidate and not is_drafter(model) and not model_obstacle(config):
        from hotops._vllm.quantisation import PackedConfig

        config.quant_config = PackedConfig()
        fp8_cache.follow_checkpoint(config)


@functools.cache
def _say_uncovered(model_type: str) -> None:
    logger.info("hotops leaves this %r model to vLLM; it covers %s", model_type, NAMES)


def _keeping_latent_caches(model: Any, config: Any) -> AbstractContextManager[None]:
    is_latent = coverage.has_latent_attention(config)
    if not is_latent or model_obstacle(config) or coverage.latent_obstacle(config):
        return nullcontext()
    from hotops._vllm.latent_keeper import with_latent_keepers

    return with_latent_keepers(model, config)


@functools.cache
def _offering_subclass(original: Any, is_mtp: bool = False) -> type:
    def build(self: Any, *, vllm_config: Any, prefix: str = "", **options: Any) -> None:
        from hotops._vllm.adoption import adopt, adopt_drafter

        with nullcontext() if prefix else _keeping_latent_caches(self, vllm_config):
            with fp8_cache.on_hotops_backend(vllm_config):
                original.__init__(self, vllm_config=vllm_config, prefix=prefix, **options)
            if prefix:  # The model round this one is offered when it is complete.
                return
            if is_packed(vllm_config):
                from hotops._vllm.packing import pack_when_loaded

                pack_when_loaded(self, vllm_config)
            self.hotops_report = (adopt_drafter if is_mtp else adopt)(self, vllm_config)
        name = original.__name__ if is_mtp else vllm_config.model_config.architecture
        self.hotops_report.log(vllm_config, name)

    members = {"__init__": build, "__module__": original.__module__}
    return type(original.__name__, (original,), members)
