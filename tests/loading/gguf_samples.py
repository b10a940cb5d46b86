"""GGUF files that llama.cpp's own tools made. `make gguf-samples` runs this file to make them."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers

import tiny_models
from loading import written_samples

LLAMA_CPP = Path(__file__).parents[2] / "build/llama.cpp"
SAMPLES = LLAMA_CPP / "samples"
needs_samples = pytest.mark.skipif(
    not (SAMPLES / "ready").exists(), reason="needs `make gguf-samples`"
)
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# K-quants need widths of 256, so a width of 288 takes their fallbacks.
_SIZES = dict(
    vocab_size=258, hidden_size=256, intermediate_size=288, num_attention_heads=4, head_dim=64
)
_SIZES |= dict(max_position_embeddings=32_768, pad_token_id=None, rms_norm_eps=1e-4)
_HYBRID = dict(
    num_hidden_layers=4,
    layer_types=["linear_attention"] * 3 + ["full_attention"],
    linear_num_value_heads=8,
    linear_key_head_dim=64,
    linear_value_head_dim=64,
    rope_parameters=dict(
        rope_type="default", rope_theta=100.0, partial_rotary_factor=0.25, mrope_section=[3, 3, 2]
    ),
)
_WIDE_EXPERTS = dict(moe_intermediate_size=256, shared_expert_intermediate_size=256)
_ONLY_EXPERTS = dict(norm_topk_prob=True, mlp_only_layers=[], moe_intermediate_size=96)
_YARN = dict(rope_type="yarn", rope_theta=1e3, factor=4.0, original_max_position_embeddings=8192)
_GEMMA = dict(
    num_hidden_layers=6,
    layer_types=None,
    query_pre_attn_scalar=64,
    rope_parameters=dict(
        full_attention=dict(rope_type="linear", rope_theta=1e3, factor=8.0),
        sliding_attention=dict(rope_type="default", rope_theta=50.0),
    ),
)
_GPT_OSS = written_samples.GPT_OSS | _SIZES | dict(rope_parameters=_YARN | dict(truncate=False))


def _llama3(trained_length):
    rope = dict(rope_type="llama3", rope_theta=5e5, original_max_position_embeddings=trained_length)
    return dict(rope_parameters=rope | dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0))


# The family, what differs from its tiny config, and the converter's flags.
MODELS = {
    "llama": ("llama", _llama3(8192), []),
    "llama-fused": ("llama", _llama3(64), ["--fuse-qkv"]),
    "mistral": ("mistral", dict(sliding_window=None), []),
    "mixtral": ("mixtral", {}, []),
    "qwen2": ("qwen2", dict(use_sliding_window=False, layer_types=None, rope_parameters=_YARN), []),
    "qwen3": ("qwen3", {}, []),
    "qwen3_moe": ("qwen3_moe", _ONLY_EXPERTS, []),
    "qwen3_5": ("qwen3_5_text", _HYBRID, ["--no-mtp"]),
    "qwen3_5_moe": ("qwen3_5_moe_text", _HYBRID | _WIDE_EXPERTS, ["--no-mtp"]),
    "qwen3_5_moe-fused": ("qwen3_5_moe_text", _HYBRID, ["--no-mtp", "--fuse-gate-up-exps"]),
    "gemma3": ("gemma3_text", _GEMMA, []),
    "gpt_oss": ("gpt_oss", _GPT_OSS, []),
}


def path_of(model, kind):
    return SAMPLES / f"{model}-{kind}.gguf"


def run(program, *arguments):
    command = [LLAMA_CPP / "bin" / program, *arguments]
    process = subprocess.run(list(map(str, command)), capture_output=True, check=False)
    assert process.returncode == 0, process.stderr.decode(errors="replace")[-2000:]


def byte_tokenizer():
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "th"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    return transformers.GPT2Tokenizer(vocab=vocabulary, merges=[("t", "h")])


def convert(folder, out, *flags):
    """In this process, since the converter takes longer to start than to work."""
    script = str(LLAMA_CPP / "converter/convert_hf_to_gguf.py")
    with mock.patch.object(sys, "argv", [script, str(folder), "--outfile", str(out), *flags]):
        runpy.run_path(script, run_name="__main__")


def make_samples():
    sys.path[:0] = [str(LLAMA_CPP / "converter"), str(LLAMA_CPP / "converter/gguf-py")]
    from conversion.base import TextModel

    shutil.rmtree(SAMPLES, ignore_errors=True)
    SAMPLES.mkdir()
    real = huggingface_hub.snapshot_download(
        SMOLLM2, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*"
    )
    convert(real, path_of("smollm2", "BF16"), "--outtype", "bf16")
    run("llama-quantize", path_of("smollm2", "BF16"), path_of("smollm2", "Q4_K_M"), "Q4_K_M")

    # The converter knows only published tokenizers.
    with mock.patch.object(TextModel, "get_vocab_base_pre", return_value="gpt-2"):
        for name, (family, changes, flags) in MODELS.items():
            with torch.no_grad():
                tiny_models.build(family, **_SIZES | changes).save_pretrained(SAMPLES / name)
            byte_tokenizer().save_pretrained(SAMPLES / name)
            convert(SAMPLES / name, path_of(name, "F32"), "--outtype", "f32", *flags)
        written_samples.mxfp4_gpt_oss(SAMPLES / "gpt_oss-mxfp4", **_GPT_OSS)
        byte_tokenizer().save_pretrained(SAMPLES / "gpt_oss-mxfp4")
        convert(SAMPLES / "gpt_oss-mxfp4", path_of("gpt_oss", "MXFP4"), "--outtype", "f32")


if __name__ == "__main__":
    make_samples()
