"""Quantised safetensors checkpoints, and rounding plain ones."""

import copy
import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from torch import float32
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import hotops
import tiny_models
from hotops import _control
from hotops._loading import pieces
from loading import written_samples
from loading.divergence import TEXT, divergences, logits_of
from loading.gguf_samples import SMOLLM2
from loading.packed_models import assert_packed_kernels_ran
from loading.quantised_samples import CHECKPOINTS, SAMPLES, changed, needs_samples

TOKENS = torch.arange(1, 30)
DOWN = "model.layers.1.mlp.down_proj"


def plain_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=float32, experts_implementation="eager"
    )


def packed_weights(model):
    return {name: x for name, x in model.named_parameters() if isinstance(x, hotops.PackedWeight)}


def dequantised(model, like):
    """The plain model `like`, with the weights of `model`."""
    packed = packed_weights(model)
    for name, weight in model.named_parameters():
        like.get_parameter(name).copy_(weight.dequantize(float32) if name in packed else weight)
    return like


def assert_runs_on_packed_products(model, expected):
    """Through prefill and the decode loop, and then through transformers' own layers."""
    settings = dict(
        max_new_tokens=6, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    wanted = expected.generate(TOKENS[None], **settings)
    with _control.trace() as launches:
        actual = model.generate(TOKENS[None].to(model.device), **settings)
    assert "decode_attention" in {launch.kernel for launch in launches}
    assert_packed_kernels_ran(launches, packed_weights(model).values())
    tiny_models.assert_close(torch.cat(actual.logits).cpu(), torch.cat(wanted.logits))
    hotops.unpatch(model)
    tiny_models.assert_close(logits_of(model, TOKENS), logits_of(expected, TOKENS))


@pytest.fixture(autouse=True)
def _several_pieces_for_each_weight(request, monkeypatch):
    if "smollm2" not in request.node.name:
        monkeypatch.setattr(pieces, "_PIECE_ELEMENTS", 20_000)


@needs_samples
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_weights_are_what_their_quantiser_means(device, name):
    model = hotops.from_pretrained(
        SAMPLES / name,
        dtype=float32,
        device_map=device,
        int8_activations=False,
        fp8_activations=False,
    )
    assert {x.encoding for x in packed_weights(model).values()} == set(CHECKPOINTS[name][2].split())
    meant = plain_model(SAMPLES / name / "meaning")
    ours = dequantised(model, plain_model(SAMPLES / name / "meaning"))
    # Most packages round their result to bfloat16, some of them twice.
    torch.testing.assert_close(ours.state_dict(), meant.state_dict(), rtol=2**-7, atol=0)
    assert_runs_on_packed_products(model, ours)


@needs_samples
@pytest.mark.parametrize(
    ("name", "rounds"), [("gptq", True), ("w8a8", True), ("fp8", False), ("nvfp4", False)]
)
def test_only_integer_weights_round_activations_and_only_on_a_cpu(device, name, rounds):
    model = hotops.from_pretrained(SAMPLES / name, device_map=device)
    assert {x.int8_activations for x in packed_weights(model).values()} == {
        rounds and device == "cpu"
    }
    exact = logits_of(plain_model(SAMPLES / name / "meaning"), TOKENS)
    assert divergences(exact, logits_of(model, TOKENS)).median() < 1e-3


@needs_samples
@pytest.mark.parametrize(
    ("name", "settings", "rounds"),
    [
        ("fp8", {}, True),
        ("fp8", dict(activation_scheme=None), False),
        ("fp8-rows", {}, True),
        ("mxfp8", {}, False),
        ("mixed", {}, True),
        ("modelopt-fp8", {}, True),
    ],
)
def test_fp8_weights_round_activations_if_their_scheme_does(tmp_path, name, settings, rounds):
    folder = changed(tmp_path, name, **settings)
    for allowed in True, False:
        for x in packed_weights(hotops.from_pretrained(folder, fp8_activations=allowed)).values():
            assert x.fp8_activations == (rounds and allowed and x.encoding == "e4m3")


def test_rounding_to_fp8_leaves_the_activations(tmp_path):
    tiny_models.build("qwen3").save_pretrained(tmp_path)
    model = hotops.from_pretrained(tmp_path, quantize="fp8")
    assert {x.fp8_activations for x in packed_weights(model).values()} == {False}


@needs_samples
def test_nan_among_the_codes_is_named(tmp_path):
    with pytest.raises(ValueError, match=f"{DOWN}.weight: .*NaN"):
        hotops.from_pretrained(
            changed(tmp_path, "fp8", {f"{DOWN}.weight": lambda x: x.fill_(torch.nan)})
        )


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_rounding_each_family(tmp_path, device, family):
    tiny_models.build(family).save_pretrained(tmp_path, max_shard_size="100KB")
    attention = "eager" if family in tiny_models.ONLY_EAGER else None
    model = hotops.from_pretrained(
        tmp_path,
        quantize="int8",
        int8_activations=False,
        device_map=device,
        attn_implementation=attention,
    )
    plain, packed = tiny_models.build(family), packed_weights(model)
    for name, weight in plain.named_parameters():
        is_kept = any(x in name for x in ("_proj_a", "_proj_b", "kv_b_proj", "_projection"))
        is_projection = "_proj" in name and weight.ndim > 1 and not is_kept
        assert (name in packed) == is_projection
        ours = packed[name].dequantize() if is_projection else model.get_parameter(name)
        depth_axis = -2 if family == "gpt_oss" and weight.ndim == 3 else -1
        half_step = weight.abs().amax(depth_axis, keepdim=True) / 254 * 1.01 * is_projection
        assert ((ours.cpu() - weight).abs() <= half_step).all(), name
    assert_runs_on_packed_products(model, dequantised(model, plain))


def test_gpt_oss_in_mxfp4(tmp_path, device):
    expected = written_samples.mxfp4_gpt_oss(tmp_path)
    # transformers' own reader agrees on what the blocks mean.
    stored, name = (
        safetensors.torch.load_file(tmp_path / "model.safetensors"),
        "model.layers.0.mlp.experts.gate_up_proj",
    )
    theirs = convert_moe_packed_tensors(
        stored[f"{name}_blocks"], stored[f"{name}_scales"], dtype=float32
    )
    assert torch.equal(theirs.cpu(), expected.get_parameter(name))

    model = hotops.from_pretrained(
        tmp_path, dtype=float32, int8_activations=False, device_map=device
    )
    assert [x.encoding for x in packed_weights(model).values()] == ["e2m1"] * 4
    assert_runs_on_packed_products(copy.deepcopy(model), expected)


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4_text"])
def test_fp8_with_buffers_and_a_latent(tmp_path, device, family):
    expected = written_samples.fp8(tmp_path, family)
    model = hotops.from_pretrained(
        tmp_path, dtype=float32, fp8_activations=False, device_map=device
    )
    assert_runs_on_packed_products(model, expected)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_kimi_needs_no_remote_code(tmp_path, quantize):
    tiny_models.build("kimi_k2").save_pretrained(tmp_path)
    expected = logits_of(hotops.from_pretrained(tmp_path, quantize=quantize), TOKENS)
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "absent.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert torch.equal(
        logits_of(hotops.from_pretrained(tmp_path, quantize=quantize), TOKENS), expected
    )


@pytest.mark.parametrize(("choice", "most_cost"), [("fp8", 0.03), ("int8", 0.005), ("int4", 0.6)])
def test_smollm2_is_as_close_as_its_dequantised_model_in_bfloat16(device, choice, most_cost):
    try:
        plain = plain_model(SMOLLM2)
    except OSError:
        pytest.skip("needs the Hub")
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(
        TEXT, return_tensors="pt"
    ).input_ids[0, :256]
    original = logits_of(plain, tokens)
    model = hotops.from_pretrained(
        SMOLLM2, quantize=choice, int8_activations=False, device_map=device
    )
    exact = logits_of(dequantised(model, plain), tokens)
    assert divergences(original, exact).mean() < most_cost
    rounded = divergences(exact, logits_of(plain.to(device, torch.bfloat16), tokens)).mean()
    assert divergences(exact, logits_of(model, tokens)).mean() <= 2 * rounded


def test_a_plain_checkpoint_is_transformers_own_and_patched(tmp_path):
    tiny_models.build("qwen3").save_pretrained(tmp_path)
    model = hotops.from_pretrained(tmp_path, dtype="float16")
    with tiny_models.native_calls() as calls:
        model(TOKENS[None])
    assert (model.dtype, calls["fused_linear"]) == (torch.float16, 8)
    model.save_pretrained(tmp_path / "again")


@needs_samples
def test_what_a_packed_model_can_and_cannot_do(tmp_path):
    model = hotops.from_pretrained(SAMPLES / "gptq", dtype=float32, max_position_embeddings=99)
    assert model.config.max_position_embeddings == 99
    plain_bytes = plain_model(SAMPLES / "gptq/meaning").get_memory_footprint()
    weights = sum(x.numel() for x in packed_weights(model).values())
    packed_bytes = model.get_memory_footprint() - (plain_bytes - 4 * weights)
    assert 4 < 8 * packed_bytes / weights <= 4.25

    with pytest.raises(TypeError, match="cannot be saved"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())

    with torch.enable_grad():
        expected = logits_of(model, TOKENS)  # No weight needs gradients, so this runs on hotops.
        trained = model.model.layers[0].input_layernorm.weight.requires_grad_()
        with pytest.warns(match="hotops.*gradients are enabled"):
            logits_of(model, TOKENS).sum().backward()
    assert trained.grad.abs().sum() > 0
    assert divergences(expected, logits_of(model.half(), TOKENS)).mean() < 1e-3


@needs_samples
@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("fp8", "weight_scale_inv", lambda x: None, "lacks {}"),
        ("fp8", "weight_scale_inv", lambda x: x.T, r"{} has shape \[3, 2\]"),
        ("fp8", "weight_scale_inv", lambda x: x[:1, :1], r"{} has shape \[1, 1\]"),
        ("fp8-rows", "weight_scale", lambda x: None, "lacks {}"),
        ("fp8-rows", "weight", lambda x: x[1:], "{} has shape"),
        ("fp8-rows", "weight", lambda x: x.to(torch.float8_e5m2), "{} has dtype"),
        ("gptq", "qweight", lambda x: x[1:], "{} has shape"),
        ("gptq", "qzeros", lambda x: None, "lacks {}"),
        ("gptq", "g_idx", lambda x: (torch.arange(384) % 3).int(), "{} has groups out of order"),
        ("awq", "scales", lambda x: x[1:], "{} has shape"),
        ("w4a16-zeros", "weight_zero_point", lambda x: None, "lacks {}"),
        ("w4a16-zeros", "weight_zero_point", lambda x: x[1:], "{} has shape"),
        (
            "w4a16-zeros",
            "weight_g_idx",
            lambda x: torch.zeros(320),
            "has {}, which hotops does not know",
        ),
        ("modelopt-nvfp4", "weight_scale_2", lambda x: None, "lacks {}"),
        ("modelopt-nvfp4", "weight_scale", lambda x: x[:, 1:], "{} has shape"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, name, tensor, change, message):
    with pytest.raises(ValueError, match=message.format(f"{DOWN}.{tensor}")):
        hotops.from_pretrained(changed(tmp_path, name, {f"{DOWN}.{tensor}": change}))


@pytest.mark.parametrize("text", ['{"a": ', "[" * 100_000], ids=["truncated", "deep"])
@pytest.mark.parametrize(
    "file", ["hf_quant_config.json", "generation_config.json", "model.safetensors.index.json"]
)
def test_damaged_json_is_named(tmp_path, file, text):
    tiny_models.build("qwen3").save_pretrained(tmp_path)
    (tmp_path / file).write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=f"{file} is not valid JSON"):
        hotops.from_pretrained(tmp_path, quantize="int8")


def test_a_truncated_file_is_named_with_a_tensor(tmp_path):
    tiny_models.build("qwen3").save_pretrained(tmp_path, max_shard_size="100KB")
    last = max(tmp_path.glob("*.safetensors"))
    last.write_bytes(last.read_bytes()[:-1])
    with pytest.raises(ValueError, match=rf"{last.name}, which holds \S+\.weight .* is truncated"):
        hotops.from_pretrained(tmp_path, quantize="int4")


@needs_samples
@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("gptq", dict(desc_act=True), "desc_act=True"),
        ("gptq", dict(bits=3), "bits=3"),
        ("gptq", dict(dynamic={"+:.*": dict(bits=2)}), "bits=2"),
        ("gptq", dict(quant_method="bitsandbytes"), "quant_method='bitsandbytes'"),
        ("gptq", dict(group_size=24), "groups of 24"),
        ("gptq", dict(group_size="128"), "groups of '128'"),
        ("fp8", dict(weight_block_size=[128]), "groups of [128]"),
        ("awq", dict(version="gemv"), "version='gemv'"),
        ("w8a16", dict(transform_config=dict(config_groups=[])), "transform_config"),
        ("modelopt-fp8", dict(quant_algo="W4A8_AWQ"), "quant_algo='W4A8_AWQ'"),
    ],
)
def test_another_scheme_is_left_to_transformers(tmp_path, monkeypatch, name, settings, reason):
    theirs = tiny_models.build("qwen3")
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: theirs
    )
    with tiny_models.announced(reason):
        assert hotops.from_pretrained(changed(tmp_path, name, **settings)) is theirs


@needs_samples
def test_modelopts_own_config_file_is_enough(tmp_path):
    folder = shutil.copytree(SAMPLES / "modelopt-nvfp4", tmp_path / "old")
    shutil.copy(folder / "meaning/config.json", folder)
    assert packed_weights(hotops.from_pretrained(folder))


@needs_samples
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(quantize="int3"), ValueError, "quantize is 'int3', needs one of fp8, int8, int4"),
        (dict(quantize="int8"), ValueError, "quantised already"),
        (dict(device_map={"model": "cpu", "lm_head": "disk"}), ValueError, "need one device"),
        (dict(dtype="float64"), ValueError, "dtype is 'float64'"),
        (dict(offload_folder="x"), TypeError, "takes no offload_folder"),
    ],
)
def test_wrong_options(options, error, message):
    with pytest.raises(error, match=message):
        hotops.from_pretrained(SAMPLES / "gptq", **options)
