"""Choosing the next token."""

import torch
from torch import Tensor

from hotops._native import native_op
from hotops._ops.missing import require_tensors

_sample = native_op("sample")
_rejection_sample = native_op("rejection_sample")
_rescore_logits = native_op("rescore_logits")


def _numbers_and_rows(*options: float | Tensor) -> list[float | Tensor | None]:
    return [
        x
        for option in options
        for x in ((0, option) if isinstance(option, Tensor) else (option, None))
    ]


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
    """Draws one int64 token per row of `logits`, after top-k, then top-p, then min-p.

    A row's token depends on that row, its seed and its offset alone. Temperature 0 is argmax.
    The float32 `peaks` receives each row's largest logit, or NaN if the row has one.
    """
    require_tensors("sample", logits=logits)
    if out is None:
        out = logits.new_empty(logits.shape[:1], dtype=torch.int64)
    options = _numbers_and_rows(temperature, top_k, top_p, min_p)
    _sample(out, logits, seeds, offsets, *options, peaks)
    return out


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
    """Verifies `drafts`, `[S, N - 1]`, against `logits`, `[S, N, vocabulary]`.

    Returns `ids`, `[S, N]`, as `sample` draws them at `offsets + i`, and `counts`, `[S]`. The first
    `counts` ids continue a sequence: the accepted drafts, and one more token.
    """
    require_tensors("rejection_sample", logits=logits)
    ids = logits.new_empty(logits.shape[:2], dtype=torch.int64)
    counts = logits.new_empty(logits.shape[:1], dtype=torch.int64)
    options = _numbers_and_rows(temperature, top_k, top_p, min_p)
    _rejection_sample(ids, counts, logits, drafts, seeds, offsets, *options, peaks)
    return ids, counts


def rescore_logits(logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Corrects, in place, `logits` that came from a rounded copy of `weight`. Returns them.

    Among the tokens whose ids are equal modulo 128, the one with a row's largest logit gets the
    value of `linear(x, weight, bias)`.
    """
    _rescore_logits(logits, x, weight, bias)
    return logits
