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


_FEW = dict(
    vocab_size=512, hidden_size=64, intermediate_size=64, num_hidden_layers=2, pad_token_id=0
)
_EXPERTS = dict(moe_intermediate_size=32)


@pytest.mark.parametrize(
    ("name", "smaller"),
    [
        ("gpt-oss-20b-mxfp4", {}),
        ("gemma-4-26b-a4b", _EXPERTS),
        ("glm-4.7-flash", _EXPERTS),
        ("qwen3-vl-8b", {}),
        ("phi-4", dict(hidden_size=320)),
    ],
)
def test_the_other_families_run_and_are_tuned(device, monkeypatch, name, smaller):
    """Their heads keep the published sizes."""
    monkeypatch.setitem(SHAPES, name, SHAPES[name] | _FEW | smaller)
    model = find_model(name, device)
    packed = [x for x in model.parameters() if isinstance(x, hotops.PackedWeight)]
    assert len(packed) == 4 * name.endswith("mxfp4")
    assert all(0.015 < weight.dequantize().std() < 0.025 for weight in packed)
    assert hotops.patch(model).skipped == {}
    assert model(torch.arange(9, device=device)[None]).logits.isfinite().all()

    excerpt = Excerpt(find_config(name), Random(torch.device(device), torch.bfloat16))
    with _control.trace() as launches:
        excerpt.layers(Request("decode", 2, 16)).run()
        excerpt.layers(Request("prefill", 1, 70)).run()
    assert {"paged_attention", "flash_attn_with_block_tables"} <= {x.op for x in launches}


def test_the_likeliest_tokens_do_not_tie(monkeypatch):
    monkeypatch.setattr(random_packed, "_POOL_SLABS", 2)
    monkeypatch.setattr(random_packed, "_DISTINCT_HEAD_SLABS", 32)
    random = Random(torch.device("cpu"), torch.float32)
    logits = hotops.linear(random.normal(8, 128), random.packed.head("nvfp4", 4096, 128))
    assert (logits.topk(20).values.diff() < 0).all()
