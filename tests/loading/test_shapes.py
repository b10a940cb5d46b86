"""The built-in quantised shapes, with their random packed weights."""

import pytest
import torch

import hotops
from hotops import _control
from hotops._measuring import random_packed
from hotops._measuring.requests import Request
from hotops._measuring.workloads import Random
from hotops._models.loading import find_model
from hotops._models.shapes import SHAPES
from hotops._tuning.model import Excerpt, find_config
from loading.packed_models import assert_packed_kernels_ran, small_shape

MIXERS = {"q_proj", "k_proj", "v_proj", "o_proj"}
HYBRID_MIXERS = MIXERS | {"in_proj_qkv", "in_proj_z", "out_proj"}
MLP = {"gate_proj", "up_proj", "down_proj"}
EXPERTS = MLP | {"gate_up_proj"}
LAYERS = {
    "qwen3.6-35b-a3b-fp8": {"e4m3": HYBRID_MIXERS | EXPERTS},
    "qwen3.6-35b-a3b-nvfp4": {"e4m3": HYBRID_MIXERS, "e2m1": EXPERTS | {"lm_head"}},
    "llama-3.1-8b-int4": {"int4": MIXERS | MLP},
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_checkpoints_layers_are_packed_and_tuned(device, monkeypatch, name):
    monkeypatch.setitem(SHAPES, name, small_shape(name))
    model = find_model(name, device)
    packed = {key: x for key, x in model.named_parameters() if isinstance(x, hotops.PackedWeight)}
    layers = {}
    for key, weight in packed.items():
        layers.setdefault(weight.encoding, set()).add(key.removesuffix(".weight").split(".")[-1])
        assert 0.015 < weight.dequantize().std() < 0.025
        assert weight.fp8_activations == (weight.encoding == "e4m3")
    assert layers == LAYERS[name]
    hotops.patch(model)
    assert model(torch.arange(9, device=device)[None]).logits.isfinite().all()

    excerpt = Excerpt(find_config(name), Random(torch.device(device), torch.bfloat16))
    with _control.trace() as launches:
        excerpt.layers(Request("decode", 2, 16)).run()
    assert_packed_kernels_ran(launches, packed.values())
    with pytest.raises(ValueError, match="quantised already"):
        find_model(name, device, quantize="int8")


def test_the_likeliest_tokens_do_not_tie(monkeypatch):
    monkeypatch.setattr(random_packed, "_POOL_SLABS", 2)
    monkeypatch.setattr(random_packed, "_DISTINCT_HEAD_SLABS", 32)
    random = Random(torch.device("cpu"), torch.float32)
    logits = hotops.linear(random.normal(8, 128), random.packed.head("nvfp4", 4096, 128))
    assert (logits.topk(20).values.diff() < 0).all()
