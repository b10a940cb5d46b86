import pytest
import torch
from torch import bfloat16, float16

from harness import calls, check
from harness.checks import check_refused

large = pytest.mark.large
LENGTHS, NEW = [1, 70, 17, 131], [1, 33, 17, 2]


def check_attention(target, call, **options):
    return check(target, call, by_row=True, **options)


@pytest.fixture(params=[None, NEW], ids=["decode", "prefill"])
def new(request):
    return request.param


@pytest.mark.parametrize("head_size", [40, 64, 72, 80, 96, 128, 256, 512])
def test_head_sizes(target, dtype, new, head_size):
    check_attention(target, calls.attention(dtype, LENGTHS, new, (4, 2), head_size))


@pytest.mark.parametrize("head_size", [1, 33, 192, 320])
def test_rare_head_sizes(target, new, head_size):
    check(target, calls.attention(float16, LENGTHS, new, (4, 2), head_size, return_lse=True))


def narrow(dtype, new, heads, head_size, value_size, is_latent, **options):
    call = calls.attention(dtype, LENGTHS, new, heads, head_size, value_size=value_size, **options)
    if is_latent:
        return call.replace(value_cache=call["key_cache"])
    call["value_cache"][..., value_size:] = torch.nan
    return call


def test_latent_attention(target, dtype, new):
    heads = (10 if new is None else 3, 1)  # In decode, that is more than one tile of heads.
    check_attention(target, narrow(dtype, new, heads, 576, 512, True, return_lse=True))


@pytest.mark.parametrize(
    "sizes", [(320, 264, True), (34, 27, True), (192, 128, False), (576, 200, False)], ids=str
)
def test_values_narrower_than_keys(target, new, sizes):
    call = narrow(bfloat16, new, (4, 2), *sizes, extras=["gate", "sinks"])
    check(target, call.replace(gate=call["gate"][..., : sizes[1]]))


@pytest.mark.parametrize(("head_size", "value_size"), [(64, 65), (64, -1), (576, 520), (584, 512)])
def test_values_that_do_not_fit(device, new, head_size, value_size):
    call = narrow(bfloat16, new, (2, 1), head_size, value_size, True).to(device)
    check_refused(call, "576" if head_size > 576 else "value_size")


@pytest.mark.parametrize("heads", [(3, 3), (14, 2), (16, 2), (16, 1), (32, 1), (71, 1)], ids=str)
def test_groups(target, new, heads):
    check_attention(target, calls.attention(float16, LENGTHS, new, heads, return_lse=True))


@pytest.mark.parametrize("block_size", [1, 5, 64, 1056])
def test_block_sizes(target, new, block_size):
    check_attention(target, calls.attention(float16, LENGTHS, new, (4, 2), 128, block_size))


OPTIONS = {
    "scale": {"scale": 0.4},
    "window": {"window_left": 20},
    "window of one": {"window_left": 0},
    "softcap": {"softcap": 2.0},
    "alibi": {"extras": ["alibi_slopes"]},
    "sinks": {"extras": ["sinks"]},
    "gate": {"extras": ["gate", "out"]},
    "all": {"extras": ["alibi_slopes", "sinks", "gate"], "window_left": 65, "softcap": 5.0},
}


@pytest.mark.parametrize("option", OPTIONS)
def test_options(target, dtype, new, option):
    check_attention(
        target, calls.attention(dtype, LENGTHS, new, return_lse=True, **OPTIONS[option])
    )


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (9, 4), (0, -1)], ids=str)
def test_not_causal(target, window):
    options = {"causal": False, "window_left": window[0], "window_right": window[1]}
    call = calls.attention(float16, [5, 150], [5, 70], extras=["alibi_slopes"], **options)
    check_attention(target, call)


@large
@pytest.mark.parametrize(
    ("lengths", "heads", "head_size", "block_size", "options"),
    [
        ([2500], (8, 1), 256, 1056, {}),
        ([2300], (16, 8), 128, 16, {"extras": ["sinks", "gate"]}),
        ([1500], (8, 1), 64, 16, {"window_left": 700}),
        ([1025, 0, 3, 2048], (8, 2), 128, 16, {"extras": ["sinks", "gate"]}),
        ([3000, 700], (7, 1), 72, 5, {"window_left": 900, "extras": ["alibi_slopes"]}),
        ([(37 * s) % 90 for s in range(70)], (16, 4), 64, 16, {}),
    ],
    ids=["one long", "one narrow", "one in a window", "uneven", "window", "many"],
)
def test_long_decodes(target, dtype, lengths, heads, head_size, block_size, options):
    call = calls.attention(dtype, lengths, None, heads, head_size, block_size, **options)
    check_attention(target, call.replace(return_lse=True))


@large
@pytest.mark.parametrize(
    ("lengths", "new", "heads", "head_size", "options"),
    [
        ([385], [385], (4, 1), 128, {}),
        ([300, 129], [257, 128], (2, 1), 256, {"extras": ["gate"]}),
        ([600, 260, 64], [1, 200, 64], (7, 1), 64, {"window_left": 150}),
        ([2100], [3], (8, 1), 128, {"extras": ["sinks"]}),
    ],
    ids=["one prompt", "two chunks", "mixed", "few on many"],
)
def test_long_prefills(target, dtype, lengths, new, heads, head_size, options):
    call = calls.attention(dtype, lengths, new, heads, head_size, return_lse=True, **options)
    check_attention(target, call)


def test_scores_in_the_hundreds(target, new):
    check_attention(target, calls.attention(bfloat16, LENGTHS, new, scale=8.0, return_lse=True))


def test_pages_before_the_window_may_be_freed(target, new):
    call = calls.attention(bfloat16, LENGTHS, new, window_left=20)
    freed = call["block_tables"][3, :6]
    call["key_cache"][freed] = call["value_cache"][freed] = torch.nan
    check_attention(target, call)


def test_sequences_may_share_pages(target):
    call = calls.attention(bfloat16, [70, 40])
    call["block_tables"][1, :2] = call["block_tables"][0, :2]
    check_attention(target, call)


def test_empty_sequences_spare_rows_and_a_loose_maximum(target):
    call = calls.attention(bfloat16, [9, 0, 30, 12, 4], [9, 0, 0, 5, 4], extras=["out"])
    call = call.replace(max_seqlen_q=300, cu_seqlens_q=calls.starts([9, 0, 0, 5, 0]))
    assert check_attention(target, call, nan_results=True)["out"][14:].isnan().all()


@pytest.mark.parametrize("extras", [[], ["sinks"]], ids=str)
def test_queries_that_see_no_key_give_zeros(target, extras):
    call = calls.attention(bfloat16, [2, 0], [5, 1], extras=extras, return_lse=True)
    written, blind = check_attention(target, call), [0, 1, 2, 5]
    assert (written["result[0]"][blind] == 0).all()
    assert (written["result[1]"][:, blind] == -torch.inf).all()


@pytest.mark.parametrize("sink", [torch.inf, -torch.inf])
def test_an_infinite_sink_takes_all_the_weight_or_none(target, new, sink):
    call = calls.attention(bfloat16, LENGTHS, new, extras=["sinks"], return_lse=True)
    call["sinks"][1] = sink
    written = check_attention(target, call)
    assert (written["result[0]"][:, 1] == 0).all() == (sink > 0)
    assert (written["result[1]"][1] == torch.inf).any() == (sink > 0)


def test_a_padded_row_harms_no_other(target, dtype):
    call = calls.attention(dtype, [5, 17, 1, 0])
    call["query"][3] = torch.nan
    assert (check_attention(target, call)["result"][3] == 0).all()


def mean_of_values(length, new, value, **options):
    """One sequence with q = 0, so that attention averages `value(position, head)`."""
    call = calls.attention(float16, [length], new, **options)
    call["query"].zero_()
    at, heads = torch.arange(length), torch.arange(call["key_cache"].shape[2])
    slots = call["block_tables"][0, at // 16], at % 16
    call["key_cache"][slots] = 0
    call["value_cache"][slots] = torch.as_tensor(value(at[:, None, None], heads[:, None])).half()
    return call


def assert_near(actual, expected):
    expected = torch.as_tensor(expected).to(actual.dtype).expand_as(actual)
    torch.testing.assert_close(actual, expected, atol=0, rtol=2**-10)


@pytest.mark.parametrize("new", [None, [1]], ids=["decode", "prefill"])
class TestKnownValues:
    def test_stale_memory(self, target, new):
        assert_near(check(target, mean_of_values(17, new, lambda *_: 2))["result"], 2)

    def test_window(self, target, new):
        call = mean_of_values(10, new, lambda position, _: position, window_left=3)
        assert_near(check(target, call)["result"], 7.5)

    @pytest.mark.parametrize("head_size", [40, 72, 80, 96])
    def test_query_heads_share_kv_heads_in_runs(self, target, new, head_size):
        call = mean_of_values(8, new, lambda _, head: head, heads=(28, 4), head_size=head_size)
        assert_near(check(target, call)["result"], torch.arange(28)[:, None] // 7)


def test_queries_end_their_sequence(target):
    call = mean_of_values(5, [2], lambda position, _: position)
    assert_near(check(target, call)["result"], [[[1.5]], [[2.0]]])
