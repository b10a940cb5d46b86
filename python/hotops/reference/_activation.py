"""Gated activations."""

from torch import Tensor
from torch.nn.functional import gelu, silu

from hotops.reference._common import rounded


def silu_and_mul(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    gate, up = x.tensor_split(2, dim=-1)
    return rounded(silu(gate) * up, x, out)


def gelu_and_mul(x: Tensor, *, approximate: str = "none", out: Tensor | None = None) -> Tensor:
    gate, up = x.tensor_split(2, dim=-1)
    return rounded(gelu(gate, approximate=approximate) * up, x, out)
