"""Attention over a paged cache."""

import torch
from torch import Tensor

from hotops._native import native_op
from hotops._ops.missing import require_tensors

_paged_attention = native_op("paged_attention")
_flash_attn_with_block_tables = native_op("flash_attn_with_block_tables")


def _results(
    query: Tensor, out: Tensor | None, return_lse: bool, value_size: int
) -> tuple[Tensor, Tensor | None]:
    if out is None:
        out = query.new_empty((*query.shape[:2], value_size) if value_size > 0 else query.shape)
    if not return_lse:
        return out, None
    return out, query.new_empty(query.shape[1:2] + query.shape[:1], dtype=torch.float32)


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    *,
    scale: float | None = None,
    window_left: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    gate: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    value_size: int = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of one new token per sequence; `query` is `[S, q_heads, D]`.

    `gate`, shaped like the result, multiplies it by its sigmoid. FP8 caches stand for their
    contents times `k_scale` and `v_scale`. With a `value_size`, only so many leading columns of
    `value_cache` count; latent attention passes one tensor as both caches.
    """
    require_tensors("paged_attention", query=query)
    out, lse = _results(query, out, return_lse, value_size)
    _paged_attention(
        out,
        lse,
        query,
        key_cache,
        value_cache,
        block_tables,
        seq_lens,
        scale,
        window_left,
        softcap,
        alibi_slopes,
        sinks,
        gate,
        k_scale,
        v_scale,
        value_size,
    )
    return out if lse is None else (out, lse)


def flash_attn_with_block_tables(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_seqlen_q: int,
    *,
    causal: bool = True,
    window_right: int = -1,
    scale: float | None = None,
    window_left: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    gate: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    max_seqlen_k: int = 0,
    value_size: int = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of ragged new tokens, `[T, q_heads, D]`, which end their sequences.

    Rows from `cu_seqlens_q[-1]` on belong to no sequence and are left unwritten. `max_seqlen_k`,
    if it is not 0, is at least the longest of `seq_lens`, and lets the portable tier use the BLAS.
    """
    require_tensors("flash_attn_with_block_tables", query=query)
    out, lse = _results(query, out, return_lse, value_size)
    _flash_attn_with_block_tables(
        out,
        lse,
        query,
        key_cache,
        value_cache,
        block_tables,
        cu_seqlens_q,
        seq_lens,
        max_seqlen_q,
        causal,
        window_right,
        scale,
        window_left,
        softcap,
        alibi_slopes,
        sinks,
        gate,
        k_scale,
        v_scale,
        max_seqlen_k,
        value_size,
    )
    return out if lse is None else (out, lse)
