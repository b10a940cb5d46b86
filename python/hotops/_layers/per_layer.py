"""Gemma 4's embedding for each layer, and the end of a layer, where it comes in."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hotops._layers.batch import Batch
from hotops._layers.dense import AnyNorm, AnyProjection, Norm, Scale
from hotops._layers.foreign import gated


class LayerEmbedding(NamedTuple):
    """Mixes each token's own rows with a projection of the decoder's input."""

    projection: AnyProjection
    projection_scale: float
    norm: Norm
    layers: int
    scale: float
    kept_rows: Callable[[int], Tensor] | None = None  # by an engine whose `Batch` has none

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        """`[T, layers, width]`."""
        rows = batch.layer_rows if self.kept_rows is None else self.kept_rows(len(hidden))
        assert rows is not None
        projected = self.projection.of_normed(hidden, Scale()).mul_(self.projection_scale)
        inputs = self.norm(projected.view(len(hidden), self.layers, -1))
        return inputs.add_(rows.reshape(inputs.shape)).mul_(self.scale)


class InputBranch(NamedTuple):
    """A third residual branch, which gates the layer's own embedding by the hidden state."""

    gate: AnyProjection
    activation: str
    output: AnyProjection
    post_norm: AnyNorm

    def __call__(self, hidden: Tensor, layer_input: Tensor) -> Tensor:
        halves = torch.cat([self.gate.of_normed(hidden, Scale()), layer_input], dim=1)
        return self.output.added_to(hidden, gated(halves, self.activation), self.post_norm)


class LayerEnd(NamedTuple):
    factor: Tensor  # of the whole residual stream
    branch: InputBranch | None = None
