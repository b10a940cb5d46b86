"""A real checkpoint."""

import copy
import re
from pathlib import Path

import pytest
import torch
import transformers

import hotops
from tiny_models import logits_in_pieces

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def checkpoint():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
    except OSError as error:
        pytest.skip(f"{NAME} is out of reach: {error}")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    return model, tokenizer, inputs


def test_logits_are_as_near_to_float32_as_the_unpatched_models(checkpoint):
    model, _, inputs = checkpoint
    hotops.unpatch(model)
    exact = copy.deepcopy(model).float()(**inputs).logits
    own_error = (model(**inputs).logits - exact).norm()
    assert hotops.patch(model).skipped == {}
    assert (model(**inputs).logits - exact).norm() <= 2 * own_error


def test_perplexity_is_float32s(checkpoint):
    """Over a prompt and then single tokens, so that the kernels of both count."""
    model, tokenizer, _ = checkpoint
    text = " ".join((ROOT / "LICENSE").read_text().split())
    inputs = tokenizer(text, truncation=True, max_length=256, return_tensors="pt")

    def perplexity(model, pieces):
        logits, _ = logits_in_pieces(model, inputs, pieces)
        return torch.nn.functional.cross_entropy(logits[:-1], inputs["input_ids"][0, 1:]).exp()

    hotops.unpatch(model)
    exact = perplexity(copy.deepcopy(model).float(), [256])
    assert hotops.patch(model).skipped == {}
    error = abs(perplexity(model, [192] + [1] * 64) - exact)
    hotops.unpatch(model)
    assert error <= 0.005 * exact or error <= abs(perplexity(model, [256]) - exact)


@pytest.mark.usefixtures("checkpoint")
def test_the_manuals_example():
    manual = (ROOT / "docs/transformers.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    names = {}
    exec(example.replace("(...)", "(max_new_tokens=3)"), names)
    assert f"report.replaced  # {names['report'].replaced}" in example
    assert f"report.skipped  # {names['report'].skipped}" in example


@pytest.mark.parametrize(
    ("stop_strings", "answer"),
    [(None, "The capital of France is Paris."), (["of Fra"], "The capital of France")],
)
def test_answer(checkpoint, stop_strings, answer):
    model, tokenizer, inputs = checkpoint
    hotops.patch(model)
    options = dict(max_new_tokens=7, stop_strings=stop_strings, tokenizer=tokenizer)
    tokens = model.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(tokens) == answer
