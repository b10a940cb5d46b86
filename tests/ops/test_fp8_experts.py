"""Hopper's persistent kernel for a decode batch with FP8 experts."""

from contextlib import contextmanager

import pytest
import torch
from torch import bfloat16, float16, float32

import hotops
from harness import calls, check
from harness.quantised import WHOLE_ROW, random_parts, with_packed_weights
from hotops import _control

FP8 = ("fp8", False)


@pytest.fixture(autouse=True)
def _only_on_hopper(target):
    if str(target) != "cuda-sm90":
        pytest.skip("needs a Hopper GPU")


@contextmanager
def by_jobs(target, call):
    with _control.forced({"experts_method": "by_expert"}):
        with _control.trace() as launches:
            call.to(target.device).run()
        policies = {x.kernel: y for x in launches for y in x.candidates if "teams=" in y}
        assert list(policies) == ["packed_up", "packed_down"]
        with _control.forced(policies):
            yield


def check_by_jobs(target, call):
    with by_jobs(target, call):
        check(target, call, every_policy=False)


@pytest.mark.parametrize("half", [bfloat16, float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize(("hidden", "width"), [(256, 256), (768, 512), (1536, 768), (2048, 256)])
def test_any_number_of_pieces(target, half, hidden, width):
    options = dict(local=range(1, 6), shared_width=width, residual=True)
    check_by_jobs(
        target, with_packed_weights(calls.fused_moe(half, 11, hidden, width, **options), FP8)
    )


@pytest.mark.parametrize("build", [calls.fused_moe, calls.fused_experts])
@pytest.mark.parametrize(("tokens", "experts"), [(5, 40), (39, 8), (70, 100)])
def test_experts_with_no_job_or_several(target, build, tokens, experts):
    call = build(bfloat16, tokens, 512, 256, experts, topk=2, skewed=True)
    check_by_jobs(target, with_packed_weights(call, FP8))


def test_no_token_has_a_local_expert(target):
    call = calls.fused_experts(bfloat16, 9, 256, 256, local=range(4, 8), residual=True)
    call["topk_ids"].remainder_(4)
    check_by_jobs(target, with_packed_weights(call, FP8))


@pytest.mark.parametrize(
    "scales", [(128, bfloat16), (256, float16), (512, bfloat16), (WHOLE_ROW, float32)], ids=str
)
def test_scales(target, scales):
    call = calls.fused_moe(bfloat16, 12, 1024, 256)
    packed = {
        name: hotops.pack_weight(**random_parts(call[name].shape, "e4m3", *scales), dtype=bfloat16)
        for name in ("w13", "w2")
    }
    check_by_jobs(target, call.replace(**packed))


@pytest.mark.parametrize("interleaved", [False, True])
def test_biases_and_another_activation(target, interleaved):
    biases = dict(w13_bias=calls.normal(bfloat16, 8, 512), w2_bias=calls.normal(bfloat16, 8, 768))
    options = dict(activation=hotops.ClampedSwiGLU(1.702, 2.0), interleaved=interleaved)
    call = calls.fused_moe(bfloat16, 12, 768, 256, **biases, **options)
    check_by_jobs(target, with_packed_weights(call, FP8))


def test_the_order_of_a_jobs_tokens_changes_no_bit(target):
    call = calls.fused_experts(bfloat16, 39, 1024, 256, skewed=True, shared_width=256)
    call = with_packed_weights(call, FP8)
    with by_jobs(target, call):
        forwards = call.to(target.device).run()["result"]
        flipped = {name: call[name].flip(0) for name in ("x", "topk_ids", "topk_weights")}
        shared = call["shared_expert"]._replace(logits=call["shared_expert"].logits.flip(0))
        backwards = call.replace(**flipped, shared_expert=shared).to(target.device).run()["result"]
    assert torch.equal(forwards, backwards.flip(0))
