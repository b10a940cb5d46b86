"""The screened output head, whose largest logits must be those of the whole product."""

import math

import pytest
import torch
from torch import bfloat16, float16

import hotops
from harness.memory import dirty_workspaces
from hotops import _control
from hotops._ops.screen import MOST_ROWS, MOST_TOP_K, Screen

halves = pytest.mark.parametrize("half", [bfloat16, float16], ids=["bf16", "fp16"])


@pytest.fixture(autouse=True)
def _only_on_tensor_cores(target):
    if not target.is_gpu or target.level == "portable":
        pytest.skip("no screen is made for this target")


def screened(target, x, weight, top_k, kernel="screen", whole=False):
    screen, x, weight = Screen(), x.to(target.device), weight.to(target.device)
    with dirty_workspaces(), _control.trace() as launches:
        screen.fill(weight)
        logits = screen.logits(x, weight, top_k, whole=whole)
    assert launches[-1].kernel == kernel
    return logits.cpu()


def assert_largest_are_right(logits, x, weight, top_k):
    """Returns how many others are wrong, which shows that the screen spared their products."""
    exact = x.double() @ weight.double().T
    noise = x.double().abs() @ weight.double().abs().T * 2**-20
    rounding = torch.finfo(x.dtype)
    tolerance = (exact.abs() + rounding.tiny) * rounding.eps / 2 + noise
    is_right = (logits - exact).abs() <= tolerance
    floor = logits.topk(min(top_k, len(weight))).values[:, -1:]
    assert (is_right | ((logits < floor) & (logits >= exact - tolerance))).all()
    return (~is_right).sum(1)


def whole_numbers(half, *shape, most):
    """float32 sums of their products are exact, in any order."""
    return torch.randint(-most, most + 1, shape).to(half)


@halves
@pytest.mark.parametrize(
    ("rows", "vocabulary", "depth", "top_k"),
    [(1, 3001, 544, 20), (2, 2500, 64, 1), (3, 2049, 96, 50), (MOST_ROWS, 4000, 32, MOST_TOP_K)],
)
def test_most_products_are_spared(target, half, rows, vocabulary, depth, top_k):
    x, weight = torch.randn(rows, depth).to(half), torch.randn(vocabulary, depth).to(half)
    spared = assert_largest_are_right(screened(target, x, weight, top_k), x, weight, top_k)
    assert (spared > vocabulary / 2).all()


@pytest.mark.parametrize("rows", [1, 3])
def test_whole_logits_keep_the_bits_of_the_largest(target, rows):
    x, weight = torch.randn(rows, 256).half(), torch.randn(900, 256).half()
    logits = screened(target, x, weight, 40, whole=True)
    assert not assert_largest_are_right(logits, x, weight, 40).any()
    assert torch.equal(logits.topk(40).values, screened(target, x, weight, 40).topk(40).values)


@pytest.mark.large
@halves
@pytest.mark.parametrize(("rows", "depth"), [(1, 2048), (4, 2880), (2, 4096)])
def test_real_sizes(target, half, rows, depth):
    x = (torch.randn(rows, depth) * torch.randn(depth).exp()).to(half)
    weight = (torch.randn((1 << 27) // depth + 3, depth) * 0.02).to(half)
    spared = assert_largest_are_right(screened(target, x, weight, 20), x, weight, 20)
    assert (spared > len(weight) * 0.75).all()


@pytest.mark.large
def test_more_survivors_than_a_pass_lists(target):
    x, weight = whole_numbers(bfloat16, 1, 32, most=3), torch.ones(600_001, 32, dtype=bfloat16)
    assert (screened(target, x, weight, 5) == x.sum()).all()


@pytest.mark.parametrize("vocabulary", [1, 7, 70])
def test_fewer_tokens_than_top_k(target, vocabulary):
    x, weight = (
        whole_numbers(float16, 2, 32, most=9),
        whole_numbers(float16, vocabulary, 32, most=9),
    )
    assert torch.equal(screened(target, x, weight, 100), (x.float() @ weight.float().T).half())


@halves
def test_an_error_that_lies_along_x(target, half):
    """The codes of the first token are the lowest, and its logit the highest."""
    weight = torch.zeros(600, 64)
    weight[:, 0] = 127
    weight[0, 1:] = 0.4921875
    weight[1:, 1:31] = 1
    x = torch.ones(1, 64).index_fill(1, torch.tensor(0), 0)
    logits = screened(target, x.to(half), weight.to(half), 1)
    assert (logits.argmax(), logits.max()) == (0, 31)


def test_inputs_too_small_to_survive_their_rounding(target):
    weight = torch.zeros(600, 64)
    weight[0, 1:] = 1
    weight[1:, 0] = 2.0**-12
    x = torch.full((1, 64), 0.25).index_fill(1, torch.tensor(0), 32768)
    logits = screened(target, x.bfloat16(), weight.bfloat16(), 1)
    assert (logits.argmax(), logits.max()) == (0, 15.75)


@pytest.mark.parametrize("top_k", [1, 3, 40])
def test_ties_after_rounding_draw_the_same_tokens(target, top_k):
    x, weight = whole_numbers(bfloat16, 4, 32, most=2), whole_numbers(bfloat16, 2100, 32, most=9)
    x[:, 0], weight[:, 0] = 64, 200  # A logit's last bit is then worth 64.
    expected, logits = (x.float() @ weight.float().T).bfloat16(), screened(target, x, weight, top_k)
    for seed in range(3):
        seeds = torch.arange(4, device=target.device) + 4 * seed
        ours, theirs = (
            hotops.sample(y.to(target.device), seeds, seeds, temperature=99.0, top_k=top_k)
            for y in (logits, expected)
        )
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**60])
def test_rows_of_any_size(target, scale):
    x, weight = torch.randn(2, 32) * torch.tensor([[1.0], [-1e-3]]), torch.randn(900, 32) * scale
    weight[::3] = 0
    weight[5] *= 2.0**-30
    x, weight = x.bfloat16(), weight.bfloat16()
    assert_largest_are_right(screened(target, x, weight, 4), x, weight, 4)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_shows_as_in_the_whole_product(target, value):
    x, weight = whole_numbers(float16, 3, 32, most=5), whole_numbers(float16, 300, 32, most=5)
    weight[77, 3] = x[1, 9] = value
    x[2] = 0
    expected, logits = (x.float() @ weight.float().T).half(), screened(target, x, weight, 2)
    torch.testing.assert_close(logits, expected, rtol=0, atol=0, equal_nan=True)
    alone = screened(target, x[:1], weight, 2)
    torch.testing.assert_close(alone[0, 77], expected[0, 77], equal_nan=True)


@pytest.mark.parametrize(("rows", "top_k"), [(MOST_ROWS + 1, 1), (1, MOST_TOP_K + 1)])
def test_the_plain_product_serves_beyond_the_limits(target, rows, top_k):
    x, weight = torch.randn(rows, 64).half(), torch.randn(200, 64).half()
    logits = screened(target, x, weight, top_k, kernel="linear")
    assert not assert_largest_are_right(logits, x, weight, top_k).any()


@pytest.mark.large
@halves
@pytest.mark.parametrize("depth", [512, 2048, 4096])
def test_invariant_logits_have_the_bits_of_linear(target, half, depth):
    x = torch.randn(300, depth, device=target.device).to(half)
    weight = (torch.randn(40_000, depth, device=target.device) * 0.02).to(half)
    kernel = "screen" if target.level == "sm90" else "linear"
    with _control.settings(batch_invariant=True):
        expected = hotops.linear(x, weight).cpu().topk(MOST_TOP_K)
        logits = torch.cat([screened(target, y, weight, MOST_TOP_K, kernel) for y in x.split(4)])
    assert torch.equal(logits.gather(1, expected.indices), expected.values)
