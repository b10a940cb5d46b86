"""Every family gives transformers' results through vLLM's engine, on hotops' kernels."""

from functools import partial
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.v1.core.sched.scheduler import Scheduler

from hotops import _control
from hotops._vllm import backends, preview, releases
from hotops._vllm.forward import FusedForward
from hotops._vllm.report import WHOLE
from loading import written_samples
from tiny_models import CACHE_KINDS, FAMILIES
from vllm_host.drafts import eagle3, verifies_drafts
from vllm_host.engines import (
    HAS_RUNNER,
    HYBRID,
    ON_CUDA,
    PLAIN_ACTIVATIONS,
    Checkpoint,
    assert_all_ours,
    assert_right,
    checkpoint,
    engine,
    generate,
    logprobs_of,
    packs_weights,
    prompts,
    report_of,
    tokenizer_with,
    twice_as_deep,
)

through_transformers = pytest.mark.skipif(
    releases.version() in ("0.25.1", "0.32.0"),
    reason="this back end changes transformers' classes, which the other tests need",
)
LATENT = ["deepseek_v3", "glm4_moe_lite", "kimi_k2"]  # They have a file of their own.
EVERY_FAMILY = [
    pytest.param(name, marks=[through_transformers] * name.startswith(("olmo", "smollm")))
    for name in FAMILIES
    if name not in LATENT
]
# vLLM refuses to build narrower experts, and on CUDA narrower heads for the last two.
_EXPERTS = dict(hidden_size=96, moe_intermediate_size=64)
AS_VLLM_BUILDS = {
    "glm4_moe": _EXPERTS,
    "gemma4_text": dict(
        _EXPERTS, head_dim=32, global_head_dim=64, use_bidirectional_attention=None
    ),
    "gpt_oss": written_samples.GPT_OSS,
}


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_mixed_batches_of_chunked_prompts(tmp_path, family):
    deeper = {} if "num_hidden_layers" in FAMILIES[family] else twice_as_deep(family)
    saved = checkpoint(tmp_path, family, **deeper, **AS_VLLM_BUILDS.get(family, {}))
    with _control.trace() as launches, engine(saved, max_num_batched_tokens=40) as llm:
        assert_all_ours(llm)
        outputs = generate(llm, prompts([1, 70, 5, 41, 1, 33, 2, 17, 9, 100, 3]))
    assert_right(saved, outputs)
    ops = {launch.op for launch in launches}
    assert {"fused_linear", "linear", "paged_attention", "flash_attn_with_block_tables"} <= ops
    assert ("fused_delta_net" in ops) == family.startswith(("qwen3_5", "qwen3_next"))
    assert "fused_moe" in ops or family not in AS_VLLM_BUILDS


@verifies_drafts
def test_gemma4_stays_vllms_under_a_drafter_that_reads_its_layers(tmp_path, monkeypatch):
    saved = checkpoint(tmp_path / "model", "gemma4_text", **AS_VLLM_BUILDS["gemma4_text"])
    drafts = eagle3(tmp_path / "drafter", saved.model.config.hidden_size, taps=[0, 2, 3])
    with_drafts = partial(preview.EngineArgs, speculative_config=drafts)
    monkeypatch.setattr(preview, "EngineArgs", with_drafts)
    assert "a drafter that reads its layers" in preview.preview(saved.folder).left[WHOLE]


@packs_weights
@pytest.mark.parametrize("family", ["gemma4_text", "glm4_moe", "gpt_oss"])
def test_packed_experts_of_other_kinds(tmp_path, family):
    if family == "gpt_oss":
        model = written_samples.mxfp4_gpt_oss(tmp_path)
    else:
        model = written_samples.fp8(tmp_path, family, **AS_VLLM_BUILDS[family])
    saved = Checkpoint(str(tmp_path), model)
    with _control.trace() as launches, engine(saved, **PLAIN_ACTIVATIONS) as llm:
        assert_all_ours(llm)
        assert_right(saved, generate(llm, prompts([1, 40]), 4))
    assert any(x.op == "fused_moe" and x.kernel.startswith("packed") for x in launches)


@pytest.mark.parametrize("family", CACHE_KINDS)
def test_a_cached_prefix_is_continued(tmp_path, family):
    saved = checkpoint(tmp_path, family, **twice_as_deep(family))
    prefix, *endings = prompts([70, 1, 25, 40])
    with engine(saved, enable_prefix_caching=True, max_num_batched_tokens=64) as llm:
        outputs = generate(llm, [prefix], 30)
        outputs += generate(llm, [prefix + ending for ending in endings], 40)
    assert all(output.num_cached_tokens == 64 for output in outputs[1:])
    assert_right(saved, outputs)


def test_states_stored_part_way_through_a_prefill(tmp_path, monkeypatch):
    """Prompts end just before, at and after a block's end. A slow decay keeps their start alive."""
    saved = checkpoint(tmp_path, HYBRID)
    for name, weight in saved.model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-6.0)
    saved.model.save_pretrained(saved.folder)
    texts, builder = prompts([63, 64, 65, 129, 90]), backends._StateMetadataBuilder
    graphs = dict(compilation_config=dict(cudagraph_capture_sizes=[8, 128, 512])) if ON_CUDA else {}
    with (
        engine(saved, enable_prefix_caching=True, max_num_batched_tokens=512, **graphs) as llm,
        mock.patch.object(builder, "_upload", autospec=True, side_effect=builder._upload) as cut,
    ):
        if ON_CUDA and HAS_RUNNER:
            monkeypatch.setattr(FusedForward, "__call__", lambda *_: pytest.fail("it was eager"))
        first, again = generate(llm, texts, 3), generate(llm, texts, 3)
        longer = generate(llm, [ids + ids[:20] for ids in texts], 3)
    assert cut.called == releases.installed().stores_checkpoints
    assert not any(call.args[0]._table.any() for call in cut.mock_calls)  # A graph would read it.
    assert [output.num_cached_tokens for output in again][2:] == [64, 128, 64]
    assert_right(saved, first + again + longer)


def test_a_prompt_of_one_token_inherits_no_state(tmp_path):
    saved = checkpoint(tmp_path, HYBRID)
    with engine(saved, num_gpu_blocks_override=12, max_num_seqs=8) as llm:
        outputs = [generate(llm, [ids], 4)[0] for ids in prompts([30, 1] * 8)]
    assert_right(saved, outputs)


def test_bfloat16_weights_beside_float32_states(tmp_path):
    saved = checkpoint(tmp_path, "qwen3_5_text", mamba_ssm_dtype="float32")
    saved.model.bfloat16().float()
    with engine(saved, dtype="bfloat16") as llm:
        assert_all_ours(llm)
        assert_right(saved, generate(llm, prompts([1, 70, 5])), tolerance=0.15)


def test_preempted_requests_resume(tmp_path, monkeypatch):
    saved, preempted, preempt = checkpoint(tmp_path, HYBRID), [], Scheduler._preempt_request

    def counted(scheduler, request, *arguments, **options):
        preempted.append(request.request_id)
        preempt(scheduler, request, *arguments, **options)

    monkeypatch.setattr(Scheduler, "_preempt_request", counted)
    with engine(saved, num_gpu_blocks_override=14, max_num_seqs=8) as llm:
        outputs = generate(llm, prompts([28, 30, 60, 62, 31, 59, 27, 63]), 10)
    assert preempted
    assert_right(saved, outputs)


def test_experts_that_vllm_would_pad(tmp_path, monkeypatch):
    def padded(method, hidden_size, intermediate_size_per_partition, *_, **__):
        return hidden_size + 32, intermediate_size_per_partition + 64

    monkeypatch.setattr(UnquantizedFusedMoEMethod, "maybe_roundup_sizes", padded)
    saved = checkpoint(tmp_path, "qwen3_moe")
    with engine(saved) as llm:
        assert_all_ours(llm)
        assert_right(saved, generate(llm, prompts([7, 40]), 4))


@through_transformers
@pytest.mark.parametrize("family", ["ministral3", "granite", "gemma3_text"])
def test_another_family_through_the_transformers_back_end(tmp_path, family):
    saved = checkpoint(tmp_path, family)
    with engine(saved, model_impl="transformers") as llm:
        assert report_of(llm).replaced
        assert_right(saved, generate(llm, prompts([7, 40]), 4))


@through_transformers
def test_phi3_keeps_one_set_of_longrope_factors(tmp_path):
    """vLLM chooses by the longest text that it may see, so this prompt is long from the start."""
    factors = dict(short_factor=[1.0] * 12, long_factor=[1.0 + i for i in range(12)])
    rope = dict(rope_type="longrope", rope_theta=100.0, **factors)
    sizes = dict(hidden_size=144, original_max_position_embeddings=16)
    saved = checkpoint(tmp_path, "phi3", rope_parameters=rope, **sizes)
    with engine(saved) as llm:
        assert_all_ours(llm)
        assert_right(saved, generate(llm, prompts([40]), 4))


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_pooling_model_gives_the_last_hidden_state(tmp_path, family):
    saved, texts = checkpoint(tmp_path, family), prompts([7, 100, 1])
    tokenizer_with().save_pretrained(saved.folder)
    pooling = dict(runner="pooling", skip_tokenizer_init=False)
    with engine(saved, **pooling) as llm, _control.trace() as launches:
        assert_all_ours(llm)
        outputs = llm.embed([{"prompt_token_ids": ids} for ids in texts], use_tqdm=False)
    assert "flash_attn_with_block_tables" in {launch.op for launch in launches}
    for ids, output in zip(texts, outputs, strict=True):
        state = saved.model.model(torch.tensor([ids])).last_hidden_state[0, -1].detach()
        actual = torch.tensor(output.outputs.embedding)
        torch.testing.assert_close(actual, state / state.norm(), atol=1e-4, rtol=0)


def test_batch_invariance_holds_in_chunks_among_other_requests(tmp_path):
    saved, texts = checkpoint(tmp_path, HYBRID), prompts([5, 29, 33])
    options = dict(max_num_batched_tokens=40, enable_prefix_caching=False)
    with _control.settings(batch_invariant=True), engine(saved, **options) as llm:
        alone, among = (generate(llm, some, 4)[-1] for some in (texts[-1:], texts))
    assert logprobs_of(alone) == logprobs_of(among)
