"""A rounded copy of the output head, for an MTP layer in either engine.

On a GPU, reading the head is most of a draft's cost, and a draft only has to be likely.
The copy finds the likely tokens, and the head itself then gives their logits.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hotops._loading.assembly import rounded_weight
from hotops._ops.linear import linear
from hotops._ops.sampling import rescore_logits
from hotops._packed import PackedWeight

DEVICES = ("cuda",)
DTYPES = (torch.bfloat16, torch.float16)
_ENCODING = "int4"


@dataclass(frozen=True)
class DraftHead:
    weight: Tensor
    bias: Tensor | None
    rounded: PackedWeight | None

    def __call__(self, states: Tensor) -> Tensor:
        if self.rounded is None:
            return linear(states, self.weight, self.bias)
        rough = linear(states, self.rounded, self.bias)
        return rescore_logits(rough, states, self.weight, self.bias)


def pays_to_round(head: Tensor) -> bool:
    is_plain = not isinstance(head, PackedWeight) and head.ndim == 2
    return is_plain and head.device.type in DEVICES and head.dtype in DTYPES


def rounded_head(head: Tensor, into: PackedWeight | None = None) -> PackedWeight | None:
    """None if it cannot be packed. Graphs that read `into`, an earlier copy, stay valid."""
    device = None if into is None else torch.device("cpu")  # A GPU may have no room for two.
    try:
        rounded = rounded_weight("lm_head.weight", head.detach(), _ENCODING, (), device)
    except ValueError:
        return None
    assert isinstance(rounded, PackedWeight)
    if into is None:
        return rounded
    with torch.inference_mode():
        into._bytes.copy_(rounded._bytes)
    return into


def fingerprint(head: Tensor) -> object:
    """It reads the whole head, since torch does not count writes through `.data`."""
    probe = torch.linspace(0.5, 1, head.shape[1], device=head.device).to(head.dtype)
    logits = linear(probe[None], head.detach()).cpu().view(torch.uint8)
    return head.device, head.dtype, head.shape, logits.numpy().tobytes()
