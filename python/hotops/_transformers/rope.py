"""Tables of cosines and sines from a model's own rotary module, so that every scaling holds."""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops._layers.batch import QUERY_SCALES, QueryGrowth


class Rope(NamedTuple):
    module: Any
    layer_types: list[str]  # of the native attention blocks; "" where all layers rotate alike
    multimodal: bool
    query_growth: QueryGrowth | None
    repeats: bool = True  # the module gives each angle twice

    @property
    def depends_on_length(self) -> bool:
        """Whether a position's angles change with the largest position beside it."""
        kind = self.module.rope_type
        kinds = kind.values() if isinstance(kind, dict) else [kind]
        return any("dynamic" in kind or kind == "longrope" for kind in kinds)

    def embeddings(self, like: Tensor, position_ids: Tensor, layer_type: str) -> Any:
        """The cosines and sines as transformers' attention modules take them."""
        if self.multimodal:
            # Time, height and width; a fourth axis in front of them counts text positions.
            has_text_axis = position_ids.ndim == 3 and len(position_ids) == 4
            position_ids = position_ids[1:] if has_text_axis else position_ids.expand(3, -1, -1)
        return self.module(like, position_ids, *([layer_type] if layer_type else []))

    def tables(self, position_ids: Tensor, sequences: int) -> dict[str, Tensor]:
        """For each layer type, float32 `[sequences * tokens, rotated]`: cosines, then sines."""
        like = position_ids.new_empty(0, dtype=torch.float32)
        tables = {}
        for layer_type in self.layer_types:
            cos, sin = self.embeddings(like, position_ids, layer_type)
            half = cos.shape[-1] // (2 if self.repeats else 1)
            tables[layer_type] = torch.cat([cos[..., :half], sin[..., :half]], dim=-1)
        if self.query_growth:
            tables[QUERY_SCALES] = self.query_growth.table(position_ids)
        return {
            name: table.expand(sequences, -1, -1).contiguous().flatten(0, 1)
            for name, table in tables.items()
        }


class LateTables(Mapping[str, Tensor]):
    """`Rope.tables`, made when a layer first asks. By then a GPU has a product to work on."""

    def __init__(self, rope: Rope, position_ids: Tensor, sequences: int) -> None:
        self._make = partial(rope.tables, position_ids, sequences)

    @cached_property
    def _tables(self) -> dict[str, Tensor]:
        return self._make()

    def __getitem__(self, name: str) -> Tensor:
        return self._tables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)
