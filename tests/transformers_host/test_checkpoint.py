"""A real checkpoint."""

import copy

import pytest
import torch
import transformers

import hotops

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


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
