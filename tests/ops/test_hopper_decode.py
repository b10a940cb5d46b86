"""Hopper's kernels for a few tokens: the product through a ring, and the delta step by parts."""

import pytest
from torch import bfloat16, float16, nan

from harness import calls, check
from hotops import _control

HALVES = pytest.mark.parametrize("half", [bfloat16, float16], ids=["bf16", "fp16"])
NORM = ["norm_weight", "norm_out"]
RING, SPLIT_HEADS = "ring=", "sm90"


@pytest.fixture(autouse=True)
def _only_on_hopper(target):
    if str(target) != "cuda-sm90":
        pytest.skip("needs a Hopper GPU")


def launches_of(target, call, kernel):
    with _control.trace() as launches:
        call.to(target.device).run()
    return [x for x in launches if x.kernel == kernel]


def check_on(target, call, policy, kernel, **options):
    assert any(policy in x.policy for x in launches_of(target, call, kernel))
    return check(target, call, **options)


@HALVES
@pytest.mark.parametrize("rows", [2, 3, 5, 8])
def test_the_norm_is_part_of_the_product(target, half, rows):
    call = calls.fused_linear(half, rows, 1088, [500, 1, 30], [*NORM, "biases", "residual"])
    check_on(target, call, RING, "linear", by_row=True)


@pytest.mark.parametrize(
    ("rows", "depth", "widths", "options"),
    [
        (5, 64, [1], {}),
        (2, 14336, [48], dict(extras=["residual"])),
        (4, 576, [5000, 2001], dict(extras=["biases", "residual"])),
        (3, 2048, [2500, 2500], dict(extras=[*NORM, "biases"], activation="gelu")),
    ],
    ids=["one row", "deep", "several tiles a block", "gated"],
)
def test_products(target, rows, depth, widths, options):
    check_on(target, calls.fused_linear(bfloat16, rows, depth, widths, **options), RING, "linear")


def test_a_nan_stays_in_its_row(target):
    call = calls.fused_linear(bfloat16, 3, 576, [540], NORM)
    call["x"][2, 575] = nan
    result = check_on(target, call, RING, "linear", nan_results=True)["result"]
    assert result.isnan().all(1).tolist() == [False, False, True]


def delta_net(dtype, lengths, heads=(2, 4), **options):
    return calls.fused_delta_net(dtype, lengths, heads, (128, 128), **options)


@HALVES
@pytest.mark.parametrize(("heads", "width"), [((1, 1), 1), ((2, 4), 4), ((2, 6), 3), ((1, 4), 2)])
def test_delta_steps(target, half, heads, width):
    call = delta_net(half, [1] * 3, heads, width=width, biased=True, fresh=[1], cu_seqlens=None)
    call["slots"][2] = -1
    # Outside a graph the heads are not split by default, and `check` runs every candidate.
    (launch,) = launches_of(target, call, "delta_step")
    assert any(SPLIT_HEADS in policy for policy in launch.candidates)
    check(target, call)


@pytest.mark.parametrize(("tokens", "columns"), [(1, 1), (1, 4), (3, 6), (4, 4)])
def test_drafts_resume_from_each_position(target, tokens, columns):
    call = delta_net(bfloat16, [tokens] * columns)
    call = calls.with_drafts(call, range(1, columns + 1), columns).replace(cu_seqlens=None)
    check_on(target, call, SPLIT_HEADS, "delta_step")


def test_prompts_share_a_batch_with_drafts(target):
    call = delta_net(bfloat16, [4, 70, 1, 0, 2, 3], fresh=[1])
    call = calls.with_drafts(call, [2, 0, 4, 1, 0, 1], 4)
    call = call.replace(has_state=call["has_state"] & (call["accepted"] == 0))
    check_on(target, call, SPLIT_HEADS, "delta_step")


@pytest.mark.parametrize("ragged", [False, True], ids=["uniform", "ragged"])
def test_drafts_without_a_state_give_zeros(target, ragged):
    call = calls.with_drafts(delta_net(bfloat16, [2] * 4, pad_slot=0), [2, 1, 3, 1], 3)
    call["draft_slots"][1] = 0
    call["draft_slots"][2, 2] = call["draft_slots"][3, 1] = -1
    call["state"].nan_to_num_()
    call = call if ragged else call.replace(cu_seqlens=None)
    assert (check_on(target, call, SPLIT_HEADS, "delta_step")["result"][2:] == 0).all()
