"""The places in vLLM's source that hold a tuning constant, and how each takes a policy.

A site's function also recognises the code that it writes.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import libcst as cst

from hotops._vllm_patch import syntax, tree
from hotops._vllm_patch.selection import Policies, moe_config
from hotops._vllm_patch.syntax import Edits, at_most, code, find_all, find_function, number, set_to


@dataclass(frozen=True)
class Context:
    policies: Policies
    allow_split: bool
    custom_ops: cst.Module | None


@dataclass(frozen=True)
class Finding:
    edits: Edits  # each node of the site and what it should be; empty if the site is not there
    why: str
    left_alone: bool = False


@dataclass(frozen=True)
class Site:
    name: str
    files: tuple[str, ...]  # it is in the first that exists
    find: Callable[[cst.Module, Context], Finding]


def _partition_size(module: cst.Module, context: Context) -> Finding:
    keys = context.policies["decode"]["partition_keys"]
    values = [x for x in syntax.values_of(module, "_PARTITION_SIZE") if number(x)]
    why = (
        f"it sizes the buffers of a kernel compiled for {keys} keys a partition, so it is only "
        "ever lowered"
    )
    return Finding({value: at_most(value, keys) for value in values}, why)


_ONE_PASS = "max_seq_len <= {} and (max_num_partitions == 1 or num_seqs * num_heads > {})"


def _one_pass_or_split(module: cst.Module, context: Context) -> Finding:
    policy = context.policies["decode"]
    limits = (policy["one_pass_keys"], policy["filling_blocks"])
    function = find_function(module, "forward_decode")
    if not (choices := syntax.values_of(function, "use_v1")):
        return Finding({}, policy["why"])
    choice = choices[-1]
    bounds = _bounds_of(choice)

    obstacle = None
    if not bounds:
        obstacle = f"the tree forces the choice with use_v1 = {code(choice)}"
    elif not _has_split_kernel(function, context.custom_ops):
        obstacle = "the tree lacks the split kernel, paged_attention_v2"
    if obstacle and not context.allow_split:
        why = f"{obstacle}; pass --allow-split if both kernels work on this card"
        return Finding({choice: choice}, why, left_alone=True)

    if bounds:
        edits: Edits = {x: set_to(x, limit) for x, limit in zip(bounds, limits, strict=True)}
        return Finding({choice: syntax.replace(choice, edits)}, policy["why"])
    wanted = cst.parse_expression(_ONE_PASS.format(*limits))
    if not syntax.names_in(wanted) <= syntax.names_in(function):
        return Finding({choice: choice}, "the tree lacks the sizes to choose by", left_alone=True)
    return Finding({choice: wanted}, policy["why"])


def _bounds_of(choice: cst.BaseExpression) -> list[cst.BaseExpression]:
    """The longest context and the filling batch, if the choice is vLLM's own heuristic."""
    bounds = [test.comparator for test in find_all(choice, cst.ComparisonTarget)]
    if len(bounds) == 3 and code(choice) == _ONE_PASS.format(*map(code, bounds[::2])):
        return bounds[::2]
    return []


def _has_split_kernel(caller: cst.FunctionDef | None, custom_ops: cst.Module | None) -> bool:
    name = "paged_attention_v2"
    if name not in syntax.names_in(caller) or custom_ops is None:
        return False
    kernel = find_function(custom_ops, name)
    if kernel is None or next(find_all(kernel.body, cst.Call), None) is None:
        return False
    lines = [line for line in kernel.body.body if not isinstance(line, cst.BaseCompoundStatement)]
    return not any(True for line in lines for _ in find_all(line, cst.Raise))


_TILE_NAMES = ("BLOCK", "BASE_BLOCK")


def _prefill_constant(module: cst.Module, names: tuple[str, ...], value: int) -> Edits:
    """A value that holds only under some condition has its reason, so it is never raised."""
    launcher = find_function(module, "context_attention_fwd")
    if launcher is None:
        return {}
    edits: Edits = {x: at_most(x, value) for x in syntax.values_of(launcher, *names) if number(x)}
    for scope in (module, launcher):
        for node in syntax.unconditional_values_of(scope, *names):
            if syntax.names_in(node).isdisjoint(names):
                edits[node] = set_to(node, value)
    return edits


def _prefill_tile(module: cst.Module, context: Context) -> Finding:
    tile, smallest = context.policies["prefill"], context.policies["smallest_tile"]
    launcher = find_function(module, "context_attention_fwd")
    edits = _prefill_constant(module, _TILE_NAMES, tile["rows"])
    # The last is the step through cached keys, which are addressed one by one.
    sides = syntax.values_of(launcher, "BLOCK_M", "BLOCK_N", "TRITON_BLOCK_SIZE")
    edits |= {side: at_most(side, tile["rows"]) for side in sides if number(side)}
    # vLLM halves the tile for float32, which must not take it below what Triton accepts.
    for value in syntax.values_of(launcher, *_TILE_NAMES):
        if re.search(r"BLOCK // 2\b", code(value)):
            is_safe = tile["rows"] > smallest or syntax.is_call(value, "max")
            floored = syntax.call("max", value, cst.Integer(str(smallest)))
            edits[value] = value if is_safe else floored
    return Finding(edits, f"{tile['why']} ({tile['shared_bytes']} bytes)")


def _prefill_warps(module: cst.Module, context: Context) -> Finding:
    tile = context.policies["prefill"]
    edits = _prefill_constant(module, ("NUM_WARPS", "num_warps"), tile["warps"])
    for argument in find_all(find_function(module, "context_attention_fwd"), cst.Arg):
        if argument.keyword and argument.keyword.value == "num_warps" and number(argument.value):
            edits[argument.value] = at_most(argument.value, tile["warps"])
    lanes = context.policies["hardware"]["lanes"]
    return Finding(edits, f"{tile['threads']} threads share the tile, in warps of {lanes} lanes")


def _autotune_list(module: cst.Module, context: Context) -> Finding:
    tiles = context.policies["autotune"]
    edits: Edits = {}
    for configs in find_all(module, cst.List):
        items = configs.elements
        if not (items and all(syntax.is_call(item.value, "Config") for item in items)):
            continue
        # The first is the pattern, since forks differ in the other keys that their Triton takes.
        first = cst.ensure_type(items[0].value, cst.Call)
        sizes = next(find_all(first, cst.Dict), None)
        if sizes is None or "BLOCK_M" not in syntax.entries(sizes):
            continue
        elements = []
        for tile in tiles:
            sized = syntax.with_entries(
                sizes, {"BLOCK_M": tile["rows"], "BLOCK_N": tile["columns"]}
            )
            config = syntax.with_keywords(
                syntax.replace(first, {sizes: sized}),
                {"num_stages": tile["stages"], "num_warps": tile["warps"]},
            )
            comma = items[-1].comma if tile is tiles[-1] else syntax.separator(items)
            elements.append(cst.Element(config, comma))
        edits[configs] = configs.with_changes(elements=elements)
    return Finding(edits, tiles[0]["why"])


def _moe_tile(batch: str, module: cst.Module, context: Context) -> Finding:
    tile = context.policies[batch]
    function = find_function(module, "get_default_config")
    branches = [x for x in find_all(function, cst.If) if re.search(r"\bM <= E\b", code(x.test))]
    values = []
    if function and batch == "large_batch":
        values = syntax.unconditional_values_of(function, "config")
    for branch in branches:
        if batch == "small_batch":
            values += syntax.values_of(branch.body, "config")
        elif isinstance(branch.orelse, cst.Else):
            values += syntax.values_of(branch.orelse, "config")
    edits: Edits = {
        value: syntax.with_entries(value, moe_config(tile))
        for value in values
        if isinstance(value, cst.Dict) and "BLOCK_SIZE_K" in syntax.entries(value)
    }
    if edits and batch == "large_batch":
        # A fork may go on to replace single sizes, which must not outgrow the tile.
        sizes = {f"config[{key!r}]": x for key, x in moe_config(tile).items()}
        for node in find_all(function, cst.Assign):
            if size := sizes.get(code(node.targets[0].target)):
                edits[node.value] = at_most(node.value, size)
    return Finding(edits, f"{tile['why']} ({tile['shared_bytes']} bytes in float32)")


def _shared_memory_limit(module: cst.Module, context: Context) -> Finding:
    limit = context.policies["hardware"]["shared_bytes_per_block"]
    function = find_function(module, "get_max_shared_memory_per_block_device_attribute")
    why = "what a block may use, or less if the device says so"
    edits: Edits = {}
    for value in filter(None, (node.value for node in find_all(function, cst.Return))):
        last = value.args[-1].value if isinstance(value, cst.Call) and value.args else None
        if declared := number(value):
            edits[value] = set_to(value, limit)
            why = "what a block may use"
            if declared < limit:
                why += f"; if the {declared} that the tree declares is real, name a profile with it"
        elif syntax.is_call(value, "min") and last and number(last):
            edits[value] = syntax.replace(value, {last: set_to(last, limit)})
        else:
            edits[value] = syntax.call("min", value, cst.Integer(str(limit)))
    return Finding(edits, why)


MOE_LARGE_BATCH = Site("MoE tile, large batches", tree.MOE, partial(_moe_tile, "large_batch"))
SITES = (
    Site("decode partition size", tree.DECODE, _partition_size),
    Site("one pass or split", tree.DECODE, _one_pass_or_split),
    Site("prefill tile", tree.PREFILL, _prefill_tile),
    Site("prefill warps", tree.PREFILL, _prefill_warps),
    Site("flash attention autotune list", tree.FLASH_ATTENTION, _autotune_list),
    MOE_LARGE_BATCH,
    Site("MoE tile, small batches", tree.MOE, partial(_moe_tile, "small_batch")),
    Site("shared-memory limit", tree.CUSTOM_OPS, _shared_memory_limit),
)
