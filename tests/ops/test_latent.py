"""The ops around latent attention."""

import pytest
import torch
from torch import bfloat16, float32

import hotops
from harness import calls, check
from hotops import _control

layouts = pytest.mark.parametrize("is_neox", [True, False], ids=["halves", "pairs"])
orientations = pytest.mark.parametrize("transposed", [False, True], ids=["rows", "columns"])


@layouts
@pytest.mark.parametrize(
    ("tokens", "heads", "rank", "rotated"), [(1, 20, 512, 64), (11, 3, 26, 6), (5, 2, 40, 496)]
)
def test_rope_and_cache(target, dtype, tokens, heads, rank, rotated, is_neox):
    check(target, calls.latent_rope_and_cache(dtype, tokens, heads, rank, rotated, is_neox=is_neox))


@layouts
def test_queries_rotate_in_place(target, is_neox):
    options = dict(is_neox=is_neox, eps=0.5, weight_offset=1.0)
    call = calls.latent_rope_and_cache(bfloat16, 7, 3, 64, 160, float32, 5, **options)
    check(target, call.replace(out=call["query"]))


def test_of_neighbours_the_even_ones_come_first(target):
    call = calls.latent_rope_and_cache(float32, 1, 1, 4, 8, is_neox=False)
    call["positions"][:] = call["slot_mapping"][:] = 0
    call["query"][:] = call["rows"][:, 4:] = torch.arange(8)
    written, expected = check(target, call), [0, 2, 4, 6, 1, 3, 5, 7]
    assert written["result"][0, 0].tolist() == written["cache"][0, 0, 0, 4:].tolist() == expected


@orientations
@pytest.mark.parametrize(
    ("tokens", "inner", "columns"), [(1, 512, 64), (9, 21, 13), (20, 200, 40), (70, 40, 24)]
)
def test_head_linear(target, dtype, tokens, inner, columns, transposed):
    check(target, calls.head_linear(dtype, tokens, 2, inner, columns, transposed))


@orientations
def test_without_depth_the_sums_are_zeros(target, transposed):
    x = torch.ones(2, 3, 0, dtype=bfloat16, device=target.device)
    weight = x.new_ones((3, 0, 8) if transposed else (3, 8, 0))
    out = hotops.head_linear(x, weight, transposed=transposed, out=x.new_ones(2, 3, 8))
    assert (out == 0).all()


@orientations
def test_a_token_has_the_same_bits_in_any_batch(target, transposed):
    call = calls.head_linear(bfloat16, 70, 2, 192, 40, transposed).to(target.device)
    with _control.settings(batch_invariant=True):
        whole = call.run()["result"]
        for rows in slice(69, 70), slice(3, 23):
            assert torch.equal(call.replace(x=call["x"][rows]).run()["result"], whole[rows])
