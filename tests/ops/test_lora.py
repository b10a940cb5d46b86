import pytest
import torch
from torch import bfloat16, float32

import hotops
from harness import calls, check
from harness.checks import capture
from hotops import _control

# Runs of one adapter that begin and end inside the tiles of eight tokens, and at their edges.
RUNS = [0] * 8 + [2] * 3 + [-1] * 2 + [1] * 5 + [0]


@pytest.mark.parametrize("weight_dtype", [None, float32], ids=["same", "float32"])
def test_runs_of_adapters(target, dtype, weight_dtype):
    options = dict(adapters=4, weight_dtype=weight_dtype, scales=[0.5, 2.0, -1.0])
    check(target, calls.lora(dtype, RUNS, 72, [40, 9, 24], [16, 8, 40], **options))


@pytest.mark.parametrize(("inner", "rank"), [(6152, 8), (20_000, 4), (2051, 3), (1, 8), (8, 512)])
def test_depths_and_ranks(target, inner, rank):
    check(target, calls.lora(bfloat16, [1, 0], inner, [300], rank))


@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_block_of_a_larger_batch_takes_several_spans(target, activation):
    """They begin and end in different slices, and in the gaps between them."""
    call = calls.lora(bfloat16, 3, 16, [700, 90, 1000], [16, 8, 24], gap=51, activation=activation)
    with _control.settings(hardware="bi-v100-48k"):
        check(target, call.map(lambda name, x: torch.cat([x] * 6) if x.ndim < 3 else x))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize(("widths", "gap"), [([48, 48], 0), ([96], 0), ([30], 33)], ids=str)
def test_activations(target, activation, widths, gap):
    check(target, calls.lora(bfloat16, RUNS[6:16], 64, widths, gap=gap, activation=activation))


def test_in_place_only_the_slices_of_adapted_tokens_change(target):
    call = calls.lora(bfloat16, [1, -1, 0], 64, [24, 24], gap=8)
    before = call["y"].clone()
    changed = check(target, call.replace(out=call["y"]))["y"] != before
    expected = torch.zeros_like(changed)
    expected[0::2, 8:32] = expected[0::2, 40:64] = True
    assert not changed[~expected].any()
    assert changed[expected].float().mean() > 0.9


def test_it_gives_what_merged_weights_give(target):
    call = calls.lora(float32, 35, 96, [56], adapters=None, scales=[1.5])
    weight = calls.projection(float32, 56, 96)
    merged = weight + 1.5 * call["lora_b"][0][0] @ call["lora_a"][0][0]
    result = check(target, call.replace(y=call["x"] @ weight.T))["result"]
    torch.testing.assert_close(result, call["x"] @ merged.T)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("tokens", [1, 32, 300])
def test_a_graph_follows_the_indices_and_the_weights(tokens):
    first, second = (calls.lora(float32, tokens, 4096, [512, 128]).to("cuda") for _ in range(2))
    first.run()
    graph, result = capture(lambda: hotops.lora(**first.arguments))
    for name, tensor in first.tensors.items():
        tensor.copy_(second.tensors[name])
    graph.replay()
    assert torch.equal(result, hotops.lora(**second.arguments))
