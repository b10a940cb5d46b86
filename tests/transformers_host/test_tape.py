"""A recorded CPU step does again what its Python did."""

import gc

import pytest
import torch

import hotops
from hotops._tape import TapeRecorder


def test_a_replay_follows_new_inputs_through_native_and_torch_ops():
    x, weight, result = torch.randn(4, 6), torch.randn(8, 4), torch.empty(6, 4)

    def step():
        rows = x.T.contiguous().view(2, 3, 4)  # a copy, then a view
        y = hotops.linear(rows.flatten(0, 1), weight).add_(1)
        hotops.silu_and_mul(y * y.max(1, keepdim=True).values, out=result)

    replay = TapeRecorder().run_and_record(step)
    x.normal_()
    replay()
    replayed = result.clone()
    step()
    assert torch.equal(replayed, result)


def test_a_tape_keeps_memory_that_its_tensor_gave_up():
    x, weight, result = torch.ones(1, 64), torch.ones(8, 64), torch.empty(1, 8)

    def step():
        hotops.linear(x, weight, out=result)

    replay = TapeRecorder().run_and_record(step)
    weight.data = torch.zeros(1)
    gc.collect()
    others = [torch.zeros(8, 64) for _ in range(100)]
    x.fill_(2)
    replay()
    assert result.eq(128).all()
    assert not any(other.any() for other in others)


def test_a_replay_checks_its_indices():
    cache, pairs = torch.zeros(2, 1, 1, 4), torch.tensor([[0, 1]])
    replay = TapeRecorder().run_and_record(lambda: hotops.copy_blocks(cache, pairs))
    pairs[0, 1] = 2
    with pytest.raises(RuntimeError, match="copy_blocks: pairs holds 2"):
        replay()
