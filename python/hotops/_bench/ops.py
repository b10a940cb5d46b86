"""Times ops beside their peers and their limits."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from hotops._bench import peers
from hotops._bench.cases import Case
from hotops._bench.ceilings import Ceilings, copy_us
from hotops._bench.costs import cost_of_call
from hotops._measuring.interception import Arguments
from hotops._measuring.probes import kernels_of
from hotops._measuring.timing import Call, attempt, time_calls

# A peer of many small kernels would take seconds to capture over all the inputs of a tiny case.
_MAX_PEER_INPUTS = 200
# A heavy load lowers a GPU's clock for a while, which would slow whoever is timed next.
_REST_SECONDS = 0.25


def bench_case(
    case: Case,
    device: torch.device,
    dtype: torch.dtype,
    ceilings: Ceilings,
    peer_names: Sequence[str] = (),
) -> dict[str, Any]:
    """One row of the report. Whatever fails has an "error" in place of its "us"."""
    row: dict[str, Any] = {"name": case.name, "op": case.op, "phase": case.phase, "peers": {}}
    try:
        inputs = case.inputs(device, dtype)
    except torch.OutOfMemoryError:
        return row | {"error": "its inputs do not fit in memory", "limit_us": None}
    calls = [case.bind(arguments) for arguments in inputs]
    if "key_cache" in inputs[0] and inputs[0]["key_cache"].dtype != dtype:
        peer_names = ()  # Their adapters take no FP8 cache.
    cost = cost_of_call(calls[0])
    row |= {"inputs": len(inputs), "cost": cost._asdict(), "limit_us": None}
    if case.rotates and case.is_elementwise:
        row["limit_us"] = copy_us(cost.moved, device, len(inputs))
    elif case.rotates:
        row["limit_us"] = ceilings.limit_us(cost)

    rest = _REST_SECONDS if device.type == "cuda" and case.phase == "prefill" else 0
    time.sleep(rest)
    row |= attempt(partial(_time_ours, calls, device))
    for name in peer_names:
        if adapter := peers.adapter(name, case.peers_op):
            time.sleep(rest)
            row["peers"][name] = attempt(partial(_time_peer, adapter, inputs, device))
    return row


def _time_ours(calls: Sequence[Call], device: torch.device) -> dict[str, Any]:
    return kernels_of(calls[0], device) | {"us": time_calls(calls, device)}


def _time_peer(
    adapter: Callable[..., Call], inputs: Sequence[Arguments], device: torch.device
) -> dict[str, Any]:
    calls = [adapter(**arguments) for arguments in inputs[:_MAX_PEER_INPUTS]]
    return {"us": time_calls(calls, device)}
