"""`--enable-lora`, judged by transformers on merged weights."""

import copy
import json
import re

import pytest
import torch
from safetensors.torch import save_file
from vllm import EngineArgs
from vllm.lora.request import LoRARequest

import hotops
from hotops import _control
from hotops._vllm import coverage, releases
from loading.quantised_samples import needs_samples
from vllm_host.engines import (
    HYBRID,
    PLAIN_ACTIVATIONS,
    Checkpoint,
    assert_all_ours,
    assert_right,
    checkpoint,
    engine,
    greedy,
    prompts,
    quantised,
)

pytestmark = pytest.mark.skipif(
    not releases.installed().runs_adapters, reason="this vLLM keeps models with LoRA"
)

PROJECTIONS = r".*layers\.\d+\.(self_attn|linear_attn|mlp)\.\w*proj\w*"
LORA = dict(enable_lora=True, max_loras=2, max_lora_rank=16)


def adapter(saved, parent, number, rank=8, targets=PROJECTIONS):
    """Saves a random adapter. Returns its request, and the model with it merged."""
    model, weights, names = copy.deepcopy(saved.model), {}, set()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and re.fullmatch(targets, name):
            weight = module.weight
            if isinstance(weight, hotops.PackedWeight):
                weight = weight.dequantize(torch.float32)
            a = torch.randn(rank, weight.shape[1]) * weight.std()
            b = torch.randn(len(weight), rank) / rank
            module.weight = torch.nn.Parameter(weight + 0.5 * b @ a)
            weights |= {
                f"base_model.model.{name}.lora_{x}.weight": y
                for x, y in zip("AB", (a, b), strict=True)
            }
            names.add(name.rpartition(".")[2])
    (folder := parent / f"adapter{number}").mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    settings = dict(peft_type="LORA", r=rank, lora_alpha=rank // 2, target_modules=sorted(names))
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return LoRARequest(folder.name, number, str(folder)), Checkpoint(saved.folder, model)


def assert_serves(llm, choices, lengths, seed=0):
    """Each prompt has a (request, model) of `choices`. Returns the ops that Python called."""
    texts = [{"prompt_token_ids": ids} for ids in prompts(lengths, seed)]
    requests = [request for request, _ in choices]
    with _control.trace() as launches:
        outputs = llm.generate(texts, greedy(5), lora_request=requests, use_tqdm=False)
    for (_, merged), output in zip(choices, outputs, strict=True):
        assert_right(merged, [output])
    return {launch.op for launch in launches}


def test_different_adapters_and_none_in_one_batch(tmp_path):
    saved = checkpoint(tmp_path, "llama")
    none = None, saved
    first, second = adapter(saved, tmp_path, 1), adapter(saved, tmp_path, 2, 16)
    third = adapter(saved, tmp_path, 3, 4, r".*layers.*\.(v|down)_proj")
    with engine(saved, **LORA) as llm:
        assert_all_ours(llm)
        # Graphs leave no trace, but none is as large as these prompts.
        assert "lora" in assert_serves(llm, [first, none, second, first], [50, 21, 30, 1])
        assert "lora" not in assert_serves(llm, [none] * 4, [50, 21, 30, 1], seed=1)
        # With two slots, each adapter that is loaded now takes the place of another.
        assert_serves(llm, [third, second, none, first], [3, 2, 4, 5], seed=2)
        assert_serves(llm, [third], [6], seed=3)
        assert_serves(llm, [none], [6], seed=3)


def test_experts_stay_on_hotops_if_only_the_mixers_are_targets(tmp_path):
    saved = checkpoint(tmp_path, HYBRID)
    first = adapter(saved, tmp_path, 1, targets=r".*_attn\.\w*proj\w*")
    targets = ["qkv_proj", "o_proj", "in_proj_qkvz", "in_proj_ba", "out_proj"]
    with engine(saved, **LORA, lora_target_modules=targets) as llm:
        assert_all_ours(llm)
        assert {"lora", "fused_moe"} <= assert_serves(llm, [first, (None, saved)], [70, 9])


@needs_samples
def test_over_packed_weights(tmp_path):
    saved = quantised("gptq")
    with engine(saved, **LORA, **PLAIN_ACTIVATIONS) as llm:
        assert_all_ours(llm)
        assert llm.apply_model(lambda model: hotops.PackedWeight in map(type, model.parameters()))[
            0
        ]
        assert "lora" in assert_serves(llm, [(None, saved), adapter(saved, tmp_path, 1)], [9, 70])


@pytest.mark.parametrize("targets", [None, ["q_proj", "gate"], ["down_proj"]], ids=str)
def test_experts_that_may_get_adapters_stay_vllms(tmp_path, targets):
    """Only the config, since vLLM has no kernels for them on the CPU."""
    folder = checkpoint(tmp_path, "qwen3_moe").folder
    arguments = EngineArgs(folder, skip_tokenizer_init=True, lora_target_modules=targets, **LORA)
    config = arguments.create_engine_config()
    assert "LoRA" in coverage.experts_obstacle(config)
    assert coverage.model_obstacle(config) is None
