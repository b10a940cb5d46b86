"""The gated delta net."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from hotops.reference._common import rounded, wide
from hotops.reference._norm import rms_norm


def _sequences(
    state: Tensor,
    slots: Tensor,
    cu_seqlens: Tensor,
    has_state: Tensor | None,
    pad_slot: int,
    checkpoints: Tensor | None,
) -> Iterator[tuple[slice, Tensor]]:
    """(rows, a view of the state for the caller to advance), for each piece of a live sequence."""
    resumes = [True] * len(slots) if has_state is None else has_state.tolist()
    cuts = [(0, 0)] * len(slots) if checkpoints is None else checkpoints.tolist()
    facts = zip(pairwise(cu_seqlens.tolist()), slots.tolist(), resumes, cuts, strict=True)
    for (begin, end), slot, resume, (cut, copy) in facts:
        if slot < 0 or slot == pad_slot or end == begin:
            continue
        if not resume:
            state[slot].zero_()
        if cut:
            yield slice(begin, begin + cut), state[slot]
            state[copy] = state[slot]
        if begin + cut < end:
            yield slice(begin + cut, end), state[slot]


def _drafted(
    cu_seqlens: Tensor, draft_slots: Tensor, accepted: Tensor, pad_slot: int
) -> Iterator[tuple[int, int, int, list[int]]]:
    """(first row, end, the accepted token's column, slots), for each live sequence with drafts."""
    facts = zip(pairwise(cu_seqlens.tolist()), accepted.tolist(), draft_slots.tolist(), strict=True)
    for (begin, end), kept, own in facts:
        used = [*own[: end - begin], own[kept - 1]]
        if kept and end > begin and all(slot >= 0 and slot != pad_slot for slot in used):
            yield begin, end, kept - 1, own


def _blank(like: Tensor, cu_seqlens: Tensor) -> Tensor:
    """Zeros in the rows that belong to a sequence."""
    out = like.new_zeros(like.shape)
    out[int(cu_seqlens[-1]) :] = torch.nan
    return out


def _unit(x: Tensor) -> Tensor:
    return rounded(wide(x) * (wide(x).square().sum(-1, keepdim=True) + 1e-6).rsqrt(), x)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    slots: Tensor,
    cu_seqlens: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = "silu",
    has_state: Tensor | None = None,
    pad_slot: int = -1,
    checkpoints: Tensor | None = None,
) -> Tensor:
    out = _blank(x, cu_seqlens)
    width = weight.shape[1]
    for rows, history in _sequences(state, slots, cu_seqlens, has_state, pad_slot, checkpoints):
        inputs = torch.cat([history.T, wide(x[rows])])
        y = (inputs.unfold(0, width, 1) * weight).sum(-1)
        if bias is not None:
            y += bias
        out[rows] = silu(y) if activation else y
        history.copy_(inputs[len(y) :].T)
    return out


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    slots: Tensor,
    cu_seqlens: Tensor,
    *,
    scale: float | None = None,
    l2norm: bool = True,
    has_state: Tensor | None = None,
    pad_slot: int = -1,
    checkpoints: Tensor | None = None,
) -> Tensor:
    scale = q.shape[2] ** -0.5 if scale is None else scale
    if l2norm:
        q, k = _unit(q), _unit(k)
    q, k = (wide(x).repeat_interleave(v.shape[1] // x.shape[1], dim=1)[:, :, None] for x in (q, k))
    decay, beta = g.to(q.dtype).exp()[..., None, None], beta.to(q.dtype)[..., None]
    out = wide(_blank(v, cu_seqlens))
    for rows, stored in _sequences(state, slots, cu_seqlens, has_state, pad_slot, checkpoints):
        memory = stored.to(q.dtype)
        for t in range(rows.start, rows.stop):
            memory = memory * decay[t]
            correction = beta[t] * (v[t] - (memory * k[t]).sum(-1))
            memory.addcmul_(correction[..., None], k[t])
            out[t] = (memory * q[t]).sum(-1)
        stored.copy_(memory)
    return rounded(scale * out, v)


def fused_delta_net(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    conv_state: Tensor,
    state: Tensor,
    slots: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    conv_bias: Tensor | None = None,
    eps: float = 1e-6,
    has_state: Tensor | None = None,
    pad_slot: int = -1,
    checkpoints: Tensor | None = None,
    draft_slots: Tensor | None = None,
    accepted: Tensor | None = None,
) -> Tensor:
    if draft_slots is not None and accepted is not None:
        inputs, weights = (qkv, z, a, b), (conv_weight, a_log, dt_bias, norm_weight)
        mix = partial(fused_delta_net, conv_bias=conv_bias, eps=eps, pad_slot=pad_slot)
        past = conv_weight.shape[1] - 1
        slots = slots.masked_fill((accepted != 0) | (cu_seqlens is None), -1)
        if cu_seqlens is None:
            cu_seqlens = torch.arange(len(slots) + 1) * (len(qkv) // max(len(slots), 1))
        states = conv_state[..., :past], state, slots, cu_seqlens
        out = mix(*inputs, *weights, *states, has_state=has_state, checkpoints=checkpoints)
        for begin, end, last, own in _drafted(cu_seqlens, draft_slots, accepted, pad_slot):
            line = torch.cat([conv_state[own[0], :, last : last + past], qkv[begin:end].T], dim=1)
            window, memory = line[None, :, :past].clone(), state[own[last]][None].clone()
            for t, slot in zip(range(begin, end), own, strict=False):
                token = qkv[t, None], z[t, None], a[t, None], b[t, None]
                out[t] = mix(*token, *weights, window, memory, slots.new_zeros(1), pad_slot=-1)[0]
                state[slot] = memory[0]
            conv_state[own[0], :, : line.shape[1] - 1] = line[:, 1:]
        return out
    if cu_seqlens is None:
        cu_seqlens = torch.arange(len(qkv) + 1)
    _, v_heads, v_size, k_size = state.shape
    k_heads = (qkv.shape[1] - v_heads * v_size) // (2 * k_size)
    mixed = causal_conv1d(
        qkv,
        conv_weight,
        conv_state,
        slots,
        cu_seqlens,
        bias=conv_bias,
        has_state=has_state,
        pad_slot=pad_slot,
        checkpoints=checkpoints,
    )
    q, k, v = mixed.tensor_split([k_heads * k_size, 2 * k_heads * k_size], dim=1)
    o = gated_delta_rule(
        q.unflatten(1, (k_heads, k_size)),
        k.unflatten(1, (k_heads, k_size)),
        v.unflatten(1, (v_heads, v_size)),
        -wide(a_log).exp() * softplus(wide(a) + dt_bias),
        b.sigmoid(),
        state,
        slots,
        cu_seqlens,
        has_state=has_state,
        pad_slot=pad_slot,
        checkpoints=checkpoints,
    )
    # Rows of padding give zeros even where their gate is NaN.
    out = _blank(z, cu_seqlens)
    for rows, _ in _sequences(state, slots, cu_seqlens, None, pad_slot, None):
        rms_norm(o[rows], norm_weight, eps, gate=z[rows], out=out[rows])
    return out
