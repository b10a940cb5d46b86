"""A decoder layer: one block that mixes tokens, then one that treats each alone."""

from typing import NamedTuple

from torch import Tensor

from hotops._layers.attention import Attention
from hotops._layers.batch import Batch, PagedCache, RecurrentState
from hotops._layers.delta_net import DeltaNet
from hotops._layers.dense import MLP
from hotops._layers.moe import MixtureOfExperts


class DecoderLayer(NamedTuple):
    mixer: Attention | DeltaNet
    feed_forward: MLP | MixtureOfExperts

    def __call__(self, hidden: Tensor, batch: Batch, past: PagedCache | RecurrentState) -> Tensor:
        if isinstance(self.mixer, Attention) and isinstance(past, PagedCache):
            return self.feed_forward(self.mixer(hidden, batch, past))
        if isinstance(self.mixer, DeltaNet) and isinstance(past, RecurrentState):
            return self.feed_forward(self.mixer(hidden, batch, past))
        raise TypeError(f"{type(self.mixer).__name__} cannot continue a {type(past).__name__}")
