"""Quantised checkpoints run on packed weights, and give what those weights give in transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import EngineArgs

import hotops
from hotops import _control
from hotops._bench import vllm_worker
from hotops._loading import pieces
from hotops._models.published import as_published
from hotops._models.shapes import SHAPES, shape_config
from hotops._vllm import coverage, packing
from loading.packed_models import assert_packed_kernels_ran, small_shape
from loading.quantised_samples import CHECKPOINTS, SAMPLES, changed, needs_samples
from vllm_host.engines import (
    ON_CUDA,
    PLAIN_ACTIVATIONS,
    Checkpoint,
    assert_all_ours,
    assert_right,
    engine,
    generate,
    packs_weights,
    prompts,
    quantised,
    report_of,
)

pytestmark = [needs_samples, packs_weights]

KEY = "model.layers.1.self_attn.k_proj"


def packed_weights(model):
    return [x for x in model.parameters() if isinstance(x, hotops.PackedWeight)]


@pytest.mark.parametrize(
    "name", ["fp8-blocks", "fp8", "w4a16", "nvfp4", "mixed", "gptq-zeros", "awq", "modelopt-fp8"]
)
def test_each_way_of_storing_a_layer(monkeypatch, name):
    monkeypatch.setattr(pieces, "_PIECE_ELEMENTS", 20_000)
    saved = quantised(name)
    # A graph's replay leaves no trace.
    with (
        engine(saved, **PLAIN_ACTIVATIONS, enforce_eager=True) as llm,
        _control.trace() as launches,
    ):
        assert_all_ours(llm)
        (weights,) = llm.apply_model(packed_weights)
        outputs = generate(llm, prompts([1, 40, 5]), 4)
    assert {weight.encoding for weight in weights} == set(CHECKPOINTS[name][2].split())
    assert {weight.device.type for weight in weights} == {"cuda" if ON_CUDA else "cpu"}
    assert_packed_kernels_ran(launches, weights)
    assert_right(saved, outputs)


@pytest.mark.parametrize("name", ["w4a16", "fp8-rows"])
def test_inputs_are_rounded_as_the_device_and_the_scheme_allow(name):
    saved = quantised(name)
    with engine(saved, dtype="bfloat16") as llm:
        (weights,) = llm.apply_model(packed_weights)
        assert_right(saved, generate(llm, prompts([1, 40]), 4), tolerance=0.15)
    assert {weight.int8_activations for weight in weights} == {name == "w4a16" and not ON_CUDA}
    assert {weight.fp8_activations for weight in weights} == {name == "fp8-rows"}


def test_a_weight_is_packed_and_released_once_its_tensors_have_come(tmp_path, monkeypatch):
    """Even if they are in two files, and the last of them is not needed to read it."""
    folder = changed(tmp_path, "gptq", {f"{KEY}.g_idx": lambda _: torch.arange(256).int() // 128})
    stored = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"{1 + (name == f'{KEY}.g_idx')}.safetensors" for name in stored}
    for file in set(files.values()):
        save_file({name: stored[name] for name in stored if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    pack, held = packing._Loading._pack, []

    def count_and_pack(self, name):
        held.append(sum(layer() is not None for layer in self._held.values()))
        pack(self, name)

    monkeypatch.setattr(packing._Loading, "_pack", count_and_pack)
    saved = quantised("gptq")._replace(folder=str(folder))
    with engine(saved, **PLAIN_ACTIVATIONS) as llm:
        assert_right(saved, generate(llm, prompts([7]), 2))
    assert max(held) <= 5  # of 14 layers


@pytest.mark.parametrize(
    ("name", "encodings"),
    [("qwen3.6-35b-a3b-nvfp4", {"e2m1", "e4m3"}), ("llama-3.1-8b-int4", {"int4"})],
)
def test_the_benchmarks_random_weights_are_packed(tmp_path, monkeypatch, name, encodings):
    monkeypatch.setitem(SHAPES, name, small_shape(name))
    as_published(shape_config(name, None)).save_pretrained(tmp_path)
    options = dict(load_format=vllm_worker.RANDOM_WEIGHTS, dtype="bfloat16", enforce_eager=True)
    with engine(Checkpoint(str(tmp_path), None), **options) as llm, _control.trace() as launches:
        assert_all_ours(llm)
        (weights,) = llm.apply_model(packed_weights)
        (output,) = generate(llm, prompts([9]), 2)
    assert {weight.encoding for weight in weights} == encodings
    assert_packed_kernels_ran(launches, weights)
    assert all(-10 < x.logprob < 0 for row in output.outputs[0].logprobs for x in row.values())


@pytest.mark.parametrize("module", ["mlp", "linear_attn.in_proj_qkvz"])
def test_a_module_that_stays_vllms_reads_packed_weights(once_built, module):
    name, calls = f"language_model.model.layers.0.{module}", []
    once_built(lambda x: x.get_submodule(name).register_forward_hook(lambda *_: calls.append(1)))
    saved = quantised("mixed")
    with engine(saved, **PLAIN_ACTIVATIONS) as llm:
        assert report_of(llm).modules_left == {name: "has hooks"}
        assert_right(saved, generate(llm, prompts([7, 20]), 3))
    assert calls


def test_modelopts_own_config_file_is_enough(tmp_path):
    folder = shutil.copytree(SAMPLES / "modelopt-nvfp4", tmp_path / "old")
    shutil.copy(folder / "meaning/config.json", folder)
    saved = quantised("modelopt-nvfp4")._replace(folder=str(folder))
    with engine(saved, **PLAIN_ACTIVATIONS) as llm:
        assert_all_ours(llm)
        assert_right(saved, generate(llm, prompts([7]), 3))


def _without(*names):
    return dict.fromkeys(names, lambda _: None)


@pytest.mark.parametrize(
    ("name", "tensors", "message"),
    [
        ("fp8", _without(f"{KEY}.weight_scale_inv"), f"lacks {KEY}.weight_scale_inv"),
        ("fp8", _without(f"{KEY}.weight", f"{KEY}.weight_scale_inv"), "part 1 of .*qkv_proj"),
        ("gptq", {f"{KEY}.qweight": lambda x: x[1:]}, f"{KEY}.qweight has shape"),
        ("gptq", {f"{KEY}.weight_g_idx": lambda _: torch.zeros(256)}, "weight_g_idx"),
        ("gptq", _without("lm_head.weight"), "lacks some of lm_head.weight"),
    ],
    ids=["scale", "part", "shape", "unknown", "plain"],
)
def test_a_wrong_tensor_is_named(tmp_path, name, tensors, message):
    saved = Checkpoint(str(changed(tmp_path, name, tensors)), None)
    with pytest.raises(ValueError, match=message), engine(saved):
        pass


def test_packed_weights_are_not_reloaded():
    with engine(quantised("gptq")) as llm, pytest.raises(NotImplementedError, match="reload"):
        llm.collective_rpc("reload_weights")


@pytest.mark.parametrize(
    ("settings", "options", "reason"),
    [
        (dict(dynamic={"+:.*": dict(bits=2)}), {}, "hotops has no kernels for its bits=2"),
        ({}, dict(load_format="dummy"), "the load format is dummy"),
        ({}, dict(enable_lora=True, fully_sharded_loras=True), "LoRA"),
    ],
    ids=["scheme", "dummy", "lora"],
)
def test_vllm_keeps_its_own_kernels(tmp_path, settings, options, reason):
    folder = str(changed(tmp_path, "gptq", **settings))
    arguments = EngineArgs(folder, skip_tokenizer_init=True, max_model_len=64, **options)
    config = arguments.create_engine_config()
    assert "gptq" in config.quant_config.get_name()
    assert reason in coverage.model_obstacle(config)
