import pytest
import torch
from torch import bfloat16, float16, float32

import hotops
from harness import calls, check, check_refused
from hotops import _control

large = pytest.mark.large
ROWS = [1, 2, 3, 8, 9, 12, 13, 16, 17, 24, 25, 33, 64, 65, pytest.param(300, marks=large)]


@pytest.mark.parametrize("rows", ROWS)
def test_rows(target, dtype, rows):
    check(target, calls.linear(dtype, rows, 320, 136, biased=rows % 2))


@pytest.mark.parametrize("rows", [1, 5, 40, 70])
@pytest.mark.parametrize(
    ("inner", "columns"),
    [
        (1, 50),
        (37, 67),
        (72, 19),
        (256, 1),
        pytest.param(4096, 96, marks=large),
        pytest.param(14_344, 24, marks=large),
        pytest.param(64, 5000, marks=large),
    ],
)
def test_widths(target, rows, inner, columns):
    check(target, calls.linear(bfloat16, rows, inner, columns, biased=True))


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 3, 2), (3, 30)], ids=str)
def test_leading_axes(target, leading):
    check(target, calls.linear(bfloat16, leading, 64, 48, out=calls.nans(bfloat16, *leading, 48)))


FUSIONS = {
    "qkv": {"widths": [96, 24, 24], "extras": ["norm_weight", "biases"]},
    "router": {"widths": [64, 1, 35, 8], "extras": ["norm_weight", "norm_out"], "weight_offset": 1},
    "swiglu": {"widths": [72, 72], "extras": ["norm_weight"], "activation": "silu", "eps": 0.5},
    "residual": {"widths": [136], "extras": ["residual"]},
}


@pytest.mark.parametrize("rows", [1, 3, 9, 33, 65])
@pytest.mark.parametrize("fusion", FUSIONS)
def test_fusions(target, dtype, fusion, rows):
    check(target, calls.fused_linear(dtype, rows, 256, **FUSIONS[fusion]))


@pytest.mark.parametrize("rows", [1, 16, 70])
@pytest.mark.parametrize("inner", [100, pytest.param(8200, marks=large)])
@pytest.mark.parametrize("fusion", FUSIONS)
def test_fusions_at_awkward_widths(target, fusion, inner, rows):
    check(target, calls.fused_linear(bfloat16, rows, inner, **FUSIONS[fusion]))


@pytest.mark.parametrize(
    ("rows", "inner", "columns"),
    [
        (1, 8, 3),
        (1, 2056, 33),
        (1, 5120, 17),
        (3, 2048, 33),
        (4, 64, 255),
        (8, 2048, 255),
        pytest.param(1, 8192, 1001, marks=large),
    ],
)
def test_a_small_matrix_waits_for_its_rows_in_registers(target, rows, inner, columns):
    if target.level != "sm90":
        pytest.skip("needs dependent launch")
    extras = ["norm_weight", "norm_out", "biases", "residual"]
    call = calls.fused_linear(bfloat16, rows, inner, [columns, 2], extras)
    with _control.trace() as launches:
        call.to(target.device).run()
    assert ["block_pairs" in x.policy for x in launches] == [True]
    check(target, call)


@pytest.mark.parametrize("rows", [2, 20, 70])
@pytest.mark.parametrize(
    ("activation", "widths"), [("gelu", [134]), ("gelu_tanh", [67, 67]), ("silu", [30, 70, 28])]
)
def test_the_halves_of_an_activation_need_not_be_weights(target, activation, widths, rows):
    check(target, calls.fused_linear(bfloat16, rows, 64, widths, ["biases"], activation=activation))


@pytest.mark.parametrize(
    ("activation", "widths"), [(None, [2301, 1, 35, 1700]), ("silu", [900, 2500, 1700])], ids=str
)
def test_blocks_that_loop_from_one_weight_into_the_next(target, activation, widths):
    check(target, calls.fused_linear(bfloat16, 1, 16, widths, activation=activation))


@pytest.mark.parametrize("rows", [1, 20, 70])
def test_residual_in_place(target, rows):
    call = calls.fused_linear(bfloat16, rows, 512, [72], ["residual"])
    check(target, call.replace(out=call["residual"]))


@pytest.mark.parametrize("rows", [1, 20, 70])
def test_a_float32_norm_weight(target, rows):
    norm_weight = calls.normal(float32, 128)
    check(target, calls.fused_linear(bfloat16, rows, 128, [72], norm_weight=norm_weight))


def test_many_rows_without_a_blas(target):
    """As in a C++ program that gives hotops none."""
    call = calls.fused_linear(float32, 150, 64, [40, 24], ["biases", "residual"])
    with _control.forced({"blas": "off"}):
        check(target, call)
        with _control.trace() as launches:
            call.to(target.device).run()
    assert "blas" not in {launch.target for launch in launches}


@pytest.mark.parametrize(
    "fusions",
    [
        {"extras": ["biases", "residual"], "widths": [70, 61]},
        {"extras": ["biases"], "widths": [70, 70], "activation": "gelu"},
    ],
    ids=["residual", "gated"],
)
def test_portable_tiles_of_many_rows(target, dtype, fusions):
    if target.level != "portable":
        pytest.skip("tensor cores have tiles of their own")
    call = calls.fused_linear(dtype, 67, 72, **fusions)
    with _control.forced({"blas": "off"}):
        check(target, call, every_policy=False)
        with _control.trace() as launches:
            call.to(target.device).run()
    assert "weight_rows=128 tokens=64" in launches[-1].policy


WIDE_FUSIONS = {
    "qkv": {"widths": [4100, 1028, 1000], "extras": ["norm_weight", "biases"]},
    "odd": {"widths": [3001, 1, 35], "extras": ["biases", "residual"]},
    "swiglu": {"widths": [12_004, 12_004], "extras": ["biases"], "activation": "silu"},
    "stacked geglu": {"widths": [2 * 1502], "extras": ["biases"], "activation": "gelu_tanh"},
    "residual": {"widths": [4072], "extras": ["residual"]},
}


@large
@pytest.mark.parametrize("rows", [23, 64, 90, 127, 180, 256, 300])
@pytest.mark.parametrize("fusion", WIDE_FUSIONS)
def test_tiles_that_fill_a_hopper_card(target, fusion, rows):
    """The depth goes round the ring of stages, and ends within a stage and a split."""
    if target.level != "sm90":
        pytest.skip("the other tiers' tiles do not grow with the weights")
    call = calls.fused_linear(bfloat16, rows, 1352, **WIDE_FUSIONS[fusion])
    with _control.forced({"blas": "off"}):
        check(target, call)
        with _control.trace() as launches:
            call.to(target.device).run()
    assert launches[-1].target == "sm90"


@pytest.mark.parametrize("broadcast", ["x", "weight"])
def test_rows_may_share_their_memory(target, broadcast):
    tensors = calls.linear(bfloat16, 40, 64, 40).to(target.device).tensors
    tensors[broadcast] = tensors[broadcast][:1].expand(40, -1)
    x, weight = tensors["x"], tensors["weight"]
    expected = x.cpu().float() @ weight.cpu().float().T
    torch.testing.assert_close(
        hotops.linear(x, weight).cpu(), expected.bfloat16(), atol=0.02, rtol=0.02
    )


@pytest.mark.parametrize("rows", [1, 3, 70, pytest.param(300, marks=large)])
def test_a_float32_out_has_the_sums_unrounded(target, rows):
    out = calls.nans(float32, rows, 67)
    call = calls.fused_linear(bfloat16, rows, 256, [64, 3], ["biases"], out=out)
    check(target, call, precision=float32, every_policy=rows < 70)


def test_a_float32_out_follows_the_rounded_norm(target):
    call = calls.fused_linear(bfloat16, 1, 256, [64], ["norm_weight", "norm_out"])
    written = check(target, call.replace(out=calls.nans(float32, 1, 64)))
    expected = written["norm_out"].float() @ call["weights"][0].float().T
    torch.testing.assert_close(written["out"], expected)


def test_a_float32_out_takes_no_later_step(device):
    call = calls.fused_linear(bfloat16, 2, 64, [8], ["residual"], out=calls.nans(float32, 2, 8))
    gated = call.replace(residual=None, activation="silu", out=calls.nans(float32, 2, 4))
    for refused in call, gated:
        check_refused(refused.to(device), "out has dtype float32")


def launches_of(target, call):
    with _control.trace() as launches:
        call.to(target.device).run()
    return launches


def turned_call(target, dtype, rows, tile_rows, gated, extras=(), **options):
    """Its tiles of `tile_rows` fill the card once, and the last of them is not full."""
    if target.level != "sm90":
        pytest.skip("needs wgmma")
    total = _control.hardware("cuda")["sms"] * tile_rows - 32
    widths = [total // 2] * 2 if gated else [total]
    return calls.fused_linear(dtype, rows, 704, widths, extras, **options)


@large
@pytest.mark.parametrize("rows", [99, 128])
@pytest.mark.parametrize("tile_rows", [160, 208, 240])
@pytest.mark.parametrize(
    "options",
    [
        {"gated": True, "activation": "silu", "eps": 4},
        {"gated": True, "activation": "gelu_tanh", "weight_offset": 1},
        {"gated": False, "extras": ["biases", "residual"]},
    ],
    ids=["swiglu", "geglu", "residual"],
)
def test_a_high_turned_tile_takes_the_norm(target, rows, tile_rows, options):
    extras = ["norm_weight", *options.get("extras", ())]
    call = turned_call(target, bfloat16, rows, tile_rows, **options | {"extras": extras})
    check(target, call)
    (launch,) = launches_of(target, call)
    assert f"turned_rows={tile_rows} " in launch.policy


@large
@pytest.mark.parametrize(
    ("dtype", "tile_rows", "options"),
    [
        (float16, 224, {}),
        (bfloat16, 144, {}),
        (bfloat16, 256, {}),
        (bfloat16, 224, {"weight_offset": 0.3}),
        (bfloat16, 224, {"extras": ["norm_weight", "norm_out"]}),
    ],
    ids=str,
)
def test_other_turned_tiles_leave_the_norm_to_its_kernel(target, dtype, tile_rows, options):
    options = {"extras": ["norm_weight"], "activation": "silu"} | options
    call = turned_call(target, dtype, 120, tile_rows, gated=True, **options)
    check(target, call)
    norm, product = launches_of(target, call)
    assert (norm.kernel, f"turned_rows={tile_rows} " in product.policy) == ("norm", True)


@large
@pytest.mark.parametrize("scale", [0, 1e-15, 1e15])
def test_a_turned_tiles_norm_takes_rows_of_any_size(target, scale):
    call = turned_call(target, bfloat16, 128, 160, False, ["norm_weight"], eps=1e-35)
    call["x"][::3] *= scale
    check(target, call, every_policy=False)
    assert len(launches_of(target, call)) == 1


@pytest.mark.parametrize("inner", [8, 100, pytest.param(2048, marks=large)])
@pytest.mark.parametrize("widths", [[16, 1], [7, 4, 1]], ids=str)
def test_a_prompts_norm_multiplies_a_last_weight_of_one_row(target, dtype, inner, widths):
    if not target.is_gpu:
        pytest.skip("a CPU has no launches to save")
    call = calls.fused_linear(dtype, 515, inner, widths, ["norm_weight", "norm_out"])
    check(target, call, every_policy=inner > 8)
    assert f"weight_rows={sum(widths) - 1} " in launches_of(target, call)[-1].shape
