"""What the decoding methods behind `generate` become on a patched model.

`generate` itself stays transformers': it has merged and checked every option when it calls these.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from hotops._layers import UnsupportedError
from hotops._transformers.cache import Past
from hotops._transformers.choosing import Chooser
from hotops._transformers.decoding import FastLoop, Head
from hotops._transformers.fallback import (
    announce,
    check_context,
    original_layers,
)
from hotops._transformers.families import path_to_decoder
from hotops._transformers.forward import CACHE, check_options, reusing
from hotops._transformers.graphs import recorder_for
from hotops._transformers.inspection import interception, obstacle
from hotops._transformers.masks import check_gaps, read_mask
from hotops._transformers.reading import Decoder, any_weight, read_decoder, read_projection
from hotops._transformers.rules import Choice, Stop, read_choice, read_stop
from hotops._transformers.subclassing import is_overridden
from hotops._transformers.transcript import Transcript

# How many steps the device may be ahead of the host, and so how many it may run past the end.
LAG = {"cpu": 0, "cuda": 3}

_OWN_LOOP = "transformers' own loop runs this generate call"
_RECORDS = ("output_scores", "output_logits", "output_hidden_states", "output_attentions")
_STEP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
# Arguments that the fast loop continues, or that concern the prompt alone.
_KNOWN_ARGUMENTS = (
    "attention_mask",
    "position_ids",
    CACHE,
    "use_cache",
    "logits_to_keep",
    "tokenizer",
    "inputs_embeds",
    "token_type_ids",
    "mm_token_type_ids",
    "mm_encoder_outputs",
    "pixel_values",
    "pixel_values_videos",
    "image_grid_thw",
    "video_grid_thw",
)


class _Plan(NamedTuple):
    decoder: Decoder
    head: Head
    choice: Choice
    stop: Stop
    live: Tensor | None
    keeps_cache: bool


def sample(
    model: Any,
    original: Callable[..., Any],
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **arguments: Any,
) -> Any:
    """Greedy search and sampling."""
    rules = (logits_processor, stopping_criteria, generation_config)
    mask = arguments.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2 and not mask[:, -1].all():
        with original_layers("a prompt ends in padding"):
            return original(model, input_ids, *rules, synced_gpus, streamer, **arguments)
    try:
        if synced_gpus:
            raise UnsupportedError("synced_gpus is set")
        plan = _plan(model, input_ids, *rules, arguments)
    except UnsupportedError as reason:
        announce(model, _OWN_LOOP, reason)
    else:
        return _generate(model, plan, input_ids, generation_config, streamer, arguments)
    return original(model, input_ids, *rules, synced_gpus, streamer, **arguments)


def beam_search(model: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    announce(model, _OWN_LOOP, "num_beams is set")
    return original(model, *args, **kwargs)


def assisted_decoding(model: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    announce(model, _OWN_LOOP, "decoding is assisted")
    return original(model, *args, **kwargs)


def _plan(
    model: Any,
    prompt: Tensor,
    processors: Any,
    criteria: Any,
    settings: Any,
    arguments: dict[str, Any],
) -> _Plan:
    """Raises unless the fast loop honours every option. Changes nothing."""
    decoder, head = _read_model(model)
    check_context(decoder.device, decoder.dtype)
    check_options(decoder.module.config, arguments, _KNOWN_ARGUMENTS)
    if settings.return_dict_in_generate:
        check_options(None, {name: getattr(settings, name) for name in _RECORDS}, ())
    cache = arguments.get(CACHE)
    if cache is None or not arguments["use_cache"]:
        raise UnsupportedError("use_cache is off")
    if settings.is_assistant:
        raise UnsupportedError("the model assists another")

    sequences, length = prompt.shape
    choice = read_choice(processors, settings.do_sample, length)
    stop = read_stop(criteria, settings._pad_token_tensor, length)
    keeps_cache = settings.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
    if stop.strings and keeps_cache:
        raise UnsupportedError("stop_strings is set and the cache is kept")

    cached = Past(decoder, cache, sequences).length
    live = None
    if (mask := arguments.get("attention_mask")) is not None:
        embeddings = arguments.get("inputs_embeds")
        given = length if embeddings is None else embeddings.shape[1]
        # The input holds either the whole prompt, or only what the cache does not.
        is_whole = given > cached and getattr(mask, "shape", None) == (sequences, given)
        live = read_mask(mask, sequences, given if is_whole else cached + given)
        check_gaps(decoder, live, 0, live.shape[1] + stop.max_new_tokens)
    return _Plan(decoder, head, choice, stop, live, bool(keeps_cache))


def _read_model(model: Any) -> tuple[Decoder, Head]:
    path = path_to_decoder(model)
    if not path or not is_overridden(path[-1]):
        raise UnsupportedError("the decoder is not patched")
    for module in path:
        if reason := interception(module):
            raise UnsupportedError(f"{type(module).__name__} {reason}")
    for name in _STEP_METHODS:
        if name in vars(model):
            raise UnsupportedError(f"{name} is replaced")
    if reason := obstacle(model.lm_head, any_weight(path[-1])):
        raise UnsupportedError(f"lm_head {reason}")
    softcap = getattr(model.config, "final_logit_softcapping", None)
    is_gemma = type(model).__name__.startswith("Gemma")
    head = Head(read_projection(model.lm_head), softcap if is_gemma else None)
    return read_decoder(path[-1]), head


def _generate(
    model: Any, plan: _Plan, prompt: Tensor, settings: Any, streamer: Any, arguments: dict[str, Any]
) -> Any:
    decoder, cache = plan.decoder, arguments[CACHE]
    with reusing(decoder):
        logits = model._prefill(prompt, settings, arguments).logits[:, -1]
    logits = logits.clone(memory_format=torch.contiguous_format)
    past = Past(decoder, cache, len(prompt))
    # Such a rotary module reads the position on the host, and remembers the largest.
    lag = 0 if decoder.rope.depends_on_length else LAG[decoder.device.type]
    with recorder_for(model, decoder.device) as recorder:
        transcript = Transcript(plan.stop, prompt, streamer, decoder.device, lag)
        FastLoop(
            decoder,
            plan.head,
            past,
            read_mask(None, len(prompt), past.length) if plan.live is None else plan.live,
            arguments["position_ids"][..., -1:].to(decoder.device),
            # What follows a sequence's end matters only to a cache that someone will see.
            Chooser(plan.choice, plan.stop if plan.keeps_cache else None, prompt, logits),
            plan.stop,
            transcript,
            recorder,
        ).run(logits)
    if plan.keeps_cache:
        past.shrink()
    if streamer is not None:
        streamer.end()
    sequences: Any = transcript.sequences()
    if settings.return_dict_in_generate:
        return GenerateDecoderOnlyOutput(sequences=sequences, **{CACHE: cache})
    return sequences
