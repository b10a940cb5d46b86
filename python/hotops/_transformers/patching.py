"""Chooses the modules to override, and accounts for all the others."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from hotops._layers import UnsupportedError
from hotops._layers.families import NAMES
from hotops._transformers import drafting, forward, generation, head_start, preparation
from hotops._transformers.generators import is_known_decoder, path_to_decoder
from hotops._transformers.inspection import head_obstacle
from hotops._transformers.provenance import names_in_method
from hotops._transformers.reading import Reading, read_decoder
from hotops._transformers.report import PatchReport
from hotops._transformers.subclassing import NOTES, override, shipped_class

_GENERATOR: dict[str, Callable[..., Any]] = {
    "forward": forward.generator_forward,
    "generate": head_start.generate,
    "_prepare_generation_config": preparation.merged_settings,
    "_prepare_cache_for_generation": preparation.add_cache,
    "_sample": generation.sample,
    "_beam_search": generation.beam_search,
    "_assisted_decoding": generation.assisted_decoding,
    "_get_candidate_generator": drafting.candidate_generator,
}


def install(model: nn.Module, may_be_meta: bool = False) -> PatchReport:
    names = {module: name or type(module).__name__ for name, module in model.named_modules()}
    replaced: Counter[str] = Counter()
    skipped: dict[str, str] = {}
    settled = set(filter(is_known_decoder, names))
    readings: dict[nn.Module, Reading] = {}

    for decoder in filter(is_known_decoder, names):
        try:
            _require_call_of_super(decoder)
            reading = read_decoder(decoder, may_be_meta)
        except UnsupportedError as reason:
            skipped[names[decoder]] = f"is left alone as a whole, because {reason}"
            continue
        prefix = "" if decoder is model else f"{names[decoder]}."
        skipped |= {prefix + name: reason for name, reason in reading.left.items()}
        if counts := reading.counts():
            override(decoder, forward=forward.decoder_forward, _apply=forward.decoder_apply)
            readings[decoder] = vars(decoder)[NOTES] = reading
            replaced.update(counts)

    for module in names:
        is_gemma = getattr(shipped_class(module), "__name__", "") in ("Gemma3Model", "Gemma4Model")
        if is_gemma and module.get_submodule("language_model") in readings:
            override(module, forward=forward.gemma_forward)
        if not (path := path_to_decoder(module)):
            continue
        head = module.get_submodule("lm_head")
        settled.add(head)
        if path[-1] not in readings:
            skipped[names[head]] = "is left alone with its decoder"
            continue
        override(module, **_GENERATOR)
        if why := head_obstacle(head, readings[path[-1]].like):
            skipped[names[head]] = why
        else:
            replaced["lm_head"] += 1

    which = "" if readings else f" of these families: {NAMES}"
    for module in _outside(model, settled):
        skipped[names[module]] = f"is no part of a language model{which}"
    return PatchReport(dict(replaced), skipped)


def _require_call_of_super(decoder: nn.Module) -> None:
    """A subclass that has a `forward` of its own reaches hotops' only through `super()`."""
    for cls in type(decoder).__mro__:
        if cls is shipped_class(decoder):
            return
        if "forward" in vars(cls) and "super" not in names_in_method(cls, "forward"):
            raise UnsupportedError(f"{cls.__name__}.forward is custom code")


def _outside(module: nn.Module, settled: set[nn.Module]) -> Iterator[nn.Module]:
    """The largest modules that contain nothing of `settled`."""
    if settled.isdisjoint(module.modules()):
        yield module
    elif module not in settled:
        for child in module.children():
            yield from _outside(child, settled)
