"""Packs a checkpoint's quantised layers while vLLM loads the rest.

vLLM's loaders know which weight a name belongs to, but each format's tensors would need parameters
of their own. So those tensors are held back, and a ticket goes through the loaders in their place.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hotops._loading.assembly import INTEGER_CHECKPOINTS, gathered
from hotops._loading.pieces import Piece, in_whole_slabs, row_ranges, take_columns, take_rows
from hotops._loading.schemes import Layer, is_needed, is_quantised
from hotops._vllm import coverage, fp8_cache
from hotops._vllm.shares import Share, parts_of, shares_of_expert, shares_of_matrix
from hotops._vllm.weights import multiply_with_hotops

Weights = Iterable[tuple[str, Tensor]]


def pack_when_loaded(model: Any, config: Any) -> None:
    load_weights = model.load_weights

    def load_once(weights: Weights) -> Any:
        model.load_weights = _refuse_to_reload
        return _Loading(model, config).run(load_weights, weights)

    model.load_weights = load_once


def _refuse_to_reload(weights: Weights) -> None:
    raise NotImplementedError(
        "hotops cannot reload packed weights; set HOTOPS_DISABLE=1 to run this model on vLLM alone"
    )


class _HeldTensors(dict[str, Tensor]):
    """Those of one stored layer."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.ticket = torch.empty(1, 1, dtype=dtype)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Tensor:
        self.read.add(name)
        return super().__getitem__(name)


class _Loading:
    def __init__(self, model: nn.Module, config: Any) -> None:
        self._model, self._dtype = model, config.model_config.dtype
        self._scheme = coverage.scheme_of(config)
        self._has_fp8_cache = config.cache_config.cache_dtype in coverage.FP8_CACHES
        rounds_inputs = config.additional_config.get("hotops_int8_activations", True)
        self._int8_encodings = INTEGER_CHECKPOINTS if rounds_inputs else ()
        self._held: dict[str, _HeldTensors] = {}  # by the stored layer's name
        self._layers: dict[int, Layer] = {}  # by the ticket's address, which its views share
        self._shares: dict[str, dict[Hashable, tuple[Layer, Share]]] = {}  # by the weight's name

    def run(self, load_weights: Callable[[Weights], Any], weights: Weights) -> Any:
        names = [name for name, _ in self._model.named_parameters() if self._is_matrix(name)]
        loaders = {name: self._model.get_parameter(name).weight_loader for name in names}  # type: ignore[attr-defined]
        for name, loader in loaders.items():
            self._set_loader(name, functools.partial(self._load, name, loader))
        loaded = load_weights(self._with_tickets(weights))
        for name, loader in loaders.items():
            self._set_loader(name, loader)
            if name in self._shares:
                self._pack(name)
            elif self._model.get_parameter(name).amax().isnan():
                raise ValueError(f"the checkpoint lacks some of {name}, or has NaN in it")
        return loaded

    def _owner(self, name: str) -> tuple[Any, str]:
        owner, _, attribute = name.rpartition(".")
        return self._model.get_submodule(owner), attribute

    def _is_matrix(self, name: str) -> bool:
        owner, attribute = self._owner(name)
        return attribute in ("weight", "w13_weight", "w2_weight") and hasattr(owner, "quant_method")

    def _set_loader(self, name: str, loader: Callable[..., Any]) -> None:
        self._model.get_parameter(name).weight_loader = loader  # type: ignore[attr-defined]

    def _with_tickets(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if self._has_fp8_cache and (scale_name := fp8_cache.scale_name(name)):
                yield scale_name, tensor
            if not is_needed(name):
                continue
            if not is_quantised(name, tensor):
                yield name, tensor
                continue
            if (layer := name.rpartition(".")[0]) not in self._held:
                held = self._held[layer] = _HeldTensors(self._dtype)
                self._layers[held.ticket.data_ptr()] = Layer(held, layer)
                yield f"{layer}.weight", held.ticket
            self._held[layer][name] = tensor

    def _load(
        self,
        name: str,
        load_plain: Callable[..., Any],
        /,
        param: Tensor,
        loaded_weight: Tensor,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        if (layer := self._layers.get(loaded_weight.data_ptr())) is None:
            if loaded_weight.itemsize == 1:
                raise ValueError(
                    f"{name} is {loaded_weight.dtype}, with no scales that hotops knows"
                )
            param.data = param.data.contiguous()  # Only now does a placeholder take memory.
            return load_plain(param, loaded_weight, *arguments, **options)
        owner, attribute = self._owner(name)
        find_shares: Any = shares_of_matrix if attribute == "weight" else shares_of_expert
        shares = find_shares(owner, *arguments, **options)
        for part, share in shares.items():
            self._shares.setdefault(name, {})[part] = layer, share
        return bool(shares)

    def _pack(self, name: str) -> None:
        (owner, attribute), shares = self._owner(name), self._shares[name]
        old, parts = getattr(owner, attribute), parts_of(owner, attribute)
        if missing := [part for part in parts if part not in shares]:
            layer, _ = next(iter(shares.values()))
            raise ValueError(
                f"{layer.name} is quantised, but part {missing[0]} of {name} is plain or missing"
            )
        pieces = (piece for part in parts for piece in self._pieces(*shares[part]))
        slabs = in_whole_slabs(name, _padded(pieces, old.shape[:-1].numel()), old.shape[-2])
        packed = gathered(name, slabs, old, old.device, self._int8_encodings)
        new = nn.Parameter(packed, requires_grad=False)
        for module in self._model.modules():  # A head may be tied to the embedding.
            if module._parameters.get(attribute) is old:
                setattr(module, attribute, new)
                if attribute == "weight":
                    multiply_with_hotops(module)

    def _pieces(self, layer: Layer, share: Share) -> Iterator[Piece]:
        read = self._scheme.read(layer, *share.shape)
        held = self._held[layer.name]
        for name in sorted(held.keys() - held.read):
            raise ValueError(f"the checkpoint has {name}, which hotops does not know")
        for some in row_ranges(len(share.rows), share.shape[1]):
            rows = share.rows[some]
            yield take_columns(layer.name, read(slice(rows.start, rows.stop)), share.columns)


def _padded(pieces: Iterable[Piece], rows: int) -> Iterator[Piece]:
    """vLLM pads the vocabulary, and never reads the logits of the padding."""
    for piece in pieces:
        rows -= piece.shape[0]
        yield piece
    if rows:
        yield take_rows(piece, torch.zeros(rows, dtype=torch.int64))
