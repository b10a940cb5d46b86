"""The rules that hold for every op."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import bfloat16
from torch.utils._python_dispatch import TorchDispatchMode

from harness import calls, check
from harness.accuracy import same
from harness.checks import assert_threads_change_nothing
from harness.examples import OPS, example
from harness.targets import available_targets
from hotops import _control


@pytest.mark.parametrize("op", OPS)
def test_no_tokens_and_then_some(target, op):
    check(target, example(op, tokens=0))
    check(target, example(op))


TIERS = ["portable", "sm80", "sm90"]
# The kernels that have a tier above the portable one, which takes the examples.
BEST_TIERS = {
    "decode_attention": "sm80",
    "expert_down": "sm80",
    "expert_up": "sm80",
    "group_gemm": "sm90",
    "head_linear": "sm80",
    "linear": "sm90",
    "prefill_attention": "sm90",
}


class OperatorNames(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        self.names.append(op.name())
        return op(*arguments, **keywords or {})


@pytest.mark.parametrize("op", OPS)
def test_the_target_runs_native_kernels(target, op):
    """torch only allocates, and no kernel comes from a lower tier than it must."""
    call = example(op).to(target.device)
    # Hopper fuses the norm of a few rows for a kernel that the emulator does not build.
    methods = {"linear_method": "method=kernel"} if str(target) == "emulated-sm90" else {}
    with _control.forced(methods), _control.trace() as launches, OperatorNames() as operators:
        call.run()
    assert [name for name in operators.names if "empty" not in name] == [f"hotops::{op}"]
    assert launches
    for launch in launches:
        levels = [target.level]
        if target.is_gpu:
            levels += [BEST_TIERS.get(launch.kernel, "portable")]
        if target.is_gpu and target.device == "cpu":
            levels += ["sm80"]  # The emulator builds no later tier.
        assert launch.target == min(levels, key=[*TIERS, target.level].index), launch


def test_each_instruction_set_has_its_own_code():
    """A launch's record repeats the setting, but wider vectors add in another order."""
    call = calls.linear(torch.float32, 1, 4096, 64)
    results = {}
    for target in available_targets():
        if not target.is_gpu and target.level != "avx512_bf16":  # In float32 that is avx512.
            with target.activate():
                results[target.level] = tuple(call.run()["result"].flatten().tolist())
    assert len(set(results.values())) == len(results)


TOKEN_INPUTS = {
    "rms_norm": "x",
    "fused_add_rms_norm": "x",
    "silu_and_mul": "x",
    "linear": "x",
    "fused_linear": "x",
    "lora": "x",
    "rope_and_cache": "query",
    "latent_rope_and_cache": "rows",
    "head_linear": "x",
    "rescore_logits": "x",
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


@pytest.mark.parametrize("op", OPS)
def test_any_number_of_cpu_threads(op):
    assert_threads_change_nothing(example(op, tokens=70), [1, 3])


@pytest.mark.parametrize(
    "lengths", [[700], [0, 1500, 3, 0, 140], [90] * 3, [0, 9] * 15], ids=lambda x: str(x[:3])
)
def test_cpu_threads_may_part_anywhere_in_a_decode(lengths):
    call = calls.attention(bfloat16, lengths, None, (33, 11), 32, extras=["alibi_slopes"])
    assert_threads_change_nothing(call, [1, 2, 5, 16])
