"""Under HOTOPS_BATCH_INVARIANT=1, a token's logits have the same bits however it is computed."""

import pytest
import torch
from test_drafts import LOOKUP, draft_all_that_is_allowed, drafting_model, with_steps

import hotops
from harness.targets import available_targets
from hotops import _control
from tiny_models import CACHE_KINDS, FAMILIES, assert_close, build, patched, prompts

LATENT = ("deepseek_v3", "glm4_moe_lite", "kimi_k2")
INSTRUCTION_SETS = [target for target in available_targets() if not target.is_gpu]
NEW = 6


@pytest.fixture(autouse=True)
def invariant():
    with _control.settings(batch_invariant=True):
        yield


def generated(model, inputs, **options):
    """The first sequence's text, and the logits from which its new tokens were chosen."""
    options |= dict(max_new_tokens=NEW, output_logits=True, return_dict_in_generate=True)
    result = model.generate(**inputs, **options)
    return result.sequences[:1], torch.stack(result.logits)[:, 0]


def every_way(model, length=21):
    batch = prompts([length, length + 9, 3, length + 4])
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


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in LATENT])
def test_every_family(family):
    model = build(family)
    logits = every_way(patched(model))
    assert not ways_that_differ(logits)
    with _control.settings(batch_invariant=False):
        usual = every_way(patched(model))
    assert ways_that_differ(usual)
    assert_close(logits["in prefill"], usual["in prefill"])


@pytest.mark.parametrize("isa", INSTRUCTION_SETS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_long_prompt_on_each_instruction_set(isa, dtype):
    model = patched(build("qwen3_5_moe_text", max_position_embeddings=512).to(dtype))
    with isa.activate():
        assert not ways_that_differ(every_way(model, 270))


@pytest.mark.parametrize("isa", INSTRUCTION_SETS, ids=str)
@pytest.mark.parametrize("quantize", ["int4", "int8", "fp8"])
def test_quantised_weights(tmp_path, isa, quantize):
    build("qwen3_moe", hidden_size=128, moe_intermediate_size=128).save_pretrained(tmp_path)
    model = hotops.from_pretrained(tmp_path, dtype=torch.float32, quantize=quantize)
    with isa.activate():
        assert not ways_that_differ(every_way(model))


@pytest.mark.parametrize("family", CACHE_KINDS)
def test_drafts_change_no_bit_of_the_cache(family, monkeypatch):
    draft_all_that_is_allowed(monkeypatch)
    model = patched(drafting_model(family))
    options = dict(prompts([40]), max_new_tokens=30, return_dict_in_generate=True)

    def next_logits(result):
        return model(result.sequences[:, -1:], past_key_values=result.past_key_values).logits

    drafted, steps = with_steps(model, **options, **LOOKUP)
    assert steps
    assert torch.equal(next_logits(drafted), next_logits(model.generate(**options)))


@pytest.mark.parametrize("family", LATENT)
def test_latent_attention_is_refused(family):
    with pytest.raises(ValueError, match="does not cover latent attention"):
        generated(patched(build(family)), prompts([5]))


def test_a_misspelt_value_is_refused():
    with (
        pytest.raises(ValueError, match="HOTOPS_BATCH_INVARIANT is 'yes', needs 0 or 1"),
        _control.settings(batch_invariant="yes"),
    ):
        hotops.rms_norm(torch.ones(1, 8), torch.ones(8))
