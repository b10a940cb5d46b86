"""The memory in which a cache's keys, values and states lie."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from hotops._layers import Attention, DeltaNet

# One layer's keys and values, or its convolution's inputs and its recurrent state.
Memories = tuple[Tensor, Tensor]


class Buffer(NamedTuple):
    """The shape of a buffer: `capacity` columns for each sequence, and one page to spare."""

    sequences: int
    capacity: int
    heads: int
    head_size: int
    latent_rank: int = 0  # if a key and its value are the halves of a latent row

    @classmethod
    def of(cls, attention: Attention, sequences: int = 0, capacity: int = 0) -> "Buffer":
        rank = attention.latent.rank if attention.latent else 0
        return cls(sequences, capacity, attention.kv_heads, attention.head_size, rank)

    @property
    def page_size(self) -> int:
        return 128 if self.capacity >= 512 else 16

    @property
    def slots(self) -> int:
        return self.sequences * self.capacity + self.page_size

    @property
    def _slot(self) -> int:
        """The elements from one token to the next."""
        return self.heads * self.head_size * (2 if self.latent_rank else 1)

    def allocate(self, like: Tensor) -> Memories:
        keys = like.new_empty(self.slots, self._slot)
        return keys, keys[:, self.head_size :] if self.latent_rank else torch.empty_like(keys)

    def columns(self, memories: Memories, start: int, stop: int) -> Memories:
        """Keys and values as transformers holds them, `[sequences, heads, columns, width]`.

        Of a latent row, it calls the latent a key, and the rest a value.
        """
        rank, slot = self.latent_rank, self._slot
        widths = (rank, slot - rank) if rank else (self.head_size, self.head_size)
        shape, strides = (
            (self.sequences, self.heads, stop - start),
            (self.capacity * slot, self.head_size, slot, 1),
        )
        return (
            memories[0].as_strided((*shape, widths[0]), strides, start * slot),
            memories[1].as_strided((*shape, widths[1]), strides, start * slot + rank),
        )

    def pages(self, memories: Memories, page_size: int) -> Memories:
        """Page i begins at slot i. Pages overlap, so a sequence can begin after any padding."""
        shape = (self.slots - page_size + 1, page_size, self.heads, self.head_size)
        strides = (self._slot, self._slot, self.head_size, 1)
        return (
            memories[0].as_strided(shape, strides, 0),
            memories[1].as_strided(shape, strides, self.head_size if self.latent_rank else 0),
        )


def zero_states(net: DeltaNet, sequences: int, like: Tensor) -> Memories:
    shape = (sequences, net.value_heads, net.value_size, net.key_size)
    convolution = like.new_zeros(sequences, *net.conv_weight.shape)
    return convolution, like.new_zeros(shape, dtype=torch.float32)


def sequence_bytes(mixers: Sequence[Any], like: Tensor) -> tuple[int, int]:
    """What one sequence takes in all layers: for its states, and for each of its columns."""
    states = column = 0
    for mixer in mixers:
        if isinstance(mixer, Attention):
            column += 2 * mixer.kv_heads * mixer.head_size * like.itemsize * (mixer.source is None)
        else:
            states += mixer.conv_weight.numel() * like.itemsize
            states += mixer.value_heads * mixer.value_size * mixer.key_size * torch.float32.itemsize
    return states, column


class Home:
    """Memory for a whole cache. One cache after another lies in it, so graphs of it stay valid."""

    def __init__(self, mixers: Sequence[Any], like: Tensor, sequences: int, capacity: int) -> None:
        self.capacity = capacity
        self.memories: list[Memories] = []
        for mixer in mixers:
            if not isinstance(mixer, Attention):
                self.memories.append(zero_states(mixer, sequences, like))
            elif mixer.source is None:
                self.memories.append(Buffer.of(mixer, sequences, capacity).allocate(like))
            else:
                self.memories.append(self.memories[mixer.source])
        state_bytes, column_bytes = sequence_bytes(mixers, like)
        self.nbytes = (
            sequences * state_bytes + Buffer(sequences, capacity, 0, 0).slots * column_bytes
        )
        # The layers of caches that may still show this memory. It serves no other while one lives.
        self.tenants: WeakSet[Any] = WeakSet()
