import pytest
import torch
from torch import bfloat16, float32

import hotops
from harness import Call, calls, check, check_refused

SHAPES = [
    (3, 1),
    (3, 769),
    (2, 5125),
    (1, 2048),
    (70, 128),
    (5, 3, 40),
    (2, 3, 2, 256),
    (576,),
    pytest.param((2, 70_000), marks=pytest.mark.large),
    pytest.param((600, 1024), marks=pytest.mark.large),
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("build", [calls.rms_norm, calls.fused_add_rms_norm])
def test_shapes(target, dtype, build, shape):
    check(target, build(dtype, shape))


@pytest.mark.parametrize("width", [128, 1001])
def test_options(target, dtype, width):
    options = {"weight_dtype": float32, "eps": 0.5, "weight_offset": 1.0}
    out = calls.nans(dtype, 3, 2, width)
    check(target, calls.rms_norm(dtype, out.shape, gated=True, out=out, **options))
    check(target, calls.fused_add_rms_norm(dtype, out.shape, **options))


def test_in_place(target):
    call = calls.rms_norm(bfloat16, (4, 3000))
    check(target, call.replace(out=call["x"]))


@pytest.mark.parametrize(
    ("shape", "scale_dtype"),
    [((3, 2, 128), None), ((2, 2816), bfloat16), ((2, 5125), float32)],
    ids=str,
)
def test_a_residual_after_the_norm(target, dtype, shape, scale_dtype):
    check(target, calls.rms_norm_then_add(dtype, shape, scale_dtype, weight_offset=1.0))


def test_the_norm_and_the_sum_are_each_rounded(target):
    """As in transformers, so that the separate steps give the same bits."""
    call = calls.rms_norm_then_add(bfloat16, (3, 256), bfloat16).to(target.device)
    expected = (hotops.rms_norm(call["x"], call["weight"]) + call["residual"]) * call["scale"]
    in_place = call.replace(out=call["residual"])
    assert torch.equal(in_place.run()["result"], expected)


@pytest.mark.parametrize(
    ("cause", "changes"),
    [
        ("gate or a residual", dict(gate=torch.ones(3, 8))),
        ("scale needs a residual", dict(residual=None)),
        ("residual has shape", dict(residual=torch.ones(2, 8))),
        ("scale has shape", dict(scale=torch.ones(8))),
    ],
)
def test_a_wrong_residual(device, cause, changes):
    call = calls.rms_norm_then_add(float32, (3, 8), float32)
    check_refused(call.replace(**changes).to(device), cause)


def test_squares_do_not_overflow_float16(target):
    call = calls.rms_norm(torch.float16, (2, 512))
    check(target, call.replace(x=call["x"] * 2000))


def test_a_row_of_zeros_gives_zeros(target):
    call = Call("rms_norm", x=torch.zeros(2, 64), weight=torch.ones(64))
    assert (check(target, call)["result"] == 0).all()


def test_heads_of_a_wider_row(target, dtype):
    fused = calls.nans(dtype, 3, 1024).to(target.device)
    heads = fused[:, :512].fill_(2).view(3, 4, 128)
    hotops.rms_norm(heads, heads.new_ones(128), out=heads)
    torch.testing.assert_close(heads, torch.ones_like(heads), atol=1e-6, rtol=0)
    assert fused[:, 512:].isnan().all()


def test_the_offset_is_added_in_float32(target):
    x = torch.tensor([[3, 4] * 64], dtype=bfloat16)
    call = Call("rms_norm", x=x, weight=x.new_full([128], 2**-8), weight_offset=1.0)
    assert (check(target, call)["result"][0, ::2] == 0.8515625).all()


def test_a_float32_weight_keeps_the_dtype_of_x(target):
    call = Call("rms_norm", x=torch.ones(2, 128, dtype=bfloat16), weight=torch.full([128], 0.5))
    assert (check(target, call)["result"] == 0.5).all()
