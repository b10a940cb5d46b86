"""Quantised weights, as tensors that the ops take wherever they take a weight."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from hotops._native import as_refused, binding

ENCODINGS = ("int4", "int5", "int6", "int8", "e4m3", "e2m1")
SLAB_ROWS = 16  # Rows are packed in runs of this many.

_OFFSETS = (None, "zero_points", "mins")
# By the numbers of the core's `DType`. It refuses the one that stands for any other.
_OTHER_DTYPE = 10
_DTYPES = {
    torch.float32: 0,
    torch.float16: 1,
    torch.bfloat16: 2,
    torch.int8: 7,
    torch.uint8: 8,
    torch.float8_e4m3fn: 11,
}

binding.hotops_packed_bytes.restype = ctypes.c_int64
_aten = torch.ops.aten


class Format(NamedTuple):
    """What the core needs to read a packed matrix; see `src/torch/formats.cpp`."""

    rows: int
    depth: int
    encoding: int
    offsets: int
    scale_dtype: int
    super_dtype: int
    int8_activations: int
    group_size: int
    super_group_size: int
    fp8_activations: int

    @property
    def nbytes(self) -> int:
        size: int = binding.hotops_packed_bytes((ctypes.c_int64 * len(self))(*self))
        if size < 0:
            raise ValueError(binding.hotops_last_refusal().decode())
        return size


class Quantised(NamedTuple):
    """A matrix before it is packed. These are the arguments of `pack_weight`."""

    codes: Tensor
    scales: Tensor
    encoding: str
    group_size: int
    zero_points: Tensor | None = None
    mins: Tensor | None = None
    super_scales: Tensor | None = None
    super_mins: Tensor | None = None
    super_group_size: int = 0

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def format(self, rounds_inputs: bool) -> Format:
        """Products may round their inputs to e4m3 if that is the encoding, and else to int8."""
        if self.encoding not in ENCODINGS:
            raise ValueError(
                f"pack_weight: encoding is {self.encoding!r}, needs one of {ENCODINGS}"
            )
        if self.codes.ndim != 2:
            raise ValueError(f"pack_weight: codes has shape {list(self.shape)}, needs [N, K]")
        offsets = "mins" if self.mins is not None else None
        offsets = "zero_points" if self.zero_points is not None else offsets
        has_super = self.super_scales is not None
        super_dtype = torch.float32 if self.super_scales is None else self.super_scales.dtype
        return Format(
            len(self.codes),
            self.shape[1],
            ENCODINGS.index(self.encoding),
            _OFFSETS.index(offsets),
            _DTYPES.get(self.scales.dtype, _OTHER_DTYPE),
            _DTYPES.get(super_dtype, _OTHER_DTYPE),
            int(rounds_inputs and self.encoding != "e4m3"),
            self.group_size,
            (self.super_group_size or self.shape[1]) if has_super else 0,
            int(rounds_inputs and self.encoding == "e4m3"),
        )

    def pack_into(self, out: Tensor, format: Format) -> None:
        """`out` has the bytes that `format` needs, on the CPU."""
        parts = self.zero_points, self.mins, self.super_scales, self.super_mins
        on_cpu = [None if part is None else part.cpu() for part in (self.scales, *parts)]
        try:
            torch.ops.hotops_loading.pack_weight(
                out, self.codes.cpu().contiguous(), *on_cpu, format
            )
        except RuntimeError as error:
            raise as_refused(error) or error from None


def pack_weight(
    codes: Tensor,
    scales: Tensor,
    encoding: str,
    group_size: int,
    *,
    zero_points: Tensor | None = None,
    mins: Tensor | None = None,
    super_scales: Tensor | None = None,
    super_mins: Tensor | None = None,
    super_group_size: int = 0,
    int8_activations: bool = False,
    fp8_activations: bool = False,
    dtype: torch.dtype = torch.bfloat16,
) -> "PackedWeight":
    """Packs `super_scale * scale * (code - zero_point) - super_min * min`.

    `codes` is uint8 `[N, K]`, or `[E, N, K]` for experts, with one code in each byte.
    """
    parts = zero_points, mins, super_scales, super_mins
    whole = Quantised(codes, scales, encoding, group_size, *parts, super_group_size)
    matrices = [whole]
    if codes.ndim == 3:
        for name, part in whole._asdict().items():
            if isinstance(part, Tensor) and (part.shape[:1] != codes.shape[:1] or not len(part)):
                raise ValueError(
                    f"pack_weight: {name} needs a matrix for each of 1 or more experts"
                )
        matrices = [map_parts(whole, lambda part, e=e: part[e]) for e in range(len(codes))]  # type: ignore[misc]
    rounding = {"int8_activations": int(int8_activations), "fp8_activations": int(fp8_activations)}
    format = matrices[0].format(False)._replace(**rounding)
    packed = torch.empty(len(matrices), format.nbytes, dtype=torch.uint8, device="cpu")
    for matrix, out in zip(matrices, packed, strict=True):
        matrix.pack_into(out, format)
    return PackedWeight((packed if codes.ndim == 3 else packed[0]).to(codes.device), format, dtype)


def map_parts(matrix: Quantised, function: Callable[[Tensor], Tensor]) -> Quantised:
    return Quantised._make(function(part) if isinstance(part, Tensor) else part for part in matrix)


class PackedWeight(Tensor):
    """A quantised `[N, K]` or `[E, N, K]`, which `pack_weight` makes.

    It has the shape and dtype of the weight that it stands for, and `nbytes` is its real size. It
    can be moved, cloned and indexed by expert, and torch's `linear` and `embedding` take it.
    `x @ weight.mT` works too.
    """

    _bytes: Tensor
    _format: Format

    def __new__(cls, packed: Tensor, format: Format, dtype: torch.dtype) -> "PackedWeight":
        shape = (*packed.shape[:-1], *cls._axes(format))
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=packed.device)
        self._bytes, self._format = packed, format
        return self

    def __init__(self, packed: Tensor, format: Format, dtype: torch.dtype) -> None:
        pass

    @staticmethod
    def _axes(format: Format) -> tuple[int, int]:
        return format.rows, format.depth

    @property
    def mT(self) -> "PackedWeight":  # type: ignore[override]  # noqa: N802
        cls = TransposedWeight if type(self) is PackedWeight else PackedWeight
        with torch.inference_mode(self.is_inference()):
            return cls(self._bytes, self._format, self.dtype)

    @property
    def encoding(self) -> str:
        return ENCODINGS[self._format.encoding]

    @property
    def int8_activations(self) -> bool:
        return bool(self._format.int8_activations)

    @property
    def fp8_activations(self) -> bool:
        return bool(self._format.fp8_activations)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self._bytes.nbytes

    def data_ptr(self) -> int:
        return self._bytes.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        """The same memory as `_bytes`, in another object: torch.compile refuses an alias."""
        if type(self._bytes) is not Tensor or self.is_meta:
            return super().untyped_storage()
        return self._bytes.untyped_storage()[:]  # type: ignore[no-any-return]

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The plain tensor, in `dtype` or else in this one's."""
        dtype = dtype or self.dtype
        written = torch.float32 if dtype == torch.float64 else dtype
        out = self._bytes.new_empty(self.shape, dtype=written)
        ids = torch.arange(self._format.rows, device=out.device)
        for rows, matrix in (
            [(out, self._bytes)] if out.ndim == 2 else zip(out, self._bytes, strict=True)
        ):
            torch.ops.hotops.embedding(rows, ids, matrix, self._format)
        return out.to(dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.encoding}, shape={list(self.shape)}, device='{self.device}')"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("hotops' packed weights cannot be saved; keep the checkpoint instead")

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        copy = type(self)(self._bytes.clone(), self._format, self.dtype)
        vars(copy).update(vars(self), _bytes=copy._bytes)  # it may be marked as a parameter
        return copy

    # With these two, `Module.to` swaps the whole tensor, and not only its storage.
    def __tensor_flatten__(self) -> tuple[list[str], object]:
        return ["_bytes"], (self._format, self.dtype)

    @classmethod
    def __tensor_unflatten__(
        cls, inner: dict[str, Tensor], rest: Any, *_: object
    ) -> "PackedWeight":
        return cls(inner["_bytes"], *rest)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "namespace", None) == "hotops" and _takes_weights(func):
            formats: list[int] = []
            return func(*_unwrapped(args, formats), formats=formats, **kwargs)
        if cls is TransposedWeight:
            if (
                func in (torch.matmul, Tensor.matmul, Tensor.__matmul__)
                and args[1].ndim == 2
                and isinstance(args[1], cls)
            ):
                return _linear(args[0], args[1].mT)
        elif func is functional.linear:
            return _linear(*args, **kwargs)
        elif func is functional.embedding:
            return _embedding(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        self, kwargs = args[0], kwargs or {}
        if op in (_aten.detach.default, _aten.alias.default):
            return self._view(self._bytes, self._format)
        if op is _aten.select.int and args[1] == 0 and self.ndim == 3:
            return self._view(self._bytes[args[2]], self._format)
        splits_rows = op is _aten.split.Tensor and self.ndim == 2 and args[2:] in ((), (0,))
        if (
            splits_rows
            and cls is PackedWeight
            and args[1] % SLAB_ROWS == 0
            and len(self) % args[1] == 0
        ):
            part = self._format._replace(rows=args[1])
            return [self._view(packed, part) for packed in self._bytes.split(part.nbytes)]
        if op in (_aten.clone.default, _aten._to_copy.default):
            dtype, device = kwargs.get("dtype") or self.dtype, kwargs.get("device") or self.device
            if dtype.is_floating_point:
                packed = self._bytes.to(device, copy=op is _aten.clone.default)
                return cls(packed, self._format, dtype)
        if op.overloadpacket in (_aten.to, _aten.chunk):  # Inference mode does not decompose them.
            return op.decompose(*args, **kwargs)
        raise NotImplementedError(f"{op} takes no packed weight; call its dequantize() first")

    def _view(self, packed: Tensor, format: Format) -> "PackedWeight":
        with torch.inference_mode(self.is_inference()):  # A view must be of its base's kind.
            return type(self)(packed, format, self.dtype)


class TransposedWeight(PackedWeight):
    """The `mT` of a packed weight, for modules that hold their matrices as `[in, out]`."""

    @staticmethod
    def _axes(format: Format) -> tuple[int, int]:
        return format.depth, format.rows

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.mT.dequantize(dtype).mT


def stored_bytes(weight: Tensor) -> int:
    """A sparse tensor has no `nbytes`."""
    return weight.nbytes if isinstance(weight, PackedWeight) else weight.numel() * weight.itemsize


def _takes_weights(op: Any) -> bool:
    return bool(op._schema.arguments[-1].name == "formats")


def _unwrapped(values: Sequence[Any], formats: list[int]) -> list[Any]:
    """Replaces each packed weight by its bytes, and appends its format."""
    unwrapped = []
    for value in values:
        if isinstance(value, TransposedWeight):
            raise ValueError("a packed weight is transposed; the ops take its mT")
        if isinstance(value, PackedWeight):
            formats += value._format
            value = value._bytes
        unwrapped.append(_unwrapped(value, formats) if isinstance(value, list) else value)
    return unwrapped


def _linear(input: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    from hotops._ops.linear import linear

    tracked = input.requires_grad or (bias is not None and bias.requires_grad)
    if (tracked and torch.is_grad_enabled()) or torch.is_autocast_enabled(input.device.type):
        return functional.linear(input, weight.dequantize(), bias)
    return linear(input.contiguous(), weight, bias)


def _embedding(
    input: Tensor, weight: PackedWeight, max_norm: float | None = None, **_: object
) -> Tensor:
    from hotops._ops.embedding import embedding

    if max_norm is not None:
        raise NotImplementedError("max_norm would have to rewrite a packed weight")
    return embedding(input.reshape(-1), weight).view(*input.shape, weight.shape[1])
