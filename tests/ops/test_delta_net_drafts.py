"""fused_delta_net on sequences that keep a state for each token."""

import pytest
import torch
from torch import bfloat16, float32

from harness import calls, check
from harness.checks import check_refused

INPUTS = ("qkv", "z", "a", "b")


def drafting(dtype, lengths, accepted, columns, *arguments, ragged=True, **options):
    call = calls.fused_delta_net(dtype, lengths, *arguments, **options)
    call = calls.with_drafts(call, accepted, columns)
    return call if ragged else call.replace(cu_seqlens=None)


@pytest.mark.parametrize("ragged", [False, True], ids=["uniform", "ragged"])
def test_a_sequence_resumes_from_each_position(target, dtype, ragged):
    check(target, drafting(dtype, [4] * 4, [1, 2, 3, 4], 4, ragged=ragged))


@pytest.mark.parametrize(("tokens", "columns"), [(1, 1), (1, 4), (3, 3), (5, 6), (9, 9)])
def test_any_number_of_drafts(target, tokens, columns):
    check(target, drafting(bfloat16, [tokens] * 2, [1, columns], columns, ragged=False))


@pytest.mark.parametrize("width", [1, 2, 3])
def test_narrow_convolutions(target, width):
    check(target, drafting(bfloat16, [6, 2, 1], [3, 6, 1], 6, width=width, biased=True))


@pytest.mark.parametrize(
    ("heads", "sizes"), [((1, 2), (128, 128)), ((3, 3), (21, 50)), ((1, 8), (256, 256))], ids=str
)
def test_heads(target, heads, sizes):
    check(target, drafting(bfloat16, [4], [2], 4, heads, sizes, ragged=False))


def test_prompts_share_a_batch_with_drafts(target, dtype):
    call = drafting(dtype, [4, 70, 1, 0, 2, 3], [2, 0, 4, 1, 0, 1], 4, fresh=[1])
    check(target, call.replace(has_state=call["has_state"] & (call["accepted"] == 0)))


@pytest.mark.parametrize("ragged", [False, True], ids=["uniform", "ragged"])
def test_padding_gives_zeros_and_changes_no_state(target, ragged):
    call = drafting(bfloat16, [2] * 4, [2, 1, 3, 1], 3, ragged=ragged, pad_slot=0)
    call["draft_slots"][1] = 0
    call["draft_slots"][2, 2] = call["draft_slots"][3, 1] = -1
    call["qkv"][2:] = call["z"][2:] = torch.nan
    call["state"].nan_to_num_()
    written = check(target, call)
    changed = (written["state"] != call["state"]).flatten(1).any(1).nonzero().flatten()
    assert changed.tolist() == sorted(call["draft_slots"][0, :2].tolist())
    assert (written["result"][2:] == 0).all()


def test_rejected_tokens_leave_no_trace(target):
    """Rounds of four tokens, whose wrong ones are NaN, against one call on the right ones."""
    kept = [1, 4, 2, 3, 1]
    whole = calls.fused_delta_net(float32, [sum(kept)])
    call = calls.with_drafts(whole, [1], 4).replace(cu_seqlens=None).to(target.device)
    results = []
    for inputs in zip(*(whole[name].split(kept) for name in INPUTS), strict=True):
        count = len(inputs[0])
        padded = (torch.cat([x, calls.nans(float32, 4 - count, *x.shape[1:])]) for x in inputs)
        step = {name: x.to(target.device) for name, x in zip(INPUTS, padded, strict=True)}
        results.append(call.replace(**step).run()["result"][:count].cpu())
        call["accepted"].fill_(count)
    expected = whole.to(target.device).run()["result"].cpu()
    torch.testing.assert_close(torch.cat(results), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "cause", "error"),
    [
        (lambda call: {"accepted": None}, "accepted is missing", ValueError),
        (lambda call: {"draft_slots": None}, "draft_slots is missing", ValueError),
        (lambda call: {"accepted": call["accepted"] + 3}, "accepted holds 4", IndexError),
        (lambda call: {"draft_slots": call["draft_slots"] + 50}, "draft_slots", IndexError),
        (lambda call: {"draft_slots": call["draft_slots"][[0, 0]]}, "twice", ValueError),
        (lambda call: {"cu_seqlens": calls.starts([4, 1])}, "3 columns", ValueError),
        (lambda call: {"cu_seqlens": None}, "5 tokens", ValueError),
        (lambda call: {"conv_state": call["conv_state"][..., :3]}, "conv_state", ValueError),
        (lambda call: {"conv_weight": call["conv_weight"].float()}, "drafts need", ValueError),
    ],
)
def test_bad_drafts_are_refused(change, cause, error):
    call = drafting(bfloat16, [3, 2], [1, 2], 3)
    check_refused(call.replace(**change(call)), cause, error)
