"""Attention masks. They are read on the CPU, as `live`: bool `[sequences, past + new]`."""

from typing import Any

import torch
from torch import Tensor

from hotops._layers import Attention, Decoder, UnsupportedError


def read_mask(attention_mask: Any, sequences: int, columns: int) -> Tensor:
    if attention_mask is None:
        return torch.ones(sequences, columns, dtype=torch.bool, device="cpu")
    if not isinstance(attention_mask, Tensor) or attention_mask.ndim != 2:
        raise UnsupportedError("attention_mask is more than padding, as for Gemma's images")
    if attention_mask.shape != (sequences, columns):
        raise UnsupportedError("attention_mask is not as long as the cache and the input")
    return attention_mask.cpu() != 0


def has_gaps(live: Tensor) -> bool:
    """Whether a sequence has padding between two of its tokens."""
    if live.all():
        return False
    runs = (live[:, 1:] > live[:, :-1]).sum(1) + live[:, 0]
    return bool(runs.max() > 1)


def is_left_padded(live: Tensor) -> bool:
    """Whether all padding, if there is any, comes before its sequence's first token."""
    return bool(live.all()) or (not has_gaps(live) and bool(live[:, -1].all()))


def check_windows(decoder: Decoder, final_length: int) -> None:
    """For a batch with gaps. transformers lets them count in a window; the kernels cannot."""
    for mixer, _ in decoder.layers:
        if isinstance(mixer, Attention) and (mixer.window or final_length) < final_length:
            raise UnsupportedError("padding within a sequence falls into a sliding window")
