"""Has vLLM build a quantised model with no kernels of its own, for hotops to pack its weights."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.utils import set_weight_attrs

from hotops._layers import ObstacleError
from hotops._ops.moe import fused_experts
from hotops._vllm.weights import epilogue_of


class PackedConfig(QuantizationConfig):
    """Takes the place of vLLM's config of a format. Only the tensors say which layers it covers."""

    def get_name(self) -> str:
        return "hotops"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PackedConfig":
        return cls()

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, Attention):  # It loads the scales of an FP8 cache.
            return BaseKVCacheMethod(self)
        if isinstance(layer, LinearBase):
            return PackedLinearMethod()
        if isinstance(layer, VocabParallelEmbedding):
            return PackedEmbeddingMethod()
        return PackedExpertsMethod(layer.moe_config) if isinstance(layer, RoutedExperts) else None


class _WithPlaceholder(QuantizeMethodBase):
    def create_weights(self, layer: Any, *sizes: Any, **options: Any) -> None:
        super().create_weights(layer, *sizes, **options)
        layer.weight.data = _placeholder(layer.weight.shape, layer.weight.dtype)


@register_weight_loader_v2_supported_method
class PackedLinearMethod(_WithPlaceholder, UnquantizedLinearMethod):
    pass


class PackedEmbeddingMethod(_WithPlaceholder, UnquantizedEmbeddingMethod):
    pass


class PackedExpertsMethod(FusedMoEMethodBase):
    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        try:
            epilogue_of(layer)
        except ObstacleError as reason:
            raise NotImplementedError(
                f"{reason}; set HOTOPS_DISABLE=1 to run this model on vLLM alone"
            ) from None
        matrices = {
            "w13_weight": (2 * intermediate_size_per_partition, hidden_size),
            "w2_weight": (hidden_size, intermediate_size_per_partition),
        }
        for name, matrix in matrices.items():
            weight = _placeholder((num_experts, *matrix), params_dtype)
            layer.register_parameter(name, nn.Parameter(weight, requires_grad=False))
            set_weight_attrs(getattr(layer, name), attributes)
            if self.moe.has_bias:
                bias = nn.Parameter(
                    torch.full(weight.shape[:2], torch.nan, dtype=params_dtype), False
                )
                layer.register_parameter(name.replace("weight", "bias"), bias)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        """For a block that stays vLLM's, which does the routing and the shared expert itself."""
        ids = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
        weights = layer.w13_weight, layer.w2_weight
        return fused_experts(x, topk_weights.float(), ids.int(), *weights, **epilogue_of(layer))


def _placeholder(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """It takes no memory, and shows afterwards if some of it was never loaded."""
    return torch.tensor(torch.nan, dtype=dtype).expand(shape)
