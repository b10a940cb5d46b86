"""The ways in which safetensors checkpoints store a quantised matrix. Each has one small reader."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops._layers.families import NAMES, family_of
from hotops._loading.pieces import Piece, nibbles
from hotops._packed import Quantised

# Unpacks the rows that it is given.
Rows = Callable[[slice], Piece]

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_FORMATS = {"dense", "mixed-precision"} | {
    f"{kind}-quantized"
    for kind in ("float", "int", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")
}
_ALGORITHMS = {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"}
_GPT_OSS_METHODS = {"mxfp4", "gpt_oss_mxfp4"}  # vLLM gives it the second name.
_PACKINGS = {"auto_round:auto_gptq": "gptq", "auto_round:auto_awq": "awq"}
# The values that a setting may have, at any depth of the config.
_KNOWN: dict[str, set[Any]] = {
    "quant_method": {
        "fp8",
        "gptq",
        "awq",
        "auto-round",
        "compressed-tensors",
        "modelopt",
        *_GPT_OSS_METHODS,
    },
    "bits": {4, 8, 16},
    "num_bits": {4, 8},
    "desc_act": {False},
    "actorder": {False, "static", "weight"},
    "checkpoint_format": {"gptq", "gptq_v2"},
    "packing_format": set(_PACKINGS),
    "quant_algo": _ALGORITHMS,
    "transform_config": set(),
    "sparsity_config": set(),
    "pre_quant_scale": {False},
}
_SPANS = ("group_size", "weight_block_size", "block_structure")
_OF_QUANTISED_LAYERS = re.compile(r"\.(qweight|qzeros|scales|g_idx|weight_\w+)$")
# For activations and caches in 8 bits, or else derived from the config.
_NOT_NEEDED = re.compile(
    r"\.(input_scale|input_global_scale|input_zero_point|activation_scale|output_scale"
    r"|[qkv]_scale|kv_scale|prob_scale|[kv]_zero_point|weight_shape|inv_freq)$"
)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight neighbouring columns, among a word's nibbles


class UnknownSchemeError(Exception):
    """Continues a sentence after "because"."""


class Layer(NamedTuple):
    """The tensors that a checkpoint has for one layer, by the last part of their names."""

    tensors: Mapping[str, Tensor]
    name: str

    def has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.tensors

    def get(self, suffix: str, *shapes: tuple[int, ...]) -> Tensor:
        """Raises if it is missing, or has none of the shapes that are given."""
        if not self.has(suffix):
            raise ValueError(f"the checkpoint lacks {self.name}.{suffix}")
        tensor = self.tensors[f"{self.name}.{suffix}"]
        if shapes and tensor.shape not in shapes:
            raise self.refuse(suffix, f"shape {list(tensor.shape)}, needs {list(shapes[0])}")
        return tensor

    def refuse(self, suffix: str, got: str) -> Exception:
        return ValueError(f"{self.name}.{suffix} has {got}")


def require_loadable(config: Any, described: Any) -> None:
    """`described` is the config of the checkpoint's quantisation, if it has one."""
    if (family := family_of(config.get_text_config())) is None:
        raise UnknownSchemeError(f"it is a {config.model_type} model, not one of {NAMES}")
    if family.needs_wrapper:
        raise UnknownSchemeError(f"hotops does not pack the weights of {family.name}")
    method = _as_dict(described).get("quant_method", "modelopt") if described else None
    if method and (method in _GPT_OSS_METHODS) != family.clamped_experts:
        raise UnknownSchemeError(f"hotops does not read {family.name} with quant_method={method!r}")


def is_needed(name: str) -> bool:
    return _NOT_NEEDED.search(name) is None


def is_quantised(name: str, tensor: Tensor) -> bool:
    """Whether a tensor holds a layer's codes, or what turns them into weights."""
    is_codes = name.endswith(".weight") and tensor.itemsize == 1
    return is_codes or _OF_QUANTISED_LAYERS.search(name) is not None


class Scheme:
    """What a quantisation config says. The rest shows in each layer's tensors."""

    def __init__(self, config: Any) -> None:
        config = _as_dict(config)
        settings = list(_settings(config))
        self._method = config.get("quant_method", "modelopt")
        self._method = _PACKINGS.get(config.get("packing_format", ""), self._method)
        known = dict(_KNOWN)
        if self._method == "compressed-tensors":
            known["format"] = _FORMATS
        if self._method == "awq" and "packing_format" not in config:
            known |= {"version": {"gemm", "GEMM"}, "format": {"gemm"}, "bits": {4}}
            del known["checkpoint_format"]
        for key, value in settings:
            if key in known and value not in [None, {}, *known[key]]:
                shown = "" if isinstance(value, dict) else f"={value!r}"
                raise UnknownSchemeError(f"hotops has no kernels for its {key}{shown}")

        self._spans = {_span(v) for k, v in settings if k in _SPANS and v and v != -1}
        integers = [v for k, v in settings if k == "weights" and v and v.get("type") == "int"]
        self._all_have_zeros = {group.get("symmetric", True) for group in integers} == {False}
        self._is_symmetric = config.get("sym") is True
        self.allows_fp8_activations = _allows_fp8_activations(self._method, config)
        self._adds_one = self._method == "gptq" and config.get("checkpoint_format") != "gptq_v2"

    def read(self, layer: Layer, rows: int, depth: int) -> Rows:
        if layer.has("qweight"):
            return (self._awq if self._method == "awq" else self._gptq)(layer, rows, depth)
        if layer.has("weight_packed"):
            if (packed := layer.get("weight_packed")).dtype == torch.uint8:
                return _fp4(layer, "weight_packed", packed, rows, depth)
            return self._packed_integers(layer, packed, rows, depth)
        weight = layer.get("weight")
        if weight.dtype == torch.uint8:
            return _fp4(layer, "weight", weight, rows, depth)
        _require_shape(layer, "weight", weight, (rows, depth))
        if weight.dtype in _FLOATS:
            return weight.__getitem__
        return self._bytes(layer, weight, rows, depth)

    def _bytes(self, layer: Layer, weight: Tensor, rows: int, depth: int) -> Rows:
        """FP8 or int8, with a scale for each block, group, row or tensor."""
        if weight.dtype not in (torch.float8_e4m3fn, torch.int8):
            raise layer.refuse("weight", f"dtype {weight.dtype}")
        is_inverse = self._method == "fp8" and not layer.has("weight_scale")
        name = "weight_scale_inv" if is_inverse else "weight_scale"  # Both multiply.
        scales, group_size = self._by_row(layer, name, layer.get(name), rows, depth)
        codes = weight.view(torch.uint8)
        if weight.dtype != torch.int8:
            return lambda some: Quantised(codes[some], scales[some], "e4m3", group_size)
        zeros = None
        if self._all_have_zeros or layer.has("weight_zero_point"):
            stored = layer.get("weight_zero_point").to(torch.int8).view(torch.uint8) ^ 128
            zeros, _ = self._by_row(layer, "weight_zero_point", stored, rows, depth)
        return lambda some: Quantised(
            codes[some] ^ 128, scales[some], "int8", group_size, _rows_of(zeros, some)
        )

    def _packed_integers(self, layer: Layer, packed: Tensor, rows: int, depth: int) -> Rows:
        bits = _bits(layer, "weight_packed", packed, rows, depth)
        stored = layer.get("weight_scale")
        scales, group_size = self._by_row(layer, "weight_scale", stored, rows, depth)
        zeros = None
        if self._all_have_zeros or layer.has("weight_zero_point"):
            words = layer.get("weight_zero_point", (_words(rows, bits), scales.shape[1]))
            zeros = _codes(words.T, bits)[:, :rows].T
        return lambda some: Quantised(
            _codes(packed[some], bits)[:, :depth],
            scales[some],
            f"int{bits}",
            group_size,
            _rows_of(zeros, some),
        )

    def _gptq(self, layer: Layer, rows: int, depth: int) -> Rows:
        packed = layer.get("qweight")
        bits = _bits(layer, "qweight", packed, rows, depth, transposed=True)
        scales, group_size = self._by_row(layer, "scales", layer.get("scales"), rows, depth, True)
        if layer.has("g_idx"):
            groups = layer.get("g_idx", (depth,))
            if not torch.equal(groups.long(), torch.arange(depth, device="cpu") // group_size):
                raise layer.refuse("g_idx", "groups out of order, though desc_act is off")
        words = layer.get("qzeros", (scales.shape[1], _words(rows, bits)))
        stored = (_codes(words, bits)[:, :rows] + self._adds_one).T
        # The kernels assume the middle code, which spares them a read for each group.
        zeros = None if self._is_symmetric and (stored == 2 ** (bits - 1)).all() else stored
        return lambda some: Quantised(
            _codes(packed[:, some].T, bits)[:, :depth],
            scales[some],
            f"int{bits}",
            group_size,
            _rows_of(zeros, some),
        )

    def _awq(self, layer: Layer, rows: int, depth: int) -> Rows:
        def columns(words: Tensor) -> Tensor:
            return nibbles(words).view(len(words), -1, 8)[..., _AWQ_PLACES].flatten(1).T

        packed = layer.get("qweight", (depth, _words(rows, 4)))
        scales, group_size = self._by_row(layer, "scales", layer.get("scales"), rows, depth, True)
        zeros = columns(layer.get("qzeros", (scales.shape[1], _words(rows, 4))))[:rows]

        def read(some: slice) -> Quantised:
            words = packed[:, some.start // 8 : _words(some.stop, 4)]
            codes = columns(words)[some.start % 8 :][: some.stop - some.start]
            return Quantised(codes, scales[some], "int4", group_size, zeros[some])

        return read

    def _by_row(
        self,
        layer: Layer,
        name: str,
        stored: Tensor,
        rows: int,
        depth: int,
        transposed: bool = False,
    ) -> tuple[Tensor, int]:
        """The numbers as `[rows, groups]`, and the size of a group."""
        numbers = stored.T if transposed and stored.ndim == 2 else stored
        has_only_blocks = self._method == "fp8" and self._spans
        is_by_row = numbers.numel() == 1 or numbers.shape in ((rows,), (rows, 1))
        if is_by_row and not has_only_blocks:
            return numbers.reshape(-1, 1).expand(rows, 1), depth
        fits = {
            (min(high, rows), min(wide, depth))
            for high, wide in self._spans
            if numbers.shape == (-(-rows // high), -(-depth // wide))
        }
        if len(fits) != 1:
            raise layer.refuse(name, f"shape {list(stored.shape)} for a weight of {[rows, depth]}")
        ((high, wide),) = fits
        return numbers.repeat_interleave(high, dim=0)[:rows], wide


def _fp4(layer: Layer, name: str, packed: Tensor, rows: int, depth: int) -> Rows:
    """MXFP4 has a power of two for each 32 columns; NVFP4 an e4m3 for each 16, and one float."""
    _require_shape(layer, name, packed, (rows, depth // 2))
    scales = layer.get("weight_scale")
    group_size = 32 if scales.dtype == torch.uint8 else 16
    _require_shape(layer, "weight_scale", scales, (rows, -(-depth // group_size)))
    whole = None
    if group_size == 16:
        if name == "weight":
            whole = layer.get("weight_scale_2", (), (1,)).float()
        else:
            whole = 1 / layer.get("weight_global_scale", (), (1,)).float()
        whole = whole.expand(rows, 1)
    return lambda some: Quantised(
        nibbles(packed[some]), scales[some], "e2m1", group_size, super_scales=_rows_of(whole, some)
    )


def mxfp4_experts(
    tensors: Mapping[str, Tensor], name: str, count: int, rows: int, depth: int
) -> Callable[[int], Quantised]:
    """Unpacks one expert of gpt-oss's weight `name`, which is stored in blocks of 32 columns."""
    owner, _, role = name.rpartition(".")
    layer, groups = Layer(tensors, owner), (count, rows, depth // 32)
    blocks, scales = layer.get(f"{role}_blocks", (*groups, 16)), layer.get(f"{role}_scales", groups)
    for suffix, tensor in (("blocks", blocks), ("scales", scales)):
        if tensor.dtype != torch.uint8:
            raise layer.refuse(f"{role}_{suffix}", f"dtype {tensor.dtype}")
    return lambda expert: Quantised(nibbles(blocks[expert].flatten(1)), scales[expert], "e2m1", 32)


def _as_dict(config: Any) -> Mapping[str, Any]:
    settings: Mapping[str, Any] = config if isinstance(config, Mapping) else config.to_dict()
    return settings


def _allows_fp8_activations(method: str, config: Mapping[str, Any]) -> bool:
    """Whether the scheme rounds the inputs of all its FP8 layers to FP8."""

    def is_fp8(numbers: Any) -> bool:
        return bool(numbers) and (numbers.get("type"), numbers.get("num_bits", 8)) == ("float", 8)

    if method == "compressed-tensors":
        groups = [x for x in (config.get("config_groups") or {}).values() if isinstance(x, Mapping)]
        return all(is_fp8(x.get("input_activations")) for x in groups if is_fp8(x.get("weights")))
    if method == "fp8":
        return config.get("activation_scheme") in ("dynamic", "static")
    return method == "modelopt"  # Each FP8 algorithm that hotops reads does.


def _settings(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Activations keep at least the precision that the config allows, so its words on them go."""
    for key, value in config.items():
        if key not in ("input_activations", "output_activations", "kv_cache_scheme", "meta"):
            yield key, value
            if isinstance(value, Mapping):
                yield from _settings(value)


def _span(size: Any) -> tuple[int, int]:
    """The rows and columns that share a scale. auto-round calls a block a group too."""
    match size:
        case int(wide) if wide > 0 and wide % 16 == 0:
            return 1, wide
        case [int(high), int(wide)] if high > 0 and wide > 0 and wide % 16 == 0:
            return high, wide
    raise UnknownSchemeError(f"its groups of {size!r} are no integer multiple of 16")


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _codes(words: Tensor, bits: int) -> Tensor:
    return nibbles(words) if bits == 4 else words.contiguous().view(torch.uint8)


def _bits(
    layer: Layer, name: str, packed: Tensor, rows: int, depth: int, transposed: bool = False
) -> int:
    for bits in (4, 8):
        shape = (rows, _words(depth, bits))
        if packed.dtype == torch.int32 and packed.shape == (shape[::-1] if transposed else shape):
            return bits
    raise layer.refuse(name, f"shape {list(packed.shape)} for a weight of {[rows, depth]}")


def _require_shape(layer: Layer, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise layer.refuse(name, f"shape {list(tensor.shape)}, needs {list(shape)}")


def _rows_of(tensor: Tensor | None, rows: slice) -> Tensor | None:
    return None if tensor is None else tensor[rows]
