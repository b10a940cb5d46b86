"""The grouped product, at the edges of its tiles and of their schedule."""

import pytest
import torch
from torch import bfloat16, float16, nan

import hotops
from harness import Call, calls, check
from hotops import _control

large = pytest.mark.large


def group_gemm(dtype, sizes, columns, depth, spare_rows=0):
    """Rows past the live ones, and experts without rows, hold NaN."""
    sizes = torch.tensor(sizes, dtype=torch.int32)
    x = calls.normal(dtype, int(sizes.sum()) + spare_rows, depth)
    weights = calls.projection(dtype, len(sizes), columns, depth)
    x[len(x) - spare_rows :] = weights[sizes == 0] = nan
    return Call("moe_group_gemm", x=x, weights=weights, expert_sizes=sizes)


SIZES = {
    "one row": [0, 1, 0],
    "around small tiles": [15, 16, 17, 0, 31, 33, 63, 65],
    "around large tiles": [127, 129, 144, 145, 0, 160, 161],
    "far apart": [3] + [0] * 100 + [9, 1] + [0] * 30 + [2],
    "every height": pytest.param(list(range(1, 170, 7)), marks=large),
    "several bands": pytest.param([5, 2700, 433], marks=large),
    "most experts": pytest.param([n % 3 for n in range(2048)], marks=large),
}


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_sizes(target, dtype, sizes):
    check(target, group_gemm(dtype, sizes, columns=24, depth=40, spare_rows=5), nan_results=True)


@pytest.mark.parametrize(
    ("columns", "depth"),
    [(8, 8), (136, 64), (264, 72), (131, 35), pytest.param(776, 584, marks=large)],
)
def test_columns_and_depths(target, dtype, columns, depth):
    check(target, group_gemm(dtype, [20, 0, 150], columns, depth))


@large
@pytest.mark.parametrize("depth", [64, 328])
def test_more_tiles_than_a_card_runs_at_once(target, depth):
    check(target, group_gemm(bfloat16, [n * 37 % 450 for n in range(90)], 520, depth))


@large
@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize(("hidden", "width"), [(72, 8), (328, 136), (64, 392)])
def test_gathered_and_gated(target, dtype, hidden, width):
    check(target, calls.fused_moe(dtype, 2100, hidden, width, experts=40, topk=5, skewed=True))


def test_experts_may_share_their_weights(target):
    call = group_gemm(bfloat16, [9, 20], 16, 16).to(target.device)
    weights = call["weights"][:1].expand(2, -1, -1)
    result = hotops.moe_group_gemm(call["x"], weights, call["expert_sizes"])
    expected = call["x"].cpu() @ weights[0].cpu().T
    torch.testing.assert_close(result.cpu(), expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("too_many", [12, 2**31 - 1, 2**62])
def test_a_gpu_cuts_wrong_sizes_short(target, too_many):
    if not target.is_gpu:
        pytest.skip("the CPU refuses them")
    call = group_gemm(bfloat16, [9, 0, 11, 0, 0], 16, 16).to(target.device)
    wrong = torch.tensor([9, -4, too_many, too_many, too_many], device=target.device)
    with _control.settings(debug=False):
        result = hotops.moe_group_gemm(call["x"], call["weights"], wrong)
    assert torch.equal(result, call.run()["result"])
