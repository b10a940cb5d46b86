"""Runs a short prompt as one graph, since Python would take longer than its kernels."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from hotops._layers import Batch, Pages
from hotops._transformers.cache import Past
from hotops._transformers.calling import with_value
from hotops._transformers.graphs import Recorder
from hotops._transformers.reading import Reading
from hotops._transformers.workspaces import Workspace

_Result = TypeVar("_Result")

# A prompt is padded to the next of these, so that few graphs serve all lengths.
GRAPHED_ROWS = (*range(16, 128, 16), *range(128, 256, 32), *range(256, 513, 64))


class Prompt(NamedTuple):
    """What the fast loop tells the decoder, whose `forward` it reaches through transformers."""

    reading: Reading  # which `generate` has just checked
    cache: Any
    workspace: Workspace
    recorder: Recorder | None
    padding_is_unseen: bool  # `generate` never shows what a decoder gives before a prompt begins
    states: list[Tensor] | None = None  # collects the decoder's results, for a drafter
    ahead: int = 0  # columns to reserve for the steps that follow

    @property
    def shows_only_ends(self) -> bool:
        """Whether each sequence's last token is the only one whose result is read."""
        return self.padding_is_unseen and self.states is None

    def feed(self, prefill: Callable[[], _Result]) -> _Result:
        return with_value(current_prompt, self, prefill)

    def run_layers(self, hidden: Tensor, batch: Batch, past: Past, places: list[Pages]) -> Tensor:
        """The decoder's result before its norm, which the next prompt overwrites."""
        tokens, rows = len(hidden), next(rows for rows in GRAPHED_ROWS if rows >= len(hidden))
        recording = self.workspace.prompts[rows]
        recording.expect(past.layout)

        def padded(name: object, x: Tensor, value: int = 0) -> Tensor:
            if rows == tokens:
                return recording.fixed(name, x)
            edges = (0, 0) * (x.ndim - 1) + (0, rows - tokens)
            return recording.fixed(name, torch.nn.functional.pad(x, edges, value=value))

        assert batch.cu_seqlens is not None
        hidden = padded("hidden", hidden)
        tables = {
            name: padded(("table", name), table.index_select(0, batch.positions))
            for name, table in batch.tables.items()
        }
        positions = recording.fixed("positions", torch.arange(rows, device=hidden.device))
        layer_rows = None if batch.layer_rows is None else padded("layer rows", batch.layer_rows)
        cu_seqlens = recording.fixed("cu_seqlens", batch.cu_seqlens)
        batch = Batch(positions, tables, cu_seqlens, rows, layer_rows=layer_rows)
        past.state_slots = recording.fixed("state slots", past.state_slots)
        places = [
            Pages(
                padded(("slots", index), pages.slot_mapping, -1),
                recording.fixed(("blocks", index), pages.block_tables),
                recording.fixed(("lengths", index), pages.seq_lens),
            )
            for index, pages in enumerate(places)
        ]

        def layers() -> None:
            hidden.copy_(self.reading.decoder(hidden, batch, past.open(places)))

        recording.run(layers, self.recorder)
        return hidden[:tokens]


current_prompt: ContextVar[Prompt | None] = ContextVar("hotops_prompt", default=None)
