"""`model.generate` against the unpatched model, on the CPU, with the GPU's lag and without."""

from contextlib import nullcontext

import pytest
import torch
import transformers
from transformers import RepetitionPenaltyLogitsProcessor as PenaltyFrom

from hotops._measuring.interception import intercepted
from hotops._transformers import cache
from tiny_models import (
    CACHE_KINDS,
    FAMILIES,
    VOCABULARY,
    announced,
    assert_close,
    build,
    patched,
    prompts,
)


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(tokens.tolist())

    def end(self):
        self.calls.append("end")


def assert_same_tokens(model, ours=None, **options):
    expected = model.generate(**options)
    assert torch.equal((ours or patched(model)).generate(**options), expected)
    return expected


def end_tokens(model, inputs, steps):
    """For each sequence, the token that it generates at its step."""
    tokens = model.generate(**inputs, max_new_tokens=max(steps) + 1)
    return [
        int(row[inputs["input_ids"].shape[1] + n]) for row, n in zip(tokens, steps, strict=True)
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_while_the_cache_grows(family):
    assert_same_tokens(build(family), **prompts([9, 4, 7]), max_new_tokens=40)


@pytest.mark.parametrize(
    "options",
    [
        dict(max_new_tokens=1),
        dict(max_new_tokens=2),
        dict(max_length=15),
        dict(max_new_tokens=20, repetition_penalty=1.7),
        dict(max_new_tokens=20, repetition_penalty=0.6),
        dict(
            max_new_tokens=20, logits_processor=[PenaltyFrom(penalty=1.7, prompt_ignore_length=7)]
        ),
        dict(max_new_tokens=9, suppress_tokens=list(range(40, 140))),
        dict(max_new_tokens=30, min_new_tokens=6, eos_token_id=list(range(100))),
        dict(max_new_tokens=30, min_length=13, eos_token_id=[*range(100), 9999]),
        dict(max_new_tokens=9, prefill_chunk_size=4),
        dict(max_new_tokens=10**9, eos_token_id=list(range(30))),
        dict(max_new_tokens=9, do_sample=True, top_k=1, num_return_sequences=2),
        dict(max_new_tokens=9, do_sample=True, top_p=0.0),
        dict(max_new_tokens=9, do_sample=True, top_p=1e-6),
        dict(max_new_tokens=9, do_sample=True, min_p=1.0),
        dict(max_new_tokens=9, do_sample=True, temperature=1e-5),
        dict(max_new_tokens=500, max_time=0.0),
    ],
    ids=lambda options: "-".join(options),
)
def test_options_of_the_fast_loop(options, lag):
    assert_same_tokens(build("qwen3"), **prompts([9, 4, 7]), **options)


@pytest.mark.parametrize(("lengths", "penalty"), [([9, 4], 1.0), ([6, 6], 1.5)])
def test_prompt_of_embeddings(lengths, penalty):
    model, inputs = build("qwen3"), prompts(lengths)
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
    assert_same_tokens(model, **inputs, max_new_tokens=9, repetition_penalty=penalty)


def test_streamer_sees_what_it_would_unpatched(lag):
    model, inputs = build("qwen3"), prompts([9, 4])
    options = dict(inputs, max_new_tokens=30, eos_token_id=end_tokens(model, inputs, [3, 8]))
    ours, theirs = Recorder(), Recorder()
    patched(model).generate(**options, streamer=ours)
    model.generate(**options, streamer=theirs)
    assert ours.calls == theirs.calls
    assert len(ours.calls) < 30


def test_first_token_is_streamed_before_any_step(lag, steps):
    class Counting(Recorder):
        def put(self, tokens):
            self.calls.append(steps["all"])

    streamer = Counting()
    patched(build("qwen3")).generate(**prompts([9]), max_new_tokens=6, streamer=streamer)
    assert streamer.calls[1] == 0 < streamer.calls[2]


@pytest.mark.parametrize("steps", [[0, 0], [2, 6], [15, 16], [17, 3]], ids=str)
@pytest.mark.parametrize("family", CACHE_KINDS)
def test_returned_cache_ends_where_the_text_does(family, steps, lag):
    model, inputs = build(family), prompts([9, 6])
    options = dict(inputs, max_new_tokens=40, return_dict_in_generate=True, repetition_penalty=9.0)
    free = model.generate(**options).sequences
    options["eos_token_id"] = [int(free[row, 9 + step]) for row, step in enumerate(steps)]

    def next_logits(model):
        result = model.generate(**options)
        model.generate(**prompts([9, 6], seed=2), max_new_tokens=3)  # must not touch `result`
        ids, cache = result.sequences, result.past_key_values
        assert cache.get_seq_length() == ids.shape[1] - 1
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, ids.shape[1] - 9), value=1)
        return ids, model(ids[:, -1:], mask, past_key_values=cache).logits

    torch.testing.assert_close(next_logits(patched(model)), next_logits(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("more", [0, 5])
@pytest.mark.parametrize("family", CACHE_KINDS)
def test_second_turn_on_the_users_cache(family, more, lag):
    model = build(family)

    def two_turns(model):
        cache = transformers.DynamicCache(config=model.config)
        ids = model.generate(**prompts([9]), max_new_tokens=5, past_key_values=cache)
        ids = torch.cat([ids, torch.arange(3, 3 + more)[None]], dim=1)
        mask = torch.ones_like(ids)
        return model.generate(ids, attention_mask=mask, max_new_tokens=20, past_key_values=cache)

    assert torch.equal(two_turns(patched(model)), two_turns(model))


def test_streamer_that_cancels_leaves_the_cache_where_it_would_unpatched(lag):
    class Cancelling(Recorder):
        def put(self, tokens):
            super().put(tokens)
            if len(self.calls) == 7:
                raise KeyboardInterrupt

    def keys(model):
        cache = transformers.DynamicCache(config=model.config)
        options = dict(max_new_tokens=30, past_key_values=cache, streamer=Cancelling())
        with pytest.raises(KeyboardInterrupt):
            model.generate(**prompts([9]), **options)
        return [layer.keys for layer in cache.layers]

    model = build("gemma3_text")
    assert_close(keys(patched(model)), keys(model))


@pytest.mark.parametrize(("length", "new"), [(9, 4), (9, 5), (12, 2), (13, 4)])
def test_phi3_starts_over_when_it_outgrows_its_first_context(length, new):
    factors = dict(short_factor=[1.0] * 6, long_factor=[1.0 + i for i in range(6)])
    rope = dict(rope_type="longrope", rope_theta=100.0, **factors)
    model = build("phi3", head_dim=12, rope_parameters=rope, original_max_position_embeddings=12)
    options = dict(max_new_tokens=new, return_dict_in_generate=True, output_logits=True)
    expected = model.generate(**prompts([length]), **options)
    with announced("passes 12 tokens") if length <= 12 < length + new - 1 else nullcontext():
        actual = patched(model).generate(**prompts([length]), **options)
    assert_close(actual.logits, expected.logits)


def test_padding_between_turns():
    inputs = prompts([12, 9])
    inputs["attention_mask"][:, 6:8] = 0
    assert_same_tokens(build("llama"), **inputs, max_new_tokens=25)


def test_same_seed_gives_the_same_text():
    model = patched(build("qwen3_5_moe_text"))

    def text(seed):
        torch.manual_seed(seed)
        options = dict(do_sample=True, top_k=20, top_p=0.95, num_return_sequences=2)
        return model.generate(**prompts([5]), max_new_tokens=20, **options)

    assert torch.equal(text(1), text(1))
    assert not torch.equal(text(1), text(2))
    assert not torch.equal(*text(1))


def test_samples_follow_the_distribution_at_every_step():
    model = patched(build("qwen3"))
    model.lm_head.weight.zero_()
    torch.manual_seed(0)
    tokens = model.generate(**prompts([1] * 20), max_new_tokens=40, do_sample=True, top_k=4)[:, 1:]
    assert (tokens.flatten().bincount() - 200).abs().max() < 50
    assert 0.18 < (tokens[:, 1:] == tokens[:, :-1]).float().mean() < 0.32
    assert 0.15 < (tokens[:, 17:] == tokens[:, 1:-16]).float().mean() < 0.35


@pytest.mark.parametrize(
    ("options", "reason"),
    [(dict(num_beams=3), "num_beams"), (dict(use_cache=False), "use_cache")],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("family", CACHE_KINDS)
def test_other_options_take_transformers_loop_and_say_so_once(family, options, reason):
    model = build(family)
    ours = patched(model)
    with announced(reason):
        for _ in range(2):
            assert_same_tokens(model, ours, **prompts([9, 4]), max_new_tokens=5, **options)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_prompts_that_end_in_padding(family, steps):
    inputs = {name: tensor.flip(1) for name, tensor in prompts([9, 4]).items()}
    assert_same_tokens(build(family), **inputs, max_new_tokens=6)
    assert steps["all"] == 5


def test_hook_on_the_model_sees_every_step():
    model, calls = patched(build("llama")), []
    model.register_forward_hook(lambda *_: calls.append(1))
    with announced("forward hooks"):
        model.generate(**prompts([4]), max_new_tokens=5)
    assert len(calls) == 5


def test_returned_cache_holds_little_more_than_its_tokens():
    model = patched(build("qwen3", vocab_size=20_000))
    options = dict(max_new_tokens=10**6, eos_token_id=list(range(5_000)))
    result = model.generate(**prompts([9]), **options, return_dict_in_generate=True)
    keys = vars(result.past_key_values.layers[0])["keys"]
    assert keys.untyped_storage().nbytes() <= keys.nbytes + 32 * keys[:, :, 0].nbytes


def overflowing(device):
    model = build("llama", device).half()
    model.model.layers[0].mlp.down_proj.weight.mul_(1e5)
    return model


@pytest.mark.parametrize("keeps_scores", [False, True])
def test_sampling_from_nan_raises(keeps_scores, device):
    options = dict(prompts([5], device), do_sample=True, max_new_tokens=9)
    options |= dict(output_scores=keeps_scores, return_dict_in_generate=keeps_scores)
    with pytest.raises(RuntimeError, match=r"probability tensor contains .* a logit is NaN"):
        patched(overflowing(device)).generate(**options)


def test_nan_in_a_replayed_step_raises_before_its_token_is_streamed(device, lag):
    model, streamer = patched(build("qwen3", device)), Recorder()
    options = dict(prompts([2], device), do_sample=True, top_k=1, repetition_penalty=99.0)
    tokens = model.generate(**options, max_new_tokens=12)[0].tolist()
    assert tokens[8] not in tokens[:8]
    model.get_input_embeddings().weight[tokens[8]] = torch.nan
    with pytest.raises(RuntimeError, match="NaN for new token 7 of sequence 0"):
        model.generate(**options, max_new_tokens=12, streamer=streamer)
    assert streamer.calls[1:] == [[token] for token in tokens[2:9]]


def test_sampling_with_no_token_left_raises(device):
    options = dict(do_sample=True, max_new_tokens=4, suppress_tokens=list(range(VOCABULARY)))
    with pytest.raises(RuntimeError, match="no token is allowed"):
        patched(build("llama", device)).generate(**prompts([5], device), **options)


def test_greedy_search_over_nan_goes_on_as_unpatched_or_says_so():
    assert_same_tokens(overflowing("cpu"), **prompts([5]), max_new_tokens=4)
    model = patched(build("qwen3"))
    model.lm_head.weight[7] = torch.nan
    with announced("some logits are NaN"):
        model.generate(**prompts([5]), max_new_tokens=4)


@pytest.mark.parametrize("lengths", [[9], [9, 4, 7]])
def test_the_last_layer_finishes_only_the_prompts_last_tokens(lengths):
    model, inputs, rows = build("mixtral"), prompts(lengths), []
    options = dict(inputs, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)

    def note(op, arguments, run):
        if op == "fused_moe":
            rows.append(len(arguments["x"]))
        return run()

    with intercepted(note):
        ours = patched(model).generate(**options)
    assert set(rows[:-1]) == {sum(lengths)}
    assert rows[-1] == len(lengths)
    assert_close(ours.logits[0], model.generate(**options).logits[0])


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_last_layer_finds_queries_only_for_the_prompts_last_tokens(family):
    model, heads = build(family), []

    def note(op, arguments, run):
        if op == "rope_and_cache":
            heads.append(tuple(arguments["query"].shape[:2]))
        return run()

    with intercepted(note):
        patched(model).generate(**prompts([9, 4]), max_new_tokens=1)
    count = model.config.num_attention_heads
    assert heads[-3:] == [(13, count), (13, 0), (2, count)]


def test_the_prompts_cache_has_room_for_the_steps(monkeypatch):
    model, moves, move = patched(build("llama")), [], cache._Group.move
    monkeypatch.setattr(cache, "_SPARE_SHARE", 100)
    monkeypatch.setattr(cache._Group, "move", lambda *args: moves.append(move(*args)))
    model.generate(**prompts([9, 4]), min_new_tokens=60, max_new_tokens=60)
    assert len(moves) == 1
