"""Dense projections."""

from collections.abc import Sequence

from torch import Tensor

from hotops._native import native_op
from hotops._ops.activation import ACTIVATIONS, activation_code
from hotops._ops.missing import require_tensors

_linear = native_op("linear")
_fused_linear = native_op("fused_linear")


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`x @ weight.T + bias` for `x` of shape `[..., K]` and `weight` of `[N, K]`."""
    if out is None:
        require_tensors("linear", x=x, weight=weight)
        out = x.new_empty(x.shape[:-1] + weight.shape[:1])
    _linear(out, x, weight, bias)
    return out


def fused_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor] = (),
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    norm_out: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`linear(x, cat(weights), cat(biases))` for one to four weights, read where they lie.

    Before the product, `norm_weight` applies `rms_norm` to `x`, and `norm_out` receives that input.
    After it, either `activation` ("silu", "gelu" or "gelu_tanh") gates the second half of the
    columns by the first, or `residual` is added. `out` may be `residual`. With neither, and with
    plain weights, a float32 `out` receives the sums unrounded.
    """
    require_tensors("fused_linear", x=x, weights=weights, biases=biases)
    if out is None:
        columns = sum([sum(weight.shape[:1]) for weight in weights if weight is not None])
        out = x.new_empty([*x.shape[:-1], columns // 2 if activation else columns])
    _fused_linear(
        out,
        norm_out,
        x,
        list(weights),
        list(biases),
        norm_weight,
        eps,
        weight_offset,
        activation_code("fused_linear", activation, ACTIVATIONS),
        residual,
    )
    return out
