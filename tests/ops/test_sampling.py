import pytest
import torch
from torch import bfloat16, float32, inf, nan

import hotops
from harness import calls, check

large = pytest.mark.large
FILTERS = {
    "greedy": {"temperature": 0.0},
    "plain": {},
    "top-k 1": {"top_k": 1},
    "top-k 20, top-p": {"temperature": 0.7, "top_k": 20, "top_p": 0.95},
    "top-k 1500": {"temperature": 3.0, "top_k": 1500},
    "top-p": {"temperature": 1.5, "top_p": 0.6},
    "min-p": {"min_p": 0.05},
    "all": {"temperature": 2.0, "top_k": 3000, "top_p": 0.8, "min_p": 0.02},
}


@pytest.mark.parametrize("filters", FILTERS)
def test_filters(target, dtype, filters):
    check(target, calls.sample(dtype, 12, 4099, **FILTERS[filters]))


@pytest.mark.parametrize(
    ("rows", "vocabulary"),
    [
        (3, 1),
        (70, 2),
        (9, 333),
        pytest.param(1, 248_320, marks=large),
        pytest.param(5, 50_257, marks=large),
    ],
)
@pytest.mark.parametrize("filters", ["greedy", "plain", "top-k 20, top-p", "top-p", "all"])
def test_vocabularies(target, filters, rows, vocabulary):
    check(target, calls.sample(bfloat16, rows, vocabulary, **FILTERS[filters]))


def test_each_row_has_its_own_options(target, dtype):
    options = torch.cartesian_prod(
        torch.tensor([0, 0.6, 2]),
        torch.tensor([0.0, 7, 1100, 5000]),
        torch.tensor([0, 0.7, 1]),
        torch.tensor([0, 0.1]),
    )
    temperature, top_k, top_p, min_p = options.T.contiguous()
    call = calls.sample(dtype, len(options), 1200, temperature=temperature, top_k=top_k.int())
    check(target, call.replace(top_p=top_p, min_p=min_p))


@pytest.mark.parametrize(
    ("options", "kept"),
    [({"top_k": 3}, 3), ({"top_k": 1200}, 1200), ({"top_p": 0.0012}, 3), ({"top_p": 0.7002}, 1435)],
    ids=str,
)
def test_ties_go_to_the_lower_id(target, options, kept):
    call = calls.sample(bfloat16, 32, 2048, **options)
    call["logits"].zero_()[:, ::3] = -0.0
    ids = check(target, call)["result"]
    assert kept // 2 < ids.max() < kept


@pytest.mark.parametrize("filters", FILTERS)
def test_any_row_gives_a_token(target, filters):
    call = calls.sample(float32, 6, 32003, **FILTERS[filters])
    logits = call["logits"]
    logits[0], logits[1], logits[2, :-1], logits[3, :-1] = nan, -inf, -inf, nan
    logits[4, [900, 20_000]], logits[5, ::2] = inf, nan
    ids = check(target, call)["result"]
    assert ids[:5].tolist() == [0, 0, 32002, 32002, 900]
    assert ids[5] % 2 == 1


def test_peaks_show_the_largest_logit_or_nan(target, dtype):
    call = calls.sample(dtype, 5, 2003, top_k=3, peaks=torch.empty(5))
    logits = call["logits"]
    logits[0, 2002], logits[1, 700], logits[2], logits[3, 9] = nan, inf, -inf, 60
    peaks = check(target, call, nan_results=True)["peaks"]
    assert peaks[0].isnan()
    assert peaks[1:].tolist() == [inf, -inf, 60, logits[4].max()]


def test_tokens_go_to_out(target):
    call = calls.sample(bfloat16, 3, 700).to(target.device)
    out = torch.full([3, 2], -1, device=target.device)
    call.replace(out=out[:, 1]).run()
    assert out.T.tolist() == [[-1] * 3, call.run()["result"].tolist()]


def test_each_draft_has_a_peak(target):
    call = calls.rejection_sample(bfloat16, 3, 4, 700).replace(peaks=torch.empty(3, 4))
    assert torch.equal(check(target, call)["peaks"], call["logits"].amax(2).float())


@pytest.mark.parametrize("tied", [5, 40, 400, 30_000])
def test_top_k_is_exact_however_many_tokens_tie(target, tied):
    call = calls.sample(bfloat16, 24, 30_000, top_k=4)
    tokens = torch.randperm(30_000)[:tied].sort().values
    call["logits"][:, tokens] = 50
    assert set(check(target, call)["result"].tolist()) == set(tokens[:4].tolist())


def test_a_token_depends_on_its_row_alone(target):
    call = calls.sample(bfloat16, 40, 3000, top_p=0.9).to(target.device)
    alone = call.map(lambda _, x: x[17:18]).run()["result"]
    assert alone == call.run()["result"][17]


@large
def test_tokens_follow_the_distribution(target):
    rows, chances = 20_000, torch.tensor([0.05, 0.4, 0.1, 0.25, 0.2])
    logits = chances.log().repeat(rows, 1).to(target.device)
    offsets = torch.arange(rows, device=target.device)
    ids = hotops.sample(logits, torch.full_like(offsets, 7), offsets, top_p=0.8)
    expected = chances * (chances >= 0.2) / 0.85
    torch.testing.assert_close(ids.bincount().cpu() / rows, expected, atol=0.015, rtol=0)


@pytest.mark.parametrize("filters", ["greedy", "plain", "all"])
@pytest.mark.parametrize("width", [1, 4])
def test_a_draft_is_rejected_at_each_position(target, dtype, width, filters):
    call = calls.rejection_sample(dtype, 5, width, 700, **FILTERS[filters])
    assert check(target, call)["result[1]"].tolist() == [1 + s % width for s in range(5)]


def chi_squared_of_texts(verify, device, filters):
    """Of two tokens of a Markov chain, made with one draft a round, and its degrees of freedom."""
    runs, size = 40_000, 6
    logits = torch.randn(size, size, generator=torch.Generator().manual_seed(0)).to(device)
    seeds, last = torch.arange(runs, device=device), torch.zeros(runs, dtype=torch.int64).to(device)
    offsets, rounds = torch.zeros_like(seeds), []
    for _ in range(2):
        drafts = logits.argsort(1)[last, -1 - seeds % 3][:, None]
        rows = logits[torch.cat([last[:, None], drafts], 1)]
        rounds.append(verify(rows, drafts, seeds, offsets, **filters))
        ids, counts = rounds[-1]
        last, offsets = ids.gather(1, counts[:, None] - 1)[:, 0], offsets + counts
    (first, counts), (second, _) = rounds
    texts = first[:, 0] * size + torch.where(counts == 2, first[:, 1], second[:, 0])

    z = logits.cpu().double() / filters.get("temperature", 1)
    z[z < z.topk(filters.get("top_k", size)).values[:, -1:]] = -inf
    before = (z.softmax(1)[:, None] * (z[:, None] > z[..., None])).sum(2)
    z[
        (before >= filters.get("top_p", 2))
        | ((z - z.amax(1, True)).exp() < filters.get("min_p", 0))
    ] = -inf
    expected = runs * (z.softmax(1)[0, :, None] * z.softmax(1)).flatten()
    seen = texts.bincount(minlength=size * size).cpu()
    return ((seen - expected).square() / expected).nan_to_num(posinf=inf).sum(), (
        expected > 0
    ).sum() - 1


def favouring_drafts(logits, drafts, *arguments, **filters):
    boost = torch.full_like(logits[:, :-1, :1], 0.3)
    logits[:, :-1].scatter_add_(2, drafts[..., None], boost)
    return hotops.rejection_sample(logits, drafts, *arguments, **filters)


def using_its_noise_twice(logits, drafts, seeds, offsets, **filters):
    return hotops.rejection_sample(logits, drafts, seeds, offsets * 0, **filters)


@large
@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 4},
        {"top_p": 0.85},
        {"min_p": 0.2},
        FILTERS["all"] | {"top_k": 5},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "verify", [hotops.rejection_sample, favouring_drafts, using_its_noise_twice]
)
def test_only_an_unbiased_op_keeps_the_distribution(target, verify, filters):
    statistic, freedom = chi_squared_of_texts(verify, target.device, filters)
    is_likely = statistic < freedom + 5 * (2 * freedom) ** 0.5
    assert is_likely == (verify is hotops.rejection_sample)


@pytest.mark.parametrize(
    ("inner", "vocabulary"),
    [(64, 1), (37, 127), (8, 129), pytest.param(256, 151_936, marks=large)],
)
def test_rescoring(target, dtype, inner, vocabulary):
    check(target, calls.rescore_logits(dtype, 2, inner, vocabulary, biased=inner < 64))


def test_rescoring_gives_ties_to_the_lower_id_and_passes_over_nan(target):
    logits = torch.zeros(1, 384, device=target.device)
    logits[0, [1, 130, 258, 259]] = torch.tensor([nan, 2, 2, 1], device=target.device)
    x, weight = logits.new_ones(1, 8), logits.new_ones(384, 8)
    assert hotops.rescore_logits(logits, x, weight) is logits
    assert (logits[0] == 8).nonzero()[:, 0].tolist() == [0, *range(4, 128), 129, 130, 259]
