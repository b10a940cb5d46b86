"""Random arguments for each op. A workload yields one set after another, each in new memory."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hotops._measuring.random_packed import RandomPacked
from hotops._models.recipes import Kind

Inputs = Iterator[dict[str, Any]]
Routing = Literal["even", "skewed", "half empty"]

PAGE_SIZE = 16


class Heads(NamedTuple):
    query: int
    kv: int
    size: int
    latent: int = 0  # the values are so many of the keys' columns


class DeltaHeads(NamedTuple):
    key: int
    value: int
    size: int


class Experts(NamedTuple):
    number: int
    width: int
    topk: int
    hidden: int


class Random:
    """Seeded tensors of one dtype on one device."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator(device).manual_seed(0)
        self.packed = RandomPacked(device, dtype)

    def normal(self, *shape: int, std: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        empty = torch.empty(shape, device=self.device, dtype=dtype or self.dtype)
        return empty.normal_(std=std, generator=self._generator)

    def weight(self, *shape: int, kind: Kind | None = None) -> Tensor:
        if kind:
            return self.packed.weight(kind, *shape)
        return self.normal(*shape, std=shape[-1] ** -0.5)

    def shuffled(self, count: int) -> Tensor:
        order = torch.randperm(count, device=self.device, generator=self._generator)
        return order.int()

    def starts(self, sequences: int, length: int) -> Tensor:
        return torch.arange(sequences + 1, device=self.device, dtype=torch.int32) * length


def rms_norm(random: Random, tokens: int, width: int) -> Inputs:
    weight = random.normal(width)
    while True:
        yield {"x": random.normal(tokens, width), "weight": weight}


def fused_add_rms_norm(random: Random, tokens: int, width: int) -> Inputs:
    for arguments in rms_norm(random, tokens, width):
        yield arguments | {"residual": random.normal(tokens, width)}


def silu_and_mul(random: Random, tokens: int, width: int) -> Inputs:
    while True:
        yield {"x": random.normal(tokens, 2 * width)}


def rotary_embedding(random: Random, tokens: int, heads: Heads) -> Inputs:
    angles = random.normal(tokens, heads.size // 2, dtype=torch.float32)
    shared = {
        "positions": torch.arange(tokens, device=random.device),
        "head_size": heads.size,
        "cos_sin_cache": torch.cat([angles.cos(), angles.sin()], 1),
    }
    while True:
        query = random.normal(tokens, heads.query * heads.size)
        yield shared | {"query": query, "key": random.normal(tokens, heads.kv * heads.size)}


def linear(random: Random, rows: int, inner: int, columns: int, kind: Kind | None = None) -> Inputs:
    while True:
        yield {"x": random.normal(rows, inner), "weight": random.weight(columns, inner, kind=kind)}


def _attention(
    random: Random, heads: Heads, sequences: int, length: int, new: int, fp8: bool
) -> Inputs:
    cache_dtype = torch.float8_e4m3fn if fp8 else random.dtype
    pages = sequences * -(-length // PAGE_SIZE)
    block_tables = random.shuffled(pages).view(sequences, -1)
    seq_lens = block_tables.new_full([sequences], length)

    def cache() -> Tensor:
        return random.normal(pages, PAGE_SIZE, heads.kv, heads.size).to(cache_dtype)

    while True:
        query, keys = random.normal(sequences * new, heads.query, heads.size), cache()
        yield {
            "query": query,
            "key_cache": keys,
            "value_cache": keys if heads.latent else cache(),
            "block_tables": block_tables,
            "seq_lens": seq_lens,
        } | ({"value_size": heads.latent} if heads.latent else {})


def paged_attention(
    random: Random, heads: Heads, sequences: int, length: int, fp8: bool = False
) -> Inputs:
    return _attention(random, heads, sequences, length, 1, fp8)


def flash_attn_with_block_tables(
    random: Random, heads: Heads, sequences: int, length: int, fp8: bool = False
) -> Inputs:
    shared = {"cu_seqlens_q": random.starts(sequences, length), "max_seqlen_q": length}
    for arguments in _attention(random, heads, sequences, length, length, fp8):
        yield arguments | shared


def fused_moe(
    random: Random,
    tokens: int,
    experts: Experts,
    routing: Routing = "even",
    kind: Kind | None = None,
) -> Inputs:
    """The weights stay, and the routing rotates."""
    count, width, topk, hidden = experts
    shared = {
        "w13": random.weight(count, 2 * width, hidden, kind=kind),
        "w2": random.weight(count, hidden, width, kind=kind),
        "topk": topk,
    }
    while True:
        logits = random.normal(tokens, count)
        if routing == "skewed":  # Zipf's law
            logits -= (random.shuffled(count) + 1).log()
        elif routing == "half empty":
            logits -= 100 * (random.shuffled(count) % 2)
        yield shared | {"x": random.normal(tokens, hidden), "router_logits": logits}


def _states(random: Random, heads: DeltaHeads, sequences: int) -> Tensor:
    shape = sequences, heads.value, heads.size, heads.size
    return random.normal(*shape, std=0.1, dtype=torch.float32)


def fused_delta_net(random: Random, heads: DeltaHeads, sequences: int) -> Inputs:
    channels = (2 * heads.key + heads.value) * heads.size
    shared = {
        "a": random.normal(sequences, heads.value),
        "b": random.normal(sequences, heads.value),
        "a_log": random.normal(heads.value) - 3,
        "dt_bias": random.normal(heads.value),
        "norm_weight": random.normal(heads.size),
        "slots": random.shuffled(sequences),
    }
    while True:
        yield shared | {
            "qkv": random.normal(sequences, channels),
            "z": random.normal(sequences, heads.value, heads.size),
            "conv_weight": random.weight(channels, 4),
            "conv_state": random.normal(sequences, channels, 3),
            "state": _states(random, heads, sequences),
        }


def gated_delta_rule(random: Random, heads: DeltaHeads, sequences: int, length: int) -> Inputs:
    """Decays reach from none to speak of to a few tokens' memory, as in a trained model."""
    tokens = sequences * length
    rates = torch.logspace(-5, 0, heads.value, device=random.device)
    shared = {"slots": random.shuffled(sequences), "cu_seqlens": random.starts(sequences, length)}
    while True:
        a, b = random.normal(2, tokens, heads.value, dtype=torch.float32)
        yield shared | {
            "q": random.normal(tokens, heads.key, heads.size),
            "k": random.normal(tokens, heads.key, heads.size),
            "v": random.normal(tokens, heads.value, heads.size),
            "g": -rates * torch.nn.functional.softplus(a),
            "beta": b.sigmoid(),
            "state": _states(random, heads, sequences),
        }


def sample(random: Random, sequences: int, vocabulary: int) -> Inputs:
    seeds, offsets = (random.shuffled(sequences).long() for _ in range(2))
    shared = {"seeds": seeds, "offsets": offsets, "top_k": 20, "top_p": 0.95}
    while True:
        yield shared | {"logits": random.normal(sequences, vocabulary, std=2)}
