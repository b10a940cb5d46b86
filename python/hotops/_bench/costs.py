"""The least that a call of an op must read, write and compute, worked out from its arguments."""

from typing import NamedTuple

from torch import Tensor

from hotops._measuring.interception import RESULTS, Arguments, intercepted
from hotops._measuring.timing import Call
from hotops._packed import PackedWeight
from hotops.reference import linear, rms_norm

_IN_PLACE = {
    "fused_add_rms_norm": ("x", "residual"),
    "rotary_embedding": ("query", "key"),
    "rope_and_cache": ("query", "key", "value"),
    "latent_rope_and_cache": ("rows",),
}
# Of these, a call touches only the parts that its indices name.
_INDEXED = (
    "cache",
    "key_cache",
    "value_cache",
    "cos_sin_cache",
    "w13",
    "w2",
    "state",
    "conv_state",
)


class Cost(NamedTuple):
    read: int = 0
    written: int = 0
    flops: int = 0
    experts: int = 0  # how many distinct ones are read
    int8_flops: int = 0  # the part of `flops` that takes integer dot products
    fp8_flops: int = 0  # the part that may take FP8 tensor cores

    @property
    def moved(self) -> int:
        return self.read + self.written


def cost_of_call(call: Call) -> Cost:
    """The cost of the one op that `call` calls, which does not run."""
    costs = []
    with intercepted(lambda op, arguments, _: costs.append(cost_of(op, arguments))):
        call()
    (cost,) = costs
    return cost


def cost_of(op: str, arguments: Arguments) -> Cost:
    """The cost of `torch.ops.hotops.<op>`. It waits for the device to read lengths and routing."""
    indexed = ("weight",) if op in ("embedding", "screened_linear") else _INDEXED
    sizes = {name: _bytes(value) for name, value in arguments.items() if name not in indexed}
    results = sum(sizes.pop(name, 0) for name in RESULTS)
    more = _BY_OP[op](arguments) if op in _BY_OP else Cost()
    return Cost(
        sum(sizes.values()) + more.read,
        results + sum(sizes[name] for name in _IN_PLACE.get(op, ())) + more.written,
        more.flops,
        more.experts,
        more.int8_flops,
        more.fp8_flops,
    )


def _bytes(value: object) -> int:
    if isinstance(value, list):
        return sum(map(_bytes, value))
    return value.nbytes if isinstance(value, Tensor) else 0


def _products(*rows_by_weight: tuple[int, Tensor]) -> Cost:
    """Each row meets one matrix of its weight."""
    flops = int8_flops = fp8_flops = 0
    for rows, weight in rows_by_weight:
        own = 2 * rows * weight.shape[-2:].numel()
        flops += own
        if isinstance(weight, PackedWeight):
            int8_flops += own * weight.int8_activations
            fp8_flops += own * weight.fp8_activations
    return Cost(flops=flops, int8_flops=int8_flops, fp8_flops=fp8_flops)


def _linear(arguments: Arguments) -> Cost:
    weights = arguments.get("weights") or [arguments["weight"]]
    return _products(*((arguments["x"].shape[:-1].numel(), weight) for weight in weights))


def _head_linear(arguments: Arguments) -> Cost:
    return _products((arguments["x"].shape[:2].numel(), arguments["weight"]))


def _rope(arguments: Arguments) -> Cost:
    return Cost(read=len(arguments["positions"]) * arguments["cos_sin_cache"][0].nbytes)


def _attention(arguments: Arguments) -> Cost:
    """Causal, with or without a window."""
    lengths = arguments["seq_lens"].tolist()
    starts = arguments.get("cu_seqlens_q")
    counts = [1] * len(lengths) if starts is None else starts.diff().tolist()
    window = max(lengths) if arguments["window_left"] < 0 else arguments["window_left"] + 1
    keys = pairs = 0
    for length, count in zip(lengths, counts, strict=True):
        keys += min(length, window + count - 1)
        pairs += sum(min(seen, window) for seen in range(length - count + 1, length + 1))
    is_latent = arguments["value_cache"].data_ptr() == arguments["key_cache"].data_ptr()
    return Cost(
        read=(1 if is_latent else 2) * keys * arguments["key_cache"][0, 0].nbytes,
        flops=2 * pairs * (arguments["query"][0].numel() + arguments["out"][0].numel()),
    )


def _moe(arguments: Arguments) -> Cost:
    if (logits := arguments["router_logits"]) is None:
        weight, eps, offset = (arguments[name] for name in ("norm_weight", "eps", "weight_offset"))
        normed = rms_norm(arguments["x"], weight, eps, weight_offset=offset)
        logits = linear(normed, arguments["router_weight"])
    ids = logits.topk(arguments["topk"]).indices.flatten().tolist()
    experts = len(set(ids))
    routed = [arguments["w13"], arguments["w2"]]
    shared = [arguments[f"shared_{role}"] for role in ("gate", "up", "down", "weight")]
    shared.append(arguments["router_weight"])
    return _products(
        *((len(ids), weight) for weight in routed),
        *((len(arguments["x"]), weight) for weight in shared if weight is not None),
    )._replace(read=experts * _bytes(routed) // len(routed[0]), experts=experts)


def _delta_rule(arguments: Arguments) -> Cost:
    states = [arguments[name][0] for name in ("state", "conv_state") if name in arguments]
    size = len(arguments["slots"]) * _bytes(states)
    # A token takes three products with the state: to recall, to update and to read out.
    return Cost(size, size, 6 * len(arguments["out"]) * states[0].numel())


_BY_OP = {
    "linear": _linear,
    "fused_linear": _linear,
    "screened_linear": _linear,
    "rotary_embedding": _rope,
    "rope_and_cache": _rope,
    "latent_rope_and_cache": _rope,
    "head_linear": _head_linear,
    "paged_attention": _attention,
    "flash_attn_with_block_tables": _attention,
    "fused_moe": _moe,
    "gated_delta_rule": _delta_rule,
    "fused_delta_net": _delta_rule,
}
