"""Speculation that stays on the device, where each sequence accepts its own number of drafts."""

from itertools import cycle

import pytest
import torch
from test_callbacks import SAMPLING, AtLengths
from test_drafts import LOOKUP, PENALTIES, draft_all_that_is_allowed, drafting_model, with_steps
from test_generate import Recorder, end_tokens

from hotops._transformers import drafters, generation, rounds
from hotops._transformers.pacing import Pace, tokens_of_each_step
from hotops._transformers.resident_drafters import ResidentDrafter, ResidentLookup
from tiny_models import CACHE_KINDS, VOCABULARY, assert_close, native_calls, patched, prompts


class Script(drafters._Lookup, ResidentDrafter):
    """Knows the text. Of a round's four drafts, each sequence's at its own `wrong` is wrong."""

    def __init__(self, text, wrong):
        super().__init__(4, None)
        self.text = torch.nn.functional.pad(text, (0, 5))
        self.places = torch.arange(4, device=text.device)
        self.errors = self.places == torch.tensor(wrong, device=text.device)[:, None]

    def resident(self, text):
        self.lengths = torch.full_like(text[:, :1], text.shape[1])
        return self

    def open(self, columns):
        pass

    def close(self):
        pass

    def propose(self, count, draw):
        drafts = self.text.gather(1, self.lengths + self.places) + self.errors
        return [drafts[:, :count] % VOCABULARY] if count else []

    def follow(self, tokens, states, kept):
        self.lengths.add_(kept[:, None])


@pytest.fixture
def scripted(monkeypatch):
    """The CPU acts as a GPU does: it runs ahead, even for one sequence."""
    draft_all_that_is_allowed(monkeypatch)
    monkeypatch.setitem(rounds.LAG, "cpu", rounds.LAG["cuda"])
    monkeypatch.setattr(generation, "is_synthetic", lambda: True)

    def script(text, wrong):
        monkeypatch.setattr(generation, "find_drafter", lambda *_: Script(text, wrong))

    return script


def on(device, family, lengths):
    inputs = {name: x.to(device) for name, x in prompts(lengths).items()}
    return drafting_model(family).to(device), inputs


def text_and_next_logits(model, inputs, **options):
    result = model.generate(**inputs, **options, return_dict_in_generate=True)
    ids, mask = result.sequences, inputs["attention_mask"]
    mask = torch.nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)
    return ids, model(ids[:, -1:], mask, past_key_values=result.past_key_values).logits


@pytest.mark.parametrize("family", CACHE_KINDS)
def test_each_sequence_rejects_at_another_position(device, family, scripted):
    model, inputs = on(device, family, [9, 4, 7, 2, 5])
    expected = text_and_next_logits(model, inputs, max_new_tokens=40, **PENALTIES)
    scripted(expected[0], [0, 1, 2, 3, 4])
    with native_calls() as calls, tokens_of_each_step() as steps:
        actual = text_and_next_logits(
            patched(model), inputs, max_new_tokens=40, **PENALTIES, **LOOKUP
        )
    assert_close(actual, expected)
    assert steps[:3] == [3] * 3
    assert calls["rejection_sample"]


@pytest.mark.parametrize("family", CACHE_KINDS)
def test_the_number_of_drafts_may_change(device, family, scripted, monkeypatch):
    (model, inputs), numbers = on(device, family, [9]), cycle([0, 3, 0, 4, 1])
    expected = text_and_next_logits(model, inputs, max_new_tokens=40)
    scripted(expected[0], [2])
    monkeypatch.setattr(Pace, "drafts", lambda _: next(numbers))
    with tokens_of_each_step() as steps:
        actual = text_and_next_logits(patched(model), inputs, max_new_tokens=40, **LOOKUP)
    assert_close(actual, expected)
    assert steps[:6] == [1, 3, 1, 3, 2, 1]


@pytest.mark.parametrize("end", [0, 2, 3, 5, 21])
@pytest.mark.parametrize("family", CACHE_KINDS)
def test_the_cache_stops_at_an_end_token(device, family, end, scripted):
    model, inputs = on(device, family, [9])
    options = dict(max_new_tokens=30, eos_token_id=end_tokens(model, inputs, [end]))
    expected = text_and_next_logits(model, inputs, **options)
    scripted(model.generate(**inputs, max_new_tokens=30), [4])
    assert_close(text_and_next_logits(patched(model), inputs, **options, **LOOKUP), expected)


@pytest.mark.parametrize("least", [None, 7])
@pytest.mark.parametrize("family", CACHE_KINDS)
def test_callbacks_see_a_token_of_every_sequence_at_a_time(device, family, least, scripted):
    model, inputs = on(device, family, [9, 4, 6])
    options = dict(max_new_tokens=40, min_new_tokens=least)
    options["eos_token_id"] = end_tokens(model, inputs, [3, 25, 12])[:2]

    def seen(model, **drafts):
        streamer, criterion = Recorder(), AtLengths(45, 44, 29)
        text = model.generate(
            **inputs, **options, **drafts, streamer=streamer, stopping_criteria=[criterion]
        )
        return text.tolist(), streamer.calls, criterion.calls

    expected = seen(model)
    scripted(model.generate(**inputs, max_new_tokens=40), [4, 1, 3])
    with native_calls() as calls:
        actual = seen(patched(model), **LOOKUP)
    assert actual[:2] == expected[:2]
    assert_close(actual[2], expected[2])
    assert calls["rejection_sample"]


@pytest.mark.parametrize("options", [dict(do_sample=True, top_k=0), dict(SAMPLING, min_p=0.05)])
def test_a_seed_samples_the_same_text(device, options, scripted):
    model, inputs = on(device, "llama", [9, 4])
    model, options = patched(model), dict(inputs, **options, max_new_tokens=40)
    torch.manual_seed(0)
    expected = model.generate(**options)
    scripted(expected, [4, 2])
    torch.manual_seed(0)
    actual, steps = with_steps(model, **options, **LOOKUP)
    assert torch.equal(actual, expected)
    assert steps[0] == 4


@pytest.mark.parametrize("seed", range(20))
def test_lookup_drafts_what_the_hosts_would(device, seed):
    random = torch.Generator().manual_seed(seed)
    text, kept = torch.randint(3, (3, 1 + seed), generator=random), torch.tensor([0, 1, 3])
    new, lookup = torch.randint(3, (3, 3), generator=random), ResidentLookup(text.to(device), 4)
    lookup.open(8)
    lookup.follow(new.to(device), None, kept.to(device))
    (drafts,) = lookup.propose(5, None)
    for row, count in enumerate(kept):
        host = drafters._Lookup(5, 4)
        host.start(torch.cat([text[row], new[row, :count]])[None], None, [])
        expected = host.propose(5, None, [False])
        assert expected is None or drafts[row].tolist() == expected[0].tolist()


def test_lookup_speeds_up_a_batch_that_repeats(device):
    model, inputs = on(device, "llama", [9, 4])
    options = dict(inputs, max_new_tokens=90, suppress_tokens=list(range(2, VOCABULARY)))
    model.lm_head.weight[1] = model.lm_head.weight[0]
    tokens, steps = with_steps(patched(model), **options, **LOOKUP)
    assert torch.equal(tokens, model.generate(**options))
    assert len(steps) < 30
