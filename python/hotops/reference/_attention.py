"""Attention over a paged cache."""

from itertools import pairwise

import torch
from torch import Tensor

from hotops.reference._common import rounded, wide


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
    return flash_attn_with_block_tables(
        query,
        key_cache,
        value_cache,
        block_tables,
        torch.arange(len(query) + 1),
        seq_lens,
        1,
        scale=scale,
        window_left=window_left,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        gate=gate,
        return_lse=return_lse,
        out=out,
        k_scale=k_scale,
        v_scale=v_scale,
        value_size=value_size,
    )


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
    if causal:
        if window_right > 0:
            raise ValueError("flash_attn_with_block_tables: window_right > 0 needs causal=False")
        window_right = 0
    tokens, heads, head_size = query.shape
    _, block_size, kv_heads, _ = key_cache.shape
    scale = head_size**-0.5 if scale is None else scale
    value_cache = value_cache[..., : value_size or head_size]
    out = query.new_full((tokens, heads, value_cache.shape[3]), torch.nan) if out is None else out
    lse = wide(query.new_full((heads, tokens), torch.nan))

    spans = pairwise(cu_seqlens_q.tolist())
    for (begin, end), length, table in zip(spans, seq_lens.tolist(), block_tables, strict=True):
        # Keys that lie before every query's window are not live: their pages may be gone.
        anchor = length - (end - begin)
        first_key = max(anchor - window_left, 0) if window_left >= 0 else 0
        key_at = torch.arange(first_key, length, device=query.device)
        query_at = torch.arange(anchor, length, device=query.device)
        distance = query_at[:, None] - key_at
        slots = table[key_at // block_size], key_at % block_size
        queries = wide(query[begin:end]).unflatten(1, (kv_heads, heads // kv_heads))
        keys = key_cache[slots].to(queries.dtype) * k_scale
        values = value_cache[slots].to(queries.dtype) * v_scale

        scores = scale * torch.einsum("qhgd,khd->hgqk", queries, keys).flatten(0, 1)
        if softcap > 0:
            scores = softcap * (scores / softcap).tanh()
        if alibi_slopes is not None:
            scores -= alibi_slopes.to(scores.dtype)[:, None, None] * distance.abs()
        if window_left >= 0:
            scores.masked_fill_(distance > window_left, -torch.inf)
        if window_right >= 0:
            scores.masked_fill_(-distance > window_right, -torch.inf)

        total = scores.logsumexp(-1)
        if sinks is not None:
            total = total.logaddexp(sinks.to(total.dtype)[:, None])
        blind = (scores == -torch.inf).all(-1)
        lse[:, begin:end] = total.masked_fill(blind, -torch.inf)
        weights = rounded((scores - total.masked_fill(blind, 0)[..., None]).exp(), query)
        weights = wide(weights).unflatten(0, (kv_heads, heads // kv_heads))
        result = torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2).to(out.dtype)
        out[begin:end] = result if gate is None else result * gate[begin:end].sigmoid()
    return (out, lse) if return_lse else out
