"""What `generate`, `chat` and `serve` share."""

import math
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hotops._cli.options import DType, Quantize, dtype_option
from hotops._cli.output import figure, print_progress

if TYPE_CHECKING:
    import torch

    from hotops._models.answers import Answer

_MODELS_OWN = "the model's"
_LOOKED_UP_TOKENS = 11

CheckpointArgument = Annotated[
    str,
    typer.Argument(
        help="A checkpoint's folder, its name on the Hugging Face Hub, a GGUF file, "
        "or a LoRA adapter's folder."
    ),
]
CheckpointDTypeOption = Annotated[DType | None, dtype_option(show_default=_MODELS_OWN)]
SystemOption = Annotated[
    str | None, typer.Option(help="A system message, which tells the model how to behave.")
]
MaxNewTokensOption = Annotated[
    int, typer.Option(min=1, help="End an answer after this many tokens.")
]
TemperatureOption = Annotated[
    float | None,
    typer.Option(
        min=0,
        help="Sample at this temperature. 0 always takes the likeliest token.",
        show_default=_MODELS_OWN,
    ),
]
TopPOption = Annotated[
    float | None,
    typer.Option(
        help="Sample from the likeliest tokens whose probabilities add up to this. 1 keeps all.",
        show_default=_MODELS_OWN,
    ),
]
TopKOption = Annotated[
    int | None,
    typer.Option(
        min=0,
        help="Sample from this many of the likeliest tokens. 0 keeps all.",
        show_default=_MODELS_OWN,
    ),
]
SeedOption = Annotated[
    int,
    typer.Option(min=0, max=2**63 - 1, metavar="N", help="The same seed samples the same answers."),
]
DraftOption = Annotated[
    str | None,
    typer.Option(
        metavar="mtp|lookup|MODEL",
        help="Guess several tokens and verify them in one step. The guesses come from "
        "the checkpoint's MTP layer, from earlier text, or from a smaller model.",
    ),
]


def generation_options(
    max_new_tokens: int, temperature: float | None, top_p: float | None, top_k: int | None
) -> dict[str, Any]:
    """For `model.generate`. What was not given stays as the checkpoint has it."""
    if temperature is not None and not math.isfinite(temperature):
        raise ValueError(f"--temperature is {temperature}, needs a finite number")
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"--top-p is {top_p}, needs a number above 0 and at most 1")
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens}
    if temperature == 0:
        return options | {"do_sample": False, "temperature": 1.0}
    sampling = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
    given = {name: value for name, value in sampling.items() if value is not None}
    return options | given | {"do_sample": True} if given else options


def load_patched(
    name: str, device: "torch.device", dtype: DType | None, quantize: Quantize | None
) -> Any:
    from hotops._models.loading import load_checkpoint, loading, patch_notes, require_patch

    with loading(name):
        model = load_checkpoint(
            name, device, dtype.value if dtype else "auto", quantize.value if quantize else None
        )
    for note in patch_notes(require_patch(model)):
        print_progress(note)
    return model


def draft_options(
    draft: str | None, name: str, model: Any, quantize: Quantize | None
) -> dict[str, Any]:
    """For the `generate` of `model`, which was loaded from `name`."""
    from hotops._loading.draft import offer_draft_layer
    from hotops._models.adapters import base_of

    if draft is None:
        return {}
    if draft == "lookup":
        return {"prompt_lookup_num_tokens": _LOOKED_UP_TOKENS}
    if draft == "mtp":
        offer_draft_layer(model, base_of(name), quantize.value if quantize else None, None, {})
        return {"use_mtp": True}
    assistant = load_patched(draft, model.device, None, None)
    size, needed = (x.config.get_text_config().vocab_size for x in (assistant, model))
    if size != needed:
        raise ValueError(f"--draft {draft} has a vocabulary of {size}, and the model of {needed}")
    return {"assistant_model": assistant}


def describe_speed(answer: "Answer", max_new_tokens: int) -> str:
    count = len(answer.tokens)
    speed = f" at {figure(answer.tokens_per_s)} tokens/s" if answer.tokens_per_s else ""
    speed += f" and {answer.tokens_per_step:.2f} per step" if answer.tokens_per_step else ""
    limit = " (all that --max-new-tokens allows)" if count == max_new_tokens else ""
    return (
        f"{count} new token{'s' * (count != 1)}{speed}{limit}, "
        f"the first after {figure(answer.first_token_ms)} ms"
    )
