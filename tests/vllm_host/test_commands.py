"""`hotops doctor` and `hotops bench vllm`, beside a real vLLM."""

import json
import re
import subprocess
import sys

import pytest
import torch

from hotops._bench import vllm_worker
from hotops._cli import main
from hotops._layers.families import FAMILIES
from hotops._measuring.random_packed import CODE_SPREADS, SPREAD
from hotops._models.loading import embedding_spread
from hotops._models.shapes import shape_config
from hotops._vllm import releases
from hotops._vllm.report import BLOCKS, SAMPLING, WHOLE
from tiny_models import text_config
from vllm_host.engines import HAS_RUNNER, cpu_only, with_libraries


def doctor(capfd, *arguments):
    status = main(["doctor", *map(str, arguments), "--json"])
    text = capfd.readouterr().out
    assert status == 0, re.findall('"error": .*', text)
    return json.loads(text)["vllm"]


def test_doctor_builds_a_model_of_each_family():
    """In a process of its own, since an earlier engine may have replaced transformers' configs."""
    command = [sys.executable, "-m", "hotops", "doctor", "--json"]
    report = json.loads(subprocess.check_output(command))["vllm"]
    assert report["tested"]
    assert report["parts"][BLOCKS["moe"]] == "hotops"
    assert len(report["models"]) == len(FAMILIES)
    # Qwen3-Next's config asks for no float32 state, but vLLM forces one on some CPUs.
    is_float32 = not torch.cuda.is_available() and torch.cpu._is_avx512_bf16_supported()
    for name, parts in report["models"].items():
        if name == "Qwen3-Next" and not is_float32:
            assert "--mamba-ssm-cache-dtype float32" in parts.pop("model.layers.*.linear_attn (3)")
        is_latent = name in ("DeepSeek-V3", "Kimi-K2", "GLM-4.7-Flash")
        if is_latent and not releases.installed().runs_latent_attention:
            assert "latent attention" in parts.pop("model.layers.*.self_attn (4)")
            assert parts[BLOCKS["moe"]] == "hotops", name
        else:
            assert parts[BLOCKS["attention"]] == "hotops", name
        assert not any("layers" in part for part in parts), parts
        assert (parts[SAMPLING] == "hotops") == HAS_RUNNER


@pytest.mark.parametrize(
    ("changes", "part", "reason"),
    [
        pytest.param(
            dict(head_dim=32, is_causal=False),
            "model.layers.*.self_attn.attn (2)",
            "is not causal",
            marks=with_libraries,
        ),
        (dict(model_type="gemma", architectures=["GemmaForCausalLM"]), WHOLE, "its family"),
    ],
)
def test_doctor_reads_a_checkpoints_config(capfd, tmp_path, changes, part, reason):
    config = text_config("qwen3", architectures=["Qwen3ForCausalLM"]).to_dict() | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert reason in doctor(capfd, tmp_path)["models"][str(tmp_path)][part]


def test_doctor_when_the_plugin_is_off(capfd, monkeypatch, tmp_path):
    text_config("qwen3", architectures=["Qwen3ForCausalLM"]).save_pretrained(tmp_path)
    monkeypatch.setenv("HOTOPS_DISABLE", "1")
    assert main(["doctor", str(tmp_path)]) == 0
    assert "vLLM: HOTOPS_DISABLE is 1" in capfd.readouterr().out


def test_random_weights_of_the_built_in_shapes():
    scales, bias = torch.empty(4, dtype=torch.uint8), torch.empty(4)
    vllm_worker._fill("experts.w13_weight_scale", scales, SPREAD)
    spreads = 2.0 ** (scales - 127.0) * CODE_SPREADS["e2m1"]  # MXFP4 stores exponents.
    assert (spreads / SPREAD).log2().abs().max() <= 0.5
    vllm_worker._fill("gate.e_score_correction_bias", bias, SPREAD)
    assert not bias.any()
    assert embedding_spread(shape_config("qwen3-vl-8b", layers=4)) == 2


@cpu_only
def test_bench_times_both_engines(capfd, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    cases = ["--layers=1", "--decode=2x16", "--prefill=1x64", "--tokens=16"]
    cases += ["--agent=256", "--mixed"]
    engine = json.dumps({"kv_cache_memory_bytes": 4 << 20, "max_num_batched_tokens": 128})
    assert main(["bench", "vllm", "smollm2-135m", *cases, "--engine", engine, "--json"]) == 0
    (tmp_path / "results.json").write_text(text := capfd.readouterr().out)
    report = json.loads(text)
    assert report["engines"]["vLLM"]["backends"] == {"attention": "CPU_ATTN"}
    assert report["engines"]["vLLM"]["left"] == "the plugin is not active"
    assert [row["name"] for row in report["rows"][2:]] == ["agent, 32 to 256", "mixed, 6 requests"]
    for row in report["rows"]:
        assert row["tokens_per_s"] > 0
        assert row["peers"]["vLLM"]["tokens_per_s"] > 0

    assert main(["bench", "report", str(tmp_path / "results.json")]) == 0
    assert "| decode 2 x 16 |" in capfd.readouterr().out
