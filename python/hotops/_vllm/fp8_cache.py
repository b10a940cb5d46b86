"""Has vLLM build attention over an FP8 KV cache wherever hotops can run it."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from hotops._vllm import coverage

_SCALE = re.compile(r"\.([qkv]|kv)_scale$")
_OLDER_SCALE = re.compile(r"\.([kv])_proj\.output_scale$")


def follow_checkpoint(config: Any) -> None:
    """vLLM's config of a format would do this, but hotops' has taken its place."""
    scheme, cache = coverage.cache_scheme(config), config.cache_config
    asks_for_fp8 = (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    if asks_for_fp8 and cache.cache_dtype == "auto" and scheme.get("strategy") == "tensor":
        cache.cache_dtype = "fp8"


def scale_name(stored_name: str) -> str | None:
    """What vLLM's loaders know a checkpoint's tensor by, if it is one of the cache's scales."""
    name = _OLDER_SCALE.sub(r".\1_scale", stored_name)
    return name if _SCALE.search(name) else None


@contextlib.contextmanager
def on_hotops_backend(config: Any) -> Iterator[None]:
    """vLLM's back ends may refuse to be built for FP8 on older GPUs, or on CPUs without AVX-512."""
    if config.cache_config.cache_dtype not in coverage.FP8_CACHES or _obstacle(config):
        yield
        return
    from vllm.model_executor.layers.attention import attention

    from hotops._vllm.backends import PagedBackend

    choose = attention.get_attn_backend

    def choose_ours(head_size: int, dtype: Any, cache_dtype: str, *more: Any, **needs: Any) -> Any:
        if cache_dtype in coverage.FP8_CACHES and needs.get("attn_type") == "decoder":
            return PagedBackend
        return choose(head_size, dtype, cache_dtype, *more, **needs)

    attention.get_attn_backend = choose_ours
    try:
        yield
    finally:
        attention.get_attn_backend = choose


def _obstacle(config: Any) -> str | None:
    return (
        coverage.model_obstacle(config)
        or coverage.attention_obstacle(config)
        or coverage.device_obstacle(config)
    )
