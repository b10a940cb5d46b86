"""The ops in FlashInfer 0.6 and 0.7."""

from functools import lru_cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from hotops._measuring.timing import Call
from hotops._measuring.workloads import PAGE_SIZE

_WORKSPACE_BYTES = 256 << 20


def _function(module: str, name: str) -> Any:
    return getattr(import_module(f"flashinfer.{module}"), name)


def rms_norm(x: Tensor, weight: Tensor) -> Call:
    return partial(_function("norm", "rmsnorm"), x, weight)


def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Call:
    return partial(_function("norm", "fused_add_rmsnorm"), x, residual, weight)


def silu_and_mul(x: Tensor) -> Call:
    return partial(_function("activation", "silu_and_mul"), x)


def rotary_embedding(**arguments: Any) -> Call:
    return partial(_function("rope", "apply_rope_with_cos_sin_cache_inplace"), **arguments)


@lru_cache(maxsize=1)  # Rotating inputs share their tables, and so their plan.
def _planned(
    block_tables: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None,
    query_heads: int,
    cache_shape: torch.Size,
    dtype: torch.dtype,
) -> Any:
    _, page_size, kv_heads, head_size = cache_shape
    sequences, pages = block_tables.shape
    starts = torch.arange(sequences + 1, dtype=torch.int32, device=block_tables.device) * pages
    last_page = (seq_lens - 1) % page_size + 1
    layout = starts, block_tables.flatten(), last_page, query_heads, kv_heads, head_size, page_size
    workspace = block_tables.new_zeros(_WORKSPACE_BYTES, dtype=torch.uint8)
    if cu_seqlens_q is None:
        decode = _function("decode", "BatchDecodeWithPagedKVCacheWrapper")
        wrapper = decode(workspace, use_tensor_cores=True)
        wrapper.plan(*layout, q_data_type=dtype)
    else:
        wrapper = _function("prefill", "BatchPrefillWithPagedKVCacheWrapper")(workspace)
        wrapper.plan(cu_seqlens_q, *layout, causal=True, q_data_type=dtype)
    return wrapper


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None = None,
    **_: int,
) -> Call:
    heads = query.shape[1]
    wrapper = _planned(block_tables, seq_lens, cu_seqlens_q, heads, key_cache.shape, query.dtype)
    return partial(wrapper.run, query, (key_cache, value_cache))


flash_attn_with_block_tables = paged_attention


@lru_cache(maxsize=1)
def _planned_latent(
    block_tables: Tensor, seq_lens: Tensor, heads: int, size: int, rank: int, dtype: torch.dtype
) -> Any:
    sequences, pages = block_tables.shape
    starts = torch.arange(sequences + 1, dtype=torch.int32, device=block_tables.device)
    workspace = block_tables.new_zeros(_WORKSPACE_BYTES, dtype=torch.uint8)
    wrapper = _function("mla", "BatchMLAPagedAttentionWrapper")(workspace)
    layout = starts, starts * pages, block_tables.flatten(), seq_lens
    wrapper.plan(*layout, heads, rank, size - rank, PAGE_SIZE, False, size**-0.5, dtype, dtype)
    return wrapper


def latent_attention(
    query: Tensor,
    key_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    value_size: int,
    **_: Tensor,
) -> Call:
    wrapper = _planned_latent(block_tables, seq_lens, *query.shape[1:], value_size, query.dtype)
    parts = [x.tensor_split([value_size], dim=2) for x in (query, key_cache[:, :, 0])]
    return partial(wrapper.run, *parts[0], *parts[1])


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    slots: Tensor,
    cu_seqlens: Tensor,
) -> Call:
    """It is spared the L2 norms."""
    return partial(
        _function("gdn_prefill", "chunk_gated_delta_rule"),
        torch.nn.functional.normalize(q, dim=-1),
        torch.nn.functional.normalize(k, dim=-1),
        v,
        g.exp(),
        beta,
        initial_state=state[slots],
        output_final_state=True,
        cu_seqlens=cu_seqlens.long(),
    )


def sample(logits: Tensor, top_k: int, top_p: float, **_: Tensor) -> Call:
    draw = _function("sampling", "top_k_top_p_sampling_from_logits")
    return partial(draw, logits.float(), top_k, top_p, seed=0, offset=0)
