"""Chooses the modules to override, and accounts for all the others."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from hotops._layers import MLP, Attention, DeltaNet, MixtureOfExperts, UnsupportedError
from hotops._transformers import families, forward, generation
from hotops._transformers.inspection import obstacle, obstacles
from hotops._transformers.reading import any_weight, read_decoder
from hotops._transformers.subclassing import override

_KINDS = {Attention: "attention", DeltaNet: "delta_net", MLP: "mlp", MixtureOfExperts: "moe"}


def install(model: nn.Module) -> tuple[dict[str, int], dict[str, str]]:
    """Patches `model`. Returns the blocks replaced, by kind, and the modules skipped, with why."""
    names = {module: name or type(module).__name__ for name, module in model.named_modules()}
    replaced: Counter[str] = Counter()
    skipped: dict[str, str] = {}
    decoders = [module for module in names if families.family_of(module)]
    settled = set(decoders)
    patched = set()

    for decoder in decoders:
        try:
            layers = read_decoder(decoder).layers
        except UnsupportedError as reason:
            skipped[names[decoder]] = f"left alone as a whole, because {reason}"
            prefix = "" if decoder is model else f"{names[decoder]}."
            skipped |= {prefix + name: why for name, why in obstacles(decoder, any_weight(decoder))}
            continue
        override(decoder, forward=forward.decoder_forward)
        patched.add(decoder)
        replaced.update(_KINDS[type(block)] for layer in layers for block in layer)
        replaced["rms_norm"] += sum("RMSNorm" in type(m).__name__ for m in decoder.modules())

    for module in names:
        is_gemma3 = families.class_name(module) == "Gemma3Model"
        if is_gemma3 and module.get_submodule("language_model") in patched:
            override(module, forward=forward.gemma3_forward)
        if not (path := families.path_to_decoder(module)):
            continue
        head = module.get_submodule("lm_head")
        settled.add(head)
        if path[-1] not in patched:
            skipped[names[head]] = "left alone with its decoder"
            continue
        override(
            module,
            forward=forward.generator_forward,
            _sample=generation.sample,
            _beam_search=generation.beam_search,
            _assisted_decoding=generation.assisted_decoding,
        )
        if why := obstacle(head, any_weight(path[-1])):
            skipped[names[head]] = why
        else:
            override(head, forward=forward.head_forward)
            replaced["lm_head"] += 1

    for module in _outside(model, settled):
        skipped[names[module]] = f"is no part of a language model of {families.NAMES}"
    return dict(replaced), skipped


def _outside(module: nn.Module, settled: set[nn.Module]) -> Iterator[nn.Module]:
    """The largest modules that contain nothing of `settled`."""
    if settled.isdisjoint(module.modules()):
        yield module
    elif module not in settled:
        for child in module.children():
            yield from _outside(child, settled)
