"""Gemma 4's embedding for each layer, and the end of a layer, where it comes in."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hotops._layers.batch import Batch
from hotops._layers.dense import MLP, AnyNorm, AnyProjection, Norm, Scale
from hotops._layers.foreign import Function, gated
from hotops._layers.moe import ExpertsBesideMLP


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

    def __call__(self, hidden: Tensor, layer_input: Tensor, factor: Tensor) -> Tensor:
        halves = torch.cat([self.gate.of_normed(hidden, Scale()), layer_input], dim=1)
        return self.output.added_to(hidden, gated(halves, self.activation), self.post_norm, factor)


class LayerEnd(NamedTuple):
    factor: Tensor  # of the whole residual stream
    branch: InputBranch | None = None

    def after(self, feed_forward: Function, hidden: Tensor, layer_input: Tensor | None) -> Tensor:
        """Runs the layer from its feed-forward block on. The last norm applies the factor too."""
        if self.branch is not None and layer_input is not None:
            return self.branch(feed_forward(hidden), layer_input, self.factor)
        if isinstance(feed_forward, MLP | ExpertsBesideMLP):
            return feed_forward(hidden, self.factor)
        return feed_forward(hidden).mul_(self.factor)
