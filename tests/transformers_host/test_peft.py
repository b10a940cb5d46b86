"""PEFT models, judged by PEFT's own layers and by merged weights."""

import copy

import peft
import pytest
import torch
from peft.helpers import rescale_adapter_scale

import hotops
from tiny_models import announced, assert_close, build, native_calls, prompts

PROJECTIONS = r".*\.(self_attn|linear_attn|mlp)\.\w*proj\w*"
GREEDY = dict(max_new_tokens=6, do_sample=False, return_dict_in_generate=True, output_logits=True)


def config(targets=PROJECTIONS, rank=8, **options):
    return peft.LoraConfig(
        task_type="CAUSAL_LM", r=rank, target_modules=targets, init_lora_weights=False, **options
    )


def pair(device, family="llama", **options):
    """A PEFT model, and a patched copy."""
    plain = peft.get_peft_model(build(family, device), config(**options)).eval()
    ours = copy.deepcopy(plain)
    assert hotops.patch(ours).replaced
    return plain, ours


def assert_alike(ours, plain, lora_calls, **options):
    """In a forward pass, which makes so many calls of `lora`, and in the fast loop."""
    inputs = prompts([7, 3], plain.device) | options
    with native_calls() as calls:
        logits = ours(**inputs).logits
    assert calls["fused_linear"]
    assert calls["lora"] == lora_calls
    assert_close(logits, plain(**inputs).logits)
    with native_calls() as calls:
        actual = ours.generate(**inputs, **GREEDY)
    expected = plain.generate(**inputs, **GREEDY)
    assert calls["sample"]
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
    return logits


def each_projection(model):
    return 4 * model.config.num_hidden_layers


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3", "granite", "qwen3_5_text"])
def test_adapters_on_all_projections(device, family):
    plain, ours = pair(device, family, lora_alpha=20, lora_dropout=0.1)
    assert not hotops.patch(ours).skipped
    assert_alike(ours, plain, each_projection(plain))
    assert_alike(ours, plain.merge_and_unload(), each_projection(plain))


def test_it_follows_each_change_of_the_adapters(device):
    plain, ours = pair(device)
    layers, seen = plain.config.num_hidden_layers, []

    def after(change, lora_calls):
        for model in plain, ours:
            torch.manual_seed(1)
            change(model)
            model.eval()
        seen.append(assert_alike(ours, plain, lora_calls))

    second = dict(targets=["q_proj", "v_proj", "up_proj"], rank=3, use_rslora=True)
    after(lambda model: model.add_adapter("second", config(**second)), 4 * layers)
    after(lambda model: model.set_adapter("second"), 2 * layers)
    after(lambda model: model.base_model.set_adapter(["default", "second"]), 6 * layers)
    after(lambda model: model.set_adapter("default"), 4 * layers)
    with plain.disable_adapter(), ours.disable_adapter():
        seen.append(assert_alike(ours, plain, 0))
    with rescale_adapter_scale(plain, 0.25), rescale_adapter_scale(ours, 0.25):
        seen.append(assert_alike(ours, plain, 4 * layers))
    assert not any(torch.allclose(seen[0], seen[other], atol=1e-2) for other in (1, 2, 4, 5))
    after(lambda model: model.merge_adapter(), 0)
    after(lambda model: model.unmerge_adapter(), 4 * layers)
    assert_close(assert_alike(ours.merge_and_unload(), plain, 0), seen[0])


def test_a_model_that_was_patched_before_it_got_its_adapter(device):
    plain, ours = build("llama", device), build("llama", device)
    ours.load_state_dict(plain.state_dict())
    hotops.patch(ours)
    plain, ours = (peft.get_peft_model(model, config()).eval() for model in (plain, ours))
    ours.load_state_dict(plain.state_dict())
    assert_alike(ours, plain, each_projection(plain))


@pytest.mark.parametrize("is_float32", [True, False])
def test_a_model_in_bfloat16(device, is_float32):
    base = build("llama", device).bfloat16()
    model = peft.get_peft_model(base, config(), autocast_adapter_dtype=is_float32).eval()
    inputs = prompts([9, 9], device)
    exact = copy.deepcopy(model).float()(**inputs).logits
    pefts_error = (model(**inputs).logits - exact).norm()
    hotops.patch(model)
    with native_calls() as calls:
        assert (model(**inputs).logits - exact).norm() <= 2 * pefts_error
    assert calls["lora"] == each_projection(model)


def test_over_packed_weights(device, tmp_path):
    build("llama").save_pretrained(tmp_path)
    options = dict(dtype=torch.float32, device_map=device, int8_activations=False)
    ours = peft.get_peft_model(
        hotops.from_pretrained(tmp_path, quantize="int8", **options), config()
    )
    plain = peft.get_peft_model(build("llama", device), config()).eval()
    weights = dict(ours.eval().named_parameters())
    assert any(isinstance(weight, hotops.PackedWeight) for weight in weights.values())
    for name, weight in plain.named_parameters():
        source = weights[name]
        is_packed = isinstance(source, hotops.PackedWeight)
        weight.copy_(source.dequantize(torch.float32) if is_packed else source)
    assert_alike(ours, plain, each_projection(plain))
    with pytest.raises(NotImplementedError, match="packed"):
        ours.merge_adapter()
    assert_alike(ours, plain, each_projection(plain))


@pytest.mark.parametrize(
    ("options", "reason"),
    [(dict(use_dora=True), "DoraLinearVariant"), (dict(lora_bias=True), "has a bias")],
    ids=["dora", "bias"],
)
def test_a_variant_costs_only_its_own_projection(device, options, reason):
    plain = peft.get_peft_model(build("llama", device), config())
    plain.add_adapter("other", config(r".*\.0\.mlp\.down_proj", **options))
    plain.base_model.set_adapter(["default", "other"])
    ours = copy.deepcopy(plain.eval())
    ((name, why),) = hotops.patch(ours).skipped.items()
    assert "layers.0.mlp.down_proj" in name
    assert reason in why
    with announced(reason):
        assert_alike(ours, plain, each_projection(plain) - 1)


def test_adapters_on_experts_cost_only_their_block(device):
    plain, ours = pair(
        device, "qwen3_moe", targets=["q_proj"], target_parameters=["experts.down_proj"]
    )
    with announced("experts"):
        assert_alike(ours, plain, plain.config.num_hidden_layers)


def test_adapters_on_the_embedding_and_the_head_cost_only_those(device):
    base = build("llama", device, tie_word_embeddings=False)
    plain = peft.get_peft_model(base, config(["embed_tokens", "o_proj", "lm_head"])).eval()
    ours = copy.deepcopy(plain)
    skipped = hotops.patch(ours).skipped
    assert {name.rpartition(".")[2] for name in skipped} == {"embed_tokens", "lm_head"}
    with announced("embed_tokens"):
        assert_alike(ours, plain, plain.config.num_hidden_layers)


def test_an_adapter_for_each_sequence_is_left_to_peft(device):
    plain, ours = pair(device, targets=["o_proj"])
    with announced("adapter_names"):
        assert_alike(ours, plain, 0, adapter_names=["__base__", "default"])
    assert_alike(ours, plain, plain.config.num_hidden_layers)


def test_training_is_left_to_peft():
    _, ours = pair("cpu")
    inputs = prompts([5])
    with (
        announced("layers run this call, because gradients"),
        torch.enable_grad(),
        native_calls() as calls,
    ):
        ours(**inputs, labels=inputs["input_ids"]).loss.backward()
    assert not calls["lora"]
    assert all(x.grad.any() for name, x in ours.named_parameters() if "lora_" in name)
