"""Runs on transformers' own `DynamicCache`, which therefore stays what its users know.

A layer's `keys` and `values` become views into buffers that have spare columns. New tokens are
written behind the views, so no tensor that was handed out ever changes.
"""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

from hotops._layers import Attention, DeltaNet, PagedCache, Pages, RecurrentState, UnsupportedError
from hotops._transformers.masks import has_gaps
from hotops._transformers.reading import Decoder

# Spare columns may take this share of the weights' and the cache's memory, up to a limit.
_SPARE_SHARE = 0.02
_SPARE_BYTES = 1 << 30
_MIN_SPARE_COLUMNS = 16


class _Buffer(NamedTuple):
    """The shape of a buffer: `capacity` columns for each sequence, and one page to spare."""

    sequences: int
    capacity: int
    heads: int
    head_size: int

    @property
    def page_size(self) -> int:
        return 128 if self.capacity >= 512 else 16

    @property
    def slots(self) -> int:
        return self.sequences * self.capacity + self.page_size

    def columns(self, memory: Tensor, start: int, stop: int) -> Tensor:
        """`[sequences, heads, columns, head_size]`, as transformers holds it."""
        slot = self.heads * self.head_size
        shape = (self.sequences, self.heads, stop - start, self.head_size)
        return memory.as_strided(
            shape, (self.capacity * slot, self.head_size, slot, 1), start * slot
        )

    def pages(self, memory: Tensor, page_size: int) -> Tensor:
        """Page i begins at slot i. Pages overlap, so a sequence can begin after any padding."""
        slot = self.heads * self.head_size
        shape = (self.slots - page_size + 1, page_size, self.heads, self.head_size)
        return memory.as_strided(shape, (slot, slot, self.head_size, 1), 0)


class _View(NamedTuple):
    """The views last given to a layer. Only while it has them may we write behind them."""

    keys: weakref.ref[Tensor]
    values: weakref.ref[Tensor]
    buffer: _Buffer
    start: int


_views: weakref.WeakKeyDictionary[Any, _View] = weakref.WeakKeyDictionary()


class _Group:
    """Attention layers whose caches hold the same columns, and so share their block tables."""

    def __init__(self, attention: Attention, layers: list[Any], like: Tensor) -> None:
        self.layers = layers
        self.like = like
        self.buffer = _Buffer(0, 0, attention.kv_heads, attention.head_size)
        self.length: int = layers[0].get_seq_length()
        self.stop = layers[0].keys.shape[2] if self.length else 0
        self.start = 0
        view = _views.get(layers[0])
        if self.length and view is not None and all(_has_view(layer, view) for layer in layers):
            self.buffer, self.start, self.stop = view.buffer, view.start, view.start + self.stop

    @property
    def column_bytes(self) -> int:
        return 2 * len(self.layers) * self.buffer.heads * self.buffer.head_size * self.like.itemsize

    def move(self, sequences: int, free_columns: int) -> None:
        """Moves to new buffers, a layer at a time so that the cache is never held twice."""
        held = self.stop - self.start
        buffer = self.buffer._replace(sequences=sequences, capacity=held + free_columns)
        for layer in self.layers:
            keys, values = (
                self.like.new_empty(buffer.slots, buffer.heads, buffer.head_size) for _ in "kv"
            )
            if held:
                buffer.columns(keys, 0, held).copy_(layer.keys)
                buffer.columns(values, 0, held).copy_(layer.values)
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            _give_view(layer, keys, values, buffer, 0, held)
        self.buffer, self.start, self.stop = buffer, 0, held

    def open(self, live: Tensor, new: int) -> list[PagedCache]:
        """Each layer's cache, for a batch that ends with the last `new` columns of `live`."""
        buffer, held = self.buffer, self.stop - self.start
        live = live[:, self.length - held :]
        slots = torch.arange(live.shape[1], device="cpu") + self.start
        slots = slots + torch.arange(len(live), device="cpu")[:, None] * buffer.capacity
        if has_gaps(live):
            page_size = 1
            block_tables = slots.gather(1, (~live).byte().argsort(dim=1, stable=True))
        else:
            page_size = buffer.page_size
            first = live.byte().argmax(1, keepdim=True)
            block_tables = (slots[:, ::page_size] + first).minimum(slots[:, -1:])
        indices = (slots[:, held:][live[:, held:]], block_tables, live.sum(1))
        pages = Pages(*(index.to(self.like.device, non_blocking=True) for index in indices))

        has_padding = not live[:, held:].all()
        caches = []
        for layer in self.layers:
            pair = (layer.keys, layer.values)
            if has_padding:  # transformers' attention multiplies masked values by 0
                for memory in pair:
                    buffer.columns(memory, self.stop, self.stop + new).zero_()
            keys, values = (buffer.pages(memory, page_size) for memory in pair)
            key_slots, value_slots = (buffer.pages(memory, 1) for memory in pair)
            caches.append(PagedCache(keys, values, key_slots, value_slots, pages))
        return caches

    def commit(self, columns: int) -> None:
        self.length += columns
        self.stop += columns
        for layer in self.layers:
            if layer.is_sliding:
                layer.cumulative_length = self.length
                if not layer.record_past:
                    self.start = max(self.start, self.stop - layer.sliding_window + 1)
            _give_view(layer, layer.keys, layer.values, self.buffer, self.start, self.stop)


def _has_view(layer: Any, like: _View) -> bool:
    view = _views.get(layer)
    return (
        view is not None
        and (view.buffer, view.start) == (like.buffer, like.start)
        and isinstance(layer.keys, Tensor)
        and _is_writable(layer.keys)
        and view.keys() is layer.keys
        and view.values() is layer.values
    )


def _give_view(
    layer: Any, keys: Tensor, values: Tensor, buffer: _Buffer, start: int, stop: int
) -> None:
    layer.keys = buffer.columns(keys, start, stop)
    layer.values = buffer.columns(values, start, stop)
    _views[layer] = _View(weakref.ref(layer.keys), weakref.ref(layer.values), buffer, start)


def _is_writable(tensor: Tensor) -> bool:
    return torch.is_inference_mode_enabled() or not tensor.is_inference()


class Past:
    """A decoder's keys, values and states for one call: `reserve`, `open`, run, `commit`.

    Without a cache, all layers take turns in one buffer.
    """

    def __init__(self, decoder: Decoder, cache: Any, sequences: int) -> None:
        self._decoder = decoder
        self._sequences = sequences
        self._like = torch.empty(0, dtype=decoder.dtype, device=decoder.device)
        self._layers = _cache_layers(decoder, cache)
        self.state_slots = torch.arange(sequences, device=decoder.device)

        members: dict[tuple[Any, ...], tuple[Attention, dict[Any, None]]] = {}
        for (mixer, _), layer in zip(decoder.layers, self._layers, strict=True):
            _check_layer(layer, mixer, sequences, self._like)
            if isinstance(mixer, Attention):
                held = layer.keys.shape[2] if layer.get_seq_length() else 0
                window = layer.sliding_window if layer.is_sliding else None
                key = (layer.get_seq_length(), held, window, mixer.kv_heads, mixer.head_size)
                members.setdefault(key, (mixer, {}))[1][layer] = None
        self._groups = [_Group(mixer, [*group], self._like) for mixer, group in members.values()]
        if len({group.length for group in self._groups}) > 1:
            raise UnsupportedError("the cache's layers differ in length")

    @property
    def length(self) -> int:
        return self._groups[0].length

    @property
    def has_states(self) -> bool:
        return any(isinstance(layer, LinearAttentionLayer) for layer in self._layers)

    def affordable_columns(self) -> int:
        """How many columns may be allocated ahead of need."""
        in_use = sum(weight.nbytes for weight in self._decoder.module.parameters())
        for group in self._groups:
            in_use += group.column_bytes * self._sequences * (group.stop - group.start)
        column_bytes = self._sequences * sum(group.column_bytes for group in self._groups)
        columns = int(min(in_use * _SPARE_SHARE, _SPARE_BYTES)) // column_bytes
        return max(columns, _MIN_SPARE_COLUMNS)

    def reserve(self, columns: int, spare: bool = False) -> None:
        """Makes room for `columns`; a buffer that has to grow gets a few more if `spare`."""
        for group in self._groups:
            if group.buffer.capacity - group.stop < columns:
                more = max((self.length + columns) // 32, _MIN_SPARE_COLUMNS) if spare else 0
                group.move(self._sequences, columns + more)

    def shrink(self) -> None:
        """Gives back the room that was reserved and not used."""
        for group in self._groups:
            if group.buffer.capacity - (group.stop - group.start) > _MIN_SPARE_COLUMNS:
                group.move(self._sequences, _MIN_SPARE_COLUMNS)

    def open(self, live: Tensor, new: int) -> Iterator[PagedCache | RecurrentState]:
        """Each layer's past, for a batch that ends with the last `new` columns of `live`.

        A state is made when its turn comes, while a GPU is busy with the layers before.
        """
        caches: dict[Any, PagedCache] = {}
        for group in self._groups:
            caches.update(zip(group.layers, group.open(live, new), strict=True))
        return (
            self._open_state(layer, mixer) if isinstance(mixer, DeltaNet) else caches[layer]
            for (mixer, _), layer in zip(self._decoder.layers, self._layers, strict=True)
        )

    def commit(self, columns: int) -> None:
        """Lets the cache show `columns` more of what was written."""
        for group in self._groups:
            group.commit(columns)
        for layer in self._layers:
            if hasattr(layer, "cumulative_length_linear"):  # not in every version
                layer.cumulative_length_linear = layer.cumulative_length_linear + columns

    def _open_state(self, layer: Any, net: DeltaNet) -> RecurrentState:
        # transformers' recurrent state is the transpose of ours; it keeps one more input, unused.
        if not layer.has_previous_state[0]:
            shape = (self._sequences, net.value_heads, net.value_size, net.key_size)
            layer.lazy_initialization(
                conv_states=self._like.new_empty(self._sequences, *net.conv_weight.shape),
                recurrent_states=self._like.new_empty(shape, dtype=torch.float32).mT,
            )
            layer.has_previous_state[0] = True
        convolution, recurrent = layer.conv_states[0], layer.recurrent_states[0].mT.float()
        if not _is_writable(convolution):
            convolution, recurrent = convolution.clone(), recurrent.clone()
        recurrent = recurrent.contiguous()
        layer.conv_states[0], layer.recurrent_states[0] = convolution, recurrent.mT
        return RecurrentState(convolution[..., 1:], recurrent, self.state_slots)


def _cache_layers(decoder: Decoder, cache: Any) -> list[Any]:
    count = len(decoder.layers)
    if cache is None:
        shared = DynamicLayer()
        return [
            shared if isinstance(mixer, Attention) else LinearAttentionLayer()
            for mixer, _ in decoder.layers
        ]
    if type(cache) is not DynamicCache:
        raise UnsupportedError(f"the cache is a {type(cache).__name__}, not a DynamicCache")
    if cache.offloading:
        raise UnsupportedError("the cache is offloaded")
    if cache.layer_class_to_replicate is DynamicLayer:
        cache.layers += [cache.layer_class_to_replicate() for _ in range(count - len(cache.layers))]
    if len(cache.layers) < count:
        raise UnsupportedError("the cache has fewer layers than the model")
    return list(cache.layers[:count])


def _check_layer(layer: Any, mixer: Attention | DeltaNet, sequences: int, like: Tensor) -> None:
    if isinstance(mixer, DeltaNet):
        fits = type(layer) is LinearAttentionLayer and not layer.record_past
        held = layer.conv_states[0] if fits and layer.has_previous_state[0] else None
    else:
        slides = type(layer) is DynamicSlidingWindowLayer and layer.sliding_window == mixer.window
        fits = slides or type(layer) is DynamicLayer
        held = layer.keys if fits and layer.get_seq_length() else None
    if not fits:
        raise UnsupportedError(f"the cache has a {type(layer).__name__} that its layer cannot use")
    if held is None:
        return
    if len(held) != sequences:
        raise ValueError(f"past_key_values holds {len(held)} sequences, the input {sequences}")
    if (held.dtype, held.device) != (like.dtype, like.device):
        raise UnsupportedError("the cache's dtype or device is not the model's")
    if held.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError("the cache needs gradients")
