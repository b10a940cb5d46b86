"""Kernels overlap in a graph. A race between them would change some step's bits."""

import pytest
import torch

from hotops import _control
from hotops._measuring.machine import confined
from hotops._models.loading import find_model, require_patch
from hotops._ops import screen

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
REPLAYS = 1000


@pytest.fixture(
    scope="module", params=["qwen3.6-35b-a3b", "qwen3.6-35b-a3b-fp8", "llama-3.1-8b-int4"]
)
def model(request):
    model = find_model(request.param, "cuda", layers=4)
    require_patch(model)
    return model


@pytest.fixture(autouse=True)
def _heads_are_screened(monkeypatch):
    """As in the whole models."""
    monkeypatch.setattr(screen, "_MOST_OF_MODEL", 1)


def everything_written(model, prompt):
    torch.manual_seed(0)
    result = model.generate(
        prompt, max_new_tokens=REPLAYS, do_sample=True, return_dict_in_generate=True
    )
    # The last attention layer's keys hold a trace of every kernel of every step.
    return result.sequences, result.past_key_values.layers[-1].keys


def assert_replays_repeat(model, batch, sms, steps):
    prompt = torch.randint(1000, (batch, 16), generator=torch.Generator().manual_seed(0)).cuda()
    with confined(model.device, sms):
        first, second = (everything_written(model, prompt) for _ in range(2))
    assert steps["all"] - steps["in_python"] > REPLAYS
    assert first[1].shape[2] == 16 + REPLAYS - 1
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("sms", [None, 16])
@pytest.mark.parametrize("batch", [1, 4, 32])
def test_a_thousand_replays_on_cuda_repeat_to_the_bit(model, batch, sms, steps):
    assert_replays_repeat(model, batch, sms, steps)


@pytest.mark.parametrize("sms", [None, 16])
@pytest.mark.parametrize(
    ("name", "layers", "batch"),
    [("llama-3.1-8b", 2, 128), ("qwen3-0.6b", 8, 1), ("smollm2-135m", 8, 1)],
    ids=["turned tiles", "small products", "tiny products"],
)
def test_a_thousand_dense_replays_on_cuda_repeat_to_the_bit(name, layers, batch, sms, steps):
    model = find_model(name, "cuda", layers=layers)
    require_patch(model)
    assert_replays_repeat(model, batch, sms, steps)


@pytest.mark.parametrize("sms", [None, 16])
@pytest.mark.parametrize("name", ["qwen3.6-35b-a3b", "llama-3.1-8b"])
def test_a_thousand_invariant_replays_on_cuda_ignore_the_batch(name, sms):
    prompt = torch.randint(1000, (20, 16), generator=torch.Generator().manual_seed(0)).cuda()
    with _control.settings(batch_invariant=True):
        model = find_model(name, "cuda", layers=4)
        require_patch(model)
        options = dict(max_new_tokens=REPLAYS, do_sample=False, return_dict_in_generate=True)
        with confined(model.device, sms):
            results = [model.generate(prompt[:batch], **options) for batch in (1, 3, 20)]
    alone, *others = (x.past_key_values.layers[-1].keys[0] for x in results)
    assert alone.shape[1] == 16 + REPLAYS - 1
    assert all(torch.equal(alone, keys) for keys in others)
