"""`hotops doctor` and `hotops bench vllm`, beside a real vLLM."""

import json

from hotops._cli import main
from vllm_host.engines import ON_CUDA, cpu_only


def test_doctor_shows_what_the_plugin_replaces(capsys, monkeypatch):
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)["vllm"]
    assert report["tested"]
    assert report["parts"]["experts, with their norm and router"] == "hotops"
    assert (report["parts"]["sampling"] == "hotops") == ON_CUDA

    monkeypatch.setenv("HOTOPS_DISABLE", "1")
    assert main(["doctor"]) == 0
    assert "vLLM: HOTOPS_DISABLE is 1" in capsys.readouterr().out


@cpu_only
def test_bench_times_both_engines(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    cases = ["--layers=1", "--decode=2x16", "--prefill=1x64", "--tokens=16"]
    engine = json.dumps({"kv_cache_memory_bytes": 1 << 20, "max_num_batched_tokens": 128})
    assert main(["bench", "vllm", "smollm2-135m", *cases, "--engine", engine, "--json"]) == 0
    (tmp_path / "results.json").write_text(text := capsys.readouterr().out)
    report = json.loads(text)
    assert report["engines"]["vLLM"]["backends"] == {"attention": "CPU_ATTN"}
    assert report["engines"]["vLLM"]["left"] == "the plugin is not active"
    for row in report["rows"]:
        assert row["tokens_per_s"] > 0
        assert row["peers"]["vLLM"]["tokens_per_s"] > 0

    assert main(["bench", "report", str(tmp_path / "results.json")]) == 0
    assert "| decode 2 x 16 |" in capsys.readouterr().out
