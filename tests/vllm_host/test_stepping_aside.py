"""What hotops does not cover stays on vLLM's own path, and works."""

import logging
import subprocess
import sys

import pytest
import torch
import vllm
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.llama import LlamaDecoderLayer

from hotops import _control, _vllm
from hotops._vllm import hooks
from hotops._vllm.report import logger
from vllm_host.engines import (
    HYBRID,
    ON_CUDA,
    assert_right,
    checkpoint,
    cpu_only,
    cuda_only,
    engine,
    generate,
    prompts,
    report_of,
)


def assert_left_to_vllm(saved, reason, tolerance=2e-4, **options):
    with engine(saved, enforce_eager=True, **options) as llm, _control.trace() as launches:
        report = report_of(llm)
        outputs = generate(llm, prompts([7, 20]), 6)
    assert not report.replaced
    assert reason in report.left["the whole model"]
    assert not launches
    assert_right(saved, outputs, tolerance)


@pytest.fixture
def llama(tmp_path):
    return checkpoint(tmp_path, "llama", head_dim=32, attention_bias=False, mlp_bias=False)


def test_a_chosen_attention_back_end(llama):
    backend = "TRITON_ATTN" if ON_CUDA else "CPU_ATTN"
    assert_left_to_vllm(llama, "an attention back end was chosen", attention_backend=backend)


def test_lora(llama):
    assert_left_to_vllm(llama, "LoRA", tolerance=0.1, enable_lora=True, dtype="bfloat16")


@cpu_only  # On CUDA, vLLM's own delta net would tune its kernels for minutes.
def test_a_state_in_bfloat16(tmp_path):
    rope = dict(rope_type="default", rope_theta=100.0, partial_rotary_factor=0.375)
    rope["mrope_section"] = [2, 2, 2]
    saved = checkpoint(tmp_path, HYBRID, head_dim=32, rope_parameters=rope)
    with engine(saved, dtype="bfloat16", enforce_eager=True) as llm:
        assert "--mamba-ssm-cache-dtype float32" in report_of(llm).left["the whole model"]


def test_a_layer_with_a_weight_that_hotops_does_not_know(llama, monkeypatch):
    build = LlamaDecoderLayer.__init__

    def build_with_a_scale(layer, *arguments, **options):
        build(layer, *arguments, **options)
        layer.layer_scale = torch.nn.Parameter(torch.ones(1))

    monkeypatch.setattr(LlamaDecoderLayer, "__init__", build_with_a_scale)
    with engine(llama, enforce_eager=True, load_format="dummy") as llm:
        assert "layer_scale" in report_of(llm).left["the whole model"]


def test_speculative_decoding(llama):
    """The last engine of its process: vLLM 0.32 starts none once numba is imported."""
    ngrams = dict(method="ngram", num_speculative_tokens=2, prompt_lookup_max=3)
    assert_left_to_vllm(llama, "speculative decoding", speculative_config=ngrams)


@pytest.fixture
def fresh_registry(monkeypatch):
    """Llama's entry as it is before any plugin."""
    _vllm.register()
    original = ModelRegistry.models["LlamaForCausalLM"].original
    monkeypatch.setitem(ModelRegistry.models, "LlamaForCausalLM", original)
    return original


def test_registering_twice_is_harmless(fresh_registry):
    _vllm.register()
    _vllm.register()
    assert ModelRegistry.models["LlamaForCausalLM"].original is fresh_registry


@cuda_only
def test_registering_leaves_cuda_uninitialised():
    program = (
        "import torch, hotops._vllm as x; x.register(); assert not torch.cuda.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_disabled(fresh_registry, monkeypatch):
    monkeypatch.setenv("HOTOPS_DISABLE", "1")
    _vllm.register()
    assert ModelRegistry.models["LlamaForCausalLM"] is fresh_registry


def test_another_plugins_model_stays(fresh_registry):
    ModelRegistry.register_model("LlamaForCausalLM", "vendor.models:Llama")
    _vllm.register()
    assert ModelRegistry.models["LlamaForCausalLM"].module_name == "vendor.models"


def test_an_untested_version_is_used_only_if_its_hooks_fit(fresh_registry, monkeypatch, caplog):
    monkeypatch.setattr(vllm, "__version__", "9.0.0")
    assert hooks.misfit() is None

    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.delattr("vllm.v1.attention.backend.AttentionBackend.is_ssm")
    _vllm.register()
    assert ModelRegistry.models["LlamaForCausalLM"] is fresh_registry
    record = caplog.records[-1]
    assert record.levelno == logging.WARNING
    assert "9.0.0 lacks vllm.v1.attention.backend:AttentionBackend.is_ssm" in record.message
