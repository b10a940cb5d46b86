"""Gives a GPU the prompt before transformers has prepared the call, which takes milliseconds.

A head start is a guess: that the call is a plain one, and that the model is as it was. It writes
only to a workspace and runs no hook. The fast loop uses its result if the guess proves right, and
otherwise runs the prompt itself.
"""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache

from hotops._interrupts import then_always
from hotops._layers.obstacles import has_hooks
from hotops._transformers.cache import Past
from hotops._transformers.calling import CACHE, with_value
from hotops._transformers.fallback import check_context
from hotops._transformers.forward import run_layers
from hotops._transformers.inspection import code_obstacle
from hotops._transformers.masks import is_left_padded, read_mask
from hotops._transformers.prompts import Prompt
from hotops._transformers.provenance import survey_of
from hotops._transformers.reading import Reading
from hotops._transformers.subclassing import NOTES
from hotops._transformers.workspaces import Workspace, has_shelf, idle_shelf, on_device

# Apart from its options, these are the arguments of `generate` that a plain call may have.
_GIVEN = {"inputs", "input_ids", "attention_mask", "generation_config"}
_CALLBACKS = {"logits_processor", "stopping_criteria", "streamer", "tokenizer"}
# What transformers then passes on.
_PREPARED = {"attention_mask", "position_ids", CACHE, "use_cache", "logits_to_keep", "tokenizer"}
# Options that change how the prompt is run, and the value at which each does not.
_DETOURS = {
    "cache_implementation": "hybrid",
    "num_beams": 1,
    "num_return_sequences": 1,
    "output_attentions": False,
    "output_hidden_states": False,
    "prefill_chunk_size": None,
    "token_healing": False,
    "use_cache": True,
    "use_mtp": False,
}


@dataclass
class HeadStart:
    """What was assumed, on the host, and what came of it."""

    tokens: Tensor
    live: Tensor
    positions: Tensor
    states: Tensor  # of each sequence's last token, after the last norm
    aside: torch.cuda.Stream | None  # On it, transformers' reads do not wait for the prompt.

    def fits(
        self, model: Any, prompt: Tensor, live: Tensor | None, settings: Any, arguments: Any
    ) -> bool:
        """Whether transformers would now give the decoder just what it was given."""
        positions = arguments.get("position_ids")
        return (
            all(value is None or name in _PREPARED for name, value in arguments.items())
            and settings.prefill_chunk_size is None
            and not getattr(arguments[CACHE], "_is_user_defined", False)
            and not code_obstacle(model, survey_of(type(model), "_prefill", follow=False))
            and torch.equal(prompt.cpu(), self.tokens)
            and (bool(self.live.all()) if live is None else torch.equal(live, self.live))
            and getattr(positions, "shape", None) in (prompt.shape, prompt[:1].shape)
            and torch.equal(positions.cpu() * self.live, self.positions)
        )

    def rejoin(self) -> None:
        """Returns to the prompt's stream. It is harmless to repeat."""
        if self.aside is not None:
            self.aside.synchronize()
            torch.cuda.set_stream(torch.cuda.default_stream(self.aside.device))
            self.aside = None


_current: ContextVar[list[HeadStart] | None] = ContextVar("hotops_head_start", default=None)


def generate(model: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    run = partial(original, model, *args, **kwargs)
    decoder = model._modules.get("model")
    reading = vars(decoder).get(NOTES) if decoder is not None and has_shelf(decoder) else None
    if reading is None or len(args) > 1 or not _is_plain(model.generation_config, kwargs):
        return run()
    tokens = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    with on_device(reading.device):
        start = None
        with suppress(Exception):  # If the call itself is at fault, it raises the same again.
            start = _launch(decoder, reading, tokens, kwargs.get("attention_mask"))
        if start is None:
            return run()

        def run_aside() -> Any:
            if start.aside is not None:
                torch.cuda.set_stream(start.aside)
            return with_value(_current, [start], run)

        return then_always(run_aside, start.rejoin)


def claim() -> HeadStart | None:
    """The head start of the call under way, for the first to ask. That one has to `rejoin`."""
    unclaimed = _current.get()
    return unclaimed.pop() if unclaimed else None


def rejoin(start: HeadStart | None) -> None:
    if start is not None:
        start.rejoin()


def _is_plain(defaults: Any, kwargs: dict[str, Any]) -> bool:
    """Only a forecast, which spares most wrong guesses. `HeadStart.fits` decides."""
    given = {name: value for name, value in kwargs.items() if value is not None}
    options = vars(defaults)
    if given.keys() - options.keys() - _GIVEN - _CALLBACKS:
        return False
    sources = given, getattr(given.get("generation_config"), "__dict__", {}), options
    return all(
        source.get(name) in (None, usual) for source in sources for name, usual in _DETOURS.items()
    )


def _may_run_unchecked(reading: Reading) -> bool:
    """Whether a reading that is out of date could do nothing worse than give a wrong result."""
    called: tuple[Any, ...] = reading.embed, reading.rope.module
    return (
        reading.embed_layers is None
        and not reading.rope.depends_on_length  # such a rotary module remembers its positions
        and not any(has_hooks(module) or "forward" in vars(module) for module in called)
        and reading.watch.weights_are_in_place()
    )


def _launch(decoder: nn.Module, reading: Reading, tokens: Any, mask: Any) -> HeadStart | None:
    if type(tokens) is not Tensor or tokens.ndim != 2 or tokens.device != reading.device:
        return None
    check_context(reading.device, reading.dtype)
    sequences, length = tokens.shape
    with idle_shelf(decoder) as shelf, torch.no_grad():
        workspace = shelf.vacant_workspace(reading, sequences, length) if shelf else None
        if shelf is None or workspace is None or not _may_run_unchecked(reading):
            return None
        # This waits for the stream, so the call's inputs are complete for any other stream too.
        on_host, live = tokens.to("cpu", copy=True), read_mask(mask, sequences, length)
        least, most = map(int, on_host.aminmax())
        embed: Any = reading.embed
        if least < 0 or most >= len(embed.weight) or not is_left_padded(live):
            return None
        positions = (live.cumsum(1) - 1).clamp_(min=0)
        embeddings = reading.embedding_scale(embed(tokens))
        past = _empty_past(reading, workspace, sequences)
        prompt = Prompt(reading, None, workspace, shelf.recorder_for(False), padding_is_unseen=True)
        position_ids = positions.to(reading.device, non_blocking=True)
        (states,) = run_layers(reading, embeddings, position_ids, live, past, prompt)
        start = HeadStart(on_host, live, positions, states[:, -1].clone(), shelf.aside)
        workspace.head_start = start
        return start


def _empty_past(reading: Reading, workspace: Workspace, sequences: int) -> Past:
    """Nothing is ever committed to it, so one serves every head start."""
    if workspace.empty_past is None:
        assert workspace.home is not None
        past = Past(reading, DynamicCache(config=reading.config), sequences)
        past.settle_in(workspace.home)
        workspace.empty_past = past
    workspace.empty_past.clear_states()
    return workspace.empty_past
