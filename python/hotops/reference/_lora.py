"""Low-rank adapters."""

from collections.abc import Sequence

from torch import Tensor

from hotops.reference._common import rounded, wide
from hotops.reference._linear import _ACTIVATIONS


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
    sums, end = wide(y).clone(), 0
    chosen = x.new_zeros(len(x)) if indices is None else indices
    for number, (a, b) in enumerate(zip(lora_a, lora_b, strict=True)):
        start = starts[number] if starts else end
        end = start + b.shape[1]
        for adapter in range(len(a)):
            tokens = chosen == adapter
            update = wide(x[tokens]) @ wide(a[adapter]).T @ wide(b[adapter]).T
            sums[tokens, start:end] += update * (scales[number] if scales else 1)
    result = rounded(sums, y)
    return rounded(_ACTIVATIONS[activation](result) if activation else result, y, out)
