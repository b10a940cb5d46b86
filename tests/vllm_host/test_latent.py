"""Latent attention runs on hotops over vLLM's cache, or else stays vLLM's as one block."""

import copy

import pytest
import torch
from transformers import DeepseekV3Config
from vllm import EngineArgs
from vllm.model_executor.layers.attention import MLAAttention

from hotops import PackedWeight, _control
from hotops._layers import Attention
from hotops._models.published import as_published, config_for
from hotops._vllm import coverage, latent_parts, preview, releases
from loading import written_samples
from published_configs import PUBLISHED
from vllm_host.drafts import NGRAM
from vllm_host.engines import (
    ON_CUDA,
    PLAIN_ACTIVATIONS,
    Checkpoint,
    assert_all_ours,
    assert_right,
    checkpoint,
    cuda_only,
    engine,
    generate,
    prompts,
    report_of,
    with_libraries,
)
from vllm_host.graphs import engine_with_graphs
from vllm_host.test_adapters import LORA, adapter, assert_serves

runs_on_hotops = pytest.mark.skipif(
    not releases.installed().runs_latent_attention, reason="this vLLM keeps latent attention"
)

# vLLM's classes have no biases, always pair neighbours, and refuse narrower experts.
AS_VLLM_BUILDS = dict(
    hidden_size=96, moe_intermediate_size=64, attention_bias=False, rope_interleave=True
)
_PACKABLE = dict(q_lora_rank=32, kv_lora_rank=32, v_head_dim=16, intermediate_size=96)
_PUBLISHED_HEADS = dict(
    kv_lora_rank=512, qk_rope_head_dim=64, head_dim=64, qk_nope_head_dim=192, v_head_dim=256
)


@pytest.fixture
def in_chunks(monkeypatch):
    """On a CPU without AMX, vLLM would turn off chunked prefill and prefix caching."""
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)


def tiny(folder, family="deepseek_v3", **changes):
    return checkpoint(folder, family, **AS_VLLM_BUILDS | changes)


def measure_memory(worker):
    worker.model_runner._dummy_run(128, skip_attn=True, is_profile=True)


def packed(folder):
    model = written_samples.fp8(folder, "deepseek_v3", **AS_VLLM_BUILDS, **_PACKABLE)
    return Checkpoint(str(folder), model)


@runs_on_hotops
@pytest.mark.parametrize(("family", "limit"), [("deepseek_v3", 160), ("glm4_moe_lite", 100)])
def test_mixed_batches_of_chunked_and_cached_prompts(
    tmp_path, monkeypatch, in_chunks, family, limit
):
    """Some contexts are over the second limit, and so are not expanded."""
    monkeypatch.setattr(latent_parts, "_MOST_EXPANDED", limit)
    saved, texts, expanded = tiny(tmp_path, family), prompts([1, 70, 20, 25, 150, 5, 66]), []
    expands = Attention._expands

    def watched(block, batch):
        if answer := expands(block, batch):
            expanded.append((len(batch.cu_seqlens) - 1) * batch.longest_context)
        return answer

    monkeypatch.setattr(Attention, "_expands", watched)
    with _control.trace() as launches, engine(saved, enable_prefix_caching=True) as llm:
        assert_all_ours(llm)
        llm.collective_rpc(measure_memory)
        outputs = generate(llm, texts, 4) + generate(llm, [texts[1] + texts[6]], 2)
    assert_right(saved, outputs)
    assert outputs[-1].num_cached_tokens == 64
    ops = {launch.op for launch in launches}
    assert {"paged_attention", "flash_attn_with_block_tables", "fused_moe"} <= ops
    # No step expands more tokens than that first run, in which vLLM measures memory.
    assert expanded[0] == max(expanded) == limit
    assert min(expanded) < limit


@runs_on_hotops
def test_kimi_in_graphs_of_mixed_batches_and_of_drafts(tmp_path, monkeypatch, in_chunks):
    monkeypatch.setattr(DeepseekV3Config, "model_type", "deepseek_v3")  # vLLM renames the class.
    saved = tiny(tmp_path, q_lora_rank=None)
    config = tmp_path / "config.json"  # transformers would store Kimi-K2's experts in one tensor.
    config.write_text(config.read_text().replace('"deepseek_v3"', '"kimi_k2"'))
    options = dict(speculative_config=NGRAM, max_num_batched_tokens=32)
    with engine_with_graphs(saved, **options) as (llm, replays):
        assert_all_ours(llm)
        assert_right(saved, generate(llm, [[5, 6, 7] * 3, [1], *prompts([30])], 5))
    assert replays.keys() == {"mixed", "verify"}


@runs_on_hotops
@with_libraries  # Without them, two ranks take a minute to start.
@pytest.mark.skipif(ON_CUDA and torch.cuda.device_count() < 2, reason="needs two cards")
def test_two_ranks_split_the_heads_of_packed_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    saved = packed(tmp_path)
    with engine(saved, tensor_parallel_size=2, **PLAIN_ACTIVATIONS) as llm:
        assert llm.collective_rpc(share_of_attention) == 2 * [[3, True]]
        assert_right(saved, generate(llm, prompts([1, 70]), 3))


def share_of_attention(worker):
    attention = worker.get_model().model.hotops_forward.decoder.layers[0].mixer
    return [len(attention.latent.up), type(attention.qkv.weights[0]) is PackedWeight]


@runs_on_hotops
def test_adapters_beside_the_latent(tmp_path):
    saved, targets = tiny(tmp_path), ["fused_qkv_a_proj", "q_b_proj", "o_proj"]
    first = adapter(saved, tmp_path, 1, targets=r".*\.(q_[ab]_proj|kv_a_proj_with_mqa|o_proj)")
    with engine(saved, **LORA, lora_target_modules=targets) as llm:
        assert_all_ours(llm)
        assert "lora" in assert_serves(llm, [first, (None, saved), first], [3, 40, 70])


@runs_on_hotops
def test_packed_weights(tmp_path):
    saved = packed(tmp_path)
    with engine(saved, **PLAIN_ACTIVATIONS) as llm:
        assert_all_ours(llm)
        assert llm.collective_rpc(share_of_attention) == [[6, True]]
        assert_right(saved, generate(llm, prompts([1, 70]), 3))


@runs_on_hotops
@cuda_only
@pytest.mark.parametrize("is_hooked", [False, True], ids=["ours", "one block of vLLM's"])
def test_published_head_sizes_in_bfloat16(tmp_path, once_built, is_hooked):
    saved = tiny(tmp_path, first_k_dense_replace=2, **_PUBLISHED_HEADS)
    if is_hooked:
        once_built(lambda model: model.model.layers[0].self_attn.register_forward_hook(_nothing))
    saved.model.bfloat16().float()
    with engine(saved, dtype="bfloat16", block_size=None) as llm:
        assert len(report_of(llm).modules_left) == is_hooked
        assert_right(saved, generate(llm, prompts([1, 70, 20, 140, 5])), tolerance=0.15)


def _nothing(*_):
    return None


def test_without_a_latent_cache_the_block_stays_vllms(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    saved = tiny(tmp_path, qk_nope_head_dim=24)
    with _control.trace() as launches, engine(saved) as llm:
        left = report_of(llm).modules_left
        outputs = generate(llm, prompts([1, 70, 5]), 4)
    assert list(left) == [f"model.layers.{index}.self_attn" for index in range(2)]
    assert all("latent" in reason for reason in left.values())
    assert "fused_moe" in {launch.op for launch in launches}
    assert_right(saved, outputs)


def save_published(folder, name):
    settings = copy.deepcopy(PUBLISHED[name]) | dict(num_hidden_layers=4)
    as_published(config_for(**settings)).save_pretrained(folder)
    return str(folder)


@runs_on_hotops
@pytest.mark.parametrize("name", ["DeepSeek-V3", "GLM-4.7-Flash"])
def test_a_hook_is_all_that_keeps_a_published_block_vllms(tmp_path, once_built, name):
    blocks = []

    def hook_first(model):
        blocks.extend(layer.self_attn.mla_attn for layer in model.model.layers)
        blocks[0].mla_attn.register_forward_hook(_nothing)

    once_built(hook_first)
    report = preview.preview(save_published(tmp_path, name))
    assert report.modules_left == {
        "model.layers.0.self_attn.mla_attn": "has hooks on its attention"
    }
    assert [type(x.mla_attn) is MLAAttention for x in blocks] == [True, False, False, False]
    assert _nothing in blocks[0].mla_attn._forward_hooks.values()


@runs_on_hotops
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (LORA, "adapters on kv_b_proj"),
        (dict(LORA, lora_target_modules=["kv_b_proj"]), "adapters on kv_b_proj"),
        (dict(kv_cache_dtype="fp8"), "a KV cache in fp8"),
    ],
)
def test_settings_that_cost_only_the_block(tmp_path, options, reason):
    folder = save_published(tmp_path, "GLM-4.7-Flash")
    config = EngineArgs(folder, skip_tokenizer_init=True, **options).create_engine_config()
    assert reason in coverage.latent_obstacle(config)
    assert coverage.model_obstacle(config) is None
