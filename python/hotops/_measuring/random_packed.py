"""Random packed weights, made quickly on any device.

Packing runs on the CPU, and would take minutes for a large model. But a packed matrix is a run of
slabs that stand alone, so a few hundred are packed, and the device copies them in a random order.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hotops._models.recipes import GROUP_SIZE, Kind
from hotops._packed import SLAB_ROWS, Format, PackedWeight, Quantised

SPREAD = 0.02  # of a weight, as transformers draws it
# The standard deviations of the values that `random_codes` stands for.
CODE_SPREADS = {"e4m3": 96.0, "e2m1": 2.93, "int4": 4.32}

_POOL_SLABS = 256
_DISTINCT_HEAD_SLABS = 1024


def random_codes(encoding: str, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """A code in each byte. Their values have a mean of zero, and none is NaN."""
    if encoding == "e4m3":
        values = torch.empty(shape, dtype=torch.bfloat16, device=generator.device)
        values.normal_(std=CODE_SPREADS[encoding], generator=generator).clamp_(-448, 448)
        return values.to(torch.float8_e4m3fn).view(torch.uint8)
    codes = torch.empty(shape, dtype=torch.uint8, device=generator.device)
    return codes.random_(int(encoding == "int4"), 16, generator=generator)


class RandomPacked:
    """Seeded weights, in the formats that the loaders give to each kind of checkpoint."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        rounding_encodings: tuple[str, ...] | None = None,
    ) -> None:
        self._device, self._dtype = device, dtype
        by_default = ("e4m3", "int4") if device.type == "cpu" else ("e4m3",)
        self._rounding = by_default if rounding_encodings is None else rounding_encodings
        self._generator = torch.Generator(device).manual_seed(0)
        self._pools: dict[tuple[Kind, int], tuple[Tensor, Format]] = {}

    def weight(self, kind: Kind, *shape: int) -> PackedWeight:
        if (key := (kind, shape[-1])) not in self._pools:
            self._pools[key] = self._slabs(*key, _POOL_SLABS, SPREAD)
        pool, format = self._pools[key]
        slabs = self._drawn(pool, torch.Size(shape[:-2]).numel() * -(-shape[-2] // SLAB_ROWS))
        return self._wrapped(slabs, format, shape)

    def head(self, kind: Kind, rows: int, depth: int) -> PackedWeight:
        """Equal rows would tie, so the rows that repeat are too small to be among the likeliest."""
        count = -(-rows // SLAB_ROWS)
        small, format = self._slabs(kind, depth, min(count, _POOL_SLABS), SPREAD / 4)
        distinct, _ = self._slabs(kind, depth, min(count, _DISTINCT_HEAD_SLABS), SPREAD)
        slabs = self._drawn(small, count)
        places = torch.randperm(count, device=self._device, generator=self._generator)
        slabs[places[: len(distinct)]] = distinct
        return self._wrapped(slabs, format, (rows, depth))

    def like(self, name: str, kind: Kind, old: Tensor) -> PackedWeight:
        """For the model's parameter of that name."""
        return (self.head if "lm_head" in name else self.weight)(kind, *old.shape)

    def nbytes(self, kind: Kind, *shape: int) -> int:
        format = self._matrix(kind, 1, shape[-1], SPREAD).format(False)._replace(rows=shape[-2])
        return torch.Size(shape[:-2]).numel() * format.nbytes

    def _drawn(self, pool: Tensor, count: int) -> Tensor:
        ids = torch.randint(len(pool), [count], device=self._device, generator=self._generator)
        return pool.index_select(0, ids)

    def _wrapped(self, slabs: Tensor, format: Format, shape: Sequence[int]) -> PackedWeight:
        format = format._replace(rows=shape[-2])
        return PackedWeight(slabs.view(*shape[:-2], format.nbytes), format, self._dtype)

    def _slabs(self, kind: Kind, depth: int, count: int, spread: float) -> tuple[Tensor, Format]:
        matrix = self._matrix(kind, count * SLAB_ROWS, depth, spread)
        format = matrix.format(("int4" if kind == "mxfp4" else matrix.encoding) in self._rounding)
        packed = torch.empty(format.nbytes, dtype=torch.uint8, device="cpu")
        matrix.pack_into(packed, format)
        return packed.to(self._device).view(count, -1), format

    def _matrix(self, kind: Kind, rows: int, depth: int, spread: float) -> Quantised:
        encoding = {"nvfp4": "e2m1", "mxfp4": "e2m1", "int4": "int4"}.get(kind, "e4m3")
        codes = random_codes(encoding, (rows, depth), self._generator)
        scale = spread / CODE_SPREADS[encoding]
        whole = torch.full((rows, 1), scale, dtype=torch.float32, device=self._device)
        if kind == "tensor fp8":
            return Quantised(codes, whole, encoding, depth)
        if kind == "mxfp4":  # Its scales are powers of two, by their exponents plus 127.
            exponents = codes.new_full((rows, -(-depth // 32)), 127 + round(math.log2(scale)))
            return Quantised(codes, exponents, encoding, 32)
        group_size = 16 if kind == "nvfp4" else GROUP_SIZE
        # The rows of a block share its scale.
        factors = whole.new_empty(1 if kind == "block fp8" else rows, -(-depth // group_size))
        factors = factors.uniform_(0.75, 1.25, generator=self._generator).expand(rows, -1)
        if kind == "nvfp4":
            scales = (factors * 256).to(torch.float8_e4m3fn)
            return Quantised(codes, scales, encoding, group_size, super_scales=whole / 256)
        dtype = torch.float16 if kind == "int4" else torch.bfloat16
        return Quantised(codes, (factors * scale).to(dtype), encoding, group_size)
