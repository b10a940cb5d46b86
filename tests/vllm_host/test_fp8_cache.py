"""An FP8 KV cache runs on hotops, and gives what rounded keys and values give in transformers."""

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from vllm import EngineArgs

from hotops import _control
from hotops._vllm import coverage
from loading.quantised_samples import changed, needs_samples
from vllm_host.engines import (
    HYBRID,
    ON_CUDA,
    PLAIN_ACTIVATIONS,
    assert_all_ours,
    assert_right,
    checkpoint,
    cpu_only,
    engine,
    generate,
    packs_weights,
    prompts,
    quantised,
    report_of,
    twice_as_deep,
)

FP8 = torch.float8_e4m3fn
PROMPTS = prompts([1, 70, 5])
# An element near the middle of two codes may round the other way, which float32's bound forbids.
TOLERANCE = 5e-3
# By layer, of keys and of values. They are small enough to clip, so no other scales would pass.
SCALES = [(0.0011, 0.0023), (0.0031, 0.0007)]
SCHEME = dict(type="float", num_bits=8, strategy="tensor", symmetric=True, dynamic=False)


def with_rounded_cache(saved, scales=None):
    def attend(module, query, key, value, *arguments, **options):
        pairs = zip((key, value), scales[module.layer_idx] if scales else (1, 1), strict=True)
        key, value = ((x / scale).clamp(-448, 448).to(FP8).float() * scale for x, scale in pairs)
        return sdpa_attention_forward(module, query, key, value, *arguments, **options)

    transformers.AttentionInterface.register("rounded_cache", attend)
    transformers.AttentionMaskInterface.register("rounded_cache", sdpa_mask)
    saved.model.config.get_text_config()._attn_implementation = "rounded_cache"
    return saved


def with_scales(tmp_path, name, pattern, **settings):
    tensors = {
        f"model.layers.{layer}.self_attn.{pattern.format(kind)}": lambda _, x=x: torch.tensor([x])
        for layer, scales in enumerate(SCALES)
        for kind, x in zip("kv", scales, strict=True)
    }
    saved = quantised(name)._replace(folder=str(changed(tmp_path, name, tensors, **settings)))
    return with_rounded_cache(saved, SCALES)


def cache_widths(worker):
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    return {layer.kv_cache.itemsize for layer in layers if hasattr(layer, "kv_cache_dtype")}


@pytest.mark.parametrize(("family", "name"), [("gemma3_text", "fp8"), (HYBRID, "fp8_e4m3")])
def test_prefill_and_decode(tmp_path, family, name):
    saved = with_rounded_cache(checkpoint(tmp_path, family, **twice_as_deep(family)))
    with _control.trace() as launches, engine(saved, kv_cache_dtype=name) as llm:
        assert_all_ours(llm)
        assert llm.collective_rpc(cache_widths) == [{1}]
        assert_right(saved, generate(llm, PROMPTS, 6), TOLERANCE)
    ran = {x.kernel for x in launches if not ON_CUDA or "cache=fp8" in x.shape}
    assert {"prefill_attention", "decode_attention"} <= ran


@needs_samples
@packs_weights
@pytest.mark.parametrize(
    ("name", "pattern", "settings", "options"),
    [
        ("fp8-blocks", "{}_scale", dict(kv_cache_scheme=SCHEME), {}),
        ("modelopt-fp8", "{0}_proj.{0}_scale", {}, dict(kv_cache_dtype="fp8")),
    ],
    ids=["unasked", "asked"],
)
def test_a_checkpoints_scales(tmp_path, name, pattern, settings, options):
    saved = with_scales(tmp_path, name, pattern, **settings)
    with engine(saved, **options, **PLAIN_ACTIVATIONS) as llm:
        assert_all_ours(llm)
        assert_right(saved, generate(llm, PROMPTS, 4), TOLERANCE)


@needs_samples
@packs_weights
def test_a_layer_that_stays_vllms_has_the_same_cache(tmp_path, once_built):
    once_built(lambda x: x.model.layers[0].self_attn.register_forward_hook(lambda *_: None))
    saved = with_scales(tmp_path, "fp8-blocks", "{}_proj.output_scale")
    with engine(saved, kv_cache_dtype="fp8", **PLAIN_ACTIVATIONS) as llm:
        assert report_of(llm).modules_left == {"model.layers.0.self_attn": "has hooks"}
        assert_right(saved, generate(llm, PROMPTS, 4), TOLERANCE)


@cpu_only
@needs_samples
@packs_weights
def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    saved = with_scales(tmp_path, "fp8-blocks", "{}_scale", kv_cache_scheme=SCHEME)
    with engine(saved, tensor_parallel_size=2, **PLAIN_ACTIVATIONS) as llm:
        assert llm.collective_rpc(cache_widths) == [{1}, {1}]
        assert_right(saved, generate(llm, PROMPTS, 4), TOLERANCE)


@needs_samples
def test_scales_for_each_head_stay_vllms(tmp_path):
    folder = changed(tmp_path, "fp8-blocks", kv_cache_scheme=SCHEME | dict(strategy="attn_head"))
    options = dict(skip_tokenizer_init=True, max_model_len=64, kv_cache_dtype="fp8")
    config = EngineArgs(str(folder), **options).create_engine_config()
    assert coverage.attention_obstacle(config) == "has a cache scale for each head"
    assert not coverage.is_packed(config)
