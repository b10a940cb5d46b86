"""Tiny checkpoints in vLLM's engine, judged by transformers' own code in float32."""

import random
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
import transformers
import vllm
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.platforms import current_platform

import hotops
import tiny_models
from hotops._vllm import releases
from hotops._vllm.report import WHOLE
from loading.quantised_samples import SAMPLES
from tiny_models import VOCABULARY, randomised, text_options

ON_CUDA = current_platform.is_cuda()
HAS_LIBRARIES = any(Path(vllm.__file__).parent.glob("_C*.so"))
HAS_RUNNER = current_platform.device_type in releases.installed().runner_platforms
cuda_only = pytest.mark.skipif(not ON_CUDA, reason="needs vLLM's CUDA build")
cpu_only = pytest.mark.skipif(ON_CUDA or not HAS_LIBRARIES, reason="needs vLLM's CPU build")
packs_weights = pytest.mark.skipif(
    not releases.installed().packs_weights, reason="this vLLM keeps its own kernels"
)
with_libraries = pytest.mark.skipif(not HAS_LIBRARIES, reason="needs vLLM's own kernels")

PLAIN_ACTIVATIONS = dict(
    additional_config=dict(hotops_int8_activations=False, hotops_fp8_activations=False)
)

HYBRID = "qwen3_5_moe_text"
_EXPERT_WIDTHS = {
    "mixtral": "intermediate_size",
    "qwen3_moe": "moe_intermediate_size",
    "qwen2_moe": "moe_intermediate_size",
    "qwen3_next": "moe_intermediate_size",
    "qwen3_vl_moe_text": "moe_intermediate_size",
    HYBRID: "moe_intermediate_size",
}
_MULTIMODAL = {
    "qwen2_5_vl_text": "Qwen2_5_VL",
    "qwen3_5_text": "Qwen3_5",
    "qwen3_vl_text": "Qwen3VL",
    "qwen3_vl_moe_text": "Qwen3VLMoe",
    HYBRID: "Qwen3_5Moe",
}
_VISION_MARKS = {
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
}
_SPECIAL_WORDS = ["<think>", "</think>", *_VISION_MARKS.values()]
_WORDS = [*map(str, range(VOCABULARY - len(_SPECIAL_WORDS))), *_SPECIAL_WORDS]


class Checkpoint(NamedTuple):
    folder: str
    model: Any


def checkpoint(folder, family, **changes):
    if family in _EXPERT_WIDTHS:  # Later versions of vLLM refuse to build any others.
        changes = {"hidden_size": 96, _EXPERT_WIDTHS[family]: 64} | changes
    if family in _MULTIMODAL:
        model = _multimodal(family, changes)
    else:
        if family in ("qwen2", "qwen2_moe"):  # vLLM's has no windows, and derives the head size.
            head_dim = text_options(family, **changes)["hidden_size"] // 6
            changes |= dict(use_sliding_window=False, layer_types=None, head_dim=head_dim)
        if family == "gemma2":  # On CUDA, vLLM builds no smaller heads with a soft cap.
            changes["head_dim"] = 32
        model = tiny_models.build(family, **changes)
    model.save_pretrained(folder)
    return Checkpoint(str(folder), model)


def quantised(name):
    """One of the quantisers' samples. Other tests hold its packed weights to their meaning."""
    plain = dict(int8_activations=False, fp8_activations=False)
    model = hotops.from_pretrained(SAMPLES / name, dtype=torch.float32, **plain)
    hotops.unpatch(model)
    return Checkpoint(str(SAMPLES / name), model)


def twice_as_deep(family):
    """The last layer only decodes, so this gives each kind of layer a prefill too."""
    kinds = text_options(family).get("layer_types")
    return dict(num_hidden_layers=4) | (dict(layer_types=2 * kinds) if kinds else {})


def _multimodal(family, changes):
    """vLLM redirects the auto classes to its own configs."""
    name, text = _MULTIMODAL[family], text_options(family, **changes)
    vision = dict(depth=1, hidden_size=64, intermediate_size=16, num_heads=2, patch_size=16)
    if family == "qwen2_5_vl_text":  # vLLM's has no windows.
        text |= dict(use_sliding_window=False, layer_types=None)
    else:
        text["rope_parameters"]["mrope_interleaved"] = True
    if family.startswith("qwen3_vl"):
        text |= dict(attention_bias=False, norm_topk_prob=True)  # vLLM's o_proj has no bias.
        vision |= dict(depth=2, deepstack_visual_indexes=[0, 1])
    vision["out_hidden_size"] = text["hidden_size"]
    marks = {f"{mark}_token_id": _WORDS.index(word) for mark, word in _VISION_MARKS.items()}
    config = getattr(transformers, f"{name}Config")(text_config=text, vision_config=vision, **marks)
    model = getattr(transformers, f"{name}ForConditionalGeneration")
    return randomised(model._from_config(config, experts_implementation="eager"))


def _tokenizer(special_words, **names):
    """Its words are the ids, but for the special ones."""
    words = [*map(str, range(VOCABULARY - len(special_words))), *special_words]
    tokenizer = Tokenizer(WordLevel({word: index for index, word in enumerate(words)}, "0"))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    tokenizer.add_special_tokens(special_words)
    return transformers.TokenizersBackend(tokenizer_object=tokenizer, **names)


def tokenizer_with(*words, **marks):
    return _tokenizer([*words, *marks.values()], extra_special_tokens=marks)


def save_processor(saved):
    """Of any of the multimodal Qwen models."""
    patches = dict(patch_size=16, size=dict(shortest_edge=32 * 32, longest_edge=128 * 128))
    names = "Qwen3VL", "Qwen3VL"
    if saved.model.config.model_type == "qwen2_5_vl":
        names = "Qwen2_5_VL", "Qwen2VL"
    processor = getattr(transformers, f"{names[0]}Processor")(
        transformers.Qwen2VLImageProcessor(**patches),
        _tokenizer(_SPECIAL_WORDS),
        getattr(transformers, f"{names[1]}VideoProcessor")(**patches),
    )
    processor.save_pretrained(saved.folder)
    return processor


@contextmanager
def engine(saved, **options):
    defaults = dict(
        dtype="float32",
        skip_tokenizer_init=True,
        language_model_only=True,
        max_model_len=160,
        max_num_batched_tokens=128,
        max_num_seqs=16,
        block_size=32,
        kv_cache_memory_bytes=8 << 20,
    )
    if ON_CUDA:
        defaults["gpu_memory_utilization"] = 0.01  # Tests share the card.
        type(current_platform)._global_graph_pool = None  # It ended with the last engine's graphs.
    else:
        defaults["enforce_eager"] = True
    with ExitStack() as stack:
        stack.callback(cleanup_dist_env_and_memory)
        llm = LLM(saved.folder, **defaults | options)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def report_of(llm):
    return llm.apply_model(lambda model: model.hotops_report)[0]


def assert_all_ours(llm):
    report = report_of(llm)
    assert WHOLE not in report.left, report.left
    assert not report.modules_left


def prompts(lengths, seed=0):
    generator = random.Random(seed)
    return [generator.choices(range(1, VOCABULARY), k=length) for length in lengths]


def greedy(tokens, **options):
    return SamplingParams(temperature=0, max_tokens=tokens, detokenize=False, logprobs=0, **options)


def generate(llm, token_lists, tokens=12):
    requests = [{"prompt_token_ids": ids} for ids in token_lists]
    return llm.generate(requests, greedy(tokens), use_tqdm=False)


def logprobs_of(output):
    return [(id, x.logprob) for row in output.outputs[0].logprobs for id, x in row.items()]


@torch.no_grad()
def assert_right(saved, outputs, tolerance=2e-4, is_greedy=True):
    """Each token is the likeliest after its own text, and has transformers' log-probability."""
    texts = [[*output.prompt_token_ids, *output.outputs[0].token_ids] for output in outputs]
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, texts)), batch_first=True)
    every_logprob = saved.model(ids, use_cache=False).logits.log_softmax(-1)
    for output, logprobs in zip(outputs, every_logprob, strict=True):
        tokens, theirs = output.outputs[0].token_ids, output.outputs[0].logprobs
        logprobs = logprobs[len(output.prompt_token_ids) - 1 :][: len(tokens)]
        actual = torch.tensor([row[id].logprob for id, row in zip(tokens, theirs, strict=True)])
        for expected in (logprobs[range(len(tokens)), tokens], *[logprobs.amax(-1)] * is_greedy):
            torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
