"""Steps that several references share."""

import torch
from torch import Tensor


def wide(x: Tensor) -> Tensor:
    """`x` in the dtype that sums are formed in."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rounded(result: Tensor, like: Tensor, out: Tensor | None = None) -> Tensor:
    """`result` in the dtype of `like`, written to `out` if there is one."""
    result = result.to(like.dtype)
    return result if out is None else out.copy_(result)


def ranked(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's (values, ids), largest first and ties to the lower id. NaN counts as -inf."""
    logits = logits.masked_fill(logits.isnan(), -torch.inf)
    # Adding zero turns -0.0 into 0.0, which a radix sort would tell apart.
    values, ids = (logits + 0.0).sort(dim=-1, descending=True, stable=True)
    return values, ids
