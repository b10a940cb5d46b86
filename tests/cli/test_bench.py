"""The benchmarks, at sizes too small to mean anything. No test here asserts a time."""

import io
import json
from contextlib import redirect_stdout
from itertools import count

import pytest
import torch

from hotops import _control
from hotops._bench import cases, llama_cpp, step_times
from hotops._bench import model as benchmark
from hotops._bench.peers import torch_ops
from hotops._cli.bench_model import print_report
from hotops._models.shapes import SHAPES
from hotops._transformers.pacing import tokens_of_each_step

pytestmark = pytest.mark.usefixtures("small_sizes")


@pytest.fixture
def steady_clock(monkeypatch):
    """A prompt takes a second, or two for a streamer, and each new token a millisecond."""
    generate = step_times.generate

    def timed(model, request, new_tokens, stopwatch=None):
        generate(model, request, new_tokens, stopwatch)
        if stopwatch is not None:
            assert len(stopwatch.times) == 1 + new_tokens
            stopwatch.times[:] = [0] + [2 + token / 1000 for token in range(new_tokens)]
        return 1 + new_tokens / 1000

    monkeypatch.setattr(step_times, "generate", timed)


def test_ops(command, device, tmp_path):
    outcome = command("bench", "ops", "rms_norm 1", "SAMPLE batch 1", "--device", device, "--json")
    norm, sample = outcome.json()["rows"]
    assert "[2/2] sample batch 1" in outcome.err
    assert (norm["name"], norm["inputs"], norm["limit_us"]) == ("rms_norm 1 x 2048", 1, None)
    assert sample["inputs"] * sample["cost"]["read"] >= cases.ROTATED_BYTES[device]
    assert sample["kernels"]
    assert "us" in sample["peers"]["torch"]

    (tmp_path / "ops.json").write_text(outcome.out)
    assert "| sample batch 1 |" in command("bench", "report", tmp_path / "ops.json").out


@pytest.mark.parametrize("is_on", [False, True])
def test_reports_say_that_batch_invariance_was_on(command, tmp_path, is_on):
    arguments = "bench", "ops", "rms_norm 1", "--device=cpu", "--no-peers"
    with _control.settings(batch_invariant=is_on):
        assert ("batch invariance on" in command(*arguments).out) == is_on
        (tmp_path / "ops.json").write_text(command(*arguments, "--json").out)
    assert ("batch-invariant" in command("bench", "report", tmp_path / "ops.json").out) == is_on


def test_a_peers_log_stays_out_of_the_json(command, monkeypatch):
    monkeypatch.setattr(torch_ops, "rms_norm", lambda **_: print("INFO loading") or (lambda: None))
    outcome = command("bench", "ops", "rms_norm 1", "--json")
    assert "us" in outcome.json()["rows"][0]["peers"]["torch"]
    assert "INFO loading" in outcome.err


def test_a_peer_that_fails_is_reported(command, monkeypatch):
    monkeypatch.setattr(torch_ops, "rms_norm", lambda **_: lambda: 1 / 0)
    outcome = command("bench", "ops", "rms_norm 1")
    assert outcome.status == 0
    assert "torch failed on rms_norm 1 x 2048: ZeroDivisionError" in outcome.out
    assert "failed" not in command("bench", "ops", "rms_norm 1", "--no-peers").out


def test_an_op_that_fails_is_status_1(command, monkeypatch):
    monkeypatch.setattr("hotops._bench.ops.time_calls", lambda *_: 1 / 0)
    outcome = command("bench", "ops", "rms_norm 1", "--no-peers")
    assert outcome.status == 1
    assert "hotops failed on rms_norm 1 x 2048" in outcome.out


@pytest.mark.usefixtures("steady_clock")
def test_a_hybrid_model(command, device):
    options = "--layers 4 --decode 16x8 --prefill 2x24 --tokens 4 --breakdown --no-peers --json"
    report = command("bench", "model", "Qwen3.6-35B-A3B", *options.split(), "--device", device)
    decode, prefill = report.json()["rows"]
    assert decode["tokens_per_s"] == pytest.approx(16 * 1000)
    assert prefill["tokens_per_s"] == pytest.approx(48 / 1.001)
    # Independent tokens would touch 256 * (1 - (31 / 32) ** 16) = 102.
    assert 92 < decode["experts_touched"] < 112
    assert decode["past_bytes"] >= 3 * 16 * (2 * 32 * 32 * 4)
    for row in decode, prefill:
        calls = {part["name"]: part["calls"] for part in row["breakdown"]["rows"]}
        assert (calls["fused_moe"], calls["fused_delta_net"], calls["sample"]) == (4, 3, 1)
        assert calls["fused_linear linear_attn.out_proj (64 to 64)"] == 3
        assert calls["fused_linear self_attn.o_proj (64 to 64)"] == 1


@pytest.mark.usefixtures("steady_clock")
def test_a_dense_model_beside_its_peers(command, device, tmp_path):
    options = "--layers 2 --decode 1x8 --tokens 2"
    arguments = "bench", "model", "smollm2-135m", *options.split(), "--device"
    outcome = command(*arguments, device, "--json")
    report = outcome.json()
    (row,) = report["rows"]
    assert row["experts_touched"] is None
    # With tied embeddings, a step reads every weight and little else.
    assert report["weight_bytes"] < row["step_bytes"] < 1.1 * report["weight_bytes"]
    assert row["peak_bytes"] > report["weight_bytes"] < row["peers"]["transformers"]["peak_bytes"]
    assert ("llama.cpp" in row["peers"]) == (device == "cpu" and llama_cpp.is_installed())
    assert all("tokens_per_s" in peer for peer in row["peers"].values())

    (tmp_path / "model.json").write_text(json.dumps(report))
    assert "| decode 1 x 8 | 1,000 |" in command("bench", "report", tmp_path / "model.json").out
    text = command(*arguments, device, "--breakdown").out
    assert "1,000 (1.00x)" in text
    assert "fused_linear lm_head (64 to 256)" in text


def test_the_prompts_time_stays_out_of_decode_on_the_cpu(command, monkeypatch):
    generate, prompt_seconds = step_times.generate, count(1)

    def unsteady(model, request, new_tokens, stopwatch=None):
        generate(model, request, new_tokens, stopwatch)
        prompt = next(prompt_seconds)
        if stopwatch is not None:
            stopwatch.times[:] = [0] + [prompt + token / 1000 for token in range(new_tokens)]
        return prompt + new_tokens / 1000

    monkeypatch.setattr(step_times, "generate", unsteady)
    options = "--layers 1 --decode 1x8 --tokens 2 --device cpu --no-peers --json"
    (row,) = command("bench", "model", "smollm2-135m", *options.split()).json()["rows"]
    assert row["tokens_per_s"] == pytest.approx(1000)


@pytest.mark.usefixtures("small_sizes")
def test_decode_with_drafts_keeps_three_tokens_a_step_and_says_so(command):
    options = "--layers 4 --decode 2x8 --tokens 8 --device cpu --no-peers --draft mtp --json"
    with tokens_of_each_step() as steps:
        (row,) = command("bench", "model", "qwen3.6-35b-a3b", *options.split()).json()["rows"]
    ((name, drafted),) = row["peers"].items()
    assert "synthetic acceptance of 3.0" in name
    assert drafted["tokens_per_s"] > 0
    assert max(steps) == 3


def test_repeating_with_lookup(command, base):
    options = ["--draft=lookup", "--tokens=12", "--device=cpu", "--dtype=fp32"]
    (row,) = command("bench", "model", base.folder, *options, "--json").json()["rows"]
    assert row["name"] == "repeat 13 tokens"
    assert 1 <= row["peers"]["hotops with lookup"]["tokens_per_step"] <= 12
    assert "Lookup gives the same text" in command("bench", "model", base.folder, *options).out
    assert command("bench", "model", "smollm2-135m", *options).is_refusal("name a checkpoint")


@pytest.mark.usefixtures("steady_clock")
def test_decode_with_a_stopping_criterion(command, device, base, tmp_path, monkeypatch):
    lengths, never_stop = [], benchmark._never_stop

    def watched(tokens, *others, **more):
        lengths.append(tokens.shape[1])
        return never_stop(tokens, *others, **more)

    monkeypatch.setattr(benchmark, "_never_stop", watched)
    (folder := tmp_path / "a\x1b[2J").symlink_to(base.folder)
    options = "--decode 2x8 --prefill 1x8 --tokens 2 --no-peers --stopping-criterion --dtype bf16"
    report = command("bench", "model", folder, *options.split(), "--device", device, "--json")
    decode, prefill = report.json()["rows"]
    assert decode["peers"]["hotops with a criterion"]["tokens_per_s"] == pytest.approx(2000)
    assert prefill["peers"] == {}
    assert set(lengths) == set(range(9, 8 + 8 + 2 + 1))

    (tmp_path / "model.json").write_text(report.out)
    assert "| 2,000 | 2,000 |" in command("bench", "report", tmp_path / "model.json").out
    with redirect_stdout(io.StringIO()) as text:
        print_report(report.json())
    assert "decode 2 x 8 runs at 100% of its speed" in text.getvalue()
    assert r"a\x1b[2J: " in text.getvalue()


def test_a_shape_that_cannot_fit(command, monkeypatch):
    monkeypatch.setitem(SHAPES["smollm2-135m"], "vocab_size", 1 << 40)
    assert command("bench", "model", "smollm2-135m", "--layers=1").is_refusal("GiB")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.usefixtures("steady_clock")
def test_a_model_on_a_few_sms(command):
    options = "--layers 2 --decode 1x8 --tokens 4 --no-peers --sms 16 --json"
    assert command("bench", "model", "smollm2-135m", *options.split()).json()["sms"] == 16
    assert command("bench", "ops", "--sms", 9999).is_refusal("9999")
