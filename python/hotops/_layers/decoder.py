"""The loop over a decoder's layers."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from hotops._layers.attention import Attention
from hotops._layers.batch import Batch, PagedCache, Past
from hotops._layers.delta_net import DeltaNet
from hotops._layers.dense import MLP, AnyNorm
from hotops._layers.foreign import Foreign, ForeignBlock
from hotops._layers.moe import ExpertsBesideMLP, MixtureOfExperts
from hotops._layers.per_layer import LayerEmbedding, LayerEnd

Mixer = Attention | DeltaNet | ForeignBlock | Foreign
FeedForward = MLP | MixtureOfExperts | ExpertsBesideMLP | ForeignBlock

_KINDS = {
    Attention: "attention",
    DeltaNet: "delta_net",
    MLP: "mlp",
    MixtureOfExperts: "moe",
    ExpertsBesideMLP: "moe",
}


class DecoderLayer(NamedTuple):
    """One block that mixes tokens, then one that treats each alone."""

    mixer: Mixer
    feed_forward: FeedForward | None  # None where `mixer` is a whole layer of the engine's


class Decoder(NamedTuple):
    layers: list[DecoderLayer]
    norm: AnyNorm | None  # None before a pipeline's last stage
    layer_ends: Mapping[int, LayerEnd] = {}  # by the index in `layers`
    layer_embedding: LayerEmbedding | None = None

    def __call__(
        self,
        hidden: Tensor,
        batch: Batch,
        pasts: Iterable[Past],
        after_layer: Callable[[Tensor], object] | None = None,
    ) -> Tensor:
        """The residual stream before `norm`, which a caller may fuse into the output head."""
        features = iter(batch.image_features)
        inputs = self.layer_embedding and self.layer_embedding(hidden, batch)
        for index, ((mixer, _), past) in enumerate(zip(self.layers, pasts, strict=True)):
            hidden = mixer(hidden, batch, past)  # type: ignore[arg-type]  # each has its own kind
            hidden = self._end_layer(index, hidden, inputs)
            if after_layer is not None:
                after_layer(hidden)
            if (feature := next(features, None)) is not None:
                hidden.add_(feature)
        return hidden

    def at_ends(self, hidden: Tensor, batch: Batch, pasts: Iterable[Past], ends: Tensor) -> Tensor:
        """Only the rows of the sequences' last tokens, which spares most of the last layer."""
        return self.at_rows(hidden, batch, pasts, ends, are_ends=True)

    def at_rows(
        self,
        hidden: Tensor,
        batch: Batch,
        pasts: Iterable[Past],
        rows: Tensor,
        are_ends: bool = False,
    ) -> Tensor:
        """Only these rows pass the last feed-forward block."""
        if len(batch.image_features) >= len(self.layers) or self.layer_embedding:
            return self(hidden, batch, pasts)[rows]
        (*others, (mixer, _)), pasts = self.layers, iter(pasts)
        hidden = self._replace(layers=others)(hidden, batch, islice(pasts, len(others)))
        (past,) = pasts
        if are_ends and isinstance(mixer, Attention) and isinstance(past, PagedCache):
            hidden = mixer.at_ends(hidden, batch, past, rows)
        else:
            hidden = mixer(hidden, batch, past)[rows]  # type: ignore[arg-type]
        return self._end_layer(len(others), hidden)

    def _end_layer(self, index: int, hidden: Tensor, inputs: Tensor | None = None) -> Tensor:
        """From its feed-forward block on."""
        if (feed_forward := self.layers[index].feed_forward) is None:
            return hidden
        if (end := self.layer_ends.get(index)) is None:
            return feed_forward(hidden)
        return end.after(feed_forward, hidden, None if inputs is None else inputs[:, index])

    def blocks(self) -> list[Mixer | FeedForward]:
        blocks = [block for layer in self.layers for block in layer if block is not None]
        return blocks + [block.mlp for block in blocks if isinstance(block, ExpertsBesideMLP)]

    def native_blocks(self) -> Counter[str]:
        """How many blocks of each kind run on hotops."""
        return Counter(_KINDS[kind] for kind in map(type, self.blocks()) if kind in _KINDS)
