"""What `import hotops` gives."""

import hotops.reference as reference
from hotops._loading import from_pretrained
from hotops._ops.activation import gelu_and_mul, silu_and_mul
from hotops._ops.attention import flash_attn_with_block_tables, paged_attention
from hotops._ops.cache import copy_blocks, reshape_and_cache
from hotops._ops.delta_net import causal_conv1d, fused_delta_net, gated_delta_rule
from hotops._ops.embedding import embedding
from hotops._ops.latent import head_linear, latent_rope_and_cache
from hotops._ops.linear import fused_linear, linear
from hotops._ops.lora import lora
from hotops._ops.moe import (
    ClampedSwiGLU,
    RouterWeights,
    RoutingRule,
    SharedExpert,
    fused_experts,
    fused_moe,
    moe_compute_token_index,
    moe_expand_input,
    moe_group_gemm,
    moe_output_reduce_sum,
    topk_softmax,
)
from hotops._ops.norm import fused_add_rms_norm, rms_norm
from hotops._ops.rope import rope_and_cache, rotary_embedding
from hotops._ops.sampling import rejection_sample, rescore_logits, sample
from hotops._packed import PackedWeight, pack_weight
from hotops._transformers import PatchReport, patch, unpatch

__all__ = [
    "ClampedSwiGLU",
    "PackedWeight",
    "PatchReport",
    "RouterWeights",
    "RoutingRule",
    "SharedExpert",
    "causal_conv1d",
    "copy_blocks",
    "embedding",
    "flash_attn_with_block_tables",
    "from_pretrained",
    "fused_add_rms_norm",
    "fused_delta_net",
    "fused_experts",
    "fused_linear",
    "fused_moe",
    "gated_delta_rule",
    "gelu_and_mul",
    "head_linear",
    "latent_rope_and_cache",
    "linear",
    "lora",
    "moe_compute_token_index",
    "moe_expand_input",
    "moe_group_gemm",
    "moe_output_reduce_sum",
    "pack_weight",
    "paged_attention",
    "patch",
    "reference",
    "rejection_sample",
    "rescore_logits",
    "reshape_and_cache",
    "rms_norm",
    "rope_and_cache",
    "rotary_embedding",
    "sample",
    "silu_and_mul",
    "topk_softmax",
    "unpatch",
]
