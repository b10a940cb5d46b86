"""A plain call's prompt runs before transformers has prepared the call, and may prove in vain."""

import pytest
import torch
import transformers

from hotops._transformers import generation, head_start, workspaces
from tiny_models import CACHE_KINDS, announced, assert_close, build, patched, prompts

HYBRID = "qwen3_5_moe_text"


@pytest.fixture(autouse=True)
def outcomes(monkeypatch):
    """Has "launched" for each head start, and "used" for each that the fast loop took."""
    events, launch, usable = [], head_start._launch, generation._usable

    def noting(event, function):
        def noted(*arguments):
            if start := function(*arguments):
                events.append(event)
            return start

        return noted

    monkeypatch.setattr(workspaces, "_budget", lambda device: 1 << 24)
    monkeypatch.setattr(head_start, "_launch", noting("launched", launch))
    monkeypatch.setattr(generation, "_usable", noting("used", usable))
    yield events
    if torch.cuda.is_available():
        assert torch.cuda.current_stream() == torch.cuda.default_stream()


def warm_pair(family, device, lengths=(9,)):
    model = build(family, device)
    ours = patched(model)
    ours.generate(**prompts(lengths, device, seed=7), max_new_tokens=4)
    return ours, model


def assert_same(ours, theirs, **options):
    options = dict(max_new_tokens=4, return_dict_in_generate=True, output_logits=True) | options
    actual, expected = (model.generate(**options) for model in (ours, theirs))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(actual.logits, expected.logits)


@pytest.mark.parametrize("family", [*CACHE_KINDS, "granite"])
def test_it_gives_the_bits_and_the_cache_of_an_ordinary_call(family, device, outcomes):
    model = build(family, device).bfloat16()
    for lengths, tokens in (([16, 9], 1), ([520, 520], 3)):
        ours, inputs = patched(model), prompts(lengths, device)
        options = dict(max_new_tokens=tokens, return_dict_in_generate=True, output_logits=True)
        results = [ours.generate(**inputs, **options) for _ in range(2)]
        ours.generate(**prompts([5, 7], device, seed=2), max_new_tokens=1)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, tokens), value=1)
        first, second = (
            (*x.logits, ours(x.sequences[:, -1:], mask, past_key_values=x.past_key_values).logits)
            for x in results
        )
        assert all(map(torch.equal, first, second))
    assert outcomes == ["launched", "used"] * 4


def test_a_change_to_the_model_undoes_it(device, outcomes):
    pair, inputs = warm_pair(HYBRID, device), prompts([9], device)
    for model in pair:
        model.model.layers[0].input_layernorm.eps = 1.0
    assert_same(*pair, **inputs)
    assert_same(*pair, **inputs)
    assert outcomes == ["launched", "launched", "used"]


def test_no_graph_is_replayed_once_a_weight_has_moved(device, outcomes):
    pair = warm_pair("llama", device)
    for model in pair:
        weight = model.model.layers[1].mlp.up_proj.weight
        weight.data = -weight.data
    assert_same(*pair, **prompts([9], device))
    assert not outcomes


def test_a_hook_on_the_embedding_runs_once(device):
    (ours, _), calls = warm_pair("llama", device), []
    ours.model.embed_tokens.register_forward_hook(lambda *_: calls.append(1))
    with announced("forward hooks"):
        ours.generate(**prompts([9], device), max_new_tokens=1)
    assert calls == [1]


def test_padding_that_transformers_infers_undoes_it_once(device, outcomes):
    pair, tokens = warm_pair("llama", device), prompts([9], device)["input_ids"]
    tokens[:, :3] = 5
    for _ in range(3):
        assert_same(*pair, input_ids=tokens, pad_token_id=5, eos_token_id=6)
    assert outcomes == ["launched"]


def test_other_calls_get_none(device, outcomes):
    pair, inputs = warm_pair("llama", device), prompts([9], device)
    positions = torch.arange(3, 12, device=device)[None]
    for options in (dict(prefill_chunk_size=4), dict(position_ids=positions)):
        assert_same(*pair, **inputs, **options)
    assert not outcomes


def test_a_bad_argument_still_raises(device, outcomes):
    pair, inputs = warm_pair(HYBRID, device), prompts([9], device)
    with pytest.raises(ValueError, match="max_new_tokens"):
        pair[0].generate(**inputs, max_new_tokens=-1)
    assert_same(*pair, **inputs)
    assert_same(*pair, **inputs)
    assert outcomes == ["launched", "launched", "used"]


def test_a_call_in_between_takes_the_home(device, outcomes):
    ours, model = warm_pair(HYBRID, device)

    class Meddler:
        def put(self, tokens):
            if tokens.ndim == 2:
                ours.generate(**prompts([12], device, seed=3), max_new_tokens=2)

        def end(self):
            pass

    assert_same(ours, model, **prompts([9], device), streamer=Meddler())
    assert outcomes == ["launched"]


def test_remembered_preparations_follow_every_edit(device):
    pair, inputs = warm_pair("mistral", device), prompts([9], device)
    for model in pair:
        model.generation_config.suppress_tokens = []
    for _ in range(3):
        assert_same(*pair, **inputs)
        first = int(pair[1].generate(**inputs, max_new_tokens=1)[0, -1])
        for model in pair:
            model.generation_config.suppress_tokens.append(first)

    ours = pair[0]
    ours.config.sliding_window = 5
    cache = ours.generate(**inputs, max_new_tokens=2, return_dict_in_generate=True).past_key_values
    assert type(cache) is transformers.DynamicCache
    assert cache.layers[0].sliding_window == 5
    ours.config.top_k = 3
    with pytest.raises(ValueError, match="modified the pretrained model configuration"):
        ours.generate(**inputs, max_new_tokens=2, return_dict_in_generate=True)
