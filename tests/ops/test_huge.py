"""Sizes past 32-bit offsets and past the limits of a grid."""

import mmap

import pytest
import torch
from torch import bfloat16

import hotops
from harness import calls

pytestmark = pytest.mark.large


@pytest.fixture(autouse=True)
def _give_memory_back():
    yield
    torch.cuda.empty_cache()


def zeros(device, *shape):
    """On the CPU, pages that nothing writes take neither memory nor time."""
    if device != "cpu":
        return torch.zeros(shape, dtype=bfloat16, device=device)
    pages = mmap.mmap(-1, 2 * torch.Size(shape).numel(), flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=bfloat16).view(shape)


def test_activation_of_over_two_billion_elements(device):
    x = zeros(device, 61_700, 34_816)
    x[-1, :17_408], x[-1, 17_408:] = 1, 2
    y = hotops.silu_and_mul(x)
    assert (y[-1] == 1.4609375).all()
    assert not y[-40:-1].any()


def test_rows_that_lie_far_apart(target):
    def far_apart(_, x):
        if x.dtype != bfloat16 or len(x) != 3:
            return x
        rows = zeros(target.device, 3, 2**30 + 64)[:, : x[0].numel()]
        return rows.view(x.shape).copy_(x)

    for call in (
        calls.rms_norm(bfloat16, (3, 256)),
        calls.linear(bfloat16, 3, 256, 64),
        calls.linear(bfloat16, 2, 256, 3),
    ):
        call = call.to(target.device)
        assert torch.equal(call.map(far_apart).run()["result"], call.run()["result"])


def test_the_last_page_of_a_huge_pool(target):
    pool = zeros(target.device, 65_600, 2, 16, 8, 128)
    caches = pool[:, 0], pool[:, 1]
    last, token = len(pool) - 1, pool.new_full([1, 8, 128], 3)

    def indices(values):
        return calls.indices(values).to(target.device)

    hotops.reshape_and_cache(token, token, *caches, indices([last * 16]))
    assert (pool[last, :, 0] == 3).all()
    # An offset that wraps at 2^31 elements or 2^32 bytes lands within the first pages.
    assert not pool[:100].any()
    assert not pool[-100:-1].any()
    hotops.copy_blocks(caches[1], indices([[last, last - 1]]))
    for page in last, last - 1:
        context = *caches, indices([[page]])
        assert (hotops.paged_attention(token, *context, indices([1])) == 3).all()
        prefill = indices([0, 1]), indices([1]), 1
        assert (hotops.flash_attn_with_block_tables(token, *context, *prefill) == 3).all()


def in_two_calls(call, count):
    """The results of the first and second half of `count` one-token sequences, joined."""

    def half(rows):
        def part(name, x):
            if name.startswith("cu_seqlens"):
                return x[: count // 2 + 1]
            return x[rows] if len(x) == count else x

        return call.map(part).run()["result"]

    return torch.cat([half(slice(count // 2)), half(slice(count // 2, count))])


@pytest.mark.parametrize(
    ("build", "options"),
    [(calls.gated_delta_rule, {}), (calls.fused_delta_net, {"cu_seqlens": None})],
    ids=["delta rule", "fused"],
)
def test_more_heads_of_state_than_a_grid_axis_holds(target, build, options):
    call = build(torch.float32, [1] * 2050, (16, 32), (8, 8), **options)
    whole, halves = call.to(target.device), call.to(target.device)
    torch.testing.assert_close(whole.run()["result"], in_two_calls(halves, 2050))
    torch.testing.assert_close(whole["state"], halves["state"], equal_nan=True)


@pytest.mark.parametrize("new", [None, [1]], ids=["decode", "prefill"])
def test_more_sequences_than_a_grid_axis_holds(target, new):
    count = 65_536
    call = calls.attention(torch.float16, [16], new, heads=(1, 1)).replace(
        query=calls.normal(torch.float16, count, 1, 64),
        seq_lens=torch.randint(1, 17, [count]),
    )
    call = call.replace(block_tables=call["block_tables"][:, :1].repeat(count, 1))
    if new:
        call = call.replace(cu_seqlens_q=torch.arange(count + 1))
    call = call.to(target.device)
    assert torch.equal(call.run()["result"], in_two_calls(call, count))
