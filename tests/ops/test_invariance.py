"""Under HOTOPS_BATCH_INVARIANT=1, neither the batch nor the policy changes a bit of a token."""

import pytest
import torch
from torch import bfloat16, float16, float32

from harness import calls, check
from harness.accuracy import same
from harness.checks import other_policies
from harness.quantised import with_packed_weights
from hotops import RoutingRule, _control

large = pytest.mark.large
dtypes = pytest.mark.parametrize("dtype", [bfloat16, float32], ids=["bf16", "fp32"])


@pytest.fixture(autouse=True)
def invariant(target):
    # The emulator lacks Hopper's own kernels, and here no others may take their place.
    tier = {"gpu_tier": "sm80"} if str(target) == "emulated-sm90" else {}
    with _control.settings(batch_invariant=True, **tier):
        yield


def every_outcome(target, call):
    """(how it ran, its tensors), under the first policies and then under each other one."""
    with _control.trace(methods=True) as launches:
        first = call.to(target.device).run()
    yield [(x.kernel, x.policy) for x in launches], first
    for kernel, policy in other_policies(launches, target) if target.is_gpu else ():
        with _control.forced({kernel: policy}):
            yield (kernel, policy), call.to(target.device).run()


def assert_rows_are_their_own(target, call, by_token, counts, result="result"):
    """The call's last few tokens give the same without the others."""
    whole = call.to(target.device).run()[result]
    assert whole.isfinite().all()
    for count in counts:
        part = call.map(lambda name, x, count=count: x[-count:] if name in by_token else x)
        for how, outcome in every_outcome(target, part):
            assert torch.equal(outcome[result], whole[-count:]), (count, how)


def skip_on_the_cpu(target):
    if not target.is_gpu:
        pytest.skip("it crosses the thresholds of the GPU's policies")


@dtypes
@pytest.mark.parametrize("shape", [(9, 96), (9, 1024), pytest.param((700, 4096), marks=large)])
def test_norm(target, dtype, shape):
    call = calls.rms_norm(dtype, shape, gated=True)
    assert_rows_are_their_own(target, call, ["x", "gate"], [1, 2])
    check(target, call)


@dtypes
@pytest.mark.parametrize("is_neox", [True, False], ids=["halves", "pairs"])
@pytest.mark.parametrize(("head_size", "rotated"), [(128, 128), (256, 64)])
def test_rope_of_a_prompt_that_takes_several_waves(target, dtype, head_size, rotated, is_neox):
    if target.device != "cuda" and str(target) != "emulated-lanes64":
        pytest.skip("it must crowd a card, and only that emulated one has few SMs")
    tokens = 1601 if target.device == "cuda" else 129
    options = {"norms": ["query_norm", "key_norm"], "is_neox": is_neox}
    call = calls.rope_and_cache(dtype, tokens, (8, 4), head_size, rotated, **options)
    by_token = ["positions", "query", "key", "value", "slot_mapping"]
    assert_rows_are_their_own(target, call, by_token, [1, 5], result="query")
    check(target, call)


@dtypes
@pytest.mark.parametrize("packed", [None, "q4_0", "awq", "fp8", "nvfp4"])
def test_linear(target, dtype, packed):
    call = calls.fused_linear(dtype, 18, 256, [32, 16], ["biases", "norm_weight", "residual"])
    call = with_packed_weights(call, (packed, False), None) if packed else call
    assert_rows_are_their_own(target, call, ["x", "residual"], [1, 5])
    check(target, call, every_policy=False)


@large
@pytest.mark.parametrize("packed", [None, "q4_k", "fp8"])
@pytest.mark.parametrize(
    ("inner", "widths", "options"),
    [
        (4096, [2048], dict(extras=["biases", "residual"])),
        (512, [8192, 4096, 32], dict(extras=["biases", "norm_weight", "residual"])),
        (1024, [512, 512], dict(extras=["norm_weight"], activation="silu")),
        (2048, [256, 1], dict(extras=["norm_weight"])),
        (3584, [12000, 12000], dict(extras=["norm_weight", "biases"], activation="gelu")),
    ],
)
def test_linear_at_every_height(target, packed, inner, widths, options):
    skip_on_the_cpu(target)
    call = calls.fused_linear(bfloat16, 600, inner, widths, **options)
    call = with_packed_weights(call, (packed, packed == "fp8")) if packed else call
    assert_rows_are_their_own(target, call, ["x", "residual"], [1, 4, 16, 17, 70, 300])


MIXTURES = {
    "plain": dict(),
    "shared": dict(shared_width=64),
    "shared apart": dict(shared_width=32),
    "gelu": dict(activation="gelu_tanh"),
    "one rank": dict(local=range(1, 3), shared_width=64),
    "sigmoid": dict(routing=RoutingRule("sigmoid", torch.tensor([0.1, -0.2, 0, 0.3]))),
}
BY_TOKEN = ["x", "router_logits", "residual", "shared_expert.logits"]


@pytest.mark.parametrize("packed", [None, "q4_0"])
@pytest.mark.parametrize("kind", MIXTURES)
def test_experts(target, kind, packed):
    call = calls.fused_moe(bfloat16, 22, 128, 64, 4, residual=True, **MIXTURES[kind])
    call = with_packed_weights(call, (packed, False)) if packed else call
    assert_rows_are_their_own(target, call, BY_TOKEN, [1, 3])
    check(target, call, every_policy=False)


@large
@pytest.mark.parametrize("packed", [None, "awq", "fp8", "nvfp4"])
def test_experts_at_every_batch(target, packed):
    skip_on_the_cpu(target)
    call = calls.fused_moe(bfloat16, 1100, 1024, 256, 32, 4, shared_width=256, residual=True)
    call = with_packed_weights(call, (packed, packed == "fp8")) if packed else call
    assert_rows_are_their_own(target, call, BY_TOKEN, [1, 4, 30, 200])


@dtypes
def test_lora(target, dtype):
    call = calls.lora(dtype, 9, 4096, [24])
    assert_rows_are_their_own(target, call, ["x", "y", "indices"], [1, 3], "y")


@dtypes
@pytest.mark.parametrize("window_left", [-1, 70])
@pytest.mark.parametrize(
    ("length", "new", "heads", "head_size"),
    [
        (150, 9, (2, 1), 64),
        *(pytest.param(900, 500, (8, 1), size, marks=large) for size in (64, 128, 256, 320)),
    ],
)
def test_attention(target, dtype, window_left, length, new, heads, head_size):
    """A token is decoded, verified as a draft, or part of a chunk of its prompt."""
    if new > 9:
        skip_on_the_cpu(target)
    call = calls.attention(dtype, [length], [new], heads, head_size, window_left=window_left)
    whole = check(target, call, every_policy=False)["result"]
    for first, end in (0, 1), (new - 1, new), (2, 6), (3, new - 2):
        chunk = call.replace(
            query=call["query"][first:end],
            cu_seqlens_q=calls.starts([end - first]),
            seq_lens=calls.indices([length - new + end]),
            max_seqlen_q=end - first,
        )
        if end - first == 1:
            chunk.op = "paged_attention"
            del chunk.arguments["cu_seqlens_q"], chunk.arguments["max_seqlen_q"]
        for how, outcome in every_outcome(target, chunk):
            assert torch.equal(outcome["result"].cpu(), whole[first:end]), (first, end, how)


@large
@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize(
    ("heads", "head_size", "options"),
    [
        ((16, 2), 256, dict(extras=["gate"])),
        ((6, 2), 72, dict(extras=["sinks", "alibi_slopes"], block_size=7)),
        ((2, 2), 40, dict(softcap=20.0, window_left=300, return_lse=True)),
    ],
)
def test_a_cluster_gives_a_few_rows_the_bits_of_a_tile(target, dtype, heads, head_size, options):
    if str(target) != "cuda-sm90":
        pytest.skip("needs a Hopper GPU")
    call = calls.attention(dtype, [2100, 1, 30, 641], [4, 1, 0, 2], heads, head_size, **options)
    check(target, call)
    (how, spread), *others = every_outcome(target, call)
    assert "rows=16 " in how[-1][1]
    assert others
    for how, outcome in others:
        assert all(same(outcome[name], x).all() for name, x in spread.items()), how


@dtypes
@pytest.mark.parametrize("sizes", [(32, 32), (21, 50), pytest.param((128, 128), marks=large)])
def test_delta_net(target, dtype, sizes):
    """A prompt, its tokens one at a time, and its last four as drafts."""
    tokens, by_token = 19, ["qkv", "z", "a", "b"]
    call = calls.fused_delta_net(dtype, [tokens], (1, 2), sizes, biased=True)
    whole = check(target, call, every_policy=False)
    for how, outcome in every_outcome(target, call):
        assert torch.equal(outcome["result"].cpu(), whole["result"]), how

    def of_tokens(first, end):
        cut = call.map(lambda name, x: x[first:end] if name in by_token else x)
        return cut.replace(cu_seqlens=None)

    for token in range(tokens):
        if token == tokens - 4:
            drafts = calls.with_drafts(of_tokens(token, tokens), [2], 4)
            for how, outcome in every_outcome(target, drafts):
                assert torch.equal(outcome["result"].cpu(), whole["result"][token:]), how
        after = of_tokens(token, token + 1).to(target.device).run()
        assert torch.equal(after["result"].cpu(), whole["result"][token : token + 1]), token
        call = call.replace(state=after["state"].cpu(), conv_state=after["conv_state"].cpu())
    assert torch.equal(call["state"][call["slots"]], whole["state"][call["slots"]])
