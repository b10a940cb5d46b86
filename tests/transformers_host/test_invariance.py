"""Under HOTOPS_BATCH_INVARIANT=1, a token's logits have the same bits however it is computed."""

import pytest
import torch
from test_drafts import LOOKUP, draft_all_that_is_allowed, drafting_model, with_steps

import hotops
from harness.targets import DEVICES, available_targets
from hotops import _control
from tiny_models import CACHE_KINDS, FAMILIES, assert_close, build, patched, prompts

NEW = 6


@pytest.fixture(autouse=True)
def invariant():
    with _control.settings(batch_invariant=True):
        yield


@pytest.fixture(params=available_targets(), ids=str)
def level(request):
    """Each instruction set and GPU tier."""
    with request.param.activate():
        yield request.param


def generated(model, inputs, **options):
    """The first sequence's text, and the logits from which its new tokens were chosen."""
    options |= dict(max_new_tokens=NEW, output_logits=True, return_dict_in_generate=True)
    result = model.generate(**inputs, **options)
    return result.sequences[:1], torch.stack(result.logits)[:, 0]


def every_way(model, length=21):
    batch = prompts([length, length + 9, 3, length + 4], model.device)
    alone = {name: x[:1, -length:] for name, x in batch.items()}
    text, decoded = generated(model, alone)
    return {
        "alone": decoded,
        "in a batch": generated(model, batch)[1],
        "in chunks": generated(model, alone, prefill_chunk_size=5)[1],
        "in prefill": model(text[:, :-1]).logits[0, -NEW:].float(),
    }


def ways_that_differ(logits):
    return [way for way, x in logits.items() if not torch.equal(x, logits["alone"])]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family):
    model = build(family)
    logits = every_way(patched(model))
    assert not ways_that_differ(logits)
    with _control.settings(batch_invariant=False):
        usual = every_way(patched(model))
    assert ways_that_differ(usual)
    assert_close(logits["in prefill"], usual["in prefill"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_long_prompt(level, dtype):
    model = build("qwen3_5_moe_text", level.device, max_position_embeddings=512)
    assert not ways_that_differ(every_way(patched(model.to(dtype)), 270))


@pytest.mark.parametrize("quantize", ["int4", "int8", "fp8"])
def test_quantised_weights(tmp_path, level, quantize):
    build("qwen3_moe", hidden_size=128, moe_intermediate_size=128).save_pretrained(tmp_path)
    dtype = torch.bfloat16 if level.is_gpu else torch.float32
    model = hotops.from_pretrained(tmp_path, dtype=dtype, quantize=quantize).to(level.device)
    assert not ways_that_differ(every_way(model))


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU")
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_on_cuda(family):
    assert not ways_that_differ(every_way(patched(build(family, "cuda").bfloat16())))


@pytest.mark.parametrize("family", CACHE_KINDS)
def test_drafts_change_no_bit_of_the_cache(family, device, monkeypatch):
    draft_all_that_is_allowed(monkeypatch)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model = patched(drafting_model(family).to(device, dtype))
    options = dict(prompts([40], device), max_new_tokens=30, return_dict_in_generate=True)

    def next_logits(result):
        return model(result.sequences[:, -1:], past_key_values=result.past_key_values).logits

    drafted, steps = with_steps(model, **options, **LOOKUP)
    assert steps
    assert torch.equal(next_logits(drafted), next_logits(model.generate(**options)))


def test_a_long_prompt_keeps_its_latents(device):
    assert not ways_that_differ(every_way(patched(build("deepseek_v3", device)), 70))


def test_a_misspelt_value_is_refused():
    with (
        pytest.raises(ValueError, match="HOTOPS_BATCH_INVARIANT is 'yes', needs 0 or 1"),
        _control.settings(batch_invariant="yes"),
    ):
        hotops.rms_norm(torch.ones(1, 8), torch.ones(8))
