"""Packed weights with one row of x for each block, as a decode step has them."""

import pytest
import torch
from torch import bfloat16, float16, float32

import hotops
from harness import calls, check
from harness.quantised import FORMATS, WHOLE_ROW, random_parts, with_packed_weights
from hotops import _control

TAKEN = [
    *(FORMATS[name] for name in ("q4_0", "q8_0", "mxfp4", "nvfp4", "awq", "int8_by_row", "fp8")),
    ("int4", 64, float16, "zero_points"),
    ("int8", 64, bfloat16, "zero_points", WHOLE_ROW, float32),
    ("e4m3", WHOLE_ROW, float16),
]
FP8, NVFP4, AWQ = (("fp8", False), ("nvfp4", False), ("awq", False))


@pytest.fixture(autouse=True)
def _only_on_tensor_cores(target):
    if not target.is_gpu or target.level == "portable":
        pytest.skip("test_packed.py covers this target")


def kernels_for_lone_rows(target, call):
    with _control.trace() as launches:
        call.to(target.device).run()
    return [launch.kernel for launch in launches if "lone_row" in launch.policy]


@pytest.mark.parametrize("half", [bfloat16, float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("parts", TAKEN, ids=str)
def test_formats(target, half, parts):
    call = calls.linear(half, 1, 1368, 40, biased=True)
    call = call.replace(weight=hotops.pack_weight(**random_parts([40, 1368], *parts), dtype=half))
    assert kernels_for_lone_rows(target, call) == ["packed_product"]
    check(target, call, every_policy=parts == FORMATS["awq"])


@pytest.mark.parametrize("depth", [600, 4360])
@pytest.mark.parametrize("normed", [[], ["norm_weight", "norm_out"]], ids=["bare", "normed"])
def test_a_few_plain_rows_share_the_launch(target, normed, depth):
    call = calls.fused_linear(
        bfloat16, 1, depth, [64, 16, 3], extras=["biases", "residual", *normed]
    )
    call = with_packed_weights(call, FP8, None, None)
    assert kernels_for_lone_rows(target, call) == ["packed_product"]
    check(target, call, every_policy=depth == 600)


@pytest.mark.parametrize(
    ("ways", "activation"),
    [([FP8, None, FP8], None), ([FP8, FP8, None], "gelu")],
    ids=["between", "gated"],
)
def test_other_plain_rows_take_another_kernel(target, ways, activation):
    options = dict(extras=["biases", "norm_weight"], activation=activation)
    call = with_packed_weights(calls.fused_linear(bfloat16, 1, 600, [64, 16, 16], **options), *ways)
    assert not kernels_for_lone_rows(target, call)
    check(target, call, every_policy=False)


@pytest.mark.parametrize("way", [FP8, NVFP4, AWQ], ids=lambda way: way[0])
@pytest.mark.parametrize("exponent", [-100, 0, 100])
def test_inputs_keep_the_range_of_bfloat16(target, way, exponent):
    call = with_packed_weights(calls.linear(bfloat16, 1, 256, 32), way)
    call["x"].mul_(2.0**exponent * torch.logspace(-8, 0, 256, base=2).round())
    call["x"][0, :16] = 2.0**exponent * torch.logspace(-20, 0, 16, base=2)
    check(target, call, every_policy=False)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_reaches_every_result(target, value):
    call = with_packed_weights(calls.linear(bfloat16, 1, 256, 32), AWQ)
    call["x"][0, 77] = value
    assert not call.to(target.device).run()["result"].isfinite().any()


@pytest.mark.parametrize("way", [FP8, NVFP4, AWQ], ids=lambda way: way[0])
@pytest.mark.parametrize("build", [calls.fused_moe, calls.fused_experts])
def test_experts(target, build, way):
    call = build(bfloat16, 1, 392, 144, local=range(1, 6), shared_width=144, residual=True)
    call = with_packed_weights(call, way)
    assert kernels_for_lone_rows(target, call) == ["packed_up", "packed_token_down"]
    check(target, call, every_policy=way == AWQ and build is calls.fused_moe)
