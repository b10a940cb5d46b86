"""Attention masks. They are read on the CPU, as `live`: bool `[sequences, past + new]`."""

from typing import Any

import torch
from torch import Tensor

from hotops._layers import Attention, UnsupportedError
from hotops._transformers.reading import Decoder


def read_mask(attention_mask: Any, sequences: int, columns: int) -> Tensor:
    if attention_mask is None:
        return torch.ones(sequences, columns, dtype=torch.bool, device="cpu")
    if not isinstance(attention_mask, Tensor) or attention_mask.ndim != 2:
        raise UnsupportedError("the attention mask is more than padding, as for Gemma's images")
    if attention_mask.shape != (sequences, columns):
        raise UnsupportedError("the attention mask is not as long as the cache and the input")
    return attention_mask.cpu() != 0


def has_gaps(live: Tensor) -> bool:
    """Whether a sequence has padding between two of its tokens."""
    runs = (live[:, 1:] > live[:, :-1]).sum(1) + live[:, 0]
    return bool(runs.max() > 1)


def check_gaps(decoder: Decoder, live: Tensor, new: int, final_length: int) -> None:
    """Raises where transformers lets the padding within a sequence count, which packing cannot."""
    if not has_gaps(live):
        return
    pads_new_tokens = not live[:, live.shape[1] - new :].all()
    for mixer, _ in decoder.layers:
        if not isinstance(mixer, Attention):
            if pads_new_tokens:
                raise UnsupportedError("padding within a sequence passes through a delta net")
        elif mixer.window is not None and mixer.window < final_length:
            raise UnsupportedError("padding within a sequence falls into a sliding window")
