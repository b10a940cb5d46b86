"""The rules that hold for every op."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import bfloat16

from harness import calls, check
from harness.accuracy import same
from harness.examples import OPS, example
from harness.targets import available_targets
from hotops import _control


@pytest.mark.parametrize("op", OPS)
def test_no_tokens_and_then_some(target, op):
    check(target, example(op, tokens=0))
    check(target, example(op))


@pytest.mark.parametrize("op", OPS)
def test_the_target_runs_native_kernels(target, op):
    call = example(op).to(target.device)
    with _control.trace() as launches:
        call.run()
    levels = ["portable", "sm80", "sm90"]
    allowed = levels[: levels.index(target.level) + 1] if target.is_gpu else [target.level]
    assert launches
    assert {launch.target for launch in launches} <= set(allowed)


TOKEN_INPUTS = {
    "rms_norm": "x",
    "fused_add_rms_norm": "x",
    "silu_and_mul": "x",
    "linear": "x",
    "fused_linear": "x",
    "rope_and_cache": "query",
    "paged_attention": "query",
    "flash_attn_with_block_tables": "query",
    "fused_experts": "x",
    "fused_moe": "x",
    "causal_conv1d": "x",
    "gated_delta_rule": "k",
    "fused_delta_net": "qkv",
}


@pytest.mark.parametrize("tokens", [3, 12, 70])
@pytest.mark.parametrize("op", TOKEN_INPUTS)
def test_nan_in_one_token_changes_no_other(target, op, tokens):
    call = example(op, tokens=tokens)
    call[TOKEN_INPUTS[op]][1] = torch.nan
    check(target, call, nan_results=True, every_policy=False)


def test_nan_in_one_prompt_changes_no_other(target):
    lengths = [40, 30, 50]
    call = calls.attention(bfloat16, lengths, lengths, head_size=128)
    pages = call["block_tables"][1, :2]
    call["query"][40:70] = call["key_cache"][pages] = call["value_cache"][pages] = torch.nan
    check(target, call, nan_results=True)

    call = calls.gated_delta_rule(bfloat16, lengths, (1, 2), (128, 128))
    for name in "q", "k", "v", "g", "beta":
        call[name][40:70] = torch.nan
    check(target, call, nan_results=True)


def test_threads_and_streams_do_not_disturb_each_other(device):
    def run_all(examples):
        stream = torch.cuda.Stream() if device == "cuda" else None
        with torch.cuda.stream(stream):
            outcomes = [call.to(device).run() for call in examples * 3]
            return [x.cpu() for tensors in outcomes for x in tensors.values()]

    batches = [[example(op, tokens=tokens) for op in OPS] for tokens in (1, 4, 9, 40)]
    alone = [run_all(batch) for batch in batches]
    with ThreadPoolExecutor(len(batches)) as pool:
        together = list(pool.map(run_all, batches))
    for expected, actual in zip(alone, together, strict=True):
        assert all(same(a, b).all() for a, b in zip(expected, actual, strict=True))


def assert_threads_change_nothing(call, counts):
    before, outcomes = torch.get_num_threads(), []
    try:
        for threads in counts:
            torch.set_num_threads(threads)
            outcomes.append(call.to("cpu").run())
        check(available_targets()[0], call)
    finally:
        torch.set_num_threads(before)
    for outcome in outcomes[1:]:
        assert all(same(outcome[name], x).all() for name, x in outcomes[0].items())


@pytest.mark.parametrize("op", OPS)
def test_any_number_of_cpu_threads(op):
    assert_threads_change_nothing(example(op, tokens=70), [1, 3])


@pytest.mark.parametrize(
    "lengths", [[700], [0, 1500, 3, 0, 140], [90] * 3, [0, 9] * 15], ids=lambda x: str(x[:3])
)
def test_cpu_threads_may_part_anywhere_in_a_decode(lengths):
    call = calls.attention(bfloat16, lengths, None, (33, 11), 32, extras=["alibi_slopes"])
    assert_threads_change_nothing(call, [1, 2, 5, 16])
