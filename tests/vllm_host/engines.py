"""Tiny checkpoints in vLLM's engine, judged by transformers' own code in float32."""

import random
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import tiny_models
from tiny_models import VOCABULARY, randomised, text_options

HYBRID = "qwen3_5_moe_text"
_EXPERT_WIDTHS = {
    "mixtral": "intermediate_size",
    "qwen3_moe": "moe_intermediate_size",
    HYBRID: "moe_intermediate_size",
}


class Checkpoint(NamedTuple):
    folder: str
    model: Any


def checkpoint(folder, family, **changes):
    if family in _EXPERT_WIDTHS:  # Later versions of vLLM refuse to build any others.
        changes |= {"hidden_size": 96, _EXPERT_WIDTHS[family]: 64}
    if family.startswith("qwen3_5"):
        model = _hybrid(family, changes)
    else:
        if family == "qwen2":  # vLLM's has no windows, and derives the head size.
            changes |= dict(use_sliding_window=False, layer_types=None, head_dim=12)
        model = tiny_models.build(family, **changes)
    model.save_pretrained(folder)
    return Checkpoint(str(folder), model)


def _hybrid(family, changes):
    """Qwen3.5's checkpoints are multimodal. vLLM redirects the auto classes to its own configs."""
    name = "Qwen3_5Moe" if family == HYBRID else "Qwen3_5"
    text = text_options(family, **changes)
    text["rope_parameters"]["mrope_interleaved"] = True
    vision = dict(depth=1, hidden_size=64, intermediate_size=16, num_heads=2)
    vision["out_hidden_size"] = text["hidden_size"]
    config = getattr(transformers, f"{name}Config")(text_config=text, vision_config=vision)
    model = getattr(transformers, f"{name}ForConditionalGeneration")
    return randomised(model._from_config(config, experts_implementation="eager"))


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
    llm = LLM(saved.folder, **defaults | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def report_of(llm):
    return llm.apply_model(lambda model: model.hotops_report)[0]


def prompts(lengths, seed=0):
    generator = random.Random(seed)
    return [generator.choices(range(1, VOCABULARY), k=length) for length in lengths]


def greedy(tokens, **options):
    return SamplingParams(temperature=0, max_tokens=tokens, detokenize=False, logprobs=0, **options)


def generate(llm, token_lists, tokens=12):
    requests = [{"prompt_token_ids": ids} for ids in token_lists]
    return llm.generate(requests, greedy(tokens), use_tqdm=False)


@torch.no_grad()
def assert_right(saved, outputs, tolerance=2e-4):
    """Each token is the likeliest after its own text, and has transformers' log-probability."""
    texts = [[*output.prompt_token_ids, *output.outputs[0].token_ids] for output in outputs]
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, texts)), batch_first=True)
    every_logprob = saved.model(ids, use_cache=False).logits.log_softmax(-1)
    for output, logprobs in zip(outputs, every_logprob, strict=True):
        tokens, theirs = output.outputs[0].token_ids, output.outputs[0].logprobs
        logprobs = logprobs[len(output.prompt_token_ids) - 1 :][: len(tokens)]
        actual = torch.tensor([row[id].logprob for id, row in zip(tokens, theirs, strict=True)])
        for expected in (logprobs[range(len(tokens)), tokens], logprobs.amax(-1)):
            torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
