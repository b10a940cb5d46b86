"""The definition of every op, in plain PyTorch and with the op's own signature.

Each step computes in float32, or in float64 if given that, and rounds to its input's dtype where a
PyTorch model would. What an op leaves unspecified is NaN here. These functions synchronise with the
host and trust their arguments' shapes.
"""

from hotops.reference._activation import gelu_and_mul, silu_and_mul
from hotops.reference._attention import flash_attn_with_block_tables, paged_attention
from hotops.reference._cache import copy_blocks, reshape_and_cache
from hotops.reference._delta_net import causal_conv1d, fused_delta_net, gated_delta_rule
from hotops.reference._embedding import embedding
from hotops.reference._latent import head_linear, latent_rope_and_cache
from hotops.reference._linear import fused_linear, linear
from hotops.reference._lora import lora
from hotops.reference._moe import (
    fused_experts,
    fused_moe,
    moe_compute_token_index,
    moe_expand_input,
    moe_group_gemm,
    moe_output_reduce_sum,
    topk_softmax,
)
from hotops.reference._norm import fused_add_rms_norm, rms_norm
from hotops.reference._rope import rope_and_cache, rotary_embedding
from hotops.reference._sampling import rejection_sample, rescore_logits, sample

__all__ = [
    "causal_conv1d",
    "copy_blocks",
    "embedding",
    "flash_attn_with_block_tables",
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
    "paged_attention",
    "rejection_sample",
    "rescore_logits",
    "reshape_and_cache",
    "rms_norm",
    "rope_and_cache",
    "rotary_embedding",
    "sample",
    "silu_and_mul",
    "topk_softmax",
]
