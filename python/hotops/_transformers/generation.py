"""What the decoding methods behind `generate` become on a patched model.

transformers' `generate` has merged and checked every option when it calls these.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.generation.utils import GenerateDecoderOnlyOutput

from hotops._layers import DeltaNet, Projection, UnsupportedError
from hotops._transformers.cache import Past
from hotops._transformers.callbacks import Criteria, Scoring
from hotops._transformers.calling import CACHE, Call, call_module
from hotops._transformers.choosing import Chooser
from hotops._transformers.decoding import FastLoop, Head, first_stretch
from hotops._transformers.drafters import Drafter, find_drafter
from hotops._transformers.fallback import announce, check_context
from hotops._transformers.forward import check_options
from hotops._transformers.generators import path_to_decoder
from hotops._transformers.head_start import HeadStart, claim, rejoin
from hotops._transformers.inspection import code_obstacle, head_obstacle
from hotops._transformers.masks import check_windows, is_left_padded, read_mask
from hotops._transformers.prompts import Prompt
from hotops._transformers.provenance import names_in_method, survey_of
from hotops._transformers.reading import Reading, current_reading
from hotops._transformers.rounds import is_synthetic
from hotops._transformers.rules import Stop, read_choice, read_stop, split_processors
from hotops._transformers.speculation import Speculation
from hotops._transformers.subclassing import is_overridden, shipped_class
from hotops._transformers.transcript import Transcript
from hotops._transformers.workspaces import Need, Workspace, workspace_for

# How many steps the device may be ahead of the host, and so how many it may run past the end.
LAG = {"cpu": 0, "cuda": 3}

_OWN_LOOP = "transformers' own loop runs this generate call"
_RECORDED_BY_HOOKS = ("output_hidden_states", "output_attentions")
# What transformers' loop calls at every step, and the fast loop does not.
_STEP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_sample")
_CALLS = ("forward", "__call__")
# Config values that a generating class reads, and that the fast loop follows or does not need.
_HEAD_SETTINGS = {"final_logit_softcapping", "router_aux_loss_coef"}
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
    "second_per_grid_ts",
    "image_sizes",
    "image_position_ids",
    "video_position_ids",
    "num_frames_per_video",
    "input_features",
    "input_features_mask",
    "vision_feature_layer",
    "vision_feature_select_strategy",
)
# Arguments of transformers' loop with drafts that do not reach the model.
_ASSISTED_ARGUMENTS = (
    "logits_processor",
    "stopping_criteria",
    "generation_config",
    "synced_gpus",
    "streamer",
    "inputs_tensor",
    "assistant_model",
    "assistant_tokenizer",
    "tokenizer",
)


class _Plan(NamedTuple):
    decoder: nn.Module
    reading: Reading
    head: Head
    stop: Stop
    live: Tensor | None
    need: Need
    keeps_cache: bool
    past: Past  # as the call found it
    drafter: Drafter | None = None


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
    try:
        if synced_gpus:
            raise UnsupportedError("synced_gpus is set")
        plan = _plan(model, input_ids, stopping_criteria, generation_config, arguments)
    except UnsupportedError as reason:
        _step_aside(model, reason)
    else:
        return _generate(
            model, plan, input_ids, logits_processor, generation_config, streamer, arguments
        )
    rules = (logits_processor, stopping_criteria, generation_config)
    return original(model, input_ids, *rules, synced_gpus, streamer, **arguments)


def beam_search(model: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _step_aside(model, "num_beams is set")
    return original(model, *args, **kwargs)


def assisted_decoding(
    model: Any, original: Callable[..., Any], input_ids: Tensor, **given: Any
) -> Any:
    """Greedy search and sampling, with drafts."""
    arguments, settings = dict(given), given["generation_config"]
    own = {name: arguments.pop(name, None) for name in _ASSISTED_ARGUMENTS}
    try:
        for name in ("synced_gpus", "assistant_tokenizer"):
            if own[name]:
                raise UnsupportedError(f"{name} is set")
        plan = _plan(model, input_ids, own["stopping_criteria"], settings, arguments)
        _check_drafting(plan)
        plan = plan._replace(drafter=find_drafter(model, settings, own["assistant_model"]))
    except UnsupportedError as reason:
        _step_aside(model, reason)
    else:
        processors, streamer = own["logits_processor"], own["streamer"]
        return _generate(model, plan, input_ids, processors, settings, streamer, arguments)
    return original(model, input_ids, **given)


def _step_aside(model: Any, reason: object) -> None:
    rejoin(claim())
    announce(model, _OWN_LOOP, reason)


def _check_drafting(plan: _Plan) -> None:
    # In either case, a rejected draft would be noticed.
    if plan.reading.left or not isinstance(plan.head.projection, Projection):
        raise UnsupportedError("decoding is assisted, and a module runs its own code")
    if plan.reading.rope.depends_on_length:
        raise UnsupportedError("decoding is assisted, and the rope scaling is dynamic")
    for mixer, _ in plan.reading.decoder.layers:
        if isinstance(mixer, DeltaNet) and not mixer.takes_drafts:
            raise UnsupportedError("decoding is assisted, and a convolution is too wide for that")


def _plan(
    model: Any, prompt: Tensor, criteria: Any, settings: Any, arguments: dict[str, Any]
) -> _Plan:
    """Raises unless the fast loop honours every option. Changes nothing."""
    decoder, reading = _read_model(model)
    check_context(reading.device, reading.dtype)
    check_options(reading.config, arguments, _KNOWN_ARGUMENTS)
    if settings.return_dict_in_generate:
        check_options(None, {name: getattr(settings, name) for name in _RECORDED_BY_HOOKS}, ())
    cache = arguments.get(CACHE)
    if cache is None or not arguments["use_cache"]:
        raise UnsupportedError("use_cache is off")
    if settings.is_assistant:
        raise UnsupportedError("the model assists another")

    sequences, length = prompt.shape
    stop = read_stop(criteria, settings._pad_token_tensor, length)
    past = Past(reading, cache, sequences)
    if reading.family.restarts_cache:
        original = reading.config.original_max_position_embeddings
        if length <= original < length + stop.max_new_tokens - 1:
            raise UnsupportedError(f"the model starts over when the text passes {original} tokens")
    embeddings = arguments.get("inputs_embeds")
    given = length if embeddings is None else embeddings.shape[1]
    live, columns = None, past.length + given
    if (mask := arguments.get("attention_mask")) is not None:
        # The input holds either the whole prompt, or only what the cache does not.
        if given > past.length and getattr(mask, "shape", None) == (sequences, given):
            columns = given
        live = read_mask(mask, sequences, columns)
        if not is_left_padded(live):
            check_windows(reading.decoder, live.shape[1] + stop.max_new_tokens)
    keeps_cache = settings.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
    need = Need(sequences, columns, min(stop.max_new_tokens, past.affordable_columns()))
    head = _read_head(model, reading)
    return _Plan(decoder, reading, head, stop, live, need, bool(keeps_cache), past)


def _read_model(model: Any) -> tuple[nn.Module, Reading]:
    """Raises if transformers' loop would run any code at each step that the fast loop would not."""
    path = path_to_decoder(model)
    if not path or not is_overridden(path[-1]):
        raise UnsupportedError("the decoder is not patched")
    for module in path:
        methods = (*_CALLS, *_STEP_METHODS) if module is model else _CALLS
        if reason := code_obstacle(module, survey_of(type(module), *methods, follow=False)):
            raise UnsupportedError(f"{type(module).__name__} {reason}")
    reading = current_reading(path[-1])
    if reading.foreign_layer_types:
        raise UnsupportedError(f"a layer keeps its own cache: {reading.first_obstacle()}")
    return path[-1], reading


def _read_head(model: Any, reading: Reading) -> Head:
    cls = shipped_class(model)
    names = names_in_method(cls, "forward")
    for name in sorted(reading.family.unexplained(reading.config) & names - _HEAD_SETTINGS):
        raise UnsupportedError(f"{cls.__name__} reads the config's {name}, which is unknown")
    softcap = reading.config.final_logit_softcapping if "final_logit_softcapping" in names else None
    is_divided = reading.family.multipliers and "logits_scaling" in names
    divisor = model.config.logits_scaling if is_divided else None
    head = model.lm_head
    if head_obstacle(head, reading.like):  # the prompt's forward announces it
        return Head(partial(call_module, head), softcap, divisor)
    biases = [] if head.bias is None else [head.bias]
    return Head(Projection([head.weight], biases), softcap, divisor)


def _lag(plan: _Plan, sequences: int) -> int:
    """0 wherever someone would notice a step past the end of a sequence."""
    reading, stop = plan.reading, plan.stop
    if plan.drafter or reading.left or not isinstance(plan.head.projection, Projection):
        return 0
    if reading.rope.depends_on_length:  # such a rotary module remembers the largest position
        return 0
    if stop.criteria and plan.keeps_cache:
        # The device does not know of a criterion's verdict, so it would neither pad nor freeze.
        has_states = any(isinstance(layer.mixer, DeltaNet) for layer in reading.decoder.layers)
        if has_states or sequences > 1:
            return 0
    return LAG[reading.device.type]


def _may_draft_ahead(plan: _Plan, sequences: int) -> bool:
    """A returned cache must hold the same columns of every sequence, and none past the end."""
    stop = plan.stop
    if sequences == 1:
        # A CPU has no launches to save, and its host knows when there is nothing to look up.
        is_worthwhile = plan.reading.device.type != "cpu" or is_synthetic()
        return is_worthwhile and not (plan.keeps_cache and stop.criteria)
    may_end_early = stop.criteria or stop.eos_tokens or stop.deadline < math.inf
    return not (plan.keeps_cache and may_end_early)


def _usable(start: HeadStart | None, fits: bool, workspace: Workspace) -> HeadStart | None:
    """A change to the model makes a new workspace, and any other call overwrites the home."""
    occupant, workspace.head_start = workspace.head_start, None
    if start is None or occupant is not start:
        return None
    workspace.defeats_head_starts = not fits
    return start if fits else None


def _generate(
    model: Any,
    plan: _Plan,
    prompt: Tensor,
    processors: Any,
    settings: Any,
    streamer: Any,
    arguments: dict[str, Any],
) -> Any:
    reading, stop, drafter = plan.reading, plan.stop, plan.drafter
    sequences, length = prompt.shape
    # Reading these may wait for a GPU, so it comes before the GPU is given the prompt.
    called, read = split_processors(processors, length)
    choice = read_choice(read, settings.do_sample, length)
    wants_scores = bool(settings.return_dict_in_generate and settings.output_scores)
    wants_logits = bool(settings.return_dict_in_generate and settings.output_logits)
    scoring = None
    if called or wants_scores or wants_logits:
        scoring = Scoring(prompt, called, read, wants_scores, wants_logits)

    start = claim()
    is_native = isinstance(plan.head.projection, Projection)
    reads_states = drafter is not None and drafter.reads_states
    fits = start is not None and start.fits(model, prompt, plan.live, settings, arguments)
    rejoin(start)

    runs_alone = scoring is None and drafter is None
    with workspace_for(plan.decoder, reading, plan.need, runs_alone) as (workspace, recorder):
        states: list[Tensor] = []
        cache = arguments[CACHE]
        if start := _usable(start, fits and is_native and not reads_states, workspace):
            logits, past, live = plan.head.of_states(start.states), plan.past, start.live
        else:
            may_skip = (plan.live is None or is_left_padded(plan.live)) and not reading.left
            collected = states if reads_states else None
            ahead = first_stretch(plan.past, plan.need.prompt_columns, stop.max_new_tokens)
            outputs = Prompt(reading, cache, workspace, recorder, may_skip, collected, ahead).feed(
                partial(model._prefill, prompt, settings, arguments)
            )
            logits, cache = outputs.logits[:, -1], outputs[CACHE]  # Phi-3 may have made a new one.
            del outputs
            dtype, dense = reading.dtype if is_native else logits.dtype, torch.contiguous_format
            logits = logits.to(reading.device, dtype, copy=True, memory_format=dense)
            past = Past(reading, cache, sequences, workspace.home)
            live = read_mask(None, sequences, past.length) if plan.live is None else plan.live
        logits, lag = workspace.step.fixed("logits", logits), _lag(plan, sequences)

        # What follows a sequence's end matters only if someone will see it.
        ends = stop if plan.keeps_cache or called or drafter else None
        chooser = Chooser(
            choice, ends, prompt, logits.float() if called else logits, workspace.step
        )
        criteria = None
        if stop.criteria:
            scores = None if scoring is None else scoring.scores
            criteria = Criteria(stop.criteria, prompt, scores, lag > 0)
        transcript = Transcript(chooser, stop, criteria, prompt, streamer, lag)
        loop = FastLoop(
            reading,
            plan.head,
            logits,
            past,
            live,
            arguments["position_ids"][..., -1:].to(reading.device),
            chooser,
            scoring,
            stop,
            transcript,
            workspace,
            recorder,
        )
        drafting = None
        if drafter:
            may_run_ahead = scoring is None and _may_draft_ahead(plan, sequences)
            drafting = Speculation(loop, drafter, prompt, states, may_run_ahead)
        loop.choose_first()
        if start and (stop.max_new_tokens > 1 or plan.keeps_cache):
            assert workspace.home is not None
            past.take_over(workspace.home, length)
        Call(sequences).run(partial(loop.run, drafting))
        if plan.keeps_cache:
            past.hand_over()
    if streamer is not None:
        streamer.end()
    tokens: Any = transcript.sequences()
    if not settings.return_dict_in_generate:
        return tokens
    records = {} if scoring is None else scoring.records(len(transcript))
    return GenerateDecoderOnlyOutput(sequences=tokens, **records, **{CACHE: cache})
