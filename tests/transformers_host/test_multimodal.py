"""The language models inside the multimodal classes."""

from contextlib import nullcontext

import pytest
import torch
import transformers

import hotops
from hotops._transformers.preview import preview
from tiny_models import announced, assert_close, patched, prompts, randomised, text_config

IMAGE = 125
STEPS = 19 + 7  # of the two turns in `assert_same`
_VISION = dict(num_hidden_layers=1, hidden_size=16, intermediate_size=16, num_attention_heads=2)
_VISION |= dict(image_size=8, patch_size=2)


def build(kind, text_family, **options):
    config = transformers.AutoConfig.for_model(
        kind, text_config=text_config(text_family).to_dict(), **options
    )
    auto_model = transformers.AutoModelForImageTextToText
    return randomised(auto_model.from_config(config, experts_implementation="eager"))


def qwen(kind):
    vision = dict(depth=2, hidden_size=16, intermediate_size=16, num_heads=2)
    vision["out_hidden_size"] = text_config(f"{kind}_text").hidden_size
    if kind.startswith("qwen3_vl"):
        vision["deepstack_visual_indexes"] = [0, 1]
    vision |= dict(patch_size=2, temporal_patch_size=1, num_position_embeddings=16)
    return build(kind, f"{kind}_text", vision_config=vision, image_token_id=IMAGE)


def gemma():
    options = dict(vision_config=_VISION, mm_tokens_per_image=4, image_token_index=IMAGE)
    return build("gemma3", "gemma3_text", **options)


def with_images(tokens):
    inputs = prompts([14, 11])
    inputs["input_ids"][:, 5 : 5 + tokens] = IMAGE
    return inputs, (inputs["input_ids"] == IMAGE).long()


def pixels(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def assert_same(model, inputs):
    ours = patched(model)
    outputs = [m(**inputs, output_hidden_states=True) for m in (ours, model)]
    assert_close(*((output.logits, output.hidden_states) for output in outputs))

    def two_turns(model):
        first = model.generate(**inputs, max_new_tokens=20, return_dict_in_generate=True)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 20), value=1)
        options = dict(attention_mask=mask, past_key_values=first.past_key_values)
        return model.generate(first.sequences, max_new_tokens=8, **options)

    assert torch.equal(two_turns(ours), two_turns(model))


@pytest.mark.parametrize(
    "kind", ["qwen3_5", "qwen3_5_moe", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"]
)
def test_qwen_with_text_and_with_images(kind, steps):
    model = qwen(kind)
    assert_same(model, prompts([9, 6]))
    inputs, types = with_images(6)
    grids = torch.tensor([[1, 4, 6], [1, 6, 4]])
    inputs |= dict(pixel_values=pixels(48, 12), image_grid_thw=grids, mm_token_type_ids=types)
    assert_same(model, inputs)
    assert list(hotops.patch(model).skipped) == ["model.visual"]
    assert steps["all"] == 2 * STEPS


def test_gemma_with_text(steps):
    inputs = prompts([9, 6])
    assert_same(gemma(), inputs)
    assert_same(gemma(), dict(inputs, token_type_ids=torch.zeros_like(inputs["input_ids"])))
    assert steps["all"] == 2 * STEPS


def test_gemma_leaves_only_a_prompt_with_images_to_transformers():
    inputs, types = with_images(4)
    with announced("hotops"):
        assert_same(gemma(), dict(inputs, pixel_values=pixels(2, 3, 8, 8), token_type_ids=types))


@pytest.mark.parametrize("bidirectional", ["vision", None])
def test_gemma4_with_text_and_with_images(bidirectional, steps):
    vision = dict(
        _VISION, num_key_value_heads=2, head_dim=8, pooling_kernel_size=2, position_embedding_size=8
    )
    model = build("gemma4", "gemma4_text", vision_config=vision, image_token_id=IMAGE)
    model.config.text_config.use_bidirectional_attention = bidirectional
    assert_same(model, prompts([9, 6]))
    inputs, types = with_images(4)
    places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).expand(2, -1, -1)
    inputs |= dict(
        pixel_values=pixels(2, 16, 12), image_position_ids=places, mm_token_type_ids=types
    )
    with announced("more than padding") if bidirectional else nullcontext():
        assert_same(model, inputs)
    assert steps["all"] == 2 * STEPS


def test_llava(steps):
    vision = dict(_VISION, model_type="clip_vision_model", image_size=4)
    model = build("llava", "llama", vision_config=vision, image_token_index=IMAGE)
    assert_same(model, dict(with_images(4)[0], pixel_values=pixels(2, 3, 4, 4)))
    assert steps["all"] == STEPS


def test_mistral3(steps):
    vision = dict(_VISION, model_type="pixtral", head_dim=8)
    model = build("mistral3", "mistral", vision_config=vision, image_token_index=IMAGE)
    images = dict(pixel_values=pixels(2, 3, 8, 8), image_sizes=torch.tensor([[8, 8], [8, 8]]))
    assert_same(model, with_images(4)[0] | images)
    assert steps["all"] == STEPS
    assert preview(model.config) == hotops.patch(model)
