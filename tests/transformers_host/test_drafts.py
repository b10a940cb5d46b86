"""`generate` with drafts gives what it gives without, and right drafts are accepted."""

import copy
import inspect
from itertools import cycle

import pytest
import torch
from test_callbacks import RECORDS, SAMPLING, AtLengths, Odd
from test_generate import Recorder, end_tokens
from test_multimodal import pixels, qwen, with_images

from hotops._transformers import decoding, drafters, generation, pacing
from hotops._transformers.pacing import Pace, tokens_of_each_step
from tiny_models import (
    CACHE_KINDS,
    FAMILIES,
    VOCABULARY,
    announced,
    assert_close,
    build,
    native_calls,
    patched,
    prompts,
)

LOOKUP = dict(prompt_lookup_num_tokens=4)
PENALTIES = dict(repetition_penalty=1.5, suppress_tokens=[5])


class Script(drafters.Drafter):
    """Knows the text. Of each round's four drafts, the last sequence's at `wrong` is wrong."""

    limit = 4

    def __init__(self, text, wrong):
        self.text, self.wrong = torch.nn.functional.pad(text, (0, self.limit)), wrong

    def start(self, text, live, states):
        self.length = text.shape[1]

    def follow(self, tokens, states):
        self.length += tokens.shape[1]

    def propose(self, count, draw, ended):
        drafts = self.text[:, self.length : self.length + count].clone()
        drafts[-1, self.wrong : self.wrong + 1] += 1
        return drafts % VOCABULARY


def draft_all_that_is_allowed(monkeypatch):
    """The cache then grows as often as it does without drafts."""
    monkeypatch.setattr(decoding, "_LEAST_DRAFTED_TOKENS", 0)
    monkeypatch.setattr(pacing, "_ALWAYS_AFFORDABLE", 99)
    monkeypatch.setattr(Pace, "drafts", lambda pace, room=99: min(pace.limit, room))


@pytest.fixture
def always_drafting(monkeypatch):
    """In lockstep. test_rounds.py has the loop that stays on the device."""
    draft_all_that_is_allowed(monkeypatch)
    monkeypatch.setattr(generation, "_may_draft_ahead", lambda *_: False)


@pytest.fixture
def scripted(monkeypatch, always_drafting):
    def script(text, wrong):
        monkeypatch.setattr(generation, "find_drafter", lambda *_: Script(text, wrong))

    return script


def drafting_model(family):
    model = build(family)
    if "_is_stateful" in inspect.getsource(model._validate_generation_mode) and model._is_stateful:
        pytest.skip("this transformers refuses drafts for a model with delta nets")
    return model


def with_steps(model, **options):
    with tokens_of_each_step() as steps:
        return model.generate(**options), steps


def outcome(model, inputs, **options):
    """All that a call returns, and the logits that its cache gives next."""
    result = model.generate(**inputs, **options, **RECORDS)
    ids, mask = result.sequences, inputs["attention_mask"]
    mask = torch.nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)
    following = model(ids[:, -1:], mask, past_key_values=result.past_key_values).logits
    return ids, result.scores, result.logits, following


@pytest.mark.parametrize("wrong", range(5))
@pytest.mark.parametrize("family", CACHE_KINDS)
def test_rejection_at_each_position(family, wrong, scripted):
    model, inputs = drafting_model(family), prompts([9, 4, 7])
    expected = outcome(model, inputs, max_new_tokens=36, **PENALTIES)
    scripted(expected[0], wrong)
    with tokens_of_each_step() as steps:
        actual = outcome(patched(model), inputs, max_new_tokens=36, **PENALTIES, **LOOKUP)
    assert_close(actual, expected)
    assert steps[:3] == [wrong + 1] * 3
    assert sum(steps) == 35


@pytest.mark.parametrize("family", CACHE_KINDS)
def test_plain_steps_between_drafts(family, scripted, monkeypatch):
    model, inputs, numbers = drafting_model(family), prompts([9, 4]), cycle([0, 3, 0, 0, 1])
    expected = model.generate(**inputs, max_new_tokens=40)
    scripted(expected, 2)
    monkeypatch.setattr(Pace, "drafts", lambda _, room: min(next(numbers), room))
    tokens, steps = with_steps(patched(model), **inputs, max_new_tokens=40, **LOOKUP)
    assert torch.equal(tokens, expected)
    assert steps[:10] == [1, 3, 1, 1, 2] * 2


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in CACHE_KINDS])
def test_every_family(family, scripted):
    model, inputs = drafting_model(family), prompts([9, 4])
    expected = outcome(model, inputs, max_new_tokens=14)
    scripted(expected[0], 2)
    assert_close(outcome(patched(model), inputs, max_new_tokens=14, **LOOKUP), expected)


def test_after_an_image(scripted):
    model, (inputs, types) = qwen("qwen3_vl"), with_images(6)
    grids = torch.tensor([[1, 4, 6], [1, 6, 4]])
    inputs |= dict(pixel_values=pixels(48, 12), image_grid_thw=grids, mm_token_type_ids=types)
    expected = model.generate(**inputs, max_new_tokens=13, **RECORDS)
    scripted(expected.sequences, 2)
    actual, steps = with_steps(patched(model), **inputs, max_new_tokens=13, **RECORDS, **LOOKUP)
    assert_close(actual.logits, expected.logits)
    assert steps == [3] * 4


@pytest.mark.parametrize("ends", [[2], [3], [4, 11], [12, 1]], ids=str)
@pytest.mark.parametrize("family", CACHE_KINDS)
def test_an_end_token_among_the_drafts(family, ends, scripted):
    model, inputs = drafting_model(family), prompts([9, 4][: len(ends)])
    options = dict(max_new_tokens=30, eos_token_id=end_tokens(model, inputs, ends))
    streamer, expected_streamer = Recorder(), Recorder()
    expected = outcome(model, inputs, **options, streamer=expected_streamer)
    scripted(model.generate(**inputs, max_new_tokens=30), 4)  # It drafts on, past the ends.
    assert_close(outcome(patched(model), inputs, **options, streamer=streamer, **LOOKUP), expected)
    assert streamer.calls == expected_streamer.calls


@pytest.mark.parametrize("family", CACHE_KINDS)
def test_callbacks_see_no_draft(family, scripted):
    model, inputs = drafting_model(family), prompts([9, 6])

    def calls(model, **drafts):
        criterion, processor = AtLengths(27, 13), Odd()
        options = dict(stopping_criteria=[criterion], logits_processor=[processor])
        options |= dict(max_new_tokens=40, min_new_tokens=7, eos_token_id=130)
        return *outcome(model, inputs, **options, **drafts), criterion.calls, processor.calls

    expected = calls(model)
    scripted(expected[0], 3)
    assert_close(calls(patched(model), **LOOKUP), expected)


@pytest.mark.parametrize(
    "options", [dict(do_sample=True, top_k=0), dict(SAMPLING, min_p=0.05)], ids=["plain", "all"]
)
@pytest.mark.parametrize("seed", range(3))
def test_a_seed_samples_the_same_text_with_drafts(options, seed, always_drafting):
    model, inputs = build("llama"), prompts([9])
    assistant = copy.deepcopy(model)
    assistant.model.norm.weight[:8] = 0
    ours, options = patched(model), dict(inputs, **options, max_new_tokens=60)
    torch.manual_seed(seed)
    expected = ours.generate(**options)
    torch.manual_seed(seed)
    actual, steps = with_steps(ours, **options, assistant_model=patched(assistant))
    assert torch.equal(actual, expected)
    assert 1 in steps
    assert max(steps) > 2


@pytest.mark.parametrize("samples", [False, True], ids=["greedy", "sampled"])
@pytest.mark.parametrize("prepare", [patched, copy.deepcopy], ids=["patched", "unpatched"])
@pytest.mark.parametrize("family", CACHE_KINDS)
def test_a_model_accepts_all_drafts_of_its_copy(family, prepare, samples, always_drafting):
    model = drafting_model(family)
    options = dict(prompts([9, 4]), max_new_tokens=17, do_sample=samples, num_assistant_tokens=3)
    _, steps = with_steps(patched(model), **options, assistant_model=prepare(model))
    assert steps == [4] * 4


@pytest.mark.parametrize("family", CACHE_KINDS)
def test_a_rejected_draft_leaves_no_trace_in_the_assistant(family, always_drafting, monkeypatch):
    model, propose = drafting_model(family), drafters._Assistant.propose

    def spoilt(*args):
        drafts = propose(*args)
        drafts[:, 2:] = (drafts[:, 2:] + 1) % VOCABULARY
        return drafts

    monkeypatch.setattr(drafters._Assistant, "propose", spoilt)
    options = dict(prompts([9, 4]), max_new_tokens=16, num_assistant_tokens=4)
    _, steps = with_steps(patched(model), **options, assistant_model=patched(model))
    assert steps == [3] * 5


@pytest.mark.parametrize(
    ("text", "drafts"),
    [
        ([1, 2, 3, 4, 5, 6, 1], [2, 3, 4, 5]),
        ([1, 2, 7, 7, 7, 7, 9, 2, 8, 1, 2], [7, 7, 7, 7]),  # the longest match
        ([1, 2, 3, 1, 4, 5, 6, 7, 1], [4, 5, 6, 7]),  # the latest one
        ([9, 1, 2, 1, 2], [1, 2, 1, 2]),
        ([250_000, 0xD800, 0, 250_000], [0xD800, 0, 250_000, 0xD800]),
        ([1, 2, 3], None),
        ([1], None),
    ],
    ids=str,
)
def test_lookup(text, drafts):
    lookup = drafters._Lookup(4, None)
    lookup.start(torch.tensor([text[:1]]), None, [])
    lookup.follow(torch.tensor([text[1:]], dtype=torch.int64), None)
    proposed = lookup.propose(4, None, [False])
    assert drafts == (None if proposed is None else proposed[0].tolist())


@pytest.mark.parametrize("lengths", [[9], [9, 4]], ids=["one", "two"])
def test_lookup_follows_a_text_that_repeats(lengths):
    def periodic(sequence, tokens):
        return [120 + len(tokens) % (3 + sequence)]

    model = build("llama")
    options = dict(prompts(lengths), max_new_tokens=60, prefix_allowed_tokens_fn=periodic)
    with native_calls() as calls:
        tokens, steps = with_steps(patched(model), **options, **LOOKUP)
    assert torch.equal(tokens, model.generate(**options))
    assert steps[:3] == [1] * 3
    assert len(steps) < 25
    assert calls["flash_attn_with_block_tables"] > len(model.model.layers)  # the prompt's


def test_lookup_notices_at_once_when_the_text_begins_to_repeat():
    digits = torch.randint(4, (50,), generator=torch.Generator().manual_seed(0)).tolist()
    text = [120 + digit for digit in digits] + [125, 126, 127] * 20
    options = dict(prefix_allowed_tokens_fn=lambda _, tokens: [text[len(tokens) - 9]])
    _, steps = with_steps(
        patched(build("llama")), **prompts([9]), **options, **LOOKUP, max_new_tokens=len(text)
    )
    assert len(steps) < 50 + 22


@pytest.mark.parametrize("method", ["lookup", "assistant"])
def test_a_prompt_of_embeddings_after_a_cache(method):
    model, ids = build("gemma3_text"), prompts([12])["input_ids"]
    drafts = LOOKUP if method == "lookup" else dict(assistant_model=patched(model))

    def text(model, **drafts):
        cache = model(ids[:, :7]).past_key_values
        inputs = dict(inputs_embeds=model.get_input_embeddings()(ids), past_key_values=cache)
        return model.generate(**inputs, max_new_tokens=20, **drafts)

    assert torch.equal(text(patched(model), **drafts), text(model))


@pytest.mark.parametrize("cost", [0.2, 0.5, 0.9])
def test_drafts_that_always_fail_cost_little(cost):
    pace, drafted = Pace(8, cost), 0
    for _ in range(500):
        drafted += (drafts := pace.drafts(99))
        pace.note(drafts, 0)
    assert 0 < drafted * cost < 0.04 * 500


def test_a_draft_that_costs_a_whole_step_is_never_made():
    assert Pace(8, 1.0).drafts(99) == 0


def test_drafting_resumes_when_it_pays_again():
    pace = Pace(8, 0.2)
    for is_right in [False] * 200 + [True] * 60:
        drafts = pace.drafts(99)
        pace.note(drafts, drafts * is_right)
    assert pace.drafts(99) == 8


def hooked(model):
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    return model


DYNAMIC = dict(rope_parameters=dict(rope_type="dynamic", rope_theta=100.0, factor=2.0))


@pytest.mark.filterwarnings("ignore:hotops")
@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (lambda: hooked(build("llama")), LOOKUP, "a module runs its own code"),
        (lambda: build("llama", **DYNAMIC), LOOKUP, "the rope scaling is dynamic"),
        (lambda: build("llama"), dict(assistant_ensemble_weight=1e-9), "ensemble_weight is set"),
    ],
    ids=["hook", "rope", "ensemble"],
)
def test_other_drafts_take_transformers_loop_and_say_so(make, options, reason):
    model, inputs = make(), dict(prompts([9]), max_new_tokens=12)
    with announced(reason):
        tokens = patched(model).generate(**inputs, **options, assistant_model=build("llama"))
    assert torch.equal(tokens, model.generate(**inputs))
