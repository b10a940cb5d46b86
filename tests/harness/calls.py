"""Random calls of each op, at realistic magnitudes and with NaN in all memory that is not live.

Keywords that a builder does not know go to the op.
"""

from itertools import accumulate

import torch

from harness.call import Call
from hotops import SharedExpert, reference

FAR_PAST_THE_END = 2**30


def normal(dtype, *shape, scale=1.0):
    return (scale * torch.randn(shape)).to(dtype)


def projection(dtype, *shape):
    return normal(dtype, *shape, scale=shape[-1] ** -0.5)


def nans(dtype, *shape):
    return torch.full(shape, torch.nan, dtype=dtype)


def indices(values):
    return torch.tensor(values, dtype=torch.int32)


def starts(lengths):
    return indices([0, *accumulate(lengths)])


def rms_norm(dtype, shape, weight_dtype=None, gated=False, **options):
    return Call(
        "rms_norm",
        x=normal(dtype, *shape, scale=3),
        weight=normal(weight_dtype or dtype, shape[-1]),
        gate=normal(dtype, *shape, scale=2) if gated else None,
        **options,
    )


def rms_norm_then_add(dtype, shape, scale_dtype=None, **options):
    scale = scale_dtype and torch.tensor([0.3], dtype=scale_dtype)
    return rms_norm(dtype, shape, residual=normal(dtype, *shape), scale=scale, **options)


def fused_add_rms_norm(dtype, shape, weight_dtype=None, **options):
    return Call(
        "fused_add_rms_norm",
        x=normal(dtype, *shape),
        residual=normal(dtype, *shape, scale=3),
        weight=normal(weight_dtype or dtype, shape[-1]),
        **options,
    )


def activation(dtype, shape, kind="silu", **options):
    """`shape` is the result's; `kind` is "silu", "gelu" or "gelu_tanh"."""
    x = normal(dtype, *shape[:-1], 2 * shape[-1], scale=2)
    if kind == "gelu_tanh":
        return Call("gelu_and_mul", x=x, approximate="tanh", **options)
    return Call(f"{kind}_and_mul", x=x, **options)


def linear(dtype, rows, inner, columns, biased=False, **options):
    """`rows` is a count or the leading axes."""
    return Call(
        "linear",
        x=normal(dtype, *([rows] if isinstance(rows, int) else rows), inner),
        weight=projection(dtype, columns, inner),
        bias=normal(dtype, columns) if biased else None,
        **options,
    )


def lora(dtype, tokens, inner, widths, ranks=16, adapters=3, weight_dtype=None, gap=0, **options):
    """`tokens` is a count or each one's index. `gap` columns precede each slice and end `y`.

    With `adapters` of None, there is one and no indices.
    """
    chosen = torch.randint(-1, adapters or 1, [tokens]) if isinstance(tokens, int) else tokens
    chosen = torch.as_tensor(chosen)
    ranks = [ranks] * len(widths) if isinstance(ranks, int) else ranks

    def stacked(*shape):
        weights = projection(weight_dtype or dtype, adapters or 1, *shape)
        unused = [i for i in range(adapters or 0) if i not in chosen]
        return weights.index_fill_(0, torch.tensor(unused, dtype=torch.int64), torch.nan)

    *first_columns, width = accumulate([gap, *(width + gap for width in widths)])
    return Call(
        "lora",
        x=normal(dtype, len(chosen), inner),
        y=normal(dtype, len(chosen), width),
        lora_a=[stacked(rank, inner) for rank in ranks],
        lora_b=[stacked(*shape) for shape in zip(widths, ranks, strict=True)],
        indices=chosen if adapters else None,
        starts=first_columns if gap else (),
        **options,
    )


def fused_linear(dtype, rows, inner, widths, extras=(), **options):
    """`extras` names the optional tensors to pass."""
    optional = {
        "biases": [normal(dtype, width) for width in widths],
        "norm_weight": normal(dtype, inner),
        "norm_out": nans(dtype, rows, inner),
        "residual": normal(dtype, rows, sum(widths)),
    }
    return Call(
        "fused_linear",
        x=normal(dtype, rows, inner, scale=3 if "norm_weight" in extras else 1),
        weights=[projection(dtype, width, inner) for width in widths],
        **{name: optional[name] for name in extras},
        **options,
    )


def embedding(dtype, tokens, vocabulary, width):
    return Call(
        "embedding",
        ids=torch.randint(vocabulary, [tokens]),
        weight=normal(dtype, vocabulary, width),
    )


def cos_sin_cache(dtype, positions, rotated):
    angles = torch.arange(positions)[:, None] * 1e4 ** -(torch.arange(0, rotated, 2) / rotated)
    return torch.cat([angles.cos(), angles.sin()], dim=1).to(dtype)


def rotary_embedding(dtype, tokens, heads, head_size, rotated=None, table_dtype=None, **options):
    return Call(
        "rotary_embedding",
        positions=torch.randint(200, [tokens]),
        query=normal(dtype, tokens, heads[0], head_size),
        key=normal(dtype, tokens, heads[1], head_size),
        head_size=head_size,
        cos_sin_cache=cos_sin_cache(table_dtype or dtype, 200, rotated or head_size),
        **options,
    )


def reshape_and_cache(dtype, tokens, kv_heads, head_size, block_size=16):
    """Every fifth token is padding."""
    blocks = tokens // block_size + 2
    slots = torch.randperm(blocks * block_size)[:tokens]
    slots[4::5] = -1
    return Call(
        "reshape_and_cache",
        key=normal(dtype, tokens, kv_heads, head_size),
        value=normal(dtype, tokens, kv_heads, head_size),
        key_cache=normal(dtype, blocks, block_size, kv_heads, head_size),
        value_cache=nans(dtype, blocks, block_size, kv_heads, head_size),
        slot_mapping=slots,
    )


def rope_and_cache(
    dtype,
    tokens,
    heads,
    head_size,
    rotated=None,
    table_dtype=None,
    block_size=16,
    norms=(),
    **options,
):
    rope = rotary_embedding(dtype, tokens, heads, head_size, rotated, table_dtype)
    return Call(
        "rope_and_cache",
        **{name: rope[name] for name in ("positions", "query", "cos_sin_cache")},
        **reshape_and_cache(dtype, tokens, heads[1], head_size, block_size).arguments,
        **{name: normal(dtype, head_size) for name in norms},
        **options,
    )


def latent_rope_and_cache(
    dtype, tokens, heads, rank, rotated, side_dtype=None, block_size=16, **options
):
    store = reshape_and_cache(dtype, tokens, 1, rank + rotated, block_size)
    return Call(
        "latent_rope_and_cache",
        positions=torch.randint(200, [tokens]),
        query=normal(dtype, tokens, heads, rotated),
        rows=normal(dtype, tokens, rank + rotated, scale=3),
        norm_weight=normal(side_dtype or dtype, rank),
        cos_sin_cache=cos_sin_cache(side_dtype or dtype, 200, rotated),
        cache=store["value_cache"],
        slot_mapping=store["slot_mapping"],
        **options,
    )


def head_linear(dtype, tokens, heads, inner, columns, transposed=False, **options):
    weight = projection(dtype, heads, columns, inner)
    return Call(
        "head_linear",
        x=normal(dtype, tokens, heads, inner),
        weight=weight.mT.contiguous() if transposed else weight,
        transposed=transposed,
        **options,
    )


def copy_blocks(dtype, pairs, block_shape):
    blocks = 2 * pairs + 3
    return Call(
        "copy_blocks",
        cache=normal(dtype, blocks, *block_shape),
        pairs=torch.randperm(blocks)[: 2 * pairs].view(pairs, 2),
    )


def attention(
    dtype, lengths, new=None, heads=(4, 2), head_size=64, block_size=16, extras=(), **options
):
    """A decode step, or a packed batch if `new` counts each sequence's queries.

    Pages are shuffled. The rest of a block table points at a page of NaN, or far past the cache.
    """
    pages = [-(-length // block_size) for length in lengths]
    spare, *order = torch.randperm(sum(pages) + 1).tolist()
    tables = torch.full([len(lengths), max(pages, default=0) + 2], spare, dtype=torch.int32)
    tables[:, 1::2] = FAR_PAST_THE_END
    caches = nans(dtype, 2, len(order) + 1, block_size, heads[1], head_size)
    for table, length, count in zip(tables, lengths, pages, strict=True):
        table[:count] = indices([order.pop() for _ in range(count)])
        at = torch.arange(length)
        live = normal(dtype, 2, length, heads[1], head_size)
        caches[:, table[at // block_size], at % block_size] = live
    shape = len(lengths) if new is None else sum(new), heads[0], head_size
    optional = {
        "alibi_slopes": 2 ** -(1 + 7 * torch.rand(heads[0])),
        "sinks": 3 + normal(torch.float32, heads[0], scale=2),
        "gate": normal(dtype, *shape, scale=2),
        "out": nans(dtype, *shape),
    }
    arguments = {
        "query": normal(dtype, *shape, scale=1.5),
        "key_cache": caches[0],
        "value_cache": caches[1],
        "block_tables": tables,
        "seq_lens": indices(lengths),
        **{name: optional[name] for name in extras},
        **options,
    }
    if new is None:
        return Call("paged_attention", **arguments)
    packing = {"cu_seqlens_q": starts(new), "max_seqlen_q": max(new, default=0)}
    return Call("flash_attn_with_block_tables", **packing | arguments)


def router_logits(dtype, tokens, experts, skewed=False):
    """Skewed: every token takes the last expert, and none takes an even one."""
    logits = normal(dtype, tokens, experts, scale=2)
    if skewed:
        logits[:, ::2] -= 30
        logits[:, -1] = 9
    return logits


def topk_softmax(dtype, tokens, experts, topk, **options):
    return Call("topk_softmax", logits=router_logits(dtype, tokens, experts), topk=topk, **options)


def fused_moe(
    dtype,
    tokens,
    hidden=64,
    width=32,
    experts=8,
    topk=2,
    local=None,
    skewed=False,
    shared_width=0,
    shared_gate=True,
    residual=False,
    **options,
):
    """`local` is the range of experts that this rank holds."""
    local = local or range(experts)
    if shared_width:
        options["shared_expert"] = SharedExpert(
            projection(dtype, shared_width, hidden),
            projection(dtype, shared_width, hidden),
            projection(dtype, hidden, shared_width),
            normal(dtype, tokens) if shared_gate else None,
        )
    return Call(
        "fused_moe",
        x=normal(dtype, tokens, hidden, scale=1.5),
        router_logits=router_logits(dtype, tokens, experts, skewed),
        w13=projection(dtype, len(local), 2 * width, hidden),
        w2=projection(dtype, len(local), hidden, width),
        topk=topk,
        expert_start=local.start,
        residual=normal(dtype, tokens, hidden, scale=0.5) if residual else None,
        **options,
    )


def fused_experts(*arguments, **options):
    moe = fused_moe(*arguments, **options).arguments
    weights, ids = reference.topk_softmax(moe.pop("router_logits"), moe.pop("topk"))
    return Call("fused_experts", **moe, topk_weights=weights, topk_ids=ids)


def moe_steps(dtype, tokens, **options):
    """{op: call} for the four steps after routing, each fed by the references of those before."""
    moe = fused_experts(dtype, tokens, **options)
    index = Call(
        "moe_compute_token_index",
        topk_ids=moe["topk_ids"],
        num_experts=len(moe["w13"]),
        expert_start=moe["expert_start"],
    )
    src_dst, dst_src, sizes = reference.moe_compute_token_index(**index.arguments)
    expand = Call("moe_expand_input", x=moe["x"], dst_src=dst_src, topk=moe["topk_ids"].shape[1])
    rows = reference.moe_expand_input(**expand.arguments)
    gemm = Call("moe_group_gemm", x=rows, weights=moe["w13"], expert_sizes=sizes)
    y = reference.moe_group_gemm(**gemm.arguments)
    reduce = Call(
        "moe_output_reduce_sum", y=y, topk_weights=moe["topk_weights"], src_dst=src_dst, scale=2.5
    )
    return {call.op: call for call in (index, expand, gemm, reduce)}


def state_slots(lengths, fresh):
    """The arguments that place sequences; those numbered in `fresh` have no state yet."""
    has_state = torch.tensor([s not in fresh for s in range(len(lengths))], dtype=torch.bool)
    return {
        "slots": (1 + torch.randperm(len(lengths) + 1)[1:]).int(),
        "cu_seqlens": starts(lengths),
        "has_state": has_state if fresh else None,
    }


def states(dtype, placing, *shape, scale=1.0):
    slots, has_state = placing["slots"], placing["has_state"]
    live = slots if has_state is None else slots[has_state]
    pool = nans(dtype, len(slots) + 2, *shape)
    pool[live] = normal(dtype, len(live), *shape, scale=scale)
    return pool


def causal_conv1d(dtype, lengths, channels=40, width=4, biased=False, fresh=(), **options):
    placing = state_slots(lengths, fresh)
    return Call(
        "causal_conv1d",
        x=normal(dtype, sum(lengths), channels),
        weight=projection(dtype, channels, width),
        state=states(dtype, placing, channels, width - 1),
        bias=normal(dtype, channels) if biased else None,
        **placing | options,
    )


def gated_delta_rule(dtype, lengths, heads=(2, 4), sizes=(32, 32), fresh=(), **options):
    """`heads` and `sizes` are the keys', then the values'. Heads forget at very different rates."""
    tokens, placing = sum(lengths), state_slots(lengths, fresh)
    key_scale = 1 if options.get("l2norm", True) else 0.7 * sizes[0] ** -0.5
    return Call(
        "gated_delta_rule",
        q=normal(dtype, tokens, heads[0], sizes[0]),
        k=normal(dtype, tokens, heads[0], sizes[0], scale=key_scale),
        v=normal(dtype, tokens, heads[1], sizes[1]),
        g=-torch.rand(tokens, heads[1]) * torch.logspace(-2, 0.5, heads[1]),
        beta=normal(dtype, tokens, heads[1]).sigmoid(),
        state=states(torch.float32, placing, heads[1], sizes[1], sizes[0], scale=0.5),
        **placing | options,
    )


def fused_delta_net(
    dtype, lengths, heads=(2, 4), sizes=(32, 32), width=4, biased=False, fresh=(), **options
):
    tokens, placing = sum(lengths), state_slots(lengths, fresh)
    channels = 2 * heads[0] * sizes[0] + heads[1] * sizes[1]
    return Call(
        "fused_delta_net",
        qkv=normal(dtype, tokens, channels),
        z=normal(dtype, tokens, heads[1], sizes[1]),
        a=normal(dtype, tokens, heads[1]),
        b=normal(dtype, tokens, heads[1]),
        conv_weight=projection(dtype, channels, width),
        a_log=torch.linspace(-4, 0, heads[1]),
        dt_bias=normal(dtype, heads[1]),
        norm_weight=normal(dtype, sizes[1]),
        conv_state=states(dtype, placing, channels, width - 1),
        state=states(torch.float32, placing, heads[1], sizes[1], sizes[0], scale=0.5),
        conv_bias=normal(dtype, channels) if biased else None,
        **placing | options,
    )


def with_drafts(call, accepted, columns):
    """Each sequence of a `fused_delta_net` gets slots of its own, where only its past is finite."""
    count, pool = len(accepted), len(call["state"])
    own = pool + torch.randperm(count * columns).int().view(count, columns)
    _, channels, past = call["conv_state"].shape
    windows = nans(call.dtype, pool + own.numel(), channels, past + columns - 1)
    windows[:pool, :, :past] = call["conv_state"]
    state = torch.cat([call["state"], nans(torch.float32, own.numel(), *call["state"].shape[1:])])
    for row, slot, kept in zip(own, call["slots"], accepted, strict=True):
        if kept:
            windows[row[0], :, kept - 1 : kept - 1 + past] = call["conv_state"][slot]
            state[row[kept - 1]] = call["state"][slot]
    return call.replace(
        conv_state=windows, state=state, draft_slots=own, accepted=indices(accepted)
    )


def sample(dtype, rows, vocabulary, **options):
    return Call(
        "sample",
        logits=normal(dtype, rows, vocabulary, scale=2),
        seeds=torch.randint(-(2**63), 2**63 - 1, [rows]),
        offsets=torch.randint(2**40, [rows]),
        **options,
    )


def rejection_sample(dtype, sequences, width, vocabulary, **options):
    """Each sequence has one draft that is wrong, or none."""
    arguments = sample(dtype, sequences, vocabulary, **options).arguments
    arguments["logits"] = normal(dtype, sequences, width, vocabulary, scale=2)
    unknown = torch.zeros(sequences, width - 1, dtype=torch.int64)
    ids, _ = reference.rejection_sample(drafts=unknown, **arguments)
    is_wrong = torch.arange(width - 1) == torch.arange(sequences)[:, None] % width
    return Call("rejection_sample", **arguments, drafts=ids[:, :-1] + is_wrong)


def rescore_logits(dtype, rows, inner, vocabulary, biased=False):
    product = linear(dtype, rows, inner, vocabulary, biased).arguments
    return Call("rescore_logits", logits=normal(dtype, rows, vocabulary, scale=2), **product)
