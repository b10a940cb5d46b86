"""The rows of `hotops bench ops`."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, get_args

import torch

import hotops
from hotops._bench.costs import cost_of_call
from hotops._measuring import workloads
from hotops._measuring.interception import Arguments
from hotops._measuring.requests import abbreviated
from hotops._measuring.sizes import (
    DELTA_HEADS,
    HEADS,
    MIXTRAL_EXPERTS,
    QWEN_EXPERTS,
    SMALL_EXPERTS,
    VOCABULARY,
)
from hotops._measuring.timing import Call
from hotops._measuring.workloads import Experts, Inputs, Random, Routing
from hotops._models.recipes import Kind

# Inputs rotate through this much memory, so that none is still in a cache when its turn comes.
ROTATED_BYTES = {"cuda": 400_000_000, "cpu": 100_000_000}

_ELEMENTWISE = ("rms_norm", "fused_add_rms_norm", "silu_and_mul", "rotary_embedding")


class Case(NamedTuple):
    """An op, and the sizes that the workload of the same name takes."""

    phase: str
    workload: Callable[..., Inputs]
    label: str
    sizes: tuple[Any, ...]
    kind: Kind | None = None  # of its packed weights

    @property
    def op(self) -> str:
        return self.workload.__name__

    @property
    def name(self) -> str:
        return (
            f"{self.op} packed {self.kind} {self.label}" if self.kind else f"{self.op} {self.label}"
        )

    @property
    def peers_op(self) -> str:
        """A peer that has no such kernels has no function of this name."""
        if getattr(self.sizes[0], "latent", 0):
            return "latent_attention"
        return f"packed_{self.op}" if self.kind else self.op

    @property
    def is_elementwise(self) -> bool:
        return self.op in _ELEMENTWISE

    @property
    def rotates(self) -> bool:
        """One token's activations come from the kernel before, and so from the cache."""
        return not (self.is_elementwise and self.sizes[0] == 1)

    def inputs(self, device: str | torch.device, dtype: torch.dtype) -> list[Arguments]:
        """The op's keyword arguments for each call of a pass."""
        device = torch.device(device)
        options = {"kind": self.kind} if self.kind else {}
        inputs = self.workload(Random(device, dtype), *self.sizes, **options)
        first = next(inputs)
        if not self.rotates:
            return [first]
        count = math.ceil(ROTATED_BYTES[device.type] / cost_of_call(self.bind(first)).read)
        return [first, *islice(inputs, count - 1)]

    def bind(self, arguments: Arguments) -> Call:
        return partial(getattr(hotops, self.op), **arguments)

    def calls(self, device: str | torch.device, dtype: torch.dtype = torch.bfloat16) -> list[Call]:
        """What `time_calls` takes."""
        return [self.bind(arguments) for arguments in self.inputs(device, dtype)]


def find_cases(device: str | torch.device, patterns: Sequence[str] = ()) -> list[Case]:
    """The device's cases that match any of `patterns`, or all.

    A pattern is a phase, or part of a name that ends where a number does: "1 x 1" is not "1 x 1K".
    """
    cases = list(_gpu_cases() if torch.device(device).type == "cuda" else _cpu_cases())
    for pattern in patterns:
        if not any(_matches(case, pattern) for case in cases):
            ops = ", ".join(dict.fromkeys(case.op for case in cases))
            raise ValueError(f"no case matches {pattern!r}; try decode, prefill, {ops}")
    return [case for case in cases if not patterns or any(_matches(case, p) for p in patterns)]


def _matches(case: Case, pattern: str) -> bool:
    end = r"\b" if pattern[-1:].isdigit() else ""
    return pattern == case.phase or bool(re.search(re.escape(pattern) + end, case.name, re.I))


def _elementwise(tokens: int) -> Iterator[Case]:
    yield Case("decode", workloads.rms_norm, "1 x 2048", (1, 2048))
    for workload, width in (
        (workloads.rms_norm, 2048),
        (workloads.fused_add_rms_norm, 4096),
        (workloads.silu_and_mul, 512),
    ):
        yield Case("prefill", workload, f"{tokens} x {width}", (tokens, width))
    yield Case("prefill", workloads.rotary_embedding, f"B {tokens}", (tokens, HEADS["B"]))


def decode_attention(heads: str, sequences: int, length: int) -> Case:
    label = f"{heads} {sequences} x {abbreviated(length)}"
    return Case("decode", workloads.paged_attention, label, (HEADS[heads], sequences, length))


def latent_attention(heads: int, sequences: int, length: int) -> Case:
    label = f"latent, {heads} heads, {sequences} x {abbreviated(length)}"
    sizes = workloads.Heads(heads, 1, 576, latent=512), sequences, length
    return Case("decode", workloads.paged_attention, label, sizes)


def prefill_attention(heads: str, sequences: int, length: int) -> Case:
    label, sizes = f"{heads} {sequences} x {length}", (HEADS[heads], sequences, length)
    return Case("prefill", workloads.flash_attn_with_block_tables, label, sizes)


def with_fp8_cache(attention: Case) -> Case:
    return attention._replace(label=f"FP8 cache, {attention.label}", sizes=(*attention.sizes, True))


def moe(phase: str, tokens: int, experts: Experts, routing: Routing = "even") -> Case:
    label = f"batch {tokens}, {experts.number} experts"
    label += "" if routing == "even" else f", {routing}"
    return Case(phase, workloads.fused_moe, label, (tokens, experts, routing))


def linear(rows: int, inner: int, columns: int) -> Case:
    label = f"{rows} x {inner} to {columns}"
    return Case("decode", workloads.linear, label, (rows, inner, columns))


def delta_net(sequences: int) -> Case:
    sizes = DELTA_HEADS, sequences
    return Case("decode", workloads.fused_delta_net, f"batch {sequences}", sizes)


def delta_rule(sequences: int, length: int) -> Case:
    sizes = DELTA_HEADS, sequences, length
    return Case("prefill", workloads.gated_delta_rule, f"{sequences} x {length}", sizes)


def sample(sequences: int) -> Case:
    return Case("decode", workloads.sample, f"batch {sequences}", (sequences, VOCABULARY))


def _gpu_cases() -> Iterator[Case]:
    yield from _elementwise(8192)
    for sequences, length in (1, 1024), (1, 32768), (16, 4096):
        yield decode_attention("A", sequences, length)
    for sequences, length in (1, 32768), (16, 4096), (128, 4096):
        yield decode_attention("B", sequences, length)
        yield with_fp8_cache(decode_attention("B", sequences, length))
    yield with_fp8_cache(decode_attention("A", 16, 4096))
    # GLM-4.7-Flash, and DeepSeek-V3 on one of eight ranks and whole.
    yield from (latent_attention(heads, 16, 4096) for heads in (20, 16, 128))
    yield from (moe("decode", tokens, QWEN_EXPERTS) for tokens in (1, 16, 64, 256))
    for inner, columns in (2048, 12352), (4096, 2048):
        yield from (linear(rows, inner, columns) for rows in (1, 16, 64))
    yield from (delta_net(1), delta_net(64), sample(1), sample(64))
    for sequences, length in (1, 8192), (8, 1024):
        yield from (prefill_attention(heads, sequences, length) for heads in HEADS)
    yield with_fp8_cache(prefill_attention("B", 1, 8192))
    yield from (moe("prefill", 8192, QWEN_EXPERTS, routing) for routing in get_args(Routing))
    yield from (moe("prefill", 8192, MIXTRAL_EXPERTS), delta_rule(1, 8192), delta_rule(8, 1024))
    yield from _packed_cases()


def _packed_cases() -> Iterator[Case]:
    phases = {1: "decode", 16: "decode", 64: "decode", 8192: "prefill"}
    sizes: dict[Kind, tuple[int, int]] = {"block fp8": (2048, 12288), "int4": (4096, 28672)}
    for kind, size in sizes.items():
        yield from (linear(n, *size)._replace(phase=phases[n], kind=kind) for n in phases)
    for kind in "block fp8", "nvfp4":
        yield from (moe(phases[n], n, QWEN_EXPERTS)._replace(kind=kind) for n in phases)


def _cpu_cases() -> Iterator[Case]:
    yield from _elementwise(512)
    yield from (decode_attention("A", 1, 1024), decode_attention("B", 4, 1024))
    yield with_fp8_cache(decode_attention("B", 4, 1024))
    yield from (moe("decode", tokens, SMALL_EXPERTS) for tokens in (1, 16))
    yield from (linear(rows, 4096, 2048) for rows in (1, 16))
    yield from (delta_net(1), delta_net(8), sample(1))
    yield from (prefill_attention(heads, 1, 256) for heads in HEADS)
    yield with_fp8_cache(prefill_attention("B", 1, 256))
    yield from (moe("prefill", 256, SMALL_EXPERTS), delta_rule(1, 256))
