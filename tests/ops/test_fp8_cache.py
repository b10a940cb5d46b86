"""The cache and attention ops on caches of e4m3."""

import pytest
import torch
from torch import bfloat16, float16

from harness import calls, check
from harness.accuracy import same
from harness.checks import check_refused
from harness.examples import example
from hotops import _control, reference

FP8 = torch.float8_e4m3fn
SCALES = {"k_scale": 0.023, "v_scale": 0.37}
SCALED_OPS = "reshape_and_cache rope_and_cache paged_attention flash_attn_with_block_tables"
EVERY_CODE = torch.arange(256, dtype=torch.uint8).view(FP8)
EVERY_NUMBER = EVERY_CODE.float().nan_to_num(0)
LENGTHS, NEW = [1, 70, 17, 150], [1, 33, 17, 2]


def in_fp8(call, scales=SCALES):
    """The same call, with its caches rounded to FP8."""
    caches = {"key_cache": scales["k_scale"], "value_cache": scales["v_scale"]}
    rounded = {name: (call[name].float() / scale).to(FP8) for name, scale in caches.items()}
    return call.replace(**rounded, **scales)


def slots_of(call, keys, sequence=0):
    block_size = call["key_cache"].shape[1]
    return call["block_tables"][sequence, keys // block_size], keys % block_size


def check_writes(target, call):
    """Rounding to FP8 has one right result."""
    written, expected = check(target, call, nan_results=True), call.to("cpu").run(reference)
    for name in ("key_cache", "value_cache"):
        assert same(written[name], expected[name]).all()


@pytest.fixture(params=[None, NEW], ids=["decode", "prefill"])
def new(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["decode", "prefill"])
def packed(request):
    return request.param


@pytest.mark.parametrize(("tokens", "kv_heads", "head_size"), [(9, 2, 128), (23, 3, 41)])
def test_reshape_and_cache(target, dtype, tokens, kv_heads, head_size):
    check_writes(target, in_fp8(calls.reshape_and_cache(dtype, tokens, kv_heads, head_size)))


@pytest.mark.parametrize("op", ["reshape_and_cache", "rope_and_cache"])
def test_rounding_at_and_between_all_values(target, dtype, op):
    sizes = EVERY_CODE[:127].float()
    ties = ((sizes[1:] + sizes[:-1]) / 2).to(dtype)
    neighbours = [ties.nextafter(torch.tensor(x, dtype=dtype)) for x in (0, torch.inf)]
    beyond = torch.tensor([1e-7, 464, 480, 6e4, 6e4, torch.inf, torch.nan])
    sizes = torch.cat([sizes, ties, *neighbours, beyond]).to(dtype)
    value = torch.stack([sizes, -sizes]).view(4, 2, 128)
    heads = (2, 2) if op == "rope_and_cache" else 2
    call = in_fp8(getattr(calls, op)(dtype, 4, heads, 128), {"k_scale": 1.0, "v_scale": 1.0})
    stored = call.replace(value=value).to(target.device).run()["value_cache"].cpu()
    stored = stored.view(torch.uint8).flatten(0, 1)[call["slot_mapping"]]
    assert torch.equal(stored & 127, value.clamp(-448, 448).to(FP8).view(torch.uint8) & 127)
    numbers = ~value.isnan()
    assert torch.equal(stored[numbers] > 127, value[numbers].signbit())
    assert len(stored[numbers].unique()) == 254


@pytest.mark.parametrize(
    ("head_size", "options"),
    [(128, {"rotated": 64, "norms": ["query_norm", "key_norm"]}), (40, {"is_neox": False})],
)
def test_rope_and_cache_rounds_what_a_wide_cache_would_get(target, dtype, head_size, options):
    wide = calls.rope_and_cache(dtype, 7, (4, 2), head_size, **options)
    written = check(target, in_fp8(wide))
    expected = in_fp8(wide.replace(**wide.to(target.device).run())).to("cpu")
    for name in ("key_cache", "value_cache"):
        assert same(written[name], expected[name]).all()


@pytest.mark.parametrize("block_shape", [(16, 2, 64), (5, 3, 41)])
def test_copy_blocks(target, block_shape):
    call = calls.copy_blocks(FP8, 3, block_shape)
    sources, destinations = call["pairs"].T
    assert same(check(target, call)["cache"][destinations], call["cache"][sources]).all()


@pytest.mark.parametrize("head_size", [48, 128, 256])
def test_attention(target, dtype, new, head_size):
    check(target, in_fp8(calls.attention(dtype, LENGTHS, new, (4, 2), head_size)), by_row=True)


@pytest.mark.parametrize(
    ("heads", "head_size", "block_size"), [((11, 1), 80, 5), ((2, 2), 72, 16), ((2, 1), 320, 64)]
)
def test_attention_with_every_option(target, new, heads, head_size, block_size):
    options = {"extras": ["alibi_slopes", "sinks", "gate"], "window_left": 65, "softcap": 5.0}
    call = calls.attention(bfloat16, LENGTHS, new, heads, head_size, block_size, **options)
    check(target, in_fp8(call).replace(return_lse=True), by_row=True)


def test_a_context_cut_into_pieces(target, packed):
    call = calls.attention(float16, [800], [3] if packed else None, (2, 1))
    check(target, in_fp8(call), by_row=True)


def test_every_value_is_read_exactly(target, dtype, packed):
    """Each sequence has one key, so its result is that key's value."""
    call = in_fp8(calls.attention(dtype, [1] * 4, [1] * 4 if packed else None, (1, 1), 256))
    values = torch.stack([EVERY_CODE.float().roll(shift) for shift in range(4)])
    call["value_cache"][call["block_tables"][:, 0], 0, 0] = values.to(FP8)
    result = check(target, call.replace(v_scale=0.5), nan_results=True)["result"]
    torch.testing.assert_close(result[:, 0].float(), values / 2, rtol=1e-6, atol=0, equal_nan=True)


def test_every_key_is_read_exactly(target, dtype, packed):
    """Head h picks column h of the only key, so that its log-sum-exp is that column."""
    call = calls.attention(dtype, [1] * 4, [1] * 4 if packed else None, (64, 1), 64, scale=1.0)
    call = in_fp8(call).replace(query=torch.eye(64, dtype=dtype).repeat(4, 1, 1), k_scale=2.0)
    call["key_cache"][call["block_tables"][:, 0], 0, 0] = EVERY_NUMBER.view(4, 64).to(FP8)
    lse = call.replace(return_lse=True).to(target.device).run()["result[1]"]
    torch.testing.assert_close(lse.T.flatten().cpu(), 2 * EVERY_NUMBER, rtol=1e-5, atol=1e-6)


def test_nan_in_a_key_reaches_only_its_sequence(target, packed):
    call = in_fp8(calls.attention(bfloat16, [20, 20], [1, 1] if packed else None))
    call["key_cache"][(*slots_of(call, 7), slice(None), 3)] = torch.nan
    result = call.to(target.device).run()["result"]
    assert result[0].isnan().all()
    assert result[1].isfinite().all()


@pytest.mark.parametrize("size", [2.0**-60, 2.0**60, 0])
def test_queries_beyond_the_range_of_float16(target, size):
    call = in_fp8(calls.attention(bfloat16, [40], scale=0.1 / (size or 1)))
    check(target, call.replace(query=call["query"] * size), by_row=True, every_policy=False)


@pytest.mark.large
@pytest.mark.parametrize("lead", [12.0, 18.0])
def test_recall_at_128k(target, packed, lead):
    """One key leads by `lead`, and its value holds half the columns. All others share the rest.

    Their weights are each far under the sum's last place in 16 bits, yet they add up to a part.
    """
    length, needle = 128 * 1024, 1000
    call = in_fp8(calls.attention(bfloat16, [length], [2] if packed else None, (2, 1), scale=1.0))
    slots = slots_of(call, torch.arange(length))
    keys, values = calls.normal(torch.float32, 2, length, 1, 64)
    keys[..., 0], values[..., :32], values[..., 32:] = (
        0,
        0,
        400 + 10 * values[..., 32:].clamp(-4, 4),
    )
    keys[needle], values[needle] = torch.eye(64)[0], (torch.arange(64) < 32) * 3.0
    call["key_cache"][slots], call["value_cache"][slots] = keys.to(FP8), values.to(FP8)
    query = call["query"] / 64
    query[..., 0] = lead
    call = call.replace(query=query, k_scale=1.0)
    result = check(target, call, by_row=True, every_policy=False)["result"]
    exact = call.replace(query=query.double()).run(reference)["result"]
    torch.testing.assert_close(result.double(), exact, rtol=2**-7, atol=0)


@pytest.mark.parametrize("op", SCALED_OPS.split())
@pytest.mark.parametrize("name", SCALES)
def test_wrong_scales_are_refused(device, op, name):
    for scale in (0.0, -1.0, torch.inf, torch.nan, 1e-60):
        check_refused(in_fp8(example(op)).replace(**{name: scale}).to(device), name)
    check_refused(example(op).replace(**{name: 2.0}).to(device), name)


@pytest.mark.parametrize("op", SCALED_OPS.split())
def test_other_bytes_and_mixed_caches_are_refused(device, op):
    call = in_fp8(example(op)).to(device)
    check_refused(call.replace(value_cache=call["value_cache"].bfloat16()), "value_cache")
    caches = {name: call[name].view(torch.uint8) for name in ("key_cache", "value_cache")}
    check_refused(call.replace(**caches), "key_cache")


def test_an_fp8_cache_is_tuned_apart(target, new):
    if not target.is_gpu:
        pytest.skip("CPU kernels have no policies")
    call = calls.attention(bfloat16, LENGTHS, new)
    with _control.trace() as launches:
        call.to(target.device).run()
        in_fp8(call).to(target.device).run()
    wide, narrow = launches
    assert narrow.shape == f"{wide.shape} cache=fp8"
    assert narrow.target == ("portable" if target.level == "portable" else "sm80")
