"""The language models inside the multimodal classes."""

import pytest
import torch
import transformers

import hotops
from tiny_models import announced, assert_close, patched, prompts, randomised, text_config

IMAGE = 125


def build(kind, text_family, **options):
    config = transformers.AutoConfig.for_model(
        kind, text_config=text_config(text_family).to_dict(), **options
    )
    return randomised(transformers.AutoModelForImageTextToText.from_config(config))


def qwen(kind):
    vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=72)
    vision |= dict(patch_size=2, temporal_patch_size=1, num_position_embeddings=16)
    return build(kind, f"{kind}_text", vision_config=vision, image_token_id=IMAGE)


def gemma():
    vision = dict(num_hidden_layers=1, hidden_size=16, intermediate_size=16, num_attention_heads=2)
    vision |= dict(image_size=8, patch_size=2)
    options = dict(vision_config=vision, mm_tokens_per_image=4, image_token_index=IMAGE)
    return build("gemma3", "gemma3_text", **options)


def with_images(tokens):
    inputs = prompts([14, 11])
    inputs["input_ids"][:, 5 : 5 + tokens] = IMAGE
    return inputs, (inputs["input_ids"] == IMAGE).long()


def pixels(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def assert_same(model, inputs):
    ours, live = patched(model), inputs["attention_mask"].bool()
    assert_close(*(m(**inputs).logits[live] for m in (ours, model)))

    def two_turns(model):
        first = model.generate(**inputs, max_new_tokens=20, return_dict_in_generate=True)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 20), value=1)
        options = dict(attention_mask=mask, past_key_values=first.past_key_values)
        return model.generate(first.sequences, max_new_tokens=8, **options)

    assert torch.equal(two_turns(ours), two_turns(model))


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_qwen_with_text_and_with_images(kind):
    model = qwen(kind)
    assert_same(model, prompts([9, 6]))
    inputs, types = with_images(6)
    grids = torch.tensor([[1, 4, 6], [1, 6, 4]])
    inputs |= dict(pixel_values=pixels(48, 12), image_grid_thw=grids, mm_token_type_ids=types)
    assert_same(model, inputs)
    assert list(hotops.patch(model).skipped) == ["model.visual"]


def test_gemma_with_text():
    inputs = prompts([9, 6])
    assert_same(gemma(), inputs)
    assert_same(gemma(), dict(inputs, token_type_ids=torch.zeros_like(inputs["input_ids"])))


def test_gemma_leaves_only_a_prompt_with_images_to_transformers():
    inputs, types = with_images(4)
    with announced("hotops"):
        assert_same(gemma(), dict(inputs, pixel_values=pixels(2, 3, 8, 8), token_type_ids=types))
