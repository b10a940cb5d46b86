"""Many requests on a cache too small for them."""

import ctypes
import gc
import random

import psutil
import pytest
from vllm.v1.core.sched.scheduler import Scheduler

from vllm_host.drafts import FORCED, MTP, NGRAM, verifies_drafts, with_mtp_layer
from vllm_host.engines import (
    HYBRID,
    assert_all_ours,
    assert_right,
    checkpoint,
    engine,
    greedy,
    prompts,
    with_libraries,
)

pytestmark = with_libraries  # Triton's interpreter would take an hour.

REQUESTS = 2000
WAVE = 250


def bytes_in_use():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # The free memory that malloc keeps varies by tens of MB.
    return psutil.Process().memory_info().rss


def run_wave(llm, first):
    """Returns the outputs that finished, and the requests that were cancelled in mid-answer."""
    generator, core = random.Random(first), llm.llm_engine
    # Half of them soon outgrow their last block.
    lengths = generator.choices([*range(1, 71), *[1, 58, 60, 61, 62, 63, 64] * 12], k=WAVE)
    names = [str(first + number) for number in range(WAVE)]
    for name, ids in zip(names, prompts(lengths, seed=first), strict=True):
        core.add_request(name, {"prompt_token_ids": ids}, greedy(generator.randint(1, 14)))
    doomed, cancelled, finished = set(generator.sample(names, WAVE // 10)), [], []
    while core.has_unfinished_requests():
        for output in core.step():
            if output.finished:
                finished.append(output)
            elif output.request_id in doomed:
                core.abort_request([output.request_id])
                cancelled.append(output.request_id)
    assert sorted([*cancelled, *(output.request_id for output in finished)]) == sorted(names)
    return finished, cancelled


@pytest.mark.parametrize(
    ("family", "blocks", "drafts"),
    [
        ("qwen3_moe", 14, None),
        (HYBRID, 22, None),
        pytest.param("qwen3_moe", 8, NGRAM | FORCED, marks=verifies_drafts, id="ngram"),
        pytest.param(HYBRID, 20, MTP | FORCED, marks=verifies_drafts, id="mtp"),
    ],
)
def test_no_request_is_lost_or_gets_anothers_state(tmp_path, monkeypatch, family, blocks, drafts):
    """Drafts are accepted at random, so their text is not greedy, but its probabilities hold."""
    # Every token takes every expert. Among so many, some choice would tie and go by rounding.
    saved = checkpoint(tmp_path, family, num_experts=4, num_experts_per_tok=4)
    preempted, cancelled, resident = [], [], []
    preempt = Scheduler._preempt_request

    def counted(scheduler, request, *arguments, **options):
        preempted.append(request.request_id)
        preempt(scheduler, request, *arguments, **options)

    monkeypatch.setattr(Scheduler, "_preempt_request", counted)
    if drafts and drafts["method"] == "mtp":
        with_mtp_layer(saved)
    sizes = dict(num_gpu_blocks_override=blocks, max_num_seqs=blocks, block_size=64)
    with engine(saved, speculative_config=drafts and dict(drafts), **sizes) as llm:
        assert_all_ours(llm)
        for first in range(0, REQUESTS, WAVE):
            finished, gone = run_wave(llm, first)
            assert_right(saved, finished, is_greedy=not drafts)
            cancelled += gone
            resident.append(bytes_in_use())
    assert len(preempted) > 50
    assert len(cancelled) > 100
    assert max(resident[4:]) - max(resident[:4]) < 8 << 20
