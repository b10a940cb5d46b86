"""Norms, projections and the gated MLP."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from hotops._layers.adapters import Adapters
from hotops._layers.foreign import Foreign, ForeignProjection
from hotops._ops.linear import fused_linear
from hotops._ops.norm import rms_norm

# Sums the parts of a result that the ranks of a parallel model hold.
Reduction = Callable[[Tensor], Tensor]


class Norm(NamedTuple):
    """An RMS norm whose factor is `weight + offset`."""

    weight: Tensor
    eps: float
    offset: float = 0.0

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return rms_norm(x, self.weight, self.eps, weight_offset=self.offset, out=out)


class Scale(NamedTuple):
    """What some families have in the place of a norm: a constant factor, or nothing at all."""

    factor: float = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        return x if self.factor == 1 else x * self.factor


AnyNorm = Norm | Scale | Foreign


def added(residual: Tensor, y: Tensor, norm: AnyNorm | None, factor: Tensor | None) -> Tensor:
    """`(residual + norm(y)) * factor`. It may overwrite `y`."""
    if isinstance(norm, Norm):
        weight, eps, offset = norm
        return rms_norm(y, weight, eps, weight_offset=offset, residual=residual, scale=factor)
    total = (y if norm is None else norm(y)).add_(residual)
    return total if factor is None else total.mul_(factor)


class Projection(NamedTuple):
    """Linear layers that share an input; their results lie side by side."""

    weights: Sequence[Tensor]
    biases: Sequence[Tensor] = ()
    reduce: Reduction | None = None
    adapters: Adapters = Adapters()

    def of_normed(
        self,
        x: Tensor,
        norm: AnyNorm,
        *,
        activation: str | None = None,
        norm_out: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        if self.adapters.are_active:
            normed = x.new_empty(x.shape) if norm_out is None else norm_out
            y = self._replace(adapters=Adapters()).of_normed(x, norm, norm_out=normed)
            return self.adapters.added_to(y, normed, activation, out)
        if not isinstance(norm, Norm):
            x = norm(x) if norm_out is None else norm_out.copy_(norm(x))
            return fused_linear(x, self.weights, self.biases, activation=activation, out=out)
        return fused_linear(
            x,
            self.weights,
            self.biases,
            norm_weight=norm.weight,
            eps=norm.eps,
            weight_offset=norm.offset,
            norm_out=norm_out,
            activation=activation,
            out=out,
        )

    def added_to(
        self,
        residual: Tensor,
        x: Tensor,
        post_norm: AnyNorm | None = None,
        factor: Tensor | None = None,
    ) -> Tensor:
        """`(residual + post_norm(projection(x))) * factor`."""
        if post_norm is None and self.reduce is None and factor is None:
            # In place, since a BLAS would otherwise copy the residual first.
            return self._of(x, residual)
        y = self._of(x)
        return added(residual, y if self.reduce is None else self.reduce(y), post_norm, factor)

    def _of(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = fused_linear(x, self.weights, self.biases, residual=residual, out=residual)
        return self.adapters.added_to(y, x) if self.adapters.are_active else y


AnyProjection = Projection | ForeignProjection


class MLP(NamedTuple):
    norm: AnyNorm
    gate_up: AnyProjection
    activation: str
    down: AnyProjection
    post_norm: AnyNorm | None = None

    def __call__(self, hidden: Tensor, factor: Tensor | None = None) -> Tensor:
        return self.added_to(hidden, hidden, factor)

    def added_to(self, residual: Tensor, x: Tensor, factor: Tensor | None = None) -> Tensor:
        inner = self.gate_up.of_normed(x, self.norm, activation=self.activation)
        return self.down.added_to(residual, inner, self.post_norm, factor)
