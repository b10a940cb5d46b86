"""The device that a benchmark runs on, and the most that it can do."""

import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from hotops import __version__, _control
from hotops._bench.costs import Cost
from hotops._bench.timing import Call, time_calls
from hotops._ops.linear import linear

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

    def limit_us(self, cost: Cost) -> float:
        return max(cost.moved / self.read_gbps / 1e3, cost.flops / self.matmul_tflops / 1e6)


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    """Each is the best of several ops, since no one of them wins everywhere."""
    size = STREAMED_BYTES[device.type]
    read, tensor_core_read = _read_gbps(size, device)
    copy, matmul = size / copy_us(size, device) / 1e3, _matmul_tflops(device, dtype)
    # On a few SMs, the tensor cores' copy engines read far faster than plain loads can.
    if _control.hardware(device).get("tier") == "portable":
        return Ceilings(read, copy, matmul, tensor_core_read)
    return Ceilings(max(read, tensor_core_read), copy, matmul)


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


def _matmul_tflops(device: torch.device, dtype: torch.dtype) -> float:
    side, dtypes = MATMUL_SIDE[device.type], {dtype}
    if device.type == "cpu":
        side *= round(torch.get_num_threads() ** (1 / 3))
        dtypes.add(torch.float32)  # the fastest where there are no instructions for 16 bits
    operands = [torch.randn(2, side, side, device=device, dtype=each) for each in dtypes]
    products: list[Call] = [partial(torch.mm, x, y.T) for x, y in operands]
    if device.type == "cpu":
        products += [partial(linear, x, y) for x, y in operands]
    return 2 * side**3 / _least_us(products, device) / 1e6


def describe(device: torch.device) -> dict[str, Any]:
    """What a reader needs to know about where a result comes from."""
    hardware = _control.hardware(device)
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"{platform.machine()} CPU ({hardware['isa']}, {torch.get_num_threads()} threads)"
    versions = {"hotops": __version__, "torch": str(torch.__version__)}
    return {"device": name, "hardware": hardware, "versions": versions}


@contextmanager
def confined(device: torch.device, sms: int | None) -> Iterator[None]:
    """Makes `device` current and, given `sms`, queues all work on that many of its SMs."""
    if device.type == "cpu":
        if sms is not None:
            raise ValueError("--sms needs a GPU")
        yield
        return
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        with torch.cuda.stream(None if sms is None else _green_stream(device, sms)[0]):
            yield
        torch.cuda.synchronize()


@cache  # The allocator remembers a stream, so its context must last as long as the process.
def _green_stream(device: torch.device, sms: int) -> tuple[Any, object]:
    available = torch.cuda.get_device_properties(device).multi_processor_count
    if not 0 < sms <= available:
        raise ValueError(f"--sms is {sms}, but the card has {available} SMs")
    context: Any = torch.cuda.GreenContext.create(
        num_sms=sms, device_id=torch.cuda.current_device()
    )
    return context.Stream(), context
