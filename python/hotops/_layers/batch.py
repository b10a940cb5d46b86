"""What an engine tells the blocks about a batch of packed tokens and about its past."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

QUERY_SCALES = "query scales"


class QueryGrowth(NamedTuple):
    """Queries are multiplied by `1 + rate * log(1 + position // period)`."""

    rate: float
    period: int

    @classmethod
    def of_config(cls, config: Any) -> "QueryGrowth":
        rope = config.rope_parameters
        return cls(rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"])

    def table(self, positions: Tensor) -> Tensor:
        """Float32, with an axis of length one after those of `positions`."""
        return 1 + self.rate * (positions[..., None] // self.period).float().log1p()


class Batch(NamedTuple):
    """The new tokens. Without `cu_seqlens`, each sequence has exactly one."""

    positions: Tensor  # each token's row in `tables`
    tables: Mapping[str, Tensor]  # one for each `Attention.rope`, and one of `QUERY_SCALES`
    cu_seqlens: Tensor | None = None
    max_seqlen: int = 1
    image_features: Sequence[Tensor] = ()  # `[T, hidden]`, added after each of the first layers
    longest_context: int = 0  # at least, new tokens included; 0 in a graph that must serve any
    uniform: bool = False  # every sequence verifies drafts, and has `max_seqlen` tokens
    layer_rows: Tensor | None = None  # `[T, layers * width]`, of an embedding for each layer


class Pages(NamedTuple):
    """Where a batch's keys lie. Layers with caches of one shape share it."""

    slot_mapping: Tensor
    block_tables: Tensor
    seq_lens: Tensor


class PagedCache(NamedTuple):
    """An attention layer's past. Reads and writes reach one memory, perhaps paged differently."""

    keys: Tensor  # read through `pages.block_tables`
    values: Tensor
    key_slots: Tensor  # written through `pages.slot_mapping`
    value_slots: Tensor
    pages: Pages
    k_scale: float = 1.0  # of an FP8 cache
    v_scale: float = 1.0


class RecurrentState(NamedTuple):
    """A delta-net layer's past."""

    convolution: Tensor
    recurrent: Tensor
    slots: Tensor  # negative, or `pad_slot`, for padding
    has_state: Tensor | None = None  # false where a slot still holds another sequence's past
    pad_slot: int = -1
    checkpoints: Tensor | None = None  # of states to be stored part-way through a sequence
    draft_slots: Tensor | None = None  # these two as `fused_delta_net` takes them
    accepted: Tensor | None = None


# None for a block that keeps its past itself.
Past = PagedCache | RecurrentState | None
