"""What only some families have. The other files run every family's tiny config."""

import copy

import pytest
import torch
import transformers

import hotops
from hotops import _control
from hotops._models.published import config_for
from hotops._transformers.preview import preview
from published_configs import PUBLISHED
from tiny_models import (
    announced,
    assert_close,
    build,
    logits_in_pieces,
    native_calls,
    patched,
    prompts,
)

PIECES = [9, 1, 3, 1]
INPUTS = prompts([14, 8])
_PLAIN_GEMMA4 = dict(
    num_kv_shared_layers=0,
    attention_k_eq_v=False,
    hidden_size_per_layer_input=0,
    enable_moe_block=False,
)


def assert_same_logits(ours, model, inputs=INPUTS, pieces=PIECES):
    assert_close(*(logits_in_pieces(x, inputs, pieces)[0] for x in (ours, model)))


@pytest.mark.parametrize(
    ("family", "kernel"),
    [
        ("glm4_moe", "ruled_topk"),
        ("deepseek_v3", "ruled_topk"),
        ("gpt_oss", "expert_epilogue"),
        ("gemma4_text", "expert_epilogue"),
    ],
)
def test_the_kernels_run(family, kernel):
    model = patched(build(family))
    with _control.trace() as launches:
        logits_in_pieces(model, INPUTS, PIECES)
    assert {kernel, "prefill_attention", "decode_attention"} <= {x.kernel for x in launches}


@pytest.mark.parametrize("option", [None, *_PLAIN_GEMMA4])
def test_each_option_of_gemma4_alone(option, device):
    off = {name: value for name, value in _PLAIN_GEMMA4.items() if name != option}
    model, inputs = build("gemma4_text", device, **off), prompts([14, 8], device)
    ours = patched(model)
    assert_same_logits(ours, model, inputs)
    assert_close(*(x(**inputs, use_cache=False).logits for x in (ours, model)))


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe_lite"])
def test_a_long_prompt_expands_its_latents(family, device):
    """Also after cached tokens, and beside padding."""
    model, inputs = build(family, device), prompts([150, 141], device)
    ours = patched(model)
    assert_same_logits(ours, model, prompts([150, 150], device), [7, 70, 72, 1])
    assert_same_logits(ours, model, inputs, [149, 1])
    options = dict(max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    assert_close(*(x.generate(**inputs, **options).logits for x in (ours, model)))
    with native_calls() as short:
        ours(inputs["input_ids"][:1, :63])
    with native_calls() as long:
        ours(inputs["input_ids"][:1, :64])
    assert long["linear"] == short["linear"] + 2


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4_text"])
def test_transformers_and_hotops_continue_each_others_cache(family):
    model = build(family)
    ours, (expected, _) = patched(model), logits_in_pieces(model, INPUTS, [9, 3, 2])
    cache, logits = None, []
    for runner, piece in ((ours, 9), (model, 3), (ours, 2)):
        result, cache = logits_in_pieces(runner, INPUTS, [piece], cache)
        logits.append(result)
    assert_close(torch.cat(logits), expected)


@pytest.mark.parametrize(
    ("family", "changes", "part"),
    [
        ("gpt_oss", {}, "layers.1.mlp.experts"),
        ("gpt_oss", {}, "layers.0.self_attn"),
        ("deepseek_v3", {}, "layers.1.mlp.gate"),
        ("deepseek_v3", {}, "layers.0.self_attn.kv_b_proj"),
        ("deepseek_v3", {}, "layers.0.self_attn.q_a_layernorm"),
        ("gemma4_text", {}, "layers.1.mlp"),
        ("gemma4_text", {}, "layers.2.per_layer_input_gate"),
        ("gemma4_text", {}, "per_layer_model_projection"),
        ("gemma4_text", {}, "embed_tokens_per_layer"),
        ("gemma4_text", dict(num_kv_shared_layers=0), "layers.3.self_attn.v_norm"),
        (
            "gemma4_text",
            dict(num_kv_shared_layers=0, hidden_size_per_layer_input=0),
            "layers.0.router.norm",
        ),
    ],
)
def test_a_hook_costs_only_its_part(family, changes, part):
    def doubled(module, inputs, result):
        return (result[0] * 2, *result[1:]) if isinstance(result, tuple) else result * 2

    model = build(family, **changes)
    model.model.get_submodule(part).register_forward_hook(doubled)
    ours = copy.deepcopy(model)
    assert hotops.patch(ours).skipped == {f"model.{part}": "has forward hooks"}
    with announced("has forward hooks"):
        assert_same_logits(ours, model)
    with pytest.warns(UserWarning, match="hotops"):
        tokens = patched(model).generate(**INPUTS, max_new_tokens=6)
    assert torch.equal(tokens, model.generate(**INPUTS, max_new_tokens=6))


@pytest.mark.parametrize(
    ("changes", "part", "reason"),
    [
        (dict(hidden_size_per_layer_input=0), "layers.0.self_attn", "share keys and values"),
        (dict(num_kv_shared_layers=0), "layers.0", "an embedding for each layer"),
        ({}, "per_layer_projection_norm", "has forward hooks"),
    ],
)
def test_gemma4_stays_whole_where_its_layers_depend_on_each_other(changes, part, reason):
    model = build("gemma4_text", **changes)
    ours = patched(model)
    ours.model.get_submodule(part).register_forward_hook(lambda *_: None)
    with announced(reason):
        assert_same_logits(ours, model)


@pytest.mark.parametrize("family", ["gpt_oss", "glm4_moe"])
def test_a_patched_checkpoint_is_saved_as_it_was(tmp_path, family):
    """gpt-oss's experts get other strides, and GLM's router stays float32 beside bfloat16."""
    model = build(family)
    patched(model).save_pretrained(tmp_path)
    options = dict(dtype=torch.bfloat16, experts_implementation="eager")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    for name, weight in loaded.state_dict().items():
        assert torch.equal(weight, model.state_dict()[name].to(weight.dtype)), name
    assert hotops.patch(loaded).skipped == {}
    errors = (
        logits_in_pieces(loaded, INPUTS, PIECES)[0] - logits_in_pieces(model, INPUTS, PIECES)[0]
    ).abs()
    assert errors.median() < 0.02


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_leaves_nothing_to_transformers(name):
    report = preview(config_for(**copy.deepcopy(PUBLISHED[name]) | dict(num_hidden_layers=8)))
    assert report.skipped == {}
    assert report.replaced["attention"] + report.replaced.get("delta_net", 0) == 8
