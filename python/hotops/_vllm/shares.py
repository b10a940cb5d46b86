"""Which rows and columns of a checkpoint's matrices make up one of this rank's weights."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

_QKV = {"q": 0, "k": 1, "v": 2}


class Share(NamedTuple):
    shape: tuple[int, int]  # of the stored matrix
    rows: range
    columns: range


def parts_of(owner: Any, name: str) -> list[Hashable]:
    """The keys of the shares that a weight consists of, from its first rows to its last."""
    if name == "weight":
        return list(range(len(getattr(owner, "output_sizes", [None]))))
    roles = ("w1", "w3") if name == "w13_weight" else ("w2",)
    return [(expert, role) for expert in range(len(getattr(owner, name))) for role in roles]


def shares_of_matrix(owner: Any, shard_id: Any = None) -> dict[Hashable, Share]:
    """Takes the arguments with which vLLM loads a stored matrix into a linear layer or a head."""
    if isinstance(owner, VocabParallelEmbedding):
        own, depth = owner.shard_indices, owner.embedding_dim
        rows = range(own.org_vocab_start_index, own.org_vocab_end_index)
        return {0: Share((owner.org_vocab_size, depth), rows, range(depth))}

    sizes = getattr(owner, "output_sizes", [owner.output_size])
    if isinstance(owner, QKVParallelLinear):  # Its sizes count each replica of a KV head.
        sizes = [sizes[0], *(size // owner.num_kv_head_replicas for size in sizes[1:])]
    if shard_id is None:
        parts = list(range(len(sizes)))
    else:
        parts = list(shard_id) if isinstance(shard_id, tuple) else [_QKV.get(shard_id, shard_id)]
    shape = sum(sizes[part] for part in parts), owner.input_size
    columns = _of_rank(owner, owner.input_size, owner.weight.shape[1])
    shares: dict[Hashable, Share] = {}
    first = 0
    for part in parts:
        rows = _of_rank(owner, sizes[part], owner.output_partition_sizes[part], first)
        shares[part] = Share(shape, rows, columns)
        first += sizes[part]
    return shares


def shares_of_expert(
    owner: Any, weight_name: str, shard_id: str, expert_id: int, return_success: bool = False
) -> dict[Hashable, Share]:
    """The same for routed experts. It is empty if another rank holds this one."""
    expert = expert_id if owner.expert_map is None else int(owner.expert_map[expert_id])
    if expert < 0:
        return {}
    hidden, (inner, split) = owner.w2_weight.shape[1], inner_share(owner)
    if shard_id == "w2":
        return {(expert, shard_id): Share((hidden, inner), range(hidden), split)}
    return {(expert, shard_id): Share((inner, hidden), split, range(hidden))}


def inner_share(experts: Any) -> tuple[int, range]:
    """The whole width of an expert, and this rank's part of it."""
    own = experts.w2_weight.shape[2]
    inner = own * experts.moe_config.tp_size
    return inner, _of_rank(experts.moe_config, inner, own)


def _of_rank(ranks: Any, whole: int, own: int, first: int = 0) -> range:
    """Where there are fewer shares than ranks, neighbouring ranks hold the same one."""
    start = first + whole * ranks.tp_rank // ranks.tp_size // own * own
    return range(start, start + own)
