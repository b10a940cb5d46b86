"""GGUF files, as llama.cpp's converter and quantiser write them."""

import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from torch import float32

import hotops
import tiny_models
from hotops import _control
from hotops._loading import pieces
from hotops._loading.gguf_blocks import UNPACKERS
from hotops._loading.routes import open_checkpoint
from loading.divergence import LICENCE, TEXT, divergences, logits_of
from loading.gguf_samples import MODELS, SAMPLES, SMOLLM2, needs_samples, path_of, run

TOKENS = torch.arange(1, 90)


@pytest.fixture(autouse=True)
def _several_pieces_for_each_weight(request, monkeypatch):
    if "smollm2" not in request.node.name:
        monkeypatch.setattr(pieces, "_PIECE_ELEMENTS", 20_000)


def quantised(folder, model, kind, *flags):
    path = folder / f"{kind}.gguf"
    run(
        "llama-quantize",
        *flags,
        path_of(model, "BF16" if model == "smollm2" else "F32"),
        path,
        kind,
    )
    return path


def exact_logits(path, tokens, folder):
    """Of transformers' own layers, on the weights as llama.cpp dequantises them."""
    run("llama-quantize", "--allow-requantize", path, folder / "exact.gguf", "F32")
    model = hotops.from_pretrained(folder / "exact.gguf", dtype=float32)
    hotops.unpatch(model)
    return logits_of(model, tokens)


def llama_cpps_logits(path, text, folder):
    # Larger batches would go to a BLAS, which most builds lack and which rounds no activations.
    run("llama-results", "-m", path, "-p", text, "-ub", 16, "-c", 512, "-o", folder / "out.gguf")
    tokens, logits = (torch.tensor(x.data) for x in gguf.GGUFReader(folder / "out.gguf").tensors)
    return tokens.long(), logits.view(len(tokens), -1)


@pytest.mark.parametrize("kind", UNPACKERS)
def test_blocks_mean_what_the_gguf_package_says(kind):
    stored_type = gguf.GGMLQuantizationType[kind]
    block_bytes = gguf.GGML_QUANT_SIZES[stored_type][1]
    blocks = torch.randint(
        256, [40, 3, block_bytes], dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.dequantize(blocks.flatten(1).numpy(), stored_type))
    actual = hotops.pack_weight(**UNPACKERS[kind](blocks)._asdict()).dequantize(float32)
    # Random bytes make some scales infinite, or for MXFP4 NaN.
    finite = expected.abs() < 2.0**126
    if kind == "MXFP4":
        finite &= (blocks[..., 0] < 255).repeat_interleave(32, dim=1)
    assert finite.float().mean() > 0.8
    assert torch.equal(actual[finite], expected[finite])


@needs_samples
@pytest.mark.parametrize("name", MODELS)
def test_a_converted_model_is_the_original(name):
    original = transformers.AutoModelForCausalLM.from_pretrained(
        SAMPLES / name, experts_implementation="eager"
    )
    model = hotops.from_pretrained(SAMPLES, gguf_file=path_of(name, "F32").name, dtype=float32)
    tiny_models.assert_close(logits_of(model, TOKENS), logits_of(original, TOKENS))


@needs_samples
def test_gpt_oss_keeps_its_mxfp4_experts(device):
    options = dict(dtype=float32, int8_activations=False)
    original = hotops.from_pretrained(SAMPLES / "gpt_oss-mxfp4", **options)
    model = hotops.from_pretrained(path_of("gpt_oss", "MXFP4"), device_map=device, **options)
    assert model.model.layers[0].mlp.experts.gate_up_proj.encoding == "e2m1"
    tiny_models.assert_close(logits_of(model, TOKENS), logits_of(original, TOKENS))


FILES = [
    *((name, "Q4_K_M") for name in MODELS),
    *(("llama", kind) for kind in ("Q4_0", "Q4_1", "Q5_K_M", "Q6_K", "Q8_0")),
    *(("qwen3_5_moe", kind) for kind in ("Q6_K", "Q8_0", "MXFP4_MOE")),
]


@needs_samples
@pytest.mark.parametrize(("name", "kind"), FILES)
def test_a_quantised_file_is_what_llama_cpp_takes_it_for(tmp_path, device, name, kind):
    path = quantised(tmp_path, name, kind)
    model = hotops.from_pretrained(path, dtype=float32, int8_activations=False, device_map=device)
    with _control.trace() as launches:
        tokens = model.generate(TOKENS[None].to(device), min_new_tokens=5, max_new_tokens=5)[
            0
        ].cpu()
    assert {"embedding", "packed_product", "decode_attention"} <= {x.kernel for x in launches}
    exact = exact_logits(path, tokens, tmp_path)
    tiny_models.assert_close(logits_of(model, tokens), exact)
    assert torch.equal(exact[-6:-1, :-1].argmax(-1), tokens[-5:])


@needs_samples
@pytest.mark.parametrize("kind", ["Q4_K_M", "Q8_0"])
@pytest.mark.parametrize(
    "name", ["llama", "qwen2", "qwen3_moe", "qwen3_5_moe", "gemma3", "gpt_oss"]
)
def test_it_strays_no_further_than_llama_cpp(tmp_path, name, kind):
    """By the median, since a token that goes to another expert would decide the mean."""
    path = quantised(tmp_path, name, kind)
    tokens, theirs = llama_cpps_logits(path, "".join(TEXT.split("h"))[:200], tmp_path)
    exact, ours = (
        exact_logits(path, tokens, tmp_path),
        logits_of(hotops.from_pretrained(path), tokens),
    )
    assert divergences(exact, ours).median() <= 1.5 * divergences(exact, theirs).median()


@needs_samples
@pytest.mark.parametrize("kind", ["Q4_K_M", "Q8_0"])
def test_smollm2_strays_no_further_than_llama_cpp(tmp_path, kind):
    path = path_of("smollm2", kind) if kind == "Q4_K_M" else quantised(tmp_path, "smollm2", kind)
    model = hotops.from_pretrained(path)
    assert model.get_memory_footprint() <= path.stat().st_size
    tokens, theirs = llama_cpps_logits(path, TEXT[:1300], tmp_path)
    exact = exact_logits(path, tokens, tmp_path)
    assert (
        divergences(exact, logits_of(model, tokens)).mean()
        <= 1.5 * divergences(exact, theirs).mean()
    )


@needs_samples
def test_smollm2_brings_its_tokenizer_and_chat_template():
    checkpoint = open_checkpoint(str(path_of("smollm2", "Q4_K_M")))
    ours, theirs = checkpoint.tokenizer(), transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    chat = [{"role": "user", "content": LICENCE + "  12345 héllo 世界"}]
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
    assert theirs.eos_token_id in checkpoint.generation_config().eos_token_id


@needs_samples
@pytest.mark.parametrize(
    ("name", "kind", "flags", "types"),
    [
        ("qwen3", "Q3_K_S", [], "Q3_K"),
        ("qwen3_5_moe", "Q8_0", ["--tensor-type", "ffn_up_exps=q4_k"], "Q4_K, Q8_0"),
    ],
    ids=["another type", "gate and up differ"],
)
def test_what_has_no_kernel_is_expanded_with_a_warning(tmp_path, name, kind, flags, types):
    path = quantised(tmp_path, name, kind, *flags)
    with pytest.warns(
        match=rf"hotops: expands the file's {types} weights to 8 bits.* \d.\d MiB more"
    ):
        model = hotops.from_pretrained(path, dtype=float32, int8_activations=False)
    exact = exact_logits(path, TOKENS, tmp_path)
    assert divergences(exact, logits_of(model, TOKENS)).median() < 5e-4


@needs_samples
def test_a_file_in_parts(tmp_path):
    whole = quantised(tmp_path, "qwen3_moe", "Q4_K_M")
    run("llama-gguf-split", "--split-max-tensors", 10, whole, tmp_path / "part")
    first, second, third = sorted(tmp_path.glob("part-*"))
    for part in first, third:
        assert torch.equal(*(logits_of(hotops.from_pretrained(x), TOKENS) for x in (whole, part)))
    with pytest.raises(ValueError, match=r"renamed\.gguf is one of 3 parts"):
        hotops.from_pretrained(shutil.copy(first, tmp_path / "renamed.gguf"))
    second.unlink()
    with pytest.raises(FileNotFoundError, match=second.name):
        hotops.from_pretrained(first)


@needs_samples
def test_a_file_may_end_anywhere(tmp_path):
    whole = quantised(tmp_path, "llama", "Q4_K_M").read_bytes()
    for size in [*range(4, 9000, 97), *range(9000, len(whole), 50_001), len(whole) - 33]:
        (tmp_path / "cut.gguf").write_bytes(whole[:size])
        with pytest.raises(ValueError, match=rf"^cut\.gguf is truncated after {size:,} bytes$"):
            hotops.from_pretrained(tmp_path / "cut.gguf")


@needs_samples
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"GGUF", b"<htm", "is not a GGUF file"),
        (b"GGUF\3", b"GGUF\1", "does not open: .*version 1"),
        (
            b"\5\0\0\0\0\0\0\0qwen3",
            b"\5\0\0\0\0\0\0\0mamba",
            "its architecture is 'mamba', not one of llama",
        ),
        (b"qwen3.block_count", b"qwen3.block_cuont", "lacks qwen3.block_count"),
        (b"blk.1.attn_q_norm", b"blk.1.attn_x_norm", "lacks blk.1.attn_q_norm.weight"),
        (b"\0output.weight", b"\0blk.1.strange", "has blk.1.strange, which hotops does not know"),
        (
            b"feed_forward_length\4\0\0\0\x20",
            b"feed_forward_length\4\0\0\0\0",
            r"blk.0.ffn_gate.weight has shape \[288",
        ),
    ],
)
def test_a_foreign_file_gets_one_line(tmp_path, old, new, message):
    (tmp_path / "odd.gguf").write_bytes(path_of("qwen3", "F32").read_bytes().replace(old, new, 1))
    with pytest.raises(ValueError, match=message) as error:
        hotops.from_pretrained(tmp_path / "odd.gguf")
    assert "\n" not in str(error.value)
