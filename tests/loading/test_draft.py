"""`generate(use_mtp=True)` on a model from `from_pretrained`."""

import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

import hotops
import tiny_models
from hotops._transformers.drafting import DRAFT
from loading.quantised_samples import changed, needs_samples

PROMPT = torch.arange(1, 12)[None]
GREEDY = dict(max_new_tokens=8, do_sample=False)


def with_drafts(model, prompt):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="hotops")  # It runs in transformers' loop.
        try:
            return model.generate(prompt, use_mtp=True, **GREEDY)
        except ValueError as error:
            if "stateful models" in str(error):
                pytest.skip("this transformers cannot roll a delta net back")
            raise


def add_draft_layer(folder):
    """A copy of the model's attention layer, in whichever format that has."""
    stored = load_file(folder / "model.safetensors")
    layer = next(name for name in stored if ".self_attn." in name).partition("self_attn")[0]
    draft = {f"layers.0.{k.removeprefix(layer)}": x for k, x in stored.items() if layer in k}
    width = len(draft["layers.0.input_layernorm.weight"])
    for name in "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm":
        draft[f"{name}.weight"] = torch.randn(width) / 4
    draft["fc.weight"] = torch.randn(width, 2 * width) / width
    stored |= {f"mtp.{name}": x.clone() for name, x in draft.items()}
    save_file(stored, folder / "model.safetensors")
    return draft


@pytest.mark.parametrize("kind", ["plain", "int8", pytest.param("mixed", marks=needs_samples)])
def test_drafts_change_no_token(tmp_path, device, kind):
    if kind == "mixed":
        tmp_path = changed(tmp_path, kind)
    else:
        family = "qwen3" if kind == "plain" else "qwen3_5_moe_text"
        tiny_models.build(family).save_pretrained(tmp_path)
    stored = add_draft_layer(tmp_path)
    options = dict(dtype=torch.float32, int8_activations=False, fp8_activations=False)
    quantize = "int8" if kind == "int8" else None
    model = hotops.from_pretrained(tmp_path, quantize=quantize, **options).to(device)
    prompt = PROMPT.to(device)
    expected = model.generate(prompt, **GREEDY)
    assert torch.equal(with_drafts(model, prompt), expected)

    layer, calls = vars(model)[DRAFT]._layer, []
    layer.register_forward_hook(lambda *_: calls.append(1))
    assert torch.equal(with_drafts(model, prompt), expected)
    assert calls
    assert torch.equal(layer.hnorm.weight.cpu(), stored["pre_fc_norm_hidden.weight"])
    assert isinstance(layer.mtp_block.self_attn.o_proj.weight, hotops.PackedWeight) == (
        kind != "plain"
    )


def test_a_checkpoint_without_a_draft_layer(tmp_path):
    tiny_models.build("qwen3").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"use_mtp needs mtp\.\* tensors"):
        with_drafts(hotops.from_pretrained(tmp_path), PROMPT)
