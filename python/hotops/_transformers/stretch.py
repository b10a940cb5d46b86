"""Where a decoder's tokens lie during a stretch of steps, for which its cache has room."""

import torch
from torch import Tensor

from hotops._layers import Batch, PagedCache, Pages
from hotops._layers import Past as LayerPast
from hotops._transformers.cache import Past
from hotops._transformers.graphs import Recording
from hotops._transformers.reading import Reading


class Stretch:
    """All that changes from token to token rises by one, so adding to `counters` moves it on."""

    def __init__(
        self,
        reading: Reading,
        past: Past,
        live: Tensor,
        positions: Tensor,
        count: int,
        columns: int,
        recording: Recording,
    ) -> None:
        """`live` is the mask of what the cache holds, and `count` the new tokens so far.

        `positions` has at least the next `columns` of `position_ids`.
        """
        self._rope, self._positions = reading.rope, positions
        sequences, span = len(live), positions.shape[-1]
        self._follows_length = reading.rope.depends_on_length
        if self._follows_length:
            tables = reading.rope.tables(positions[..., :1], sequences)
            tables = {name: x.repeat_interleave(span, dim=0) for name, x in tables.items()}
        else:
            tables = reading.rope.tables(positions, sequences)
        self._tables = {name: recording.fixed(("table", name), x) for name, x in tables.items()}

        places = [*past.place(torch.nn.functional.pad(live, (0, columns), value=True), columns)]
        rows = torch.arange(sequences, device=reading.device)
        counters = [torch.full_like(rows, count), rows * span]
        for pages in places:
            counters += [pages.slot_mapping[::columns], pages.seq_lens - columns + 1]
        self.counters = recording.fixed("counters", torch.stack(counters))
        self.counts, rope_rows, *rest = self.counters.unbind()
        self.batch = Batch(rope_rows, self._tables)
        blocks = [recording.fixed(("blocks", i), x.block_tables) for i, x in enumerate(places)]
        past.state_slots = recording.fixed("state slots", past.state_slots)
        self._pages = list(map(Pages, rest[0::2], blocks, rest[1::2]))
        self.pasts: list[LayerPast] = list(past.open(self._pages))
        self._numbers: dict[range, Tensor] = {}

    def prepare(self, index: int) -> None:
        """Call before step `index`. No part of a graph."""
        if self._follows_length:
            sequences, span = len(self.counts), self._positions.shape[-1]
            positions = self._positions[..., index : index + 1]
            for name, rows in self._rope.tables(positions, sequences).items():
                self._tables[name][index::span] = rows

    def numbers(self, span: range) -> Tensor:
        """On the device. A recording's first run makes them, so its graph need not."""
        if span not in self._numbers:
            self._numbers[span] = torch.arange(
                span.start, span.stop, span.step, device=self.counters.device
            )
        return self._numbers[span]

    def ahead(self, tokens: range) -> tuple[Batch, list[LayerPast]]:
        """For a pass over these of each sequence's next tokens. It may be part of a graph."""
        width = len(tokens)
        _, rope_rows, *rest = self.counters[..., None] + self.numbers(tokens)
        batch = Batch(rope_rows.flatten(), self._tables)
        if width > 1:
            starts = self.numbers(range(0, rope_rows.numel() + 1, width))
            batch = batch._replace(cu_seqlens=starts, max_seqlen=width, uniform=True)
        moved = {
            id(pages): Pages(slots.flatten(), pages.block_tables, lengths[:, -1])
            for pages, slots, lengths in zip(self._pages, rest[0::2], rest[1::2], strict=True)
        }
        return batch, [
            past._replace(pages=moved[id(past.pages)]) if isinstance(past, PagedCache) else past
            for past in self.pasts
        ]
