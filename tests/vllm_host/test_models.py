"""Every family gives transformers' results through vLLM's engine, on hotops' kernels."""

import pytest
import torch
from PIL import Image
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding

import hotops
from hotops import _control
from hotops._vllm.rope import Rope
from tiny_models import CACHE_KINDS, FAMILIES
from vllm_host.engines import (
    HYBRID,
    assert_right,
    checkpoint,
    engine,
    generate,
    greedy,
    prompts,
    report_of,
    save_processor,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_mixed_batches_of_chunked_prompts(tmp_path, family):
    saved = checkpoint(tmp_path, family)
    with _control.trace() as launches, engine(saved, max_num_batched_tokens=40) as llm:
        assert "the whole model" not in report_of(llm).left
        outputs = generate(llm, prompts([1, 70, 5, 41, 1, 33, 2, 17, 9, 100, 3]))
    assert_right(saved, outputs)
    ops = {launch.op for launch in launches}
    assert {"fused_linear", "linear", "paged_attention", "flash_attn_with_block_tables"} <= ops
    assert ("fused_delta_net" in ops) == family.startswith("qwen3_5")


@pytest.mark.parametrize("family", CACHE_KINDS)
def test_a_cached_prefix_is_continued(tmp_path, family):
    saved = checkpoint(tmp_path, family)
    prefix, *endings = prompts([70, 1, 25, 40])
    with engine(saved, enable_prefix_caching=True, max_num_batched_tokens=64) as llm:
        outputs = generate(llm, [prefix], 30)
        outputs += generate(llm, [prefix + ending for ending in endings], 40)
    assert all(output.num_cached_tokens == 64 for output in outputs[1:])
    assert_right(saved, outputs)


def test_a_prompt_of_one_token_inherits_no_state(tmp_path):
    saved = checkpoint(tmp_path, HYBRID)
    with engine(saved, num_gpu_blocks_override=8, max_num_seqs=8) as llm:
        outputs = [generate(llm, [ids], 4)[0] for ids in prompts([30, 1] * 8)]
    assert_right(saved, outputs)


def test_bfloat16_weights_beside_float32_states(tmp_path):
    saved = checkpoint(tmp_path, "qwen3_5_text", mamba_ssm_dtype="float32")
    saved.model.bfloat16().float()
    with engine(saved, dtype="bfloat16") as llm:
        assert "the whole model" not in report_of(llm).left
        assert_right(saved, generate(llm, prompts([1, 70, 5])), tolerance=0.15)


def test_an_answer_about_an_image(tmp_path):
    saved = checkpoint(tmp_path, HYBRID)
    processor = save_processor(saved)
    image = Image.radial_gradient("L").convert("RGB").resize((96, 64))
    text = "5 6 <|vision_start|><|image_pad|><|vision_end|> 7 8"
    options = dict(language_model_only=False, limit_mm_per_prompt={"image": 1, "video": 0})
    with engine(saved, skip_tokenizer_init=False, **options) as llm:
        assert "the whole model" not in report_of(llm).left
        request = {"prompt": text, "multi_modal_data": {"image": image}}
        answer = llm.generate(request, greedy(10), use_tqdm=False)[0].outputs[0]
    inputs = processor(text=[text], images=[image], return_tensors="pt")
    expected = saved.model.generate(
        **inputs, max_new_tokens=10, output_logits=True, return_dict_in_generate=True
    )
    assert list(answer.token_ids) == expected.sequences[0, -10:].tolist()
    logprobs = torch.cat(expected.logits).log_softmax(-1).amax(-1)
    assert answer.cumulative_logprob == pytest.approx(logprobs.sum().item(), abs=5e-3)


@pytest.mark.parametrize("interleaved", [False, True])
def test_positions_in_images_rotate_as_in_vllm(interleaved):
    with set_current_vllm_config(VllmConfig()):
        module = MRotaryEmbedding(32, 22, 64, 100.0, True, torch.float32, [5, 4, 2], interleaved)
    generator = torch.Generator().manual_seed(0)
    positions = torch.randint(64, (3, 9), generator=generator)
    query = torch.randn(9, 64, generator=generator)
    expected, _ = module.forward_native(positions, query, query)
    rows, tables = Rope({"": module})(positions)
    hotops.rotary_embedding(rows, query, None, 32, tables[""])
    torch.testing.assert_close(query, expected)
