"""Keeps the cache of latent attention, in the place of vLLM's `MLAAttention`.

That class picks a decode and a prefill back end as it is built, and fails where none fits the
sizes, the dtype or the libraries at hand. So it is built only for the blocks that stay vLLM's.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from vllm.model_executor.layers import mla
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.utils.torch_utils import kv_cache_dtype_str_to_dtype
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from hotops._vllm.backends import LatentBackend


class LatentKeeper(nn.Module, AttentionLayerBase):
    def __init__(self, **arguments: Any) -> None:
        """Takes those of `MLAAttention`."""
        super().__init__()
        self._arguments = arguments
        self.layer_name, self.num_heads = arguments["prefix"], arguments["num_heads"]
        self.kv_cache_dtype = arguments["cache_config"].cache_dtype
        self.kv_cache = torch.tensor([])

    def get_attn_backend(self) -> type:
        return LatentBackend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        """The same as vLLM's, so that a drafter's latent attention can share its group."""
        spec = MLAAttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=1,
            max_tp_shards=1,
            head_size=self._arguments["kv_lora_rank"] + self._arguments["qk_rope_head_dim"],
            dtype=kv_cache_dtype_str_to_dtype(self.kv_cache_dtype, vllm_config.model_config),
            cache_dtype_str=self.kv_cache_dtype,
        )
        return FullAttentionManager.layer_config(spec)

    def as_vllm_builds_it(self) -> Any:
        core = mla.MLAAttention(**self._arguments)
        hooks = {name: value for name, value in vars(self).items() if name.startswith("_forward_")}
        vars(core).update(hooks)
        return core


@contextlib.contextmanager
def with_latent_keepers(model: nn.Module, config: Any) -> Iterator[None]:
    """Round the building and adoption of `model`. A keeper that nobody installed is replaced."""
    with mock.patch.object(mla, "MLAAttention", LatentKeeper):
        yield
    installed = config.compilation_config.static_forward_context
    for wrapper in list(model.modules()):
        keeper = wrapper._modules.get("mla_attn")
        if isinstance(keeper, LatentKeeper) and keeper.layer_name not in installed:
            wrapper.mla_attn = keeper.as_vllm_builds_it()
