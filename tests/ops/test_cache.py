import pytest
import torch

from harness import calls, check


@pytest.mark.parametrize(
    ("tokens", "kv_heads", "head_size", "block_size"),
    [(1, 8, 128, 16), (23, 3, 41, 5), (9, 1, 512, 1), (30, 2, 8, 1056), (200, 2, 64, 16)],
)
def test_reshape_and_cache(target, dtype, tokens, kv_heads, head_size, block_size):
    call = calls.reshape_and_cache(dtype, tokens, kv_heads, head_size, block_size)
    live = call["slot_mapping"] >= 0
    stored = check(target, call)["value_cache"].flatten(0, 1)[call["slot_mapping"][live]]
    assert torch.equal(stored, call["value"][live])


def test_negative_slots_are_skipped(target):
    call = calls.reshape_and_cache(torch.bfloat16, 3, 2, 64)
    cache = check(target, call.replace(slot_mapping=torch.tensor([3, -1, -1])))["value_cache"]
    assert cache.flatten(0, 1).isfinite().any(-1).any(-1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize(
    ("pairs", "block_shape"),
    [(1, (16, 2, 64)), (7, (5, 3, 41)), (40, (1, 1, 8)), (2, (1056, 1, 16))],
)
def test_copy_blocks(target, dtype, pairs, block_shape):
    call = calls.copy_blocks(dtype, pairs, block_shape)
    sources, destinations = call["pairs"].T
    assert torch.equal(check(target, call)["cache"][destinations], call["cache"][sources])


def test_one_block_is_copied_to_several(target):
    call = calls.copy_blocks(torch.bfloat16, 3, (16, 2, 64))
    check(target, call.replace(pairs=torch.tensor([[4, 0], [4, 8], [4, 2]])))


@pytest.mark.parametrize("pairs", [[[0, 1], [1, 0]], [[0, 1], [1, 2], [2, 3]], [[2, 2]]], ids=str)
def test_every_block_is_read_before_any_is_written(target, pairs):
    call = calls.copy_blocks(torch.bfloat16, 3, (16, 2, 64))
    check(target, call.replace(pairs=torch.tensor(pairs)))
