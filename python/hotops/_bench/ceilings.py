"""The most that a device can do: how fast it reads, copies and multiplies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from hotops import _control
from hotops._bench.costs import Cost
from hotops._measuring.timing import Call, time_calls
from hotops._ops.linear import linear
from hotops._packed import pack_weight

# Far more than any cache holds, and enough to hide a kernel's start and end.
STREAMED_BYTES = {"cuda": 1 << 31, "cpu": 1 << 29}
MATMUL_SIDE = {"cuda": 8192, "cpu": 512}
# Other programs take turns on a CPU's cores and memory, and a ceiling is what it does without them.
ROUNDS = {"cuda": 1, "cpu": 3}


@dataclass(frozen=True)
class Ceilings:
    read_gbps: float
    copy_gbps: float
    matmul_tflops: float
    tensor_core_read_gbps: float | None = None  # where the tier in use cannot read that way
    int8_tops: float | None = None  # on a CPU
    fp8_tflops: float | None = None  # where the tier in use multiplies in FP8

    def limit_us(self, cost: Cost) -> float:
        floats = (cost.flops - cost.int8_flops - cost.fp8_flops) / self.matmul_tflops
        floats += cost.fp8_flops / (self.fp8_tflops or self.matmul_tflops)
        integers = cost.int8_flops / (self.int8_tops or self.matmul_tflops)
        return max(cost.moved / self.read_gbps / 1e3, (floats + integers) / 1e6)


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    """Each is the best of several ops, since no one of them wins everywhere."""
    size = STREAMED_BYTES[device.type]
    read, tensor_core_read = _read_gbps(size, device)
    copy, matmul = size / copy_us(size, device) / 1e3, _matmul_tflops(device, dtype)
    # On a few SMs, the tensor cores' copy engines read far faster than plain loads can.
    if (tier := _control.hardware(device).get("tier")) == "portable":
        return Ceilings(read, copy, matmul, tensor_core_read)
    int8 = _int8_tops(device) if device.type == "cpu" else None
    fp8 = _fp8_tflops(device) if tier == "sm90" else None
    return Ceilings(max(read, tensor_core_read), copy, matmul, int8_tops=int8, fp8_tflops=fp8)


def _read_gbps(size: int, device: torch.device) -> tuple[float, float]:
    """By plain loads and, on a GPU, by the few-row products of its tensor cores."""
    matrix = torch.ones(size // 4, device=device).view(-1, 2048)
    halves = matrix.view(torch.float16)
    plain: list[Call] = [
        matrix.sum,
        partial(matrix.sum, 1),
        partial(torch.dot, *matrix.view(2, -1)),
        partial(torch.mv, matrix, matrix[0]),
    ]
    if device.type == "cpu":
        plain.append(partial(linear, halves[:1], halves))  # torch alone leaves bandwidth unused
        return size / _least_us(plain, device) / 1e3, 0
    products = [partial(torch.nn.functional.linear, halves[:rows], halves) for rows in (1, 8)]
    return size / _least_us(plain, device) / 1e3, size / _least_us(products, device) / 1e3


def _least_us(calls: Sequence[Call], device: torch.device) -> float:
    return min(time_calls([call], device) for _ in range(ROUNDS[device.type]) for call in calls)


def copy_us(moved: int, device: torch.device, copies: int = 1) -> float:
    """A plain kernel that reads half of `moved` bytes and writes the other half."""
    pairs = [torch.ones(2, moved // 8, device=device).unbind() for _ in range(copies)]
    return min(
        time_calls([partial(torch.neg, source, out=target) for source, target in pairs], device),
        time_calls([partial(target.copy_, source) for source, target in pairs], device),
    )


def _matmul_side(device: torch.device) -> int:
    cores = torch.get_num_threads() if device.type == "cpu" else 1
    return MATMUL_SIDE[device.type] * round(math.pow(cores, 1 / 3))


def _matmul_tflops(device: torch.device, dtype: torch.dtype) -> float:
    side, dtypes = _matmul_side(device), {dtype}
    if device.type == "cpu":
        dtypes.add(torch.float32)  # the fastest where there are no instructions for 16 bits
    operands = [torch.randn(2, side, side, device=device, dtype=each) for each in dtypes]
    products: list[Call] = [partial(torch.mm, x, y.T) for x, y in operands]
    if device.type == "cpu":
        products += [partial(linear, x, y) for x, y in operands]
    return 2 * side**3 / _least_us(products, device) / 1e6


def _fp8_tflops(device: torch.device) -> float:
    side, one = _matmul_side(device), torch.ones((), device=device)
    x, y = torch.randn(2, side, side, device=device, dtype=torch.bfloat16).to(torch.float8_e4m3fn)
    product = partial(torch._scaled_mm, x, y.T, one, one, out_dtype=torch.bfloat16)
    return 2 * side**3 / _least_us([partial(product, use_fast_accum=True)], device) / 1e6


def _int8_tops(device: torch.device) -> float:
    side = 2 * _matmul_side(device)
    codes = torch.ones(side, side, dtype=torch.uint8)
    weight = pack_weight(codes, torch.ones(side, 1), "int4", side, int8_activations=True)
    products: list[Call] = [partial(linear, codes.float(), weight)]
    # Without VNNI, torch's product is a plain loop that would take seconds.
    if _control.hardware(device)["isa"] == "avx512_bf16":
        products.append(partial(torch._int_mm, codes.char(), codes.char().T))
    return 2 * side**3 / _least_us(products, device) / 1e6
