"""Reads a checkpoint's `mtp.*` tensors, which transformers drops, for `generate(use_mtp=True)`."""

from typing import Any

from torch import Tensor, nn

from hotops._layers.families import family_of
from hotops._loading.assembly import loaded_weight
from hotops._loading.draft_head import DraftHead, fingerprint, pays_to_round, rounded_head
from hotops._loading.hub import Repository
from hotops._loading.routes import open_safetensors, split_gguf_name
from hotops._packed import PackedWeight
from hotops._transformers.drafting import DRAFT

# From the names in transformers' `MtpLayer` to those in Qwen's checkpoints.
_STORED = {
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "mtp_block": "mtp.layers.0",
    "post_norm": "mtp.norm",
}


def offer_draft_layer(
    model: Any, name: str, quantize: str | None, gguf_file: str | None, options: dict[str, Any]
) -> None:
    """The arguments are those that `model` was loaded with."""
    if family_of(model.config.get_text_config()):
        is_gguf = gguf_file or split_gguf_name(name)[1]
        vars(model)[DRAFT] = DraftWeights(None if is_gguf else Repository(name, options), quantize)


class DraftWeights:
    """They are read on first use, so a model that never drafts spends no memory on them."""

    def __init__(self, repository: Repository | None, quantize: str | None) -> None:
        """A GGUF file has no `repository` to read them from."""
        self._repository, self._quantize = repository, quantize
        self._layer: nn.Module | None = None
        self._head: PackedWeight | None = None
        self._heads_fingerprint: object = None

    def layer_like(self, empty: nn.Module, model: Any) -> nn.Module:
        if self._layer is None:
            self._layer = self._filled(empty, model)
        return self._layer.to(model.device, model.dtype).eval()

    def head_like(self, head: Tensor, bias: Tensor | None) -> DraftHead:
        """Where that pays, it has a rounded copy of `head`'s values as they are now."""
        current = fingerprint(head) if pays_to_round(head) else None
        if current != self._heads_fingerprint:
            self._head = self._heads_fingerprint = None  # so that two copies are never held
            self._head = None if current is None else rounded_head(head)
            self._heads_fingerprint = current
        return DraftHead(head, bias, self._head)

    def _filled(self, layer: nn.Module, model: Any) -> nn.Module:
        if self._repository is None:
            raise ValueError("use_mtp needs a safetensors checkpoint, not a GGUF file")
        checkpoint = open_safetensors(self._repository, model.config)
        if not checkpoint.has_draft_layer:
            raise ValueError(f"use_mtp needs mtp.* tensors, and {checkpoint.name} has none")
        packed = [x for x in model.parameters() if isinstance(x, PackedWeight)]
        encodings = tuple({x.encoding for x in packed if x.int8_activations or x.fp8_activations})
        for name, empty in list(layer.named_parameters()):
            part, _, rest = name.partition(".")
            stored, like = f"{_STORED[part]}.{rest}", empty.to(model.dtype)
            weight = loaded_weight(
                checkpoint, stored, like, model.device, self._quantize, encodings
            )
            set_parameter(layer, name, weight)
        return layer


def set_parameter(module: nn.Module, name: str, weight: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(owner), attribute, nn.Parameter(weight, False))
