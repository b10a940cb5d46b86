"""The steps of a batch that stays the same, which are replayed without vLLM's Python."""

from collections import Counter

import pytest
import torch
from vllm import SamplingParams

from hotops import _control
from hotops._ops import screen
from hotops._vllm import releases
from tiny_models import VOCABULARY
from vllm_host.engines import (
    HYBRID,
    assert_right,
    checkpoint,
    cuda_only,
    greedy,
    prompts,
    save_processor,
)

pytestmark = pytest.mark.skipif(
    not releases.installed().replays_steps, reason="this release runs every step itself"
)
WITH_IMAGES = dict(
    skip_tokenizer_init=False,
    language_model_only=False,
    limit_mm_per_prompt={"image": 1, "video": 0},
)


@pytest.fixture
def engine():
    from vllm_host.graphs import engine_with_graphs

    return engine_with_graphs


@pytest.fixture
def steps(monkeypatch):
    from hotops._vllm.steady import SteadyDecode

    counts = Counter()

    def count(name):
        method = getattr(SteadyDecode, name)
        monkeypatch.setattr(SteadyDecode, name, lambda *x: counts.update([name]) or method(*x))

    for name in ("run_model", "_prepare", "draw", "_draw"):
        count(name)
    return counts


def run(llm, token_lists, options):
    return llm.generate([{"prompt_token_ids": x} for x in token_lists], options, use_tqdm=False)


def texts(outputs):
    return [list(output.outputs[0].token_ids) for output in outputs]


def plain(tokens, **options):
    return SamplingParams(**dict(temperature=0, max_tokens=tokens, detokenize=False) | options)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3_text", {}),
        (HYBRID, dict(enable_prefix_caching=True)),
        ("qwen3_vl_text", WITH_IMAGES),
    ],
    ids=["windows", "states", "embeddings"],
)
def test_texts_that_cross_blocks_and_end_in_turn(tmp_path, engine, steps, family, options):
    saved, token_lists, lengths = checkpoint(tmp_path, family), prompts([1, 27, 9]), (70, 14, 28)
    if options is WITH_IMAGES:
        save_processor(saved)
    with engine(saved, **options) as (llm, _):
        scored = run(llm, token_lists, [greedy(n) for n in lengths])
        assert (steps["run_model"] > 40, steps["draw"]) == (True, 0)
        drawn = run(llm, token_lists, [plain(n) for n in lengths])
    assert_right(saved, scored)
    assert texts(drawn) == texts(scored)
    assert steps["draw"] - steps["_draw"] > 40  # were replayed


@pytest.mark.parametrize("most_rows", [16, 8], ids=["drawn by a graph", "too many logits"])
def test_a_large_batch(tmp_path, engine, steps, monkeypatch, most_rows):
    monkeypatch.setattr("hotops._vllm.steady._MOST_LOGITS_IN_GRAPHS", most_rows * VOCABULARY)
    saved, token_lists = checkpoint(tmp_path, "qwen3"), prompts([1, 2, 3] * 4)
    lengths = [4, 8] + [24] * 10  # Only the last of these batches lasts until its capture.
    with engine(saved, requests=[16]) as (llm, _):
        drawn = run(llm, token_lists, [plain(n) for n in lengths])
        assert steps["run_model"] > steps["_prepare"]
        assert (steps["draw"] > steps["_draw"]) == (most_rows == 16)
        scored = run(llm, token_lists, [greedy(n) for n in lengths])
    assert_right(saved, scored)
    assert texts(drawn) == texts(scored)


@cuda_only
def test_growing_batches_leave_no_logits_behind(tmp_path, engine, steps):
    def in_pools():
        segments = torch.cuda.memory_snapshot()
        return sum(x["total_size"] for x in segments if any(x["segment_pool_id"]))

    saved, sizes = checkpoint(tmp_path, "qwen3", vocab_size=1 << 17), []
    with engine(saved, requests=[64]) as (llm, _):
        for rows in 24, 32, 40, 48, 56, 64:
            run(llm, prompts([1] * rows), plain(16))
            sizes.append(in_pools())
    assert steps["draw"] - steps["_draw"] > 6 * 5
    assert sizes[-1] == sizes[0]


def test_a_seed_draws_as_it_does_in_vllms_steps(tmp_path, engine, steps):
    def options(**more):
        filters = [dict(top_k=9), dict(top_p=0.8), dict(temperature=0)]
        return [
            plain(24, seed=i, **dict(temperature=1.3) | x | more) for i, x in enumerate(filters)
        ]

    token_lists = prompts([3, 4, 5])
    with engine(checkpoint(tmp_path, "qwen3")) as (llm, _):
        expected = texts(run(llm, token_lists, options(logprobs=1)))
        penalised = texts(run(llm, token_lists, options(presence_penalty=2.0)))
        assert (steps["run_model"] > 20, steps["draw"]) == (True, 0)
        assert texts(run(llm, token_lists, options())) == expected != penalised
    assert steps["draw"] > 10


def test_requests_that_come_and_go_between_steps(tmp_path, engine, steps):
    saved, (first, second, third) = checkpoint(tmp_path, HYBRID), prompts([5, 6, 7])
    arrivals, outputs = {0: ("a", first, 44), 9: ("b", second, 99), 29: ("c", third, 12)}, {}
    with engine(saved) as (llm, _):
        for step in range(60):
            if step in arrivals:
                name, ids, length = arrivals[step]
                llm.llm_engine.add_request(name, {"prompt_token_ids": ids}, plain(length))
            if step == 19:
                llm.llm_engine.abort_request(["b"])
            if llm.llm_engine.has_unfinished_requests():
                outputs |= {x.request_id: x for x in llm.llm_engine.step() if x.finished}
        assert steps["draw"] > 15
        alone = run(llm, [first, third], [greedy(44), greedy(12)])
    assert_right(saved, alone)
    assert texts([outputs["a"], outputs["c"]]) == texts(alone)


@cuda_only
def test_the_screen_follows_new_weights(tmp_path, engine, monkeypatch):
    monkeypatch.setattr(screen, "_LEAST_BYTES", 0)
    monkeypatch.setattr(screen, "_MOST_OF_MODEL", 1)
    saved, token_lists = checkpoint(tmp_path, "llama", hidden_size=192), prompts([5, 8])

    def negate_the_head(model):
        with torch.inference_mode():
            model.lm_head.weight.data.neg_()

    def options(**more):
        return [plain(40, **more), plain(40, temperature=1.0, top_k=5, seed=1, **more)]

    answers = []
    with engine(saved, dtype="bfloat16") as (llm, _):
        for _ in range(2):
            expected = texts(run(llm, token_lists, options(logprobs=0)))
            with _control.trace() as launches:
                answers.append(texts(run(llm, token_lists, options())))
            assert "screen" in {launch.kernel for launch in launches}
            assert answers[-1] == expected
            llm.apply_model(negate_the_head)
    assert answers[0] != answers[1]
