"""Attention and experts on the caller's BLAS, which only the portable tier uses for them."""

import pytest
import torch
from torch import bfloat16, float16

from harness import calls, check, check_refused
from harness.quantised import with_packed_weights
from harness.targets import SANITIZED
from hotops import _control

large = pytest.mark.large


@pytest.fixture
def portable(target):
    if target.level != "portable" or SANITIZED:
        pytest.skip("nothing here uses a batched BLAS")
    return target


def kernels_of(target, call):
    with _control.trace() as launches:
        call.to(target.device).run()
    return {launch.kernel for launch in launches}


def prefill(dtype, lengths, new, heads=(8, 2), head_size=16, **options):
    options = {"max_seqlen_k": max(lengths), "return_lse": True} | options
    return calls.attention(dtype, lengths, new, heads, head_size, **options)


OPTIONS = {
    "plain": {},
    "all": {"extras": ["alibi_slopes", "sinks", "gate"], "softcap": 5.0, "window_left": 270},
    "not causal": {"causal": False},
    "both windows": {"causal": False, "window_left": 5, "window_right": 2},
    "a loose bound": {"max_seqlen_k": 10**12, "block_size": 24},
}


@pytest.mark.parametrize("options", OPTIONS)
def test_attention(portable, options):
    call = prefill(bfloat16, [300, 40], [131, 1], (4, 1), **OPTIONS[options])
    assert kernels_of(portable, call) == {"blas_attention"}
    check(portable, call, by_row=True, every_policy=options in ("plain", "all"))


@large
@pytest.mark.parametrize(("heads", "head_size"), [((16, 2), 256), ((6, 2), 72), ((2, 2), 512)])
def test_a_prompt_a_chunk_and_decodes_together(portable, heads, head_size):
    call = prefill(float16, [700, 4500, 3000, 0, 20], [700, 600, 1, 0, 30], heads, head_size)
    assert kernels_of(portable, call) == {"blas_attention"}
    check(portable, call, by_row=True)


@large
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("new", [2500, 1100], ids=["prompt", "chunk"])
def test_the_earlier_tiles_of_a_lone_sequence_take_fewer_keys(portable, new, options):
    call = prefill(float16, [2500], [new], (16, 1), **OPTIONS[options])
    assert kernels_of(portable, call) == {"blas_attention"}
    check(portable, call, by_row=True, every_policy=options == "plain")


def test_an_fp8_cache(portable):
    call = prefill(bfloat16, [90], [70], k_scale=0.5, v_scale=3.0)
    call = call.map(lambda name, x: x.to(torch.float8_e4m3fn) if name.endswith("_cache") else x)
    assert kernels_of(portable, call) == {"blas_attention"}
    check(portable, call, by_row=True, every_policy=False)


def test_without_a_bound_or_a_blas_the_plain_kernel_runs(portable):
    call = prefill(bfloat16, [70], [70])
    assert kernels_of(portable, call.replace(max_seqlen_k=0)) == {"prefill_attention"}
    with _control.forced({"blas": "off"}):
        assert kernels_of(portable, call) == {"prefill_attention"}


def test_a_bound_that_is_too_low(target):
    call = prefill(bfloat16, [400], [70], max_seqlen_k=200).to(target.device)
    check_refused(call.replace(max_seqlen_k=-1), "max_seqlen_k")
    with _control.settings(debug=True):
        check_refused(call, "max_seqlen_k")
    if target.level == "portable" and not SANITIZED:
        assert call.replace(return_lse=False).run()["result"].isnan().all()


@pytest.mark.parametrize("local", [None, range(2, 5)], ids=["all", "some"])
def test_experts(portable, local):
    call = calls.fused_moe(bfloat16, 150, 40, 24, skewed=True, local=local)
    assert "blas_groups" in kernels_of(portable, call)
    check(portable, call, every_policy=local is None)


def test_packed_experts(portable):
    call = calls.fused_moe(bfloat16, 130, 64, 40, experts=4)
    call = with_packed_weights(call, ("q4_0", False), ("nvfp4", False))
    assert kernels_of(portable, call) >= {"blas_groups", "embedding"}
    check(portable, call, every_policy=False)


@large
def test_more_tiles_than_one_batch_holds(portable):
    call = calls.fused_moe(float16, 6000, 4096, 8, experts=40, topk=4, skewed=True)
    assert "blas_groups" in kernels_of(portable, call)
    check(portable, call)


@large
def test_scratch_memory_does_not_grow_with_the_context(portable):
    peaks = []
    for length in (8 * 1024, 128 * 1024):
        call = prefill(float16, [length], [512], (16, 2), 256).to(portable.device)
        call.run()
        # What the allocator adds to each request depends on the blocks that it has cached.
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        torch.cuda.reset_peak_memory_stats()
        call.run()
        peaks.append(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
    assert peaks[1] <= peaks[0] < 128 << 20


@large
def test_every_tier_gives_heads_of_512_to_the_blas(target):
    if target.device == "cpu" or SANITIZED:
        pytest.skip("nothing here uses a batched BLAS")
    call = prefill(bfloat16, [2600], [2300], (16, 2), 512)
    assert kernels_of(target, call) == {"blas_attention"}
    check(target, call, by_row=True, every_policy=False)
