"""Low-rank adapters."""

from collections.abc import Sequence

from torch import Tensor

from hotops._native import native_op
from hotops._ops.activation import ACTIVATIONS, activation_code
from hotops._ops.missing import require_tensors

MOST_SLICES = 8
MOST_RANK = 512

_lora = native_op("lora")


def lora(
    x: Tensor,
    y: Tensor,
    lora_a: Sequence[Tensor],
    lora_b: Sequence[Tensor],
    indices: Tensor | None = None,
    *,
    scales: Sequence[float] = (),
    starts: Sequence[int] = (),
    activation: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`y + scale * x @ a[i].T @ b[i].T` in the columns of each slice, where `i` is by token.

    Each slice has an `a` of `[adapters, rank, K]` and a `b` of `[adapters, columns, rank]`. Slices
    lie side by side in `y`, unless `starts` gives their first columns. A negative index means no
    adapter; without `indices`, every token takes the first. `activation` then gates the second half
    of the columns by the first. `out` may be `y`.
    """
    require_tensors("lora", x=x, y=y, lora_a=lora_a, lora_b=lora_b)
    if out is None:
        out = y.new_empty([*y.shape[:-1], sum(y.shape[-1:]) // (2 if activation else 1)])
    code = activation_code("lora", activation, ACTIVATIONS)
    _lora(out, x, y, list(lora_a), list(lora_b), indices, list(scales), list(starts), code)
    return out
