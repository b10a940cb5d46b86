"""The adapter for transformers, which is imported only once a model is patched."""

from dataclasses import dataclass, field

from torch import nn

from hotops._transformers import graphs, subclassing


@dataclass
class PatchReport:
    """What `patch` did: how many blocks of each kind run on hotops, and why a module does not."""

    replaced: dict[str, int] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)


def patch(model: nn.Module) -> PatchReport:
    """Puts the language models within a transformers model on hotops' kernels, in place."""
    _require_module("patch", model)
    import transformers

    if tuple(int(part) for part in transformers.__version__.split(".")[:2]) < (5, 17):
        reason = f"needs transformers 5.17 or later, found {transformers.__version__}"
        return PatchReport(skipped={type(model).__name__: reason})

    from hotops._transformers.patching import install

    unpatch(model)
    return PatchReport(*install(model))


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. A model that is not patched stays as it is."""
    _require_module("unpatch", model)
    for module in model.modules():
        subclassing.restore(module)
        graphs.release(module)


def _require_module(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: model is a {type(model).__name__}, need a torch.nn.Module")
