from itertools import pairwise

import pytest
import torch
from torch import bfloat16, float16, float32

from harness import calls, check
from harness.accuracy import ONE_ROUNDING
from hotops import _control

large = pytest.mark.large
BATCHES = {
    "one token": {"lengths": [1]},
    "decode": {"lengths": [1] * 6, "fresh": [2]},
    "short": {"lengths": [2, 0, 7, 1, 3], "fresh": [0, 3]},
    "round a chunk": {"lengths": [63, 64, 65], "fresh": [1]},
}
BUILDERS = [calls.causal_conv1d, calls.gated_delta_rule, calls.fused_delta_net]


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("build", BUILDERS)
def test_batches(target, dtype, build, batch):
    check(target, build(dtype, **BATCHES[batch]))


@pytest.mark.parametrize("width", range(1, 9))
@pytest.mark.parametrize(("channels", "activation"), [(264, "silu"), (37, None)])
def test_convolution_widths(target, width, channels, activation):
    lengths = [1, 2, 6, 7, 8, 70]
    options = {"biased": True, "fresh": [1, 4], "activation": activation}
    check(target, calls.causal_conv1d(bfloat16, lengths, channels, width, **options))


HEADS = [
    ((1, 2), (128, 128)),
    ((1, 3), (64, 128)),
    ((3, 3), (21, 50)),
    ((2, 2), (96, 8)),
    ((1, 1), (256, 256)),
]


@pytest.mark.parametrize("lengths", [[1, 1, 1], [66, 3]], ids=["decode", "prefill"])
@pytest.mark.parametrize(("heads", "sizes"), HEADS, ids=str)
@pytest.mark.parametrize("build", [calls.gated_delta_rule, calls.fused_delta_net])
def test_heads(target, build, heads, sizes, lengths):
    check(target, build(bfloat16, lengths, heads, sizes, fresh=[1]))


@pytest.mark.parametrize(("heads", "sizes"), HEADS, ids=str)
def test_decode_in_one_kernel(target, dtype, heads, sizes):
    options = {"width": 2 + sum(heads), "biased": True, "fresh": [1], "eps": 1e-3}
    check(target, calls.fused_delta_net(dtype, [1] * 3, heads, sizes, cu_seqlens=None, **options))


@large
@pytest.mark.parametrize("tokens", [1, 20])
def test_decode_with_many_heads(target, tokens):
    call = calls.fused_delta_net(bfloat16, [1] * tokens, (16, 32), (64, 64), cu_seqlens=None)
    check(target, call)


@large
@pytest.mark.parametrize("build", [calls.gated_delta_rule, calls.fused_delta_net])
def test_long_prompts(target, dtype, build):
    check(target, build(dtype, [330, 1, 128], (1, 2), (128, 128), fresh=[0]))


@large
@pytest.mark.parametrize("weight_dtype", [None, float32], ids=["plain", "wide"])
@pytest.mark.parametrize("half", [bfloat16, float16], ids=["bf16", "fp16"])
def test_hoppers_scan_applies_the_gated_norm(target, half, weight_dtype):
    if str(target) != "cuda-sm90":
        pytest.skip("needs a Hopper GPU")
    lengths, slots = [459, 70, 0, 3], calls.indices([1, -1, 2, 0])
    call = calls.fused_delta_net(half, lengths, (1, 2), (128, 128), slots=slots, eps=0.01)
    call["conv_state"].normal_(), call["state"].normal_()
    call["qkv"][459:529] = call["z"][459:529] = torch.nan
    call = call.replace(norm_weight=call["norm_weight"].to(weight_dtype or half))
    with _control.trace() as launches:
        call.to(target.device).run()
    assert [x.kernel for x in launches] == ["conv", "delta_rule"]
    assert (check(target, call)["result"][459:529] == 0).all()


@large
@pytest.mark.parametrize("half", [bfloat16, float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize(
    ("lengths", "heads"),
    [([3, 700, 130, 0, 64, 200], (16, 32)), ([2300], (1, 1)), ([1] * 420 + [400], (4, 32))],
    ids=["long among short", "many chunks", "many tiles"],
)
def test_hoppers_scan_takes_terms_from_either_place(target, half, lengths, heads):
    if str(target) != "cuda-sm90":
        pytest.skip("needs a Hopper GPU")
    call = calls.gated_delta_rule(half, lengths, heads, (72, 16), fresh=[0])
    with _control.trace() as launches:
        call.to(target.device).run()
    on_hopper = [policy for policy in launches[0].candidates if policy.startswith("sm90")]
    assert sorted(policy.rpartition("=")[2] for policy in on_hopper) == ["128", "64"]
    for policy in on_hopper:
        with _control.forced({"delta_rule": policy}):
            check(target, call, every_policy=False)


@pytest.mark.parametrize("length", [70, 140])
def test_the_next_sequence_may_hold_nan(target, length):
    slots = calls.indices([0, -1])
    call = calls.gated_delta_rule(bfloat16, [length, 60], (1, 2), (128, 128), slots=slots)
    call["state"].normal_()
    for name in "q", "k", "v", "g", "beta":
        call[name][length:] = torch.nan
    check(target, call)


@pytest.mark.parametrize("lengths", [[1, 1], [70, 5]], ids=["decode", "prefill"])
def test_a_scale_and_no_l2norm(target, dtype, lengths):
    call = calls.gated_delta_rule(dtype, lengths, (1, 2), (128, 128), scale=0.3, l2norm=False)
    check(target, call.replace(g=call["g"].to(dtype), beta=call["beta"].float()))


@pytest.mark.parametrize("log_decay", [0.0, -40.0])
def test_no_decay_and_total_decay(target, log_decay):
    call = calls.gated_delta_rule(bfloat16, [100], (1, 2), (128, 128))
    call["g"][::3] = log_decay
    check(target, call)


@pytest.mark.parametrize("l2norm", [True, False])
@pytest.mark.parametrize("period", [1, 3])
def test_repeated_keys(target, dtype, period, l2norm):
    """Each correction cancels an earlier one, which rounding errors in them would not."""
    call = calls.gated_delta_rule(dtype, [130], (1, 2), (128, 32), l2norm=l2norm)
    beta = call["beta"].index_fill(1, torch.tensor(0), 1)
    keys = call["k"][torch.arange(130) % period]
    check(target, call.replace(k=keys, g=call["g"] / 1000, beta=beta))


def test_strong_decay_beside_weak(target, dtype):
    call = calls.gated_delta_rule(dtype, [150], (1, 4), (128, 32))
    call["g"].mul_(torch.tensor([1, 1, 30, 1e4]))
    call["g"][[5, 64, 140], 0] = -torch.inf
    call["g"][:100, 1] = -1e6
    check(target, call)


def test_keys_of_very_different_sizes(target, dtype):
    call = calls.gated_delta_rule(dtype, [70], (1, 2), (128, 32))
    sizes = torch.tensor([0, 1e-3, 1, 300, 1])[torch.arange(70) % 5, None, None].to(dtype)
    check(target, call.replace(q=call["q"] * sizes.flip(0), k=call["k"] * sizes))


@pytest.mark.parametrize("lengths", [[15, 16, 17], [31, 32, 33], [192], [193, 0, 289]], ids=str)
def test_lengths_round_blocks_and_stages(target, lengths):
    check(target, calls.gated_delta_rule(bfloat16, lengths, (1, 1), (72, 136), fresh=[0]))


@large
@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=str)
def test_a_long_prompt_in_pieces_stays_accurate(target, dtype):
    if target.device != "cuda":
        pytest.skip("32K tokens take too long without a GPU")
    tokens = 32768
    call = calls.gated_delta_rule(dtype, [tokens], (1, 2), (128, 128), fresh=[0]).to(target.device)
    call["g"][:, 0] = 0
    # The float32 kernel, which the other tests judge, is exact enough and far faster.
    wide = call.map(lambda _, x: x.float().clone() if x.is_floating_point() else x).run()
    pieces = call.map(lambda _, x: x.clone())
    for begin, end in pairwise([0, 1, 1000, 9001, tokens]):
        piece = pieces.map(lambda _, x, rows=slice(begin, end): x[rows] if len(x) == tokens else x)
        last = piece.replace(cu_seqlens=calls.starts([end - begin]).to(target.device)).run()
        pieces["has_state"].fill_(True)
    slot = call["slots"].item()
    for run in call.run(), last:
        for actual, exact in (
            (run["result"][-64:], wide["result"][-64:]),
            (run["state"][slot], wide["state"][slot]),
        ):
            assert (actual - exact).norm() <= 2 * ONE_ROUNDING[dtype] * exact.norm()


def test_the_rule_recalls_what_it_stored(target):
    call = calls.gated_delta_rule(float32, [3], (1, 1), (8, 8), fresh=[0], scale=1.0, l2norm=False)
    unit = torch.eye(8)[:, None]
    call = call.replace(q=unit[[0, 0, 0]], k=unit[[0, 1, 0]], g=torch.zeros(3, 1))
    result = check(target, call.replace(beta=torch.ones(3, 1)))["result"]
    torch.testing.assert_close(result, call["v"][[0, 0, 2]])


@pytest.mark.parametrize(("slots", "pad_slot"), [([2, 0, 0], 0), ([2, -1, -7], -1)], ids=str)
@pytest.mark.parametrize(
    ("build", "lengths", "options"),
    [
        *((build, lengths, {}) for build in BUILDERS for lengths in ([1, 1, 1], [70, 70, 2])),
        (calls.fused_delta_net, [1, 1, 1], {"cu_seqlens": None}),
    ],
)
def test_padding_changes_no_state(target, build, lengths, options, slots, pad_slot):
    call = build(bfloat16, lengths, slots=calls.indices(slots), pad_slot=pad_slot, **options)
    for name, x in call.tensors.items():
        if name.endswith("state"):
            x.normal_()
        elif name in ("x", "v", "qkv", "z"):
            x[lengths[0] :] = torch.nan
    written = check(target, call)
    changed = (written["state"] != call["state"]).flatten(1).any(1)
    assert changed.nonzero().tolist() == [[2]]
    assert (written["result"][lengths[0] :] == 0).all()


def with_checkpoints(call, tokens):
    """Each sequence gets one more slot, after the others."""
    count = len(call["state"])
    call = call.map(lambda name, x: torch.cat([x, x]) if name in ("state", "conv_state") else x)
    return call.replace(checkpoints=torch.tensor([(n, count + s) for s, n in enumerate(tokens)]))


@pytest.mark.parametrize("build", BUILDERS)
def test_a_checkpoint_holds_the_state_after_its_tokens(target, dtype, build):
    call = build(dtype, [70, 1, 64, 130], fresh=[3])
    first_copy = len(call["state"])
    written = check(target, with_checkpoints(call, [64, 0, 64, 64]))
    assert torch.equal(written["state"][first_copy + 2], written["state"][call["slots"][2]])
    shorter = call.replace(cu_seqlens=calls.starts([64, 0, 0, 0])).to(target.device).run()
    assert torch.equal(written["state"][first_copy], shorter["state"][call["slots"][0]].cpu())


@large
@pytest.mark.parametrize("heads", [(1, 2), (8, 32)], ids=str)
def test_checkpoints_of_real_heads(target, heads):
    call = calls.fused_delta_net(bfloat16, [330, 64, 129], heads, (128, 128), fresh=[0])
    check(target, with_checkpoints(call, [256, 0, 128]))


@pytest.mark.parametrize(
    ("row", "cause"),
    [((32, 3), "32 tokens"), ((128, 3), "128 tokens"), ((-64, 3), "-64 tokens"), ((64, 99), "99")],
)
@pytest.mark.parametrize("build", BUILDERS)
def test_a_bad_checkpoint_is_refused_or_ignored(target, build, row, cause):
    call = with_checkpoints(build(bfloat16, [70], slots=calls.indices([0])), [0])
    call["state"].normal_()
    bad = call.replace(checkpoints=torch.tensor([row])).to(target.device)
    if not target.is_gpu:
        with pytest.raises((ValueError, IndexError), match=f"checkpoints holds.* {cause}"):
            bad.run()
    else:
        assert torch.equal(bad.run()["state"][1:].cpu(), call["state"][1:])


def test_a_checkpoint_needs_a_slot_of_its_own():
    call = calls.causal_conv1d(float32, [70])
    with pytest.raises(ValueError, match="no other use"):
        call.replace(checkpoints=torch.tensor([(64, call["slots"].item())])).run()


@pytest.mark.parametrize("build", BUILDERS)
def test_rows_after_the_last_sequence_are_left_alone(target, build, monkeypatch):
    call = build(bfloat16, [3, 70], cu_seqlens=calls.starts([3, 40]))
    check(target, call, nan_results=True)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda x, shape: x.new_full(shape, 7))
    assert (call.to(target.device).run()["result"][43:] == 7).all()


@pytest.mark.parametrize("build", BUILDERS)
def test_a_prompt_in_pieces_leaves_the_same_state(target, build):
    call = build(float32, [80], fresh=[0])
    whole, pieces = call.to(target.device).run(), call.to(target.device)
    results = []
    for begin, end in (0, 2), (2, 3), (3, 70), (70, 80):
        piece = pieces.map(lambda _, x, rows=slice(begin, end): x[rows] if len(x) == 80 else x)
        piece = piece.replace(cu_seqlens=calls.starts([end - begin]).to(target.device))
        results.append(piece.run()["result"])
        pieces["has_state"].fill_(True)
    torch.testing.assert_close(torch.cat(results), whole["result"], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(pieces["state"], whole["state"], equal_nan=True)
