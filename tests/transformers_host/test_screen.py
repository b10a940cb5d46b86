"""`generate` with a screen before its output head."""

import pytest
import torch

from hotops import _control
from hotops._ops import screen
from tiny_models import build, patched, prompts

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
WITHOUT_SCREEN = dict(logits_processor=[lambda tokens, scores: scores])


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(screen, "_LEAST_BYTES", 0)
    monkeypatch.setattr(screen, "_MOST_OF_MODEL", 9)
    return patched(build("qwen3", "cuda", hidden_size=128, vocab_size=5000).bfloat16())


def generate(model, lengths=(5, 3), **options):
    """The text, and the screen's kernels that were launched outside a replay."""
    torch.manual_seed(0)
    with _control.trace() as launches:
        result = model.generate(**prompts(lengths, "cuda"), max_new_tokens=30, **options)
    kernels = {launch.kernel for launch in launches if "screen" in launch.kernel}
    return getattr(result, "sequences", result).tolist(), kernels


@pytest.mark.parametrize(
    "options",
    [dict(do_sample=False), dict(do_sample=True, top_k=20, top_p=0.9, temperature=1.5)],
    ids=["greedy", "sampled"],
)
def test_the_text_is_that_of_the_whole_head_on_cuda(model, options):
    expected, _ = generate(model, **options, **WITHOUT_SCREEN)
    assert generate(model, **options) == (expected, {"fill_screen", "screen"})
    model.lm_head.weight.data.neg_()
    changed, kernels = generate(model, **options)
    assert kernels == {"fill_screen"}  # The step's graph was kept.
    assert generate(model, **options, **WITHOUT_SCREEN)[0] == changed != expected


def test_scores_are_whole_and_change_no_text_on_cuda(model):
    options = dict(do_sample=True, top_k=3)
    recording = dict(return_dict_in_generate=True, output_logits=True)
    assert generate(model, **options) == generate(model, **options, **recording)
    inputs = prompts((5, 3), "cuda") | recording | dict(do_sample=False, max_new_tokens=3)
    ours, plain = model.generate(**inputs), model.generate(**inputs, **WITHOUT_SCREEN)
    torch.testing.assert_close(ours.logits, plain.logits, rtol=2**-7, atol=1e-5)


def test_banned_tokens_leave_room_for_others_on_cuda(model):
    free, _ = generate(model, do_sample=False)
    options = dict(do_sample=False, suppress_tokens=sorted({*free[0][5:], *free[1][5:]}))
    expected, _ = generate(model, **options, **WITHOUT_SCREEN)
    assert generate(model, **options) == (expected, {"fill_screen", "screen"})


@pytest.mark.parametrize(
    "options",
    [
        dict(do_sample=True, top_k=0),
        dict(do_sample=True, top_k=screen.MOST_TOP_K + 1),
        dict(repetition_penalty=1.3),
        dict(lengths=[4] * (screen.MOST_ROWS + 1)),
        WITHOUT_SCREEN,
    ],
    ids=["no top-k", "large top-k", "penalty", "batch", "processor"],
)
def test_calls_that_need_more_logits_get_no_screen_on_cuda(model, options):
    assert not generate(model, **options)[1]


def test_a_screen_must_be_small_beside_the_model_on_cuda(model, monkeypatch):
    monkeypatch.setattr(screen, "_MOST_OF_MODEL", 0.025)
    assert not generate(model)[1]
