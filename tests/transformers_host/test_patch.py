"""What `patch` changes, what it reports, and what `unpatch` restores."""

import copy
import gc
import io
import subprocess
import sys
import weakref

import pytest
import torch
import transformers
from torch import nn

import hotops
from tiny_models import announced, assert_close, build, patched, prompts


def native_ops(model):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(**prompts([5]))
    return {event.name for event in profile.events() if event.name.startswith("hotops::")}


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x) * 1.5


class Packed(nn.Parameter):
    pass


def test_import_leaves_transformers_alone():
    code = "import sys, hotops; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_report_and_patching_twice():
    model = build("qwen3_5_moe_text")
    counts = dict(attention=1, delta_net=1, moe=2, rms_norm=8, lm_head=1)
    assert hotops.patch(model) == hotops.patch(model) == hotops.PatchReport(counts, {})
    hotops.unpatch(model)
    assert native_ops(model) == set()


def test_weights_are_neither_copied_nor_renamed():
    model = build("qwen3_5_moe_text")
    before = {name: (w.data_ptr(), w.clone()) for name, w in model.state_dict().items()}
    hotops.patch(model)
    model.generate(**prompts([5]), max_new_tokens=3)
    assert list(model.state_dict()) == list(before)
    for name, weight in model.state_dict().items():
        assert weight.data_ptr() == before[name][0]
        assert torch.equal(weight, before[name][1])


def test_no_class_is_changed():
    model, other = build("llama"), build("llama")
    classes = [(type(module), dict(vars(type(module)))) for module in model.modules()]
    hotops.patch(model)
    assert native_ops(model)
    assert native_ops(other) == set()
    hotops.unpatch(model)
    assert [(type(module), dict(vars(type(module)))) for module in model.modules()] == classes


def test_deleting_a_model_frees_its_weights_at_once():
    model = patched(build("llama"))
    model.generate(**prompts([5]), max_new_tokens=3)
    gc.collect()
    gc.disable()
    try:
        model.generate(**prompts([5]), max_new_tokens=3)
        weight = weakref.ref(model.model.norm.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_copies_are_patched_and_independent():
    model, inputs = patched(build("llama")), prompts([5])
    expected = model(**inputs).logits
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    copies = [copy.deepcopy(model), torch.load(file, weights_only=False)]
    model.model.norm.weight.zero_()
    for duplicate in copies:
        assert native_ops(duplicate)
        assert torch.equal(duplicate(**inputs).logits, expected)


@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen3_5_moe_text"])
def test_saved_model_is_the_unpatched_one(family, tmp_path):
    model = build(family)
    patched(model).save_pretrained(tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    for file in (tmp_path / "theirs").iterdir():
        assert (tmp_path / "ours" / file.name).read_bytes() == file.read_bytes()


def test_changes_after_patching_take_effect(device):
    model, inputs = build("qwen3_5_moe_text"), prompts([5], device)
    ours = patched(model)
    ours.generate(**prompts([5]), max_new_tokens=3)
    for each in (ours, model):
        halved = {name: weight / 2 for name, weight in each.state_dict().items()}
        each.load_state_dict(halved, assign=True)
        each.resize_token_embeddings(125)
        each.bfloat16().float().to(device)
    assert_close(ours(**inputs).logits, model(**inputs).logits)
    assert torch.equal(*(each.generate(**inputs, max_new_tokens=5) for each in (ours, model)))


def wrap(layer):
    layer.mlp.up_proj = Adapter(layer.mlp.up_proj)


def quantise(layer):
    layer.mlp.up_proj.weight = Packed(layer.mlp.up_proj.weight)


def hook(layer):
    layer.mlp.up_proj.register_forward_hook(lambda module, inputs, output: output * 2)


def offload(layer):
    forward = layer.mlp.up_proj.forward
    layer.mlp.up_proj.forward = lambda x: forward(x) * 2


@pytest.mark.parametrize(
    ("change", "reason"),
    [(wrap, "Adapter"), (quantise, "quantisation"), (hook, "hooks"), (offload, "replaced forward")],
)
def test_modules_in_the_way(change, reason):
    model, inputs = build("llama"), prompts([5])
    patched_before = patched(model)
    for each in (model, patched_before):
        change(each.model.layers[1])
    expected = model(**inputs).logits

    report = hotops.patch(model)
    assert report.replaced == {}
    assert reason in report.skipped["model.layers.1.mlp.up_proj"]
    assert torch.equal(model(**inputs).logits, expected)
    with announced(reason):
        assert_close(patched_before(**inputs).logits, expected)


def test_wrapped_head_leaves_the_decoder_patched():
    model, options = build("qwen3"), dict(prompts([5]), max_new_tokens=4)
    model.lm_head = Adapter(model.lm_head)
    expected = model.generate(**options)
    assert list(hotops.patch(model).skipped) == ["lm_head"]
    with announced("lm_head"):
        assert torch.equal(model.generate(**options), expected)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: build("llama").double(), "float64"),
        (lambda: build("llama").to("meta"), "meta"),
        (lambda: build("llama", hidden_act="relu"), "ReLU"),
        (lambda: build("llama", head_dim=514), "limit of 512"),
        (lambda: build("qwen3_5_text", linear_conv_kernel_dim=9), "limit of 8"),
        (lambda: build("mixtral", hidden_act="gelu"), "not SiLU"),
        (lambda: build("gemma3_text", use_bidirectional_attention=True), "bidirectional"),
    ],
)
def test_models_that_the_kernels_do_not_serve(make, reason):
    report = hotops.patch(make())
    assert report.replaced == {}
    assert reason in report.skipped["model"]


def test_unknown_family():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=10)
    report = hotops.patch(transformers.GPT2LMHeadModel(config))
    assert report.replaced == {}
    assert "Llama" in report.skipped["GPT2LMHeadModel"]
    with pytest.raises(TypeError, match="model is a str"):
        hotops.patch("gpt2")


def test_old_transformers(monkeypatch):
    model = build("llama")
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    assert "found 4.57.1" in hotops.patch(model).skipped["LlamaForCausalLM"]


def test_decoder_under_another_head():
    model = transformers.LlamaForSequenceClassification(build("llama").config).eval()
    expected = model(**prompts([5, 3])).logits
    assert list(hotops.patch(model).skipped) == ["score"]
    assert_close(model(**prompts([5, 3])).logits, expected)
