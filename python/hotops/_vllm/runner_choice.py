"""Steers an engine's settings toward hotops' model runner, and says when that cannot serve."""

import functools
from typing import Any

from vllm.platforms import current_platform

from hotops._layers.families import family_of
from hotops._vllm import releases
from hotops._vllm.coverage import WORKER, model_obstacle


def runner_obstacle(config: Any) -> str | None:
    parallel = config.parallel_config
    if parallel.pipeline_parallel_size > 1 or parallel.data_parallel_size > 1:
        return "under pipeline or data parallelism, other ranks decide each batch"
    return _worker_obstacle(config)


def sampler_obstacle(config: Any) -> str | None:
    model = config.model_config
    if model.logprobs_mode != "raw_logprobs":
        return "processed log-probabilities are returned"
    if getattr(model, "return_sampling_mask", False):
        return "the sampling mask is returned"
    if getattr(config, "watermark_config", None):
        return "the text is watermarked"
    return "noise in float64 was chosen" if model.use_fp64_gumbel else _worker_obstacle(config)


def verifier_obstacle(config: Any) -> str | None:
    """Why vLLM's rejection sampler decides which drafts are accepted."""
    drafts = config.speculative_config
    if drafts.draft_sample_method != "greedy":
        return "the drafts are sampled"
    if drafts.rejection_sample_method not in ("standard", "synthetic") or drafts.fly_window_size:
        return "another rule of acceptance was chosen"
    return "traces are replayed" if config.model_config.enable_trace_replay else None


@functools.cache  # so that it happens once
def prefer_our_runner() -> None:
    if not _platform_obstacle():
        releases.prefer_second_runner(_has_our_worker)
        releases.adjust_every_config(_choose_worker)


def _platform_obstacle() -> str | None:
    device = current_platform.device_type
    if device not in releases.installed().runner_platforms:
        return f"hotops' runner is not tested with vLLM {releases.version()} on {device}"
    if device == "cpu" and current_platform.uses_standalone_cpu_model_runner():
        return "hotops' runner needs Triton"
    return None


def _worker_obstacle(config: Any) -> str | None:
    if reason := _platform_obstacle():
        return reason
    if not releases.uses_second_runner(config):
        return "vLLM's V1 model runner is in use; VLLM_USE_V2_MODEL_RUNNER=1 picks V2"
    return None if _has_our_worker(config) else "a worker class was chosen"


def _has_our_worker(config: Any) -> bool:
    return bool(config.parallel_config.worker_cls == WORKER)


def _choose_worker(config: Any) -> None:
    model, parallel = config.model_config, config.parallel_config
    is_covered = model and family_of(model.hf_text_config) and not model_obstacle(config)
    if is_covered and model.runner_type == "generate" and parallel.worker_cls == "auto":
        parallel.worker_cls = WORKER
