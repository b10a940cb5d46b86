"""What hotops does not cover stays vLLM's, works, and is named."""

import dataclasses
import logging
import subprocess
import sys

import pytest
import torch
import vllm
from vllm.model_executor.model_loader import utils as loading
from vllm.v1.attention import backend

from hotops import _control, _vllm
from hotops._vllm import backends, offering, releases
from hotops._vllm.report import BLOCKS, WHOLE, logger
from vllm_host.engines import (
    HYBRID,
    ON_CUDA,
    assert_right,
    checkpoint,
    cuda_only,
    engine,
    generate,
    prompts,
    report_of,
    with_libraries,
)

VLLMS_ATTENTION = "TRITON_ATTN" if ON_CUDA else "CPU_ATTN"


@pytest.fixture
def warnings(monkeypatch):
    """Listens through a filter, because a process's first engine resets the loggers' handlers."""
    records = []
    monkeypatch.setattr(logger, "filters", [lambda record: records.append(record) or True])
    return lambda: [
        record.getMessage()
        for record in records
        if record.levelno == logging.WARNING and "stands in" not in record.getMessage()
    ]


@pytest.fixture
def llama(tmp_path):
    return checkpoint(tmp_path, "llama", head_dim=32, attention_bias=False, mlp_bias=False)


def run(saved, tolerance=2e-4, **options):
    """Returns the report, and the ops that ran."""
    with engine(saved, **dict(enforce_eager=True) | options) as llm, _control.trace() as launches:
        report, outputs = report_of(llm), generate(llm, prompts([7, 20]), 6)
    assert_right(saved, outputs, tolerance)
    return report, {launch.op for launch in launches}


def assert_left_to_vllm(saved, reason, **options):
    report, ops = run(saved, **options)
    assert not report.replaced
    assert reason in report.left[WHOLE]
    assert "fused_linear" not in ops


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_each_hooked_module_costs_only_its_own_part(tmp_path, once_built, warnings, family):
    names = ["0.input_layernorm", "0.self_attn.qkv_proj", "0.mlp", "1.self_attn", "2"]
    names += ["1.mlp.down_proj", "3.self_attn.attn"]
    names, called = {f"model.layers.{name}" for name in names}, set()

    def add_hooks(model):
        for name in names:
            model.get_submodule(name).register_forward_hook(lambda *_, name=name: called.add(name))

    once_built(add_hooks)
    saved = checkpoint(tmp_path, family, head_dim=32, num_hidden_layers=4)
    report, ops = run(saved, enforce_eager=not ON_CUDA)
    assert called == names
    assert report.modules_left == dict.fromkeys(names, "has hooks")
    assert (report.replaced[BLOCKS["attention"]], report.replaced[BLOCKS["mlp"]]) == (2, 2)
    assert "fused_linear" in ops
    (table,) = warnings()
    assert table.count("has hooks") == len(names)


def test_a_hook_that_comes_too_late_is_named_once(llama, warnings):
    with engine(llama, enforce_eager=True) as llm:
        llm.apply_model(lambda model: model.model.layers[1].mlp.register_forward_hook(print).id)
        generate(llm, prompts([7]), 3)
    (warning,) = warnings()
    assert "layers.1.mlp before it had hooks" in warning


def test_a_layer_with_a_weight_that_hotops_does_not_know(llama, once_built):
    once_built(lambda model: model.model.layers[1].register_buffer("scale", torch.ones(1)))
    report, ops = run(llama)
    assert report.modules_left == {"model.layers.1": "has a scale that no block uses"}
    assert "paged_attention" in ops


def test_a_chosen_attention_back_end_keeps_only_the_attention(llama):
    report, ops = run(llama, attention_backend=VLLMS_ATTENTION)
    assert [*report.modules_left.values()] == ["has the back end that you chose"] * 2
    assert "fused_linear" in ops
    assert "paged_attention" not in ops


@cuda_only
def test_a_cache_in_e5m2_keeps_only_the_attention(tmp_path):
    saved = checkpoint(tmp_path, "qwen3", head_dim=64)
    report, ops = run(saved, 0.5, kv_cache_dtype="fp8_e5m2", dtype="bfloat16", enforce_eager=False)
    assert [*report.modules_left.values()] == ["has a KV cache in fp8_e5m2"] * 2
    assert "fused_linear" in ops


@cuda_only
def test_a_chosen_moe_back_end_keeps_only_the_experts(tmp_path):
    report, ops = run(checkpoint(tmp_path, HYBRID), moe_backend="triton")
    assert [*report.modules_left.values()] == ["has the MoE back end that you chose"] * 2
    assert "fused_delta_net" in ops
    assert "fused_moe" not in ops


@with_libraries
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (dict(mamba_ssm_cache_dtype="bfloat16"), "--mamba-ssm-cache-dtype float32"),
        (dict(mamba_ssm_cache_dtype="float32", use_replayssm=True), "--use-replayssm"),
    ],
    ids=["bfloat16", "replayssm"],
)
def test_a_state_that_only_vllms_delta_net_reads(tmp_path, options, reason):
    if "use_replayssm" in options and not (ON_CUDA and releases.version() == "0.36.0"):
        pytest.skip("this vLLM has no such cache for the delta net")
    if releases.version() == "0.25.1" and not ON_CUDA:
        pytest.skip("this vLLM's delta net cannot keep a state in bfloat16 on a CPU")
    rope = dict(rope_type="default", rope_theta=100.0, partial_rotary_factor=0.375)
    heads = dict(head_dim=32, linear_key_head_dim=128, linear_value_head_dim=128)
    saved = checkpoint(
        tmp_path, "qwen3_5_text", **heads, rope_parameters=rope | dict(mrope_section=[2, 2, 2])
    )
    saved.model.bfloat16().float()
    report, ops = run(saved, 0.15, dtype="bfloat16", kv_cache_memory_bytes=64 << 20, **options)
    ((name, why),) = report.modules_left.items()
    assert name.endswith("layers.0.linear_attn")
    assert reason in why
    assert "paged_attention" in ops
    assert "fused_delta_net" not in ops


@with_libraries
def test_fully_sharded_lora(llama):
    options = dict(enable_lora=True, fully_sharded_loras=True, dtype="bfloat16")
    assert_left_to_vllm(llama, "LoRA", tolerance=0.1, **options)


@with_libraries
def test_a_device_that_this_build_cannot_serve(llama, monkeypatch, warnings):
    def refuse(device):
        raise RuntimeError("this build has no kernels for the card")

    monkeypatch.setattr(_control, "hardware", refuse)
    assert_left_to_vllm(llama, "no kernels for the card")
    assert len(warnings()) == 1


def test_an_untested_release_is_promised_no_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr(releases, "installed", releases.Release)
    saved, texts = checkpoint(tmp_path, HYBRID), prompts([129, 70])
    with engine(saved, enable_prefix_caching=True, max_num_batched_tokens=256) as llm:
        assert BLOCKS["delta_net"] in report_of(llm).replaced
        outputs = generate(llm, texts, 2) + generate(llm, texts, 2)
    assert outputs[2].num_cached_tokens == 128
    assert_right(saved, outputs)


def test_a_new_field_of_metadata_leaves_attention_to_vllm(llama, monkeypatch):
    newer = dataclasses.make_dataclass(
        "Newer", [("new_duty", object, None)], bases=(backend.CommonAttentionMetadata,)
    )
    with monkeypatch.context() as patch:
        patch.setattr(backend, "CommonAttentionMetadata", newer)
        assert releases.unknown_fields() == ["new_duty"]
    monkeypatch.setattr(releases, "unknown_fields", lambda: ["new_duty"])
    report, ops = run(llama)
    assert all("new_duty" in reason for reason in report.modules_left.values())
    assert "paged_attention" not in ops


def test_a_field_that_hotops_does_not_follow_is_refused_by_name(llama, monkeypatch):
    build = backends.MetadataBuilder.build

    def build_with_a_duty(builder, common_prefix_len, common_attn_metadata, **options):
        common_attn_metadata.causal = False
        return build(builder, common_prefix_len, common_attn_metadata, **options)

    with engine(llama, enforce_eager=True) as llm:
        monkeypatch.setattr(backends.MetadataBuilder, "build", build_with_a_duty)
        with pytest.raises(NotImplementedError, match="vLLM set causal"):
            generate(llm, prompts([7]))


def test_a_new_capability_is_not_inherited():
    class Newer(backend.AttentionBackend):
        supports_a_flag = True

        @classmethod
        def supports_a_duty(cls):
            return True

    ours = backends._inheriting_no_capability(type("Ours", (Newer,), {}))
    assert (ours.supports_a_flag, ours.supports_a_duty()) == (False, False)
    assert backends.PagedBackend.supports_sliding_window()


def test_registering_twice_is_harmless():
    _vllm.register()
    hook = loading.get_model_architecture
    _vllm.register()
    assert loading.get_model_architecture is hook


@cuda_only
def test_registering_leaves_cuda_uninitialised():
    program = (
        "import torch, hotops._vllm as x; x.register(); assert not torch.cuda.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_disabled(monkeypatch):
    monkeypatch.setenv("HOTOPS_DISABLE", "1")
    monkeypatch.setattr(offering, "offer_models", lambda: pytest.fail("models are offered"))
    _vllm.register()


def test_an_untested_version_is_used_only_if_its_hooks_fit(monkeypatch, warnings):
    monkeypatch.setattr(vllm, "__version__", "9.0.0")
    assert releases.misfit() is None

    monkeypatch.delattr("vllm.v1.attention.backend.AttentionBackend.is_ssm")
    monkeypatch.setattr(offering, "offer_models", lambda: pytest.fail("models are offered"))
    _vllm.register()
    assert "9.0.0 lacks vllm.v1.attention.backend:AttentionBackend.is_ssm" in warnings()[-1]


@with_libraries
def test_speculative_decoding_in_an_untested_release(llama, monkeypatch):
    """The last engine of its process: vLLM 0.32 starts none once numba is imported."""
    release = releases.installed()._replace(verifies_drafts=False)
    monkeypatch.setattr(releases, "installed", lambda: release)
    ngrams = dict(method="ngram", num_speculative_tokens=2, prompt_lookup_max=3)
    assert_left_to_vllm(llama, "speculative decoding is not tested", speculative_config=ngrams)
