"""Models to run: a checkpoint, or a well-known shape with random weights."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from hotops._loading.assembly import (
    by_rows,
    empty_model,
    quantize_in_place,
    set_weight,
    with_packed_weights,
)
from hotops._loading.draft import DraftWeights, offer_draft_layer, set_parameter
from hotops._loading.routes import load_packed, open_checkpoint, split_gguf_name
from hotops._measuring.random_packed import SPREAD, RandomPacked
from hotops._models.adapters import base_of, is_adapter, tokenizer_of, with_adapter
from hotops._models.diagnosis import diagnose
from hotops._models.recipes import Kind, Recipe, recipe_of
from hotops._models.shapes import SHAPES, for_text, shape_config
from hotops._transformers import PatchReport, patch_quietly
from hotops._transformers.drafting import DRAFT

_CHECKPOINT = "a folder, a GGUF file or a name on the Hub"

_auto_model: Any = transformers.AutoModelForCausalLM


def find_model(
    name: str,
    device: str | torch.device,
    dtype: torch.dtype | None = None,
    layers: int | None = None,
    quantize: str | None = None,
) -> Any:
    """An unpatched model: one of `SHAPES`, perhaps cut to `layers`, or else a checkpoint."""
    if config := shape_config(name, layers):
        if quantize and recipe_of(config):
            raise ValueError(f"quantize is {quantize!r}, but {name} is quantised already")
        model = random_model(for_text(config), torch.device(device), dtype or torch.bfloat16)
        return quantize_in_place(model, quantize) if quantize else model
    with loading(name, f"a built-in shape ({', '.join(SHAPES)}), {_CHECKPOINT}"):
        if dtype is None and split_gguf_name(name)[1] is None:
            dtype = torch.bfloat16
        return load_checkpoint(name, torch.device(device), dtype or "auto", quantize)


def find_tokenizer(name: str) -> Any:
    """That of the checkpoint which `find_model` loads."""
    if name.lower() in SHAPES:
        raise ValueError(f"{name} has random weights and no tokenizer; name a checkpoint")
    with loading(name):
        base = base_of(name)
        if split_gguf_name(base)[1] and (checkpoint := open_checkpoint(base)):
            return checkpoint.tokenizer()
        return transformers.AutoTokenizer.from_pretrained(tokenizer_of(name))


@contextmanager
def loading(name: str, expected: str = _CHECKPOINT) -> Iterator[None]:
    """Says which model failed to load; the libraries that read one raise all kinds of errors."""
    try:
        yield
    except Exception as error:
        cause = diagnose(name, error)
        raise ValueError(f"cannot load {name!r}, which should be {expected}: {cause}") from error


def load_checkpoint(
    name: str, device: torch.device, dtype: torch.dtype | str, quantize: str | None = None
) -> Any:
    if is_adapter(name):
        base = base_of(name)
        with loading(base):
            model = load_checkpoint(base, device, dtype, quantize)
        return with_adapter(model, name)
    if checkpoint := open_checkpoint(name, quantize):
        return load_packed(checkpoint, quantize, None, {"dtype": dtype, "device_map": device})
    # Not by `device_map`, which transformers takes only beside accelerate.
    return _auto_model.from_pretrained(name, dtype=dtype).to(device).eval()


def random_model(config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    recipe = recipe_of(config)
    empty = empty_model(copy.deepcopy(config), device, dtype, None)
    _require_room(weight_bytes_under(recipe, empty), device)
    torch.manual_seed(0)
    if recipe:
        model = _filled(empty, recipe, device, dtype)
    else:
        with device:
            model = _auto_model.from_config(config, dtype=dtype).eval()
    if not config.tie_word_embeddings:
        torch.nn.init.normal_(model.get_input_embeddings().weight, std=embedding_spread(config))
    return model


def _filled(model: Any, recipe: Recipe, device: torch.device, dtype: torch.dtype) -> Any:
    weights = dict(model.named_parameters())
    for name, like in weights.items():
        if not recipe.kind_of(name):
            set_weight(model, name, torch.empty_like(like, device=device))
    model.apply(model._init_weights)  # The weights to be packed are still on the meta device.
    packed = RandomPacked(device, dtype)
    for name in weights:
        if kind := recipe.kind_of(name):
            set_random_packed(model, name, packed, kind)
    return with_packed_weights(model)


def set_random_packed(model: Any, name: str, packed: RandomPacked, kind: Kind) -> None:
    like = by_rows(model.config, name, model.get_parameter(name))
    set_weight(model, name, by_rows(model.config, name, packed.like(name, kind, like)))


class _RandomDraft(DraftWeights):
    def _filled(self, layer: torch.nn.Module, model: Any) -> torch.nn.Module:
        recipe, packed = recipe_of(model.config), RandomPacked(model.device, model.dtype)
        for name, like in list(layer.named_parameters()):
            if kind := recipe and recipe.kind_of(name):
                weight: torch.Tensor = packed.like(name, kind, like)
            else:
                weight = torch.empty_like(like, device=model.device, dtype=model.dtype)
                weight.normal_(mean=weight.ndim == 1, std=SPREAD)
            set_parameter(layer, name, weight)
        return layer


def offer_any_draft_layer(model: Any, name: str, quantize: str | None) -> None:
    """For a model from `find_model`: its checkpoint's MTP layer, or a random one for a shape."""
    if name.lower() in SHAPES:
        vars(model)[DRAFT] = _RandomDraft(None, quantize)
    else:
        offer_draft_layer(model, base_of(name), quantize, None, {})


def embedding_spread(config: Any) -> float:
    """Unless a token outweighs what the layers add to it, all tokens go to the same experts."""
    is_tied = getattr(config, "tie_word_embeddings", False)  # Qwen3-VL's decoder does not say.
    return 0.02 if is_tied else float(config.num_hidden_layers**0.5)


def weight_bytes(model: torch.nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def weight_bytes_under(recipe: Recipe | None, model: torch.nn.Module) -> int:
    """What a plain model's weights would take if `recipe` packed them."""
    packed, total = RandomPacked(torch.device("cpu"), torch.float32), 0
    for name, weight in model.named_parameters():
        kind = recipe and recipe.kind_of(name)
        total += packed.nbytes(kind, *weight.shape) if kind else weight.nbytes
    return total


def _require_room(needed: int, device: torch.device) -> None:
    if device.type == "cuda":
        room = torch.cuda.get_device_properties(device).total_memory
    else:
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > room:
        raise ValueError(
            f"the weights take {needed / 2**30:.1f} GiB, but {device} has {room / 2**30:.1f}; "
            "try --layers"
        )


def require_patch(model: torch.nn.Module) -> PatchReport:
    """Patches a model, or says why none of it would run on hotops."""
    report = patch_quietly(model)
    if not report.replaced:
        module, reason = next(iter(report.skipped.items()))
        raise ValueError(f"cannot patch this model: {module} {reason}")
    return report


def patch_notes(report: PatchReport) -> list[str]:
    return [f"hotops leaves {name} to transformers: {why}" for name, why in report.skipped.items()]
