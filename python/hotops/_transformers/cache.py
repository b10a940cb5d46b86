"""Runs on transformers' own `DynamicCache`, which therefore stays what its users know.

A layer's `keys` and `values` lie in buffers that have spare columns, as long as nobody looks.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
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
from hotops._transformers.buffers import Buffer, Home, Memories, zero_states
from hotops._transformers.lending import lend, loan_of, own_class
from hotops._transformers.masks import has_gaps
from hotops._transformers.reading import Reading

# Spare columns may take this share of the weights' and the cache's memory, up to a limit.
_SPARE_SHARE = 0.02
_SPARE_BYTES = 1 << 30
_MIN_SPARE_COLUMNS = 16
_FREE_SHARE = 0.25  # of a GPU's free memory, for a text that has shown that it needs more


class _Loan(NamedTuple):
    """Where a layer's columns begin in its buffers."""

    buffer: Buffer
    start: int


class _Group:
    """Attention layers whose caches hold the same columns, and so share their block tables."""

    def __init__(self, attention: Attention, layers: list[Any], like: Tensor) -> None:
        self.layers = layers
        self.like = like
        self.buffer = Buffer.of(attention)
        self.length: int = layers[0].get_seq_length()
        self.start, self.stop = 0, _held(layers[0])
        self.page_size = 0  # of the batch that was placed last
        # Kept here too, since a callback may look at the cache in the middle of a generation.
        self.memories = [(vars(layer)["keys"], vars(layer)["values"]) for layer in layers]
        loan = loan_of(layers[0])
        if self.length and loan and all(_may_write(layer, loan) for layer in layers):
            self.buffer, self.start, self.stop = loan.buffer, loan.start, loan.start + self.stop

    @property
    def column_bytes(self) -> int:
        return 2 * len(self.layers) * self.buffer.heads * self.buffer.head_size * self.like.itemsize

    def move(self, sequences: int, capacity: int, into: Mapping[Any, Memories] = {}) -> None:
        """Moves to other buffers, a layer at a time so that the cache is never held twice."""
        held = self.stop - self.start
        buffer = self.buffer._replace(sequences=sequences, capacity=capacity)
        for index, layer in enumerate(self.layers):
            memories = self.memories[index] = into.get(layer) or buffer.allocate(self.like)
            if held:
                keys, values = buffer.columns(memories, 0, held)
                keys.copy_(vars(layer)["keys"])
                values.copy_(vars(layer)["values"])
                _lend_columns(layer, memories, buffer, 0, held)
        self.buffer, self.start, self.stop = buffer, 0, held

    def place(self, live: Tensor, new: int, skips_padding: bool) -> Pages:
        buffer, held = self.buffer, self.stop - self.start
        live = live[:, self.length - held :]
        first_slots = torch.arange(len(live), device="cpu")[:, None] * buffer.capacity + self.start
        # A table spans the whole buffer, so that its shape does not change as the text grows.
        if has_gaps(live):
            self.page_size = 1
            columns = (~live).byte().argsort(dim=1, stable=True)
            columns = torch.nn.functional.pad(columns, (0, buffer.capacity - live.shape[1]))
        else:
            self.page_size = buffer.page_size
            columns = torch.arange(0, buffer.capacity, self.page_size, device="cpu")
            columns = (columns + live.byte().argmax(1, keepdim=True)).clamp(max=live.shape[1] - 1)
        written = first_slots + torch.arange(held, live.shape[1], device="cpu")
        if skips_padding and not live[:, held:].all():
            written = written[live[:, held:]]
            # transformers' attention multiplies masked values by 0.
            for memories in self.memories:
                for part in buffer.columns(memories, self.stop, self.stop + new):
                    part.zero_()
        indices = (written.flatten(), first_slots + columns, live.sum(1))
        return Pages(*(index.to(self.like.device, non_blocking=True) for index in indices))

    def paged(self, index: int, pages: Pages) -> PagedCache:
        keys, values = self.buffer.pages(self.memories[index], self.page_size)
        key_slots, value_slots = self.buffer.pages(self.memories[index], 1)
        return PagedCache(keys, values, key_slots, value_slots, pages)

    def columns(self, layer: Any, new: int) -> tuple[Tensor, Tensor]:
        """A layer's keys and values, with `new` columns that are not yet committed."""
        memories = self.memories[self.layers.index(layer)]
        return self.buffer.columns(memories, self.start, self.stop + new)

    def commit(self, columns: int) -> None:
        self.length += columns
        self.stop += columns
        nothing = None
        for layer, memories in zip(self.layers, self.memories, strict=True):
            if not layer.is_initialized:
                nothing = nothing or self.buffer.columns(memories, 0, 0)
                _initialise(layer, *nothing)
            if layer.is_sliding:
                layer.cumulative_length = self.length
                if not layer.record_past:
                    self.start = max(self.start, self.stop - layer.sliding_window + 1)
            _lend_columns(layer, memories, self.buffer, self.start, self.stop)


def _held(layer: Any) -> int:
    columns: int = vars(layer)["keys"].shape[2] if layer.get_seq_length() else 0
    return columns


def _may_write(layer: Any, loan: _Loan) -> bool:
    return bool(loan_of(layer) == loan) and _is_writable(vars(layer)["keys"])


def _lend_columns(layer: Any, memories: Memories, buffer: Buffer, start: int, stop: int) -> None:
    keys, values = buffer.columns(memories, start, stop)
    lend(layer, _Loan(buffer, start), keys=keys, values=values)


def _lend_states(layer: Any, convolution: Tensor, recurrent: Tensor) -> None:
    # transformers' recurrent state is the transpose of ours.
    layer.conv_states[0], vars(layer)["recurrent_states"][0] = convolution, recurrent.mT
    lend(layer)


def _states_of(layer: Any) -> Memories:
    return layer.conv_states[0], vars(layer)["recurrent_states"][0].mT


def _initialise(layer: Any, first: Tensor, second: Tensor) -> None:
    # transformers would move the layer's counters itself, and wait for the GPU each time.
    counters = {name: x for name, x in vars(layer).items() if isinstance(x, Tensor)}
    vars(layer).update(
        {name: x.to(first.device, non_blocking=True) for name, x in counters.items()}
    )
    layer.lazy_initialization(first, second)


def _zero(states: Iterable[Memories]) -> None:
    # A list of mixed dtypes would take a launch for each tensor.
    for alike in zip(*states, strict=True):
        torch._foreach_zero_(alike)


def _is_writable(tensor: Tensor) -> bool:
    return torch.is_inference_mode_enabled() or not tensor.is_inference()


class Past:
    """A decoder's keys, values and states for one call: `reserve`, `place`, `open`, run, `commit`.

    Without a cache, all layers take turns in one buffer. A mixer that stays transformers' keeps
    its layer of the cache itself. An empty cache is filled in by `commit`, while a GPU is busy.
    """

    def __init__(
        self, reading: Reading, cache: Any, sequences: int, home: Home | None = None
    ) -> None:
        """The cache will lie in `home` for as long as it fits."""
        self._weight_bytes = reading.weight_bytes
        self._mixers = [layer.mixer for layer in reading.decoder.layers]
        self._sequences = sequences
        self._like = reading.like
        self._cache = cache
        self._home = home
        self.is_home = False  # as of the last `reserve`
        self._states: dict[Any, Memories] = {}
        self._layers = _cache_layers(self._mixers, cache)

        members: dict[tuple[Any, ...], tuple[Attention, dict[Any, None]]] = {}
        for mixer, layer in zip(self._mixers, self._layers, strict=True):
            if isinstance(mixer, Attention | DeltaNet):
                _check_layer(layer, mixer, sequences, self._like)
            if isinstance(mixer, Attention):
                window = layer.sliding_window if layer.is_sliding else None
                key = layer.get_seq_length(), _held(layer), window, Buffer.of(mixer)
                members.setdefault(key, (mixer, {}))[1][layer] = None
        self._groups = [_Group(mixer, [*group], self._like) for mixer, group in members.values()]
        if len({group.length for group in self._groups}) > 1:
            raise UnsupportedError("the cache's layers differ in length")

    @property
    def length(self) -> int:
        if self._groups:
            return self._groups[0].length
        return 0 if self._cache is None else int(self._cache.get_seq_length())

    @cached_property
    def state_slots(self) -> Tensor:
        return torch.arange(self._sequences, device=self._like.device)

    @property
    def layout(self) -> object:
        """Which layers share which of the last `place`'s pages, and how large these are."""
        indices = {layer: index for index, layer in enumerate(self._layers)}
        return [(group.page_size, [indices[x] for x in group.layers]) for group in self._groups]

    @property
    def has_states(self) -> bool:
        return any(isinstance(layer, LinearAttentionLayer) for layer in self._layers)

    @property
    def room_at_home(self) -> int:
        return 0 if self._home is None else max(self._home.capacity - self.length, 0)

    def affordable_columns(self, coming: int = 0) -> int:
        """How many columns may be allocated ahead of need, once `coming` more are held."""
        in_use = self._weight_bytes
        for group in self._groups:
            in_use += group.column_bytes * self._sequences * (group.stop - group.start + coming)
        column_bytes = self._sequences * sum(group.column_bytes for group in self._groups)
        columns = int(min(in_use * _SPARE_SHARE, _SPARE_BYTES)) // column_bytes
        return max(columns, _MIN_SPARE_COLUMNS)

    def available_columns(self) -> int:
        """How many a GPU could allocate, and still have most of its free memory."""
        if not self._like.is_cuda:
            return 0
        free_bytes, _ = torch.cuda.mem_get_info(self._like.device)
        column_bytes = self._sequences * sum(group.column_bytes for group in self._groups)
        return int(free_bytes * _FREE_SHARE) // column_bytes

    def reserve(self, columns: int, spare: bool = False, ahead: int = 0) -> None:
        """Makes room for `columns`. With `spare`, a growing buffer gets a few more, or `ahead`."""
        home = self._home
        self.is_home = home is not None and self.length + columns <= home.capacity
        if home is not None and self.is_home:
            self._move_into(home)
        for group in self._groups:
            if group.buffer.capacity - group.stop < columns:
                more = max((self.length + columns) // 32, _MIN_SPARE_COLUMNS, ahead) if spare else 0
                group.move(self._sequences, group.stop - group.start + columns + more)

    def settle_in(self, home: Home) -> None:
        """For an empty cache: takes the memory of `home`, with whatever lies in it."""
        self._home, self.is_home = home, True
        memories = dict(zip(self._layers, home.memories, strict=True))
        for group in self._groups:
            group.move(self._sequences, home.capacity, memories)
        self._states = {
            layer: states
            for layer, states in memories.items()
            if type(layer) is LinearAttentionLayer
        }

    def take_over(self, home: Home, columns: int) -> None:
        """Makes an empty cache show the `columns` that were written to `home` without it."""
        self.settle_in(home)
        home.tenants.update(self._layers)
        self.commit(columns)

    def clear_states(self) -> None:
        _zero(self._states.values())

    def hand_over(self) -> None:
        """Gives the cache memory of its own, and little more than it uses."""
        tenants: Any = set() if self._home is None else self._home.tenants
        for group in self._groups:
            capacity = group.stop - group.start + _MIN_SPARE_COLUMNS
            if group.buffer.capacity > capacity or group.layers[0] in tenants:
                group.move(self._sequences, capacity)
        for layer in tenants:
            if isinstance(layer, LinearAttentionLayer):
                _lend_states(layer, *(state.clone() for state in _states_of(layer)))
        tenants.clear()

    def place(self, live: Tensor, new: int, skips_padding: bool = False) -> Iterator[Pages]:
        """Where a batch lies that ends with the last `new` columns of `live`."""
        return (group.place(live, new, skips_padding) for group in self._groups)

    def open(self, places: Iterable[Pages]) -> Iterator[PagedCache | RecurrentState | None]:
        """Each layer's past, made when its turn comes, while a GPU is busy with those before."""
        paged: dict[Any, Callable[[], PagedCache]] = {}
        for mixer, layer in zip(self._mixers, self._layers, strict=True):
            if isinstance(mixer, DeltaNet):
                yield self._open_state(layer, mixer)
                continue
            paged = paged or {
                layer: partial(group.paged, index, pages)
                for group, pages in zip(self._groups, places, strict=True)
                for index, layer in enumerate(group.layers)
            }
            yield paged[layer]() if layer in paged else None

    def columns(self, index: int, new: int) -> tuple[Tensor, Tensor]:
        """The keys and values of the attention layer `index`, between `reserve` and `commit`."""
        layer = self._layers[index]
        return next(group for group in self._groups if layer in group.layers).columns(layer, new)

    def commit(self, columns: int) -> None:
        """Lets the cache show `columns` more of what was written."""
        for group in self._groups:
            group.commit(columns)
        for layer, (convolution, recurrent) in self._states.items():
            if hasattr(layer, "cumulative_length_linear"):  # Not every version counts them.
                layer.cumulative_length_linear = layer.cumulative_length_linear + columns
            if not layer.has_previous_state[0]:
                _initialise(layer, convolution[:0], recurrent[:0])  # which allocates their like
                layer.has_previous_state[0] = True
            _lend_states(layer, convolution, recurrent)

    def _move_into(self, home: Home) -> None:
        memories = dict(zip(self._layers, home.memories, strict=True))
        for group in self._groups:
            if group.buffer.capacity != home.capacity or group.layers[0] not in home.tenants:
                group.move(self._sequences, home.capacity, memories)
        home.tenants.update(self._layers)
        unused: list[Memories] = []
        for layer, states in memories.items():
            if not isinstance(layer, LinearAttentionLayer) or layer in self._states:
                continue
            self._states[layer] = states
            if not layer.has_previous_state[0]:
                unused.append(states)
            elif not all(map(Tensor.is_set_to, states, held := _states_of(layer))):
                _lend_states(layer, *map(Tensor.copy_, states, held))
        _zero(unused)

    def _open_state(self, layer: Any, net: DeltaNet) -> RecurrentState:
        if layer not in self._states:
            self._states[layer] = self._own_states(layer, net)
        convolution, recurrent = self._states[layer]
        # transformers keeps one more input of the convolution, unused.
        return RecurrentState(convolution[..., 1:], recurrent, self.state_slots)

    def _own_states(self, layer: Any, net: DeltaNet) -> Memories:
        if not layer.has_previous_state[0]:
            return zero_states(net, self._sequences, self._like)
        convolution, recurrent = _states_of(layer)
        if not _is_writable(convolution):
            convolution, recurrent = convolution.clone(), recurrent.clone()
        recurrent = recurrent.float().contiguous()
        _lend_states(layer, convolution, recurrent)
        return convolution, recurrent


def _cache_layers(mixers: list[Any], cache: Any) -> list[Any]:
    """Mixers that read another's keys come last, and get that one's layer."""
    sources = [x.source for x in mixers if isinstance(x, Attention) and x.source is not None]
    own = mixers[: len(mixers) - len(sources)]
    layers = _passing_layers(own, sources) if cache is None else _layers_in(cache, len(own))
    return layers + [layers[source] for source in sources]


def _passing_layers(mixers: list[Any], sources: list[int]) -> list[Any]:
    """Attention layers of one shape take turns, unless their keys are read again later."""
    layers: dict[object, Any] = defaultdict(DynamicLayer)
    return [
        layers[index if index in sources else Buffer.of(mixer)]
        if isinstance(mixer, Attention)
        else LinearAttentionLayer()
        for index, mixer in enumerate(mixers)
    ]


def _layers_in(cache: Any, count: int) -> list[Any]:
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
        fits = own_class(layer) is LinearAttentionLayer and not layer.record_past
        held = layer.conv_states[0] if fits and layer.has_previous_state[0] else None
    else:
        slides = (
            own_class(layer) is DynamicSlidingWindowLayer and layer.sliding_window == mixer.window
        )
        fits = slides or own_class(layer) is DynamicLayer
        held = vars(layer)["keys"] if fits and layer.get_seq_length() else None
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
