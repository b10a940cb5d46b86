"""Parts of a decoder that stay the engine's own code, called in the place of hotops' ops."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hotops._ops.activation import gelu_and_mul, silu_and_mul


class Function(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor: ...


class Foreign(NamedTuple):
    """A norm or a whole layer of the engine's."""

    function: Function

    def __call__(self, x: Tensor, *_batch_and_past: object) -> Tensor:
        # The blocks overwrite their input, and a hook may have kept this result.
        return self.function(x).clone(memory_format=torch.contiguous_format)


class ForeignBlock(NamedTuple):
    """A mixer or feed-forward module of the engine's, between its norms."""

    norm: Function
    function: Function
    post_norm: Function | None = None

    def __call__(self, hidden: Tensor, *_batch_and_past: object) -> Tensor:
        return self.added_to(hidden, hidden)

    def added_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return _added(residual, self.function(self.norm(x)), self.post_norm)


class ForeignProjection(NamedTuple):
    """Linear layers of the engine's, with the methods of `Projection`."""

    parts: Sequence[Function]

    def of_normed(self, x: Tensor, norm: Function, *, activation: str | None = None) -> Tensor:
        y = self._of(norm(x))
        return y if activation is None else gated(y, activation)

    def added_to(
        self,
        residual: Tensor,
        x: Tensor,
        post_norm: Function | None = None,
        factor: Tensor | None = None,
    ) -> Tensor:
        total = _added(residual, self._of(x), post_norm)
        return total if factor is None else total.mul_(factor)

    def _of(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.parts], dim=-1)


def gated(x: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return silu_and_mul(x)
    return gelu_and_mul(x, approximate="tanh" if activation == "gelu_tanh" else "none")


def _added(residual: Tensor, y: Tensor, post_norm: Function | None) -> Tensor:
    return residual + (y if post_norm is None else post_norm(y))
