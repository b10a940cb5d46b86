"""Builds a transformers model without weights, and then fills each from a checkpoint's pieces."""

import functools
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NoReturn, Protocol

import torch
import transformers
from torch import Tensor, nn
from transformers.utils import logging

from hotops._layers.families import family_of
from hotops._loading import rounding
from hotops._loading.pieces import Piece, require_alike, row_ranges
from hotops._packed import PackedWeight, Quantised

# What `quantize` rounds. As in published checkpoints, the routers, the delta net's gates, the
# embedding and the output head keep 16 bits.
_PROJECTION = re.compile(r"\.layers\..*(_proj|_proj_qkvz?|_proj_z|_with_mqa)(\.weight)?$")
# Latent attention multiplies by parts of it from both sides.
_NEVER_PACKED = "kv_b_proj.weight"
# The delta net takes their exponentials.
_IN_FLOAT32 = ("A_log", "dt_bias")

# The encodings of safetensors checkpoints whose products may round their inputs.
INTEGER_CHECKPOINTS = ("int4", "int8")

_auto_model: Any = transformers.AutoModelForCausalLM


class Checkpoint(Protocol):
    name: str
    config: Any  # of the decoder
    is_quantised: bool
    int8_encodings: tuple[str, ...]  # those whose products may round their inputs
    allows_fp8_activations: bool

    def usual_dtype(self, device: torch.device) -> torch.dtype: ...

    def generation_config(self) -> Any:
        """None if the checkpoint has none."""

    def tokenizer(self) -> Any: ...

    def read(self, name: str, shape: torch.Size) -> Iterator[Piece]:
        """The model's parameter of that name: as runs of rows, as experts, or whole.

        Experts always come as `[out, in]`, which is what `shape` says.
        """

    def finish(self) -> None:
        """Raises if a tensor of the decoder was not read."""


def int8_encodings_of(config: Any) -> tuple[str, ...]:
    """gpt-oss's MXFP4 counts too, as it does in a GGUF file."""
    family = family_of(config)
    return INTEGER_CHECKPOINTS + (("e2m1",) if family and family.clamped_experts else ())


def assemble(
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    attention: str | None,
    quantize: str | None,
    encodings: tuple[str, ...],
) -> Any:
    """Products of `encodings` may round their inputs."""
    model = empty_model(checkpoint.config, device, dtype, attention)
    for name, like in logging.tqdm(list(model.named_parameters()), desc="Loading weights"):
        set_weight(model, name, loaded_weight(checkpoint, name, like, device, quantize, encodings))
    stored = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name in stored:
            buffer.copy_(loaded_weight(checkpoint, name, buffer, device, None, ()))
    checkpoint.finish()
    model.name_or_path = model.config.name_or_path = checkpoint.name
    model.generation_config = checkpoint.generation_config() or model.generation_config
    return with_packed_weights(model)


def loaded_weight(
    checkpoint: Checkpoint,
    name: str,
    like: Tensor,
    device: torch.device,
    quantize: str | None,
    encodings: tuple[str, ...],
) -> Tensor:
    like = by_rows(checkpoint.config, name, like)
    pieces = checkpoint.read(name, like.shape)
    if quantize and _is_projection(name):
        pieces = _rounded(pieces, like.shape, quantize)
    is_float32 = name.endswith(_IN_FLOAT32)
    weight = gathered(name, pieces, like.float() if is_float32 else like, device, encodings)
    return by_rows(checkpoint.config, name, weight)


def by_rows(config: Any, name: str, weight: Tensor) -> Tensor:
    """A view of the model's parameter with its matrices as `[out, in]`, and also the way back."""
    family = family_of(config)
    return weight.mT if family is not None and family.is_transposed(name) else weight


def quantize_in_place(model: Any, choice: str) -> Any:
    """For a model that has no checkpoint."""
    encodings = INTEGER_CHECKPOINTS if model.device.type == "cpu" else ()
    for name in filter(_is_projection, [name for name, _ in model.named_parameters()]):
        plain = by_rows(model.config, name, model.get_parameter(name).detach())
        packed = rounded_weight(name, plain, choice, encodings)
        set_weight(model, name, by_rows(model.config, name, packed))
    model.set_experts_implementation("eager")
    return with_packed_weights(model.requires_grad_(False))


def rounded_weight(
    name: str,
    plain: Tensor,
    choice: str,
    rounding_encodings: tuple[str, ...],
    device: torch.device | None = None,
) -> Tensor:
    pieces = _rounded([plain], plain.shape, choice)
    return gathered(name, pieces, plain, device or plain.device, rounding_encodings)


def empty_model(
    config: Any, device: torch.device, dtype: torch.dtype, attention: str | None
) -> Any:
    """Its parameters are on the meta device, and its buffers are real."""
    with torch.device("meta"):
        # The other implementations of experts would need plain weights.
        model = _auto_model.from_config(
            config, dtype=dtype, attn_implementation=attention, experts_implementation="eager"
        )
    for module in model.modules():
        buffers = dict(module.named_buffers(recurse=False))
        for name, buffer in buffers.items():
            module._buffers[name] = torch.empty_like(buffer, device=device)
        if buffers:
            model._init_weights(module)
    return model.eval()


def _is_projection(name: str) -> bool:
    return _PROJECTION.search(name) is not None and not name.endswith(_NEVER_PACKED)


def _rounded(pieces: Iterable[Piece], shape: torch.Size, choice: str) -> Iterator[Piece]:
    for piece in pieces:
        assert isinstance(piece, Tensor)
        if len(shape) == 3:
            matrices = piece.view(-1, *shape[1:]).unbind()
        else:
            matrices = tuple(piece[rows] for rows in row_ranges(*piece.shape))
        yield from (rounding.quantised(matrix, choice) for matrix in matrices)


def gathered(
    name: str,
    pieces: Iterator[Piece],
    like: Tensor,
    device: torch.device,
    rounding_encodings: tuple[str, ...],
) -> Tensor:
    first = next(pieces)
    if isinstance(first, Tensor) and first.numel() == like.numel():
        return first.to(device, like.dtype).reshape(like.shape).contiguous()

    if isinstance(first, Quantised):
        format = first.format(first.encoding in rounding_encodings)._replace(rows=like.shape[-2])
        out = torch.empty(*like.shape[:-2], format.nbytes, dtype=torch.uint8, device="cpu")
    else:
        out = torch.empty(like.shape, dtype=like.dtype, device="cpu")
    rest = out.view(-1)
    for piece in chain([first], pieces):
        require_alike(name, first, piece)
        if isinstance(piece, Quantised):
            own = format._replace(rows=len(piece.codes))
            try:
                piece.pack_into(rest[: own.nbytes], own)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
            rest = rest[own.nbytes :]
        else:
            rest[: piece.numel()].view_as(piece).copy_(piece)
            rest = rest[piece.numel() :]
    assert len(rest) == 0
    out = out.to(device)
    if not isinstance(first, Quantised):
        return out
    packed = PackedWeight(out, format, like.dtype)
    return packed.dequantize() if name.endswith(_NEVER_PACKED) else packed


def set_weight(model: Any, name: str, weight: Tensor) -> None:
    """Also wherever the old one was tied."""
    owner, _, attribute = name.rpartition(".")
    module = model.get_submodule(owner)
    old, new = getattr(module, attribute), nn.Parameter(weight, requires_grad=False)
    setattr(module, attribute, new)
    if model.lm_head.weight is old:
        model.lm_head.weight = new


def with_packed_weights(model: Any) -> Any:
    if any(isinstance(weight, PackedWeight) for weight in model.parameters()):
        model.__class__ = _packed_class(model.__class__)
    return model


@functools.cache
def _packed_class(cls: type) -> type:
    def get_memory_footprint(self: nn.Module, return_buffers: bool = True) -> int:
        tensors = chain(self.parameters(), self.buffers() if return_buffers else ())
        return sum(tensor.nbytes for tensor in tensors)

    def save_pretrained(self: nn.Module, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("hotops' packed weights cannot be saved; keep the checkpoint instead")

    methods = {method.__name__: method for method in (get_memory_footprint, save_pretrained)}
    return type(cls.__name__, (cls,), {"__module__": cls.__module__, **methods})
