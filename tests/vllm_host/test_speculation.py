"""Speculative decoding, with the model and its MTP layer on hotops."""

import json
import shutil
from unittest import mock

import pytest
import torch
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core.sched.scheduler import Scheduler

from hotops import PackedWeight, _control
from hotops._bench import vllm_drafts, vllm_pair, vllm_worker
from hotops._cli import main
from hotops._loading import draft_head
from hotops._models.published import as_published
from hotops._models.shapes import SHAPES, shape_config
from hotops._vllm import adoption, coverage
from hotops._vllm.report import BLOCKS, DRAFTING, HEAD, VERIFYING, WHOLE, Report
from loading.packed_models import small_shape
from loading.quantised_samples import SAMPLES, needs_samples
from vllm_host.drafts import (
    DRAFTS,
    MTP,
    NGRAM,
    accepted_counts,
    eagle3,
    plain_answers,
    plant_drafts,
    verifies_drafts,
    with_mtp_layer,
)
from vllm_host.engines import (
    HYBRID,
    ON_CUDA,
    PLAIN_ACTIVATIONS,
    Checkpoint,
    assert_all_ours,
    assert_right,
    checkpoint,
    cuda_only,
    engine,
    generate,
    logprobs_of,
    prompts,
    quantised,
    report_of,
    twice_as_deep,
    with_libraries,
)
from vllm_host.graphs import engine_with_graphs

pytestmark = verifies_drafts

EVERY_COUNT = list(range(DRAFTS + 1))
EVERY_GRAPH = {"mixed", "verify", "first draft", "later drafts"}


def drafters_report(worker):
    runner = worker.model_runner
    for model in runner.get_model(), runner.get_draft_model():
        assert all(getattr(module, "do_not_compile", True) for module in model.modules())
    return runner.get_draft_model().hotops_report


def assert_drafter_is_ours(llm, feed_forward):
    for report in llm.collective_rpc(drafters_report):
        assert report.replaced == {BLOCKS["attention"]: 1, BLOCKS[feed_forward]: 1, HEAD: 1}
        assert not report.left | report.modules_left


def answers_of(outputs):
    return [list(output.outputs[0].token_ids) for output in outputs]


def assert_drafts_change_nothing(llm, saved, token_lists, tokens=12):
    """Drafts are rejected at each position, and also accepted whole."""
    answers = plain_answers(saved, token_lists, tokens)
    llm.collective_rpc(plant_drafts, args=(token_lists, answers))
    outputs = generate(llm, token_lists, tokens)
    assert answers_of(outputs) == answers
    assert_right(saved, outputs)
    assert all(counts == EVERY_COUNT for counts in llm.collective_rpc(accepted_counts))
    return outputs


def slowly_decaying(saved):
    """So that a wrong state would still show many tokens later."""
    for name, weight in saved.model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-4.0)
    saved.model.save_pretrained(saved.folder)
    return saved


@pytest.mark.parametrize(
    "family", [HYBRID, *(pytest.param(x, marks=cuda_only) for x in ("gemma3_text", "qwen3_moe"))]
)
def test_ngram_drafts_beside_chunked_prompts(tmp_path, family):
    """The last prompt waits for a used slot, and vLLM pads its one token with drafts."""
    saved = checkpoint(tmp_path, family)
    options = dict(speculative_config=NGRAM, enable_prefix_caching=False, max_num_batched_tokens=32)
    with _control.trace() as launches, engine_with_graphs(saved, **options) as (llm, replays):
        assert_all_ours(llm)
        assert VERIFYING in report_of(llm).replaced
        assert_right(saved, generate(llm, [[5, 6, 7] * 3, [1]], 4))  # on the drafter's own drafts
        assert_drafts_change_nothing(llm, saved, prompts([1, 28, 5, 41, 1]), 10)
    assert replays.keys() == {"mixed", "verify"}
    ops = {launch.op for launch in launches}
    assert {"fused_linear", "flash_attn_with_block_tables", "sample"} <= ops
    assert ("fused_delta_net" in ops) == (family == HYBRID)


def test_mtp_drafts_with_cached_prefixes_and_preemption(tmp_path):
    """The answers cross the ends of blocks, where vLLM moves a state and caches it."""
    saved = with_mtp_layer(slowly_decaying(checkpoint(tmp_path, HYBRID)))
    (first, ending, *others), preempt = prompts([124, 60, 56, 57, 55]), Scheduler._preempt_request
    options = dict(speculative_config=MTP, num_gpu_blocks_override=20, max_model_len=224)
    with (
        engine_with_graphs(saved, enable_prefix_caching=True, **options) as (llm, replays),
        mock.patch.object(Scheduler, "_preempt_request", autospec=True, side_effect=preempt) as hit,
    ):
        assert_all_ours(llm)
        assert_drafter_is_ours(llm, "moe")
        (answer,) = answers_of(assert_drafts_change_nothing(llm, saved, [first]))
        (again,) = assert_drafts_change_nothing(llm, saved, [first + answer + ending])
        assert_drafts_change_nothing(llm, saved, others)
    assert hit.called
    assert replays.keys() >= EVERY_GRAPH - {"mixed"}
    assert again.num_cached_tokens


@pytest.fixture
def draft_logits(monkeypatch):
    """Those of each step, as `[drafts, requests, vocabulary]`. A graph records the copying too."""
    from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

    steps, compute, propose = [], MTPSpeculator.compute_draft_logits, MTPSpeculator.propose

    def compute_and_copy(drafter, *arguments):
        logits = compute(drafter, *arguments)
        if not hasattr(drafter, "copies"):  # Memory is measured before any graph is captured.
            drafter.copies = logits.new_zeros(DRAFTS, drafter.max_num_reqs, logits.shape[1])
        rows = drafter.copies[:, : len(logits)]
        rows.index_copy_(0, drafter.current_draft_step[None], logits[None])
        return logits

    def propose_and_keep(drafter, input_batch, *arguments, **options):
        drafts = propose(drafter, input_batch, *arguments, **options)
        made = options["num_speculative_tokens"]
        steps.append(drafter.copies[:made, : input_batch.num_reqs].to("cpu", copy=True))
        return drafts

    monkeypatch.setattr(MTPSpeculator, "compute_draft_logits", compute_and_copy)
    monkeypatch.setattr(MTPSpeculator, "propose", propose_and_keep)
    return steps


@pytest.mark.parametrize(
    "family",
    ["qwen3_5_text", *(pytest.param(x, marks=with_libraries) for x in (HYBRID, "qwen3_next"))],
)
def test_the_mtp_layers_logits_are_those_of_vllms_class(
    tmp_path, monkeypatch, draft_logits, family
):
    rope = dict(rope_type="default", rope_theta=100.0, partial_rotary_factor=0.375)
    rope |= {} if family == "qwen3_next" else dict(mrope_section=[2, 2, 2])
    # vLLM's attention takes no smaller heads.
    saved = with_mtp_layer(checkpoint(tmp_path, family, head_dim=32, rope_parameters=rope))
    options = dict(
        speculative_config=MTP, mamba_ssm_cache_dtype="float32", max_num_batched_tokens=32
    )

    def plain_norm(norm, x, residual=None):
        x = x if residual is None else x + residual
        y = torch.rms_norm(x, x.shape[-1:], 1 + norm.weight, norm.variance_epsilon)
        return y if residual is None else (y, x)

    def leave_to_vllm(drafter, config):
        for module in drafter.modules():
            if type(module).__name__ == "Qwen3_5RMSNorm":  # Its kernels take no float32.
                module.forward = plain_norm.__get__(module)
        return Report(left={WHOLE: "it is the reference"})

    def logits_of(llm):
        draft_logits.clear()
        assert_drafts_change_nothing(llm, saved, prompts([1, 33, 5]), 10)
        return list(draft_logits)

    with engine_with_graphs(saved, **options) as (llm, replays):
        assert_drafter_is_ours(llm, "mlp" if family == "qwen3_5_text" else "moe")
        ours = logits_of(llm)
    monkeypatch.setattr(adoption, "adopt_drafter", leave_to_vllm)
    with engine(saved, enforce_eager=True, max_num_seqs=4, **options) as llm:
        theirs = logits_of(llm)
    assert replays.keys() == EVERY_GRAPH
    assert sum(len(step) == DRAFTS for step in ours) > 3
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_eagle3_is_given_the_states_of_its_layers(tmp_path, family):
    """vLLM builds the first family from transformers' classes, and the second from its own."""
    saved, taps = checkpoint(tmp_path, family, **twice_as_deep(family)), [0, 2, 3]
    drafter = eagle3(tmp_path / "eagle", saved.model.config.hidden_size, taps)
    texts, seen = prompts([20, 1, 7]), []

    def watch(worker):
        model = worker.model_runner.get_draft_model()
        combine = model.combine_hidden_states
        model.combine_hidden_states = lambda states: seen.append(states.cpu()) or combine(states)

    uncompiled = dict(mode=0, cudagraph_mode="FULL_DECODE_ONLY")
    with engine_with_graphs(saved, uncompiled, speculative_config=drafter) as (llm, replays):
        assert_all_ours(llm)
        assert DRAFTING in report_of(llm).left
        assert_drafts_change_nothing(llm, saved, texts, 8)
        llm.collective_rpc(watch)
        (answer,) = answers_of(generate(llm, texts[:1], 4))
    assert replays["verify"]
    with torch.no_grad():
        states = saved.model(torch.tensor([texts[0] + answer]), output_hidden_states=True)
    expected = torch.cat([states.hidden_states[tap][0] for tap in taps], 1)
    actual = torch.cat([seen[0][:20], seen[1][:1]])  # of the prompt, and of the first verification
    torch.testing.assert_close(actual, expected[:21], atol=2e-4, rtol=0)


@needs_samples
def test_packed_weights(tmp_path):
    def has_packed_experts(worker):
        return (
            type(
                worker.model_runner.get_draft_model()
                .model.layers[0]
                .mlp.experts.routed_experts.w2_weight
            )
            is PackedWeight
        )

    folder = shutil.copytree(SAMPLES / "mixed", tmp_path / "mixed")
    saved = with_mtp_layer(quantised("mixed")._replace(folder=str(folder)))
    with engine_with_graphs(saved, speculative_config=MTP, **PLAIN_ACTIVATIONS) as (llm, replays):
        assert_all_ours(llm)
        assert_drafter_is_ours(llm, "moe")
        assert llm.collective_rpc(has_packed_experts) == [True]
        assert_drafts_change_nothing(llm, saved, prompts([1, 9, 5]), 8)
    assert replays.keys() == EVERY_GRAPH


def test_vllms_statistics_count_every_draft(tmp_path):
    saved = with_mtp_layer(checkpoint(tmp_path, "qwen3_5_text"))
    with engine(saved, speculative_config=MTP, enforce_eager=True, disable_log_stats=False) as llm:
        generate(llm, prompts([4, 9]), 5)
        totals = {x.name: getattr(x, "value", None) for x in llm.get_metrics()}
    steps, drafts = (totals[f"vllm:spec_decode_num_{name}"] for name in ("drafts", "draft_tokens"))
    assert drafts == DRAFTS * steps > 0


def test_drafts_come_from_a_rounded_head_that_follows_a_reload(tmp_path, monkeypatch):
    def spoil_and_reload(worker):
        drafter = worker.model_runner.get_draft_model()
        rounded, head = drafter.hotops_head.weight, drafter.lm_head.weight
        states = torch.eye(head.shape[1]).to(head)
        rounded._bytes.zero_()
        assert not drafter.compute_logits(states)[:, 128:].any()  # The first are rescored.
        worker.model_runner.on_target_weights_replaced()
        assert drafter.hotops_head.weight is rounded
        logits, step = drafter.compute_logits(states), float(head.abs().max()) / 7
        torch.testing.assert_close(logits.T, head[: logits.shape[1]], atol=step, rtol=0)
        alone_in_class = slice(len(head) - 128, 128)
        assert len(head[alone_in_class]) > 0
        assert torch.equal(logits.T[alone_in_class], head[alone_in_class])

    monkeypatch.setattr(draft_head, "DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(draft_head, "DTYPES", (torch.float32,))  # in which texts can be compared
    saved = with_mtp_layer(checkpoint(tmp_path, "qwen3_5_text"))
    with engine_with_graphs(saved, speculative_config=MTP) as (llm, _):
        llm.collective_rpc(spoil_and_reload)
        assert_drafts_change_nothing(llm, saved, prompts([1, 9, 5]), 8)


@pytest.mark.skipif(ON_CUDA and torch.cuda.device_count() < 2, reason="needs two cards")
def test_two_ranks(tmp_path):
    saved = with_mtp_layer(checkpoint(tmp_path, HYBRID))
    with engine(saved, speculative_config=MTP, tensor_parallel_size=2) as llm:
        assert_drafter_is_ours(llm, "moe")
        assert_drafts_change_nothing(llm, saved, prompts([1, 9, 5]), 8)


def test_a_seed_gives_the_same_text_with_and_without_drafts(tmp_path):
    saved, texts = checkpoint(tmp_path, "gemma3_text"), prompts([6, 1, 9, 4])
    edits = [{}, dict(top_k=9, top_p=0.8), dict(repetition_penalty=1.8), dict(min_p=0.3)]
    options = [
        SamplingParams(max_tokens=8 + 2 * i, detokenize=False, seed=i, temperature=0.8, **edit)
        for i, edit in enumerate(edits)
    ]
    requests = [{"prompt_token_ids": ids} for ids in texts]
    with engine(saved, enforce_eager=True) as llm:
        plain = answers_of(llm.generate(requests, options, use_tqdm=False))
    with engine_with_graphs(saved, speculative_config=NGRAM) as (llm, _):
        llm.collective_rpc(plant_drafts, args=(texts, plain))
        assert answers_of(llm.generate(requests, options, use_tqdm=False)) == plain
        assert llm.collective_rpc(accepted_counts) == [EVERY_COUNT]


def test_drafts_change_no_bit_under_batch_invariance(tmp_path):
    saved = with_mtp_layer(slowly_decaying(checkpoint(tmp_path, HYBRID)))
    texts, options = prompts([1, 28, 5]), dict(enforce_eager=True, enable_prefix_caching=False)
    with _control.settings(batch_invariant=True):
        with engine(saved, **options) as llm:
            plain = generate(llm, texts, 8)
        with engine(saved, speculative_config=MTP, max_num_batched_tokens=20, **options) as llm:
            assert_drafter_is_ours(llm, "moe")
            drafted = assert_drafts_change_nothing(llm, saved, texts, 8)
    assert list(map(logprobs_of, drafted)) == list(map(logprobs_of, plain))


def test_the_benchmarks_acceptance_is_three_tokens_per_step(tmp_path):
    saved, texts = with_mtp_layer(checkpoint(tmp_path, "qwen3_5_text")), prompts([5, 9])
    drafts = dict(vllm_drafts.SPECULATIVE_CONFIG)
    with engine(saved, speculative_config=drafts, enforce_eager=True) as llm:
        llm.collective_rpc(plant_drafts, args=([], []))
        assert_right(saved, generate(llm, texts, 10), is_greedy=False)
        assert llm.collective_rpc(accepted_counts) == [[2]]


@pytest.mark.parametrize(("format", "encodings"), [("fp8", {"e4m3"}), ("nvfp4", set())])
def test_the_benchmarks_quantised_shapes_draft(tmp_path, monkeypatch, format, encodings):
    def drafters_encodings(worker):
        weights = worker.model_runner.get_draft_model().model.layers.parameters()
        return {x.encoding for x in weights if isinstance(x, PackedWeight)}

    name = f"qwen3.6-35b-a3b-{format}"
    monkeypatch.setitem(SHAPES, name, small_shape(name))
    published = as_published(shape_config(name, None))
    vllm_drafts.add_mtp_layer(name, published)
    published.save_pretrained(tmp_path)
    options = dict(load_format=vllm_worker.RANDOM_WEIGHTS, dtype="bfloat16", enforce_eager=True)
    drafts = dict(vllm_drafts.SPECULATIVE_CONFIG)
    with engine(Checkpoint(str(tmp_path), None), speculative_config=drafts, **options) as llm:
        assert_all_ours(llm)
        assert_drafter_is_ours(llm, "moe")
        assert llm.collective_rpc(drafters_encodings) == [encodings]
        (output,) = generate(llm, prompts([9]), 7)
    assert all(-10 < logprob < 0 for _, logprob in logprobs_of(output))


def test_the_benchmark_gives_both_engines_drafts_and_says_so(tmp_path, monkeypatch, capfd):
    run = mock.Mock(side_effect=lambda *_: {"rows": [{"tokens_per_s": 1.0}]})
    monkeypatch.setattr(vllm_pair, "_run", run)
    machine = dict(format=1, kind="vllm", device="a GPU", dtype="bfloat16", sms=None, versions={})
    monkeypatch.setattr("hotops._cli.bench_vllm.begin_report", lambda *_: (machine, None))
    arguments = ["--draft=mtp", "--decode=1x16", "--json"]
    assert main(["bench", "vllm", "qwen3.6-35b-a3b", *arguments]) == 0
    (tmp_path / "results.json").write_text(capfd.readouterr().out)
    assert [call.args[1] for call in run.mock_calls] == [False, True]
    for job, _ in (call.args for call in run.mock_calls):
        assert job["options"]["speculative_config"] == vllm_drafts.SPECULATIVE_CONFIG
        assert json.loads(job["shape"])["text_config"]["mtp_num_hidden_layers"] == 1
    assert main(["bench", "report", str(tmp_path / "results.json")]) == 0
    assert "| decode 1 x 16, synthetic acceptance of 3.0" in capfd.readouterr().out
    assert main(["bench", "vllm", "llama-3.1-8b", *arguments]) != 0
    assert "needs a model with an MTP layer" in capfd.readouterr().err


def test_settings_under_which_drafts_stay_vllms(tmp_path):
    saved = with_mtp_layer(checkpoint(tmp_path, HYBRID))
    arguments = EngineArgs(saved.folder, skip_tokenizer_init=True, speculative_config=dict(MTP))
    config = arguments.create_engine_config()
    assert not coverage.model_obstacle(config)
    assert not coverage.delta_net_obstacle(config)
    config.parallel_config.worker_cls = "another.Worker"
    assert "without hotops' worker" in coverage.delta_net_obstacle(config)
    config.parallel_config.pipeline_parallel_size = 2
    config.speculative_config.enable_adaptive_verification = True
    assert "under pipeline" in coverage.model_obstacle(config)
    assert "enable_adaptive_verification" in coverage.model_obstacle(config)
