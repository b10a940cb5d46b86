"""The gated delta net. States live in slots and are updated in place.

A sequence whose slot is negative or `pad_slot` is padding: it changes no state and gives zeros.
Rows from `cu_seqlens[-1]` on belong to no sequence and are left unwritten.
A row of `checkpoints`, `[S, 2]`, says after how many of a sequence's tokens its state is copied (a
multiple of 64, or 0 for never), and to which slot.
"""

from torch import Tensor

from hotops._native import native_op
from hotops._ops.activation import activation_code
from hotops._ops.missing import require_tensors

CHECKPOINT_ALIGNMENT = 64
MOST_TAPS_WITH_DRAFTS = 4

_causal_conv1d = native_op("causal_conv1d")
_gated_delta_rule = native_op("gated_delta_rule")
_fused_delta_net = native_op("fused_delta_net")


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
    """Depthwise convolution of ragged `x`, `[T, C]`, going on from `state`, `[slots, C, W - 1]`."""
    code = activation_code("causal_conv1d", activation, (None, "silu"))
    require_tensors("causal_conv1d", x=x, cu_seqlens=cu_seqlens)
    out = x.new_empty(x.shape)
    _causal_conv1d(
        out, x, weight, state, slots, cu_seqlens, bias, code, has_state, pad_slot, checkpoints
    )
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
    """For each token: `S *= exp(g)`; `S += beta * (v - S k) k^T`; `o = scale * S q`."""
    require_tensors("gated_delta_rule", v=v, cu_seqlens=cu_seqlens)
    out = v.new_empty(v.shape)
    _gated_delta_rule(
        out,
        q,
        k,
        v,
        g,
        beta,
        state,
        slots,
        cu_seqlens,
        scale,
        l2norm,
        has_state,
        pad_slot,
        checkpoints,
    )
    return out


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
    """All that lies between a delta-net layer's projections. The result is shaped like `z`.

    `qkv`, `[T, 2 * k_heads * Dk + v_heads * Dv]`, goes through `causal_conv1d`, is split and goes
    through `gated_delta_rule` with `g = -exp(a_log) * softplus(a + dt_bias)` and
    `beta = sigmoid(b)`, then through `rms_norm` gated by `z`, `[T, v_heads, Dv]`.
    Without `cu_seqlens` each token is a sequence; one GPU kernel then does it all, given a
    convolution of at most 4 taps in `qkv`'s dtype.

    A sequence whose `accepted` is positive has drafts. It resumes from the state in slot
    `draft_slots[s, accepted[s] - 1]`, and stores the one after token i in `draft_slots[s, i]`.
    """
    require_tensors("fused_delta_net", z=z)
    out = z.new_empty(z.shape)
    _fused_delta_net(
        out,
        qkv,
        z,
        a,
        b,
        conv_weight,
        a_log,
        dt_bias,
        norm_weight,
        conv_state,
        state,
        slots,
        cu_seqlens,
        conv_bias,
        eps,
        has_state,
        pad_slot,
        checkpoints,
        draft_slots,
        accepted,
    )
    return out
