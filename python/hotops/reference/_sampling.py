"""Choosing the next token, by the Gumbel-max trick with counter-based noise."""

from functools import partial

import torch
from torch import Tensor

from hotops.reference._common import ranked, rounded, wide

_RESCORED_CLASSES = 128
# torch has no unsigned 64-bit arithmetic; int64 wraps to the same bits.
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64


def _shift_right(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << 64 - bits) - 1)


def _mix(x: Tensor) -> Tensor:
    """The finaliser of SplitMix64."""
    x = (x ^ _shift_right(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shift_right(x, 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ _shift_right(x, 31)


def _gumbel_noise(seeds: Tensor, offsets: Tensor, ids: Tensor) -> Tensor:
    key = _mix(seeds ^ _mix(offsets + _GOLDEN_GAMMA))
    bits = _shift_right(_mix(key[:, None] + (ids + 1) * _GOLDEN_GAMMA), 32)
    uniform = ((bits.double() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def sample(
    logits: Tensor,
    seeds: Tensor,
    offsets: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    peaks: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    for name, option, most in [
        ("temperature", temperature, torch.inf),
        ("top_k", top_k, torch.inf),
        ("top_p", top_p, 1),
        ("min_p", min_p, 1),
    ]:
        if not isinstance(option, Tensor) and not 0 <= option <= most:
            raise ValueError(f"sample: {name} is {option}, need 0 to {most}")
    temperature, top_k, top_p, min_p = (
        torch.as_tensor(option, dtype=torch.float64, device=logits.device).reshape(-1, 1)
        for option in (temperature, top_k, top_p, min_p)
    )
    if peaks is not None:
        peaks.copy_(logits.amax(-1))
    values, ids = ranked(logits.double())
    peak = values[:, :1]
    z = (values - peak) / temperature
    rank = torch.arange(logits.shape[1], device=logits.device)

    kept = (top_k <= 0) | (rank < top_k)
    mass = z.exp() * kept
    mass_before = (mass.cumsum(-1) - mass) / mass.sum(-1, keepdim=True)
    kept = kept & ((top_p >= 1) | (mass_before < top_p)) & (z.exp() >= min_p) | (rank == 0)

    scores = (z + _gumbel_noise(seeds, offsets, ids)).where(kept, -torch.inf)
    drawn = torch.empty_like(scores).scatter_(1, ids, scores).argmax(-1)
    greedy = (temperature <= 0) | peak.isinf()
    return rounded(ids[:, 0].where(greedy[:, 0], drawn), ids, out)


def rejection_sample(
    logits: Tensor,
    drafts: Tensor,
    seeds: Tensor,
    offsets: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    peaks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if peaks is not None:
        peaks.copy_(logits.amax(-1))
    draw = partial(sample, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    rows = enumerate(logits.unbind(1))
    ids = torch.stack([draw(row, seeds, offsets + place) for place, row in rows], 1)
    return ids, (ids[:, :-1] == drafts).cumprod(1).sum(1) + 1


def rescore_logits(logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    exact = wide(x) @ wide(weight).T + (0 if bias is None else bias)
    for first in range(min(logits.shape[1], _RESCORED_CLASSES)):
        _, places = ranked(logits[:, first::_RESCORED_CLASSES])
        winners = first + _RESCORED_CLASSES * places[:, :1]
        logits.scatter_(1, winners, rounded(exact.gather(1, winners), logits))
    return logits
