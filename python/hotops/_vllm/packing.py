"""Packs a checkpoint's quantised layers while vLLM loads the rest.

vLLM's loaders know which weight a name belongs to, but each format's tensors would need parameters
of their own. So those tensors are held back, and a ticket goes through the loaders in their place.
A weight is packed, and its tensors are released, as soon as all of them have come.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from hotops._loading.assembly import gathered, int8_encodings_of
from hotops._loading.pieces import Piece, in_whole_slabs, row_ranges, take_columns, take_rows
from hotops._loading.schemes import Layer, is_needed, is_quantised
from hotops._vllm import coverage, fp8_cache
from hotops._vllm.shares import Share, parts_of, shares_of_expert, shares_of_matrix
from hotops._vllm.stacked_experts import StackedExperts
from hotops._vllm.weights import multiply_with_hotops

Weights = Iterable[tuple[str, Tensor]]

# With these flags, a module bypasses its method for a kernel that reads plain weights.
_PLAIN_KERNELS = ("use_fused_embedding", "_use_min_latency_gemm")


def pack_when_loaded(model: Any, config: Any) -> None:
    load_weights = model.load_weights

    def load_once(weights: Weights) -> Any:
        model.load_weights = _refuse_to_reload
        return _Loading(model, config).run(load_weights, weights)

    model.load_weights = load_once


def rounding_encodings(config: Any) -> tuple[str, ...]:
    """Those whose products may round their inputs to 8 bits."""
    options, is_cpu = config.additional_config, config.device_config.device_type == "cpu"
    rounds_to_int8 = options.get("hotops_int8_activations", is_cpu)
    encodings = int8_encodings_of(config.model_config.hf_text_config) if rounds_to_int8 else ()
    allows_fp8 = coverage.scheme_of(config).allows_fp8_activations
    rounds_to_fp8 = allows_fp8 and options.get("hotops_fp8_activations", True)
    return (*encodings, "e4m3") if rounds_to_fp8 else encodings


def install_packed(model: nn.Module, name: str, packed: Tensor) -> None:
    old, new = model.get_parameter(name), nn.Parameter(packed, requires_grad=False)
    attribute = name.rpartition(".")[2]
    for module in model.modules():  # A head may be tied to the embedding.
        if module._parameters.get(attribute) is old:
            setattr(module, attribute, new)
            if attribute == "weight":
                multiply_with_hotops(module)
            for flag in _PLAIN_KERNELS:
                if hasattr(module, flag):
                    setattr(module, flag, False)


def _refuse_to_reload(weights: Weights) -> None:
    raise NotImplementedError(
        "hotops cannot reload packed weights; set HOTOPS_DISABLE=1 to run this model on vLLM alone"
    )


class _HeldTensors(dict[str, Tensor]):
    """Those of one stored layer."""

    def __init__(self) -> None:
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Tensor:
        self.read.add(name)
        return super().__getitem__(name)


class _Loading:
    def __init__(self, model: nn.Module, config: Any) -> None:
        self._model, self._model_config = model, config.model_config
        self._scheme = coverage.scheme_of(config)
        self._has_fp8_cache = config.cache_config.cache_dtype in coverage.FP8_CACHES
        self._rounding_encodings = rounding_encodings(config)
        self._to_come = _tensors_by_layer(config.model_config)
        # By the stored layer's name. They last only as long as its ticket, or a share of it.
        self._held: dict[str, weakref.ref[_HeldTensors]] = {}
        self._layers: dict[int, Layer] = {}  # by the ticket's address, which its views share
        self._shares: dict[str, dict[Hashable, tuple[Layer, Share]]] = {}  # by the weight's name
        self._shared_out: set[str] = set()  # weights that have a share for each of their parts
        self._packed: dict[str, Tensor] = {}
        self._stacked = StackedExperts(model, self._rounding_encodings)

    def run(self, load_weights: Callable[[Weights], Any], weights: Weights) -> Any:
        names = [name for name, _ in self._model.named_parameters() if self._is_matrix(name)]
        loaders = {name: self._model.get_parameter(name).weight_loader for name in names}  # type: ignore[attr-defined]
        for name, loader in loaders.items():
            self._set_loader(name, functools.partial(self._load, name, loader))
        loaded = load_weights(self._with_tickets(x for x in weights if not self._stacked.takes(*x)))
        self._stacked.finish()
        self._packed |= self._stacked.packed
        for name, loader in loaders.items():
            self._set_loader(name, loader)
            if name in self._shares:
                self._pack(name)
            if name in self._packed:  # Only now, since vLLM's loaders ask for the old parameter.
                install_packed(self._model, name, self._packed[name])
            elif self._model.get_parameter(name).amax().isnan():
                raise ValueError(f"the checkpoint lacks some of {name}, or has NaN in it")
        if any(name.endswith("lm_head.weight") for name in self._packed):
            # vLLM would compare the head with the embedding, to tie them if they are equal.
            self._model_config.word_embeddings_untied_by_checkpoint = False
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
            layer = name.rpartition(".")[0]
            if is_needed(name) and not is_quantised(name, tensor):
                yield name, tensor
            elif is_needed(name):
                if layer not in self._held:
                    yield f"{layer}.weight", self._ticket(layer)
                if (held := self._held[layer]()) is not None:
                    held[name] = tensor
                elif self._to_come.get(layer) == 0:  # It may have been packed without this one.
                    raise ValueError(f"the checkpoint has {name}, which its index does not list")
            self._to_come[layer] -= 1
            for weight in [weight for weight in self._shared_out if self._is_complete(weight)]:
                self._pack(weight)

    def _ticket(self, layer: str) -> Tensor:
        """vLLM drops those of other ranks' layers, whose tensors would keep their files mapped."""
        ticket, held = (
            torch.empty(1, 1, dtype=self._model_config.dtype, device="cpu"),
            _HeldTensors(),
        )
        self._held[layer] = weakref.ref(held)
        self._layers[ticket.data_ptr()] = Layer(held, layer)
        weakref.finalize(ticket.untyped_storage(), self._layers.pop, ticket.data_ptr())
        return ticket

    def _is_complete(self, name: str) -> bool:
        """A layer that the index does not list has a negative count, and waits for the end."""
        layers = reversed(self._shares[name].values())  # The last is the likeliest to lack some.
        return all(self._to_come.get(layer.name) == 0 for layer, _ in layers)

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
        if shares and len(self._shares[name]) == len(parts_of(owner, attribute)):
            self._shared_out.add(name)
        return bool(shares)

    def _pack(self, name: str) -> None:
        (owner, attribute), shares = self._owner(name), self._shares.pop(name)
        self._shared_out.discard(name)
        old, parts = getattr(owner, attribute), parts_of(owner, attribute)
        if missing := [part for part in parts if part not in shares]:
            layer, _ = next(iter(shares.values()))
            raise ValueError(
                f"{layer.name} is quantised, but part {missing[0]} of {name} is plain or missing"
            )
        pieces = (piece for part in parts for piece in self._pieces(*shares[part]))
        slabs = in_whole_slabs(name, _padded(pieces, old.shape[:-1].numel()), old.shape[-2])
        self._packed[name] = gathered(name, slabs, old, old.device, self._rounding_encodings)

    def _pieces(self, layer: Layer, share: Share) -> Iterator[Piece]:
        read = self._scheme.read(layer, *share.shape)
        held: Any = layer.tensors
        for name in sorted(held.keys() - held.read):
            raise ValueError(f"the checkpoint has {name}, which hotops does not know")
        for some in row_ranges(len(share.rows), share.shape[1]):
            rows = share.rows[some]
            yield take_columns(layer.name, read(slice(rows.start, rows.stop)), share.columns)


def _tensors_by_layer(model_config: Any) -> Counter[str]:
    """A layer may be split between files, and only the index tells. One file has no index."""
    file = "model.safetensors.index.json"
    index = get_hf_file_to_dict(file, model_config.model, model_config.revision) or {}
    return Counter(name.rpartition(".")[0] for name in index.get("weight_map", ()))


def _padded(pieces: Iterable[Piece], rows: int) -> Iterator[Piece]:
    """vLLM pads the vocabulary, and never reads the logits of the padding."""
    for piece in pieces:
        rows -= piece.shape[0]
        yield piece
    if rows:
        yield take_rows(piece, torch.zeros(rows, dtype=torch.int64, device="cpu"))
