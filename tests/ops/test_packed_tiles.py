"""Packed weights in the shapes and dtypes that take tensor cores, where a target has them."""

import pytest
import torch
from torch import bfloat16, float16, uint8

import hotops
from harness import calls, check
from harness.call import Call
from harness.quantised import BITS, FORMATS, meaning, with_packed_weights
from harness.targets import SANITIZED
from hotops import _control

large = pytest.mark.large
FP8, NVFP4, AWQ, K_QUANT = (("fp8", False), ("nvfp4", False), ("awq", False), ("q4_k", False))
# The groups of the other two are no power of two, or finer than their encoding's decoder takes.
STREAMED = [name for name in FORMATS if name not in ("int8_of_48", "int5_of_16")]


@pytest.fixture(params=[bfloat16, float16], ids=["bf16", "fp16"])
def half(request):
    return request.param


@pytest.fixture(autouse=True)
def _only_on_tensor_cores(target):
    if not target.is_gpu or target.level == "portable":
        pytest.skip("test_packed.py covers this target")


def launches_of(target, call):
    with _control.trace() as launches:
        call.to(target.device).run()
    return [(launch.kernel, launch.target) for launch in launches]


def require_hopper(target):
    if (target.device, target.level) != ("cuda", "sm90"):
        pytest.skip("needs wgmma")


@pytest.mark.parametrize("name", STREAMED)
def test_formats(target, half, name):
    call = with_packed_weights(calls.linear(half, 3, 576, 40, biased=True), (name, False))
    assert launches_of(target, call) == [("packed_product", "sm80")]
    check(target, call, every_policy=name in ("q5_0", "q6_k", "fp8"))


@pytest.mark.parametrize("rows", [1, pytest.param(1000, marks=large)])
@pytest.mark.parametrize("encoding", BITS)
def test_every_code_is_exact(target, half, encoding, rows):
    codes = torch.arange(2 ** BITS[encoding]).to(uint8)
    codes = codes[(codes & 127 != 127) | (encoding != "e4m3")]
    count = 256 if rows == 1 else 4096
    codes = codes[(torch.arange(count)[:, None] + torch.arange(64)) % len(codes)]
    parts = dict(codes=codes, scales=torch.full([count, 2], 0.25), encoding=encoding, group_size=32)
    weight = hotops.pack_weight(**parts, dtype=half).to(target.device)
    columns = (torch.arange(rows) + 21) % 64
    x = torch.eye(64, dtype=half)[columns].to(target.device)
    assert torch.equal(hotops.linear(x, weight).cpu().double(), meaning(**parts).T[columns])


@pytest.mark.parametrize("rows", [1, 8, 9, 20, 70])
@pytest.mark.parametrize("way", [AWQ, FP8], ids=["integers", "floats"])
def test_rows(target, way, rows):
    check(target, with_packed_weights(calls.linear(bfloat16, rows, 328, 83), way))


@pytest.mark.parametrize("rows", [1, 5, 19])
@pytest.mark.parametrize(
    "options",
    [
        dict(extras=["biases", "norm_weight", "norm_out", "residual"]),
        dict(extras=["biases", "norm_weight"], activation="gelu"),
    ],
    ids=["residual", "gated"],
)
def test_plain_weights_among_packed_ones(target, options, rows):
    call = calls.fused_linear(bfloat16, rows, 600, [64, 32, 32], **options)
    call = with_packed_weights(call, FP8, None, K_QUANT)
    kernels = [kernel for kernel, _ in launches_of(target, call)]
    apart = ["norm", "linear", *2 * ["packed_product"], *["activation"] * ("activation" in options)]
    assert kernels == (["packed_product"] if rows == 1 else apart)
    check(target, call)


def test_a_long_row_is_normalised_in_the_kernel(target):
    call = calls.fused_linear(bfloat16, 1, 5128, [16], extras=["norm_weight", "norm_out"])
    check(target, with_packed_weights(call, AWQ))


@pytest.mark.parametrize("tokens", [1, 2, 12, 45])
@pytest.mark.parametrize(
    "ways", [[FP8], [NVFP4], [AWQ, K_QUANT, None, None, None]], ids=["fp8", "nvfp4", "mixed"]
)
def test_experts(target, ways, tokens):
    call = calls.fused_moe(
        bfloat16, tokens, 264, 64, local=range(1, 6), shared_width=64, residual=True
    )
    call = with_packed_weights(call, *ways)
    if tokens <= 12:
        assert ("packed_up", "sm80") in launches_of(target, call)
    check(target, call, every_policy=ways == [NVFP4])


@large
@pytest.mark.parametrize("name", STREAMED)
def test_formats_on_hopper(target, half, name):
    require_hopper(target)
    call = with_packed_weights(calls.linear(half, 1000, 576, 3864, biased=True), (name, False))
    assert launches_of(target, call) == [("packed_product", "sm90")]
    check(target, call, every_policy=name in ("q5_0", "fp8"))


def check_by_splits(target, call, **options):
    require_hopper(target)
    with _control.trace() as launches:
        call.to(target.device).run()
    policy = next(x for x in launches[-1].candidates if "splits=" in x)
    with _control.forced({"packed_product": policy}):
        check(target, call, **options)


@large
@pytest.mark.parametrize("name", STREAMED)
def test_formats_by_splits(target, half, name):
    call = with_packed_weights(calls.linear(half, 40, 4608, 200, biased=True), (name, False))
    check_by_splits(target, call, every_policy=name in ("q5_0", "awq", "nvfp4"))


@large
@pytest.mark.parametrize("rows", [12, 29, 64, 90, 128])
@pytest.mark.parametrize(
    ("way", "depth", "columns", "options"),
    [
        (FP8, 1024, [8192, 48, 4001], dict(extras=["biases", "residual"])),
        (AWQ, 64, [5], dict(extras=["norm_weight"])),
        (AWQ, 1152, [1936, 1936], dict(extras=["biases"], activation="gelu")),
        (NVFP4, 576, [30016], dict(activation="silu")),
    ],
    ids=["stacked", "tiny", "gated", "halves"],
)
def test_stacked_weights_by_splits(target, rows, way, depth, columns, options):
    call = with_packed_weights(calls.fused_linear(bfloat16, rows, depth, columns, **options), way)
    check_by_splits(target, call, every_policy=rows == 29)


def exact_in_e4m3(x):
    """Rows that lose nothing when they are rounded, each with a scale of its own."""
    codes = (100 * x.float()).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    codes[:, 1] = -448
    return (codes * 2.0 ** torch.randint(-9, -5, (len(x), 1))).to(x.dtype)


@large
@pytest.mark.parametrize("way", [K_QUANT, ("fp8", True)], ids=["decoded", "fp8"])
@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ([3584, 128, 200], dict(extras=["biases", "residual"])),
        ([1936, 1936], dict(extras=["biases"], activation="silu")),
    ],
    ids=["residual", "gated"],
)
def test_stacked_weights_on_hopper(target, half, way, columns, options):
    require_hopper(target)
    call = with_packed_weights(calls.fused_linear(half, 1000, 704, columns, **options), way)
    call = call.replace(x=exact_in_e4m3(call["x"]))
    if "residual" in options["extras"]:
        call = call.replace(out=call["residual"])
    assert launches_of(target, call) == [("packed_product", "sm90")]
    # The tensor cores keep 14 bits of a sum of FP8 products, which float16 would show.
    check(target, call, precision=bfloat16 if way[1] else None)


@large
@pytest.mark.parametrize("way", [NVFP4, ("fp8", True)], ids=["decoded", "fp8"])
def test_groups_of_every_height_on_hopper(target, way):
    require_hopper(target)
    sizes = torch.tensor([0, *range(1, 140, 7), 0, 300, 128], dtype=torch.int32)
    x = exact_in_e4m3(torch.randn(int(sizes.sum()), 384, dtype=bfloat16))
    weights = torch.empty(len(sizes), 296, 384, dtype=bfloat16)
    call = with_packed_weights(
        Call("moe_group_gemm", x=x, weights=weights, expert_sizes=sizes), way
    )
    assert launches_of(target, call) == [("packed_product", "sm90")]
    check(target, call)


@large
def test_fp8_activations_are_rounded_by_row(target):
    require_hopper(target)
    call = with_packed_weights(calls.linear(bfloat16, 1000, 512, 4096), ("fp8", True)).to("cuda")
    x = call["x"]
    x[3], x[4, 7], x[5, 9] = 0, torch.nan, torch.inf
    scales = (x.float().abs().amax(1, keepdim=True) / 448).clamp(min=1e-30)
    rounded = (x / scales).to(torch.float8_e4m3fn).float() * scales
    expected = rounded @ call["weight"].dequantize(torch.float32).T
    actual = call.run()["result"].float()
    assert torch.equal(actual.isfinite(), expected.isfinite())
    assert (actual - expected).nan_to_num().norm() < 2**-8 * expected.nan_to_num().norm()


@large
@pytest.mark.parametrize("way", [NVFP4, ("fp8", True)], ids=["decoded", "fp8"])
def test_many_tokens_for_each_expert(target, way):
    call = with_packed_weights(calls.fused_moe(bfloat16, 900, 256, 192, shared_width=192), way)
    if not way[1] or target.level != "sm90":
        check(target, call)
        return
    # Two roundings to three bits of mantissa.
    call = call.to("cuda")
    actual, expected = call.run()["result"].float(), call.run(hotops.reference)["result"].float()
    assert 0.01 < (actual - expected).norm() / expected.norm() < 0.06


@large
@pytest.mark.skipif(SANITIZED, reason="the sanitizers run without the BLAS")
def test_a_large_weight_is_expanded_for_the_blas_in_parts(target):
    call = calls.fused_linear(bfloat16, 600, 8200, [4400], extras=["biases", "residual"])
    call = with_packed_weights(call, AWQ).to("cuda")
    assert [kernel for kernel, _ in launches_of(target, call)] == [
        "linear",
        "embedding",
        "embedding",
    ]
    check(target, call, every_policy=False)
