"""Steers an engine's settings toward hotops' model runner, and says when that cannot serve."""

import functools
from typing import Any

import vllm
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from hotops._vllm.coverage import uncovered_settings
from hotops._vllm.hooks import adjust_every_config
from hotops._vllm.registry import is_offered

_WORKER = "hotops._vllm.runner.Worker"
# The runner and the sampler rest on more of vLLM's insides than a check of its hooks could cover.
_VERSION = "0.25.1"


def platform_obstacle() -> str | None:
    if not current_platform.is_cuda():
        return "hotops' runner is for CUDA"
    if vllm.__version__.partition("+")[0] != _VERSION:
        return f"hotops' runner is for vLLM {_VERSION}"
    return None


def runner_obstacle(config: Any) -> str | None:
    if reason := platform_obstacle():
        return reason
    if not config.use_v2_model_runner:
        return "the first model runner is in use; VLLM_USE_V2_MODEL_RUNNER=1 picks the second"
    return None if config.parallel_config.worker_cls == _WORKER else "a worker class was chosen"


def sampler_obstacle(config: Any) -> str | None:
    model = config.model_config
    if model.logprobs_mode != "raw_logprobs":
        return "processed log-probabilities are returned"
    return "noise in float64 was chosen" if model.use_fp64_gumbel else runner_obstacle(config)


@functools.cache  # so that it happens once
def prefer_our_runner() -> None:
    if platform_obstacle():
        return
    is_second_by_default = VllmConfig._is_default_v2_model_runner_model

    def prefers_second(config: Any) -> bool:
        # Only the first runner honours a request's thinking budget.
        is_ours = config.parallel_config.worker_cls == _WORKER and config.reasoning_config is None
        return is_ours or bool(is_second_by_default(config))

    VllmConfig._is_default_v2_model_runner_model = prefers_second
    adjust_every_config(_choose_worker)


def _choose_worker(config: Any) -> None:
    model, parallel = config.model_config, config.parallel_config
    is_covered = model and is_offered(model.architecture) and not uncovered_settings(config)
    if is_covered and parallel.worker_cls == "auto":
        parallel.worker_cls = _WORKER
