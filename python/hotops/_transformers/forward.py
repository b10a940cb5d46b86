"""What `forward` becomes on a patched decoder and on the modules around it."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from hotops._layers import Batch, UnsupportedError
from hotops._ops.linear import linear
from hotops._transformers.cache import Past
from hotops._transformers.fallback import (
    announce,
    check_context,
    original_layers,
)
from hotops._transformers.inspection import obstacle
from hotops._transformers.masks import check_gaps, read_mask
from hotops._transformers.reading import Decoder, read_decoder
from hotops._transformers.subclassing import is_overridden

# Arguments that reach a decoder on their way to the loss, or that transformers' decoders ignore.
_PASSING_THROUGH = ("num_items_in_batch", "cache_position", "token_type_ids", "tokenizer")
_RECORDED_BY_HOOKS = ("output_attentions", "output_router_logits")

# transformers renamed `past_key_values` in arguments and results, and still accepts the old name.
CACHE = "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"

_signature = functools.cache(inspect.signature)


class _Padding(dict[str, Any]):
    """Carries a padding mask through Gemma 3's multimodal model, which leaves a dict alone."""

    def __init__(self, mask: Tensor | None) -> None:
        super().__init__()
        self.mask = mask


_just_read: ContextVar[Decoder | None] = ContextVar("just_read", default=None)


@contextmanager
def reusing(decoder: Decoder) -> Iterator[None]:
    """Spares a forward the milliseconds of reading every module again, during which a GPU idles."""
    token = _just_read.set(decoder)
    try:
        yield
    finally:
        _just_read.reset(token)


def _decoder_of(module: Any) -> Decoder:
    known = _just_read.get()
    return known if known is not None and known.module is module else read_decoder(module)


def decoder_forward(module: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    arguments = _by_name(original, args, kwargs)
    if isinstance(arguments.get("attention_mask"), _Padding):
        arguments["attention_mask"] = arguments["attention_mask"].mask
    try:
        return _run(_decoder_of(module), _output_class(original), **arguments)
    except UnsupportedError as reason:
        announce(module, "transformers' own layers run this call", reason)
    return original(module, **arguments)


def gemma3_forward(module: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    arguments = _by_name(original, args, kwargs)
    mask, images = arguments.get("attention_mask"), arguments.get("token_type_ids")
    is_text = images is None or not images.any()
    if is_text and not isinstance(mask, dict) and is_overridden(module.language_model):
        arguments["attention_mask"] = _Padding(mask)
    return original(module, **arguments)


def generator_forward(module: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    arguments = _by_name(original, args, kwargs)
    mask, labels = arguments.get("attention_mask"), arguments.get("labels")
    if isinstance(mask, Tensor) and mask.ndim == 2 and labels is not None:
        is_padding = mask[:, -labels.shape[-1] : -1].to(labels.device) == 0
        if (is_padding & (labels[..., 1:] != -100)).any():
            with original_layers("the loss counts what padding predicts"):
                return original(module, **arguments)
    return original(module, **arguments)


def head_forward(module: Any, original: Callable[..., Any], input: Tensor) -> Any:
    needs_gradients = torch.is_grad_enabled() and any(
        tensor.requires_grad for tensor in (input, *module.parameters())
    )
    try:
        check_context(input.device, input.dtype)
        if needs_gradients:
            raise UnsupportedError("gradients are enabled; use torch.no_grad()")
        if reason := obstacle(module, input):
            raise UnsupportedError(f"it {reason}")
    except UnsupportedError as error:
        announce(module, "PyTorch runs the output head", error)
        return original(module, input)
    rows = input.reshape(-1, input.shape[-1]).contiguous()
    return linear(rows, module.weight, module.bias).view(*input.shape[:-1], len(module.weight))


def check_options(config: Any, options: Mapping[str, Any], harmless: Collection[str]) -> None:
    """Raises for any option, given or configured, that is switched on and not `harmless`."""
    configured = {name: getattr(config, name, None) for name in _RECORDED_BY_HOOKS}
    for name, value in {**configured, **options}.items():
        default = name == "is_causal"
        if value is not None and value is not default and name not in harmless:
            raise UnsupportedError(f"{name} is set")


def _by_name(
    method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    if not args:
        return kwargs
    signature = _signature(method)
    signature.bind(None, *args, **kwargs)
    return {**dict(zip(list(signature.parameters)[1:], args, strict=False)), **kwargs}


def _run(
    decoder: Decoder,
    output_class: Any,
    /,
    input_ids: Tensor | None = None,
    attention_mask: Any = None,
    position_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    use_cache: bool | None = None,
    **options: Any,
) -> Any:
    config = decoder.module.config
    cache = options.pop(CACHE, options.pop("past_key_values", None))
    return_dict = options.pop("return_dict", config.return_dict)
    wants_layers = options.pop("output_hidden_states", config.output_hidden_states)
    check_options(config, options, _PASSING_THROUGH)
    check_context(decoder.device, decoder.dtype)
    if not isinstance(wants_layers, bool | None):
        raise UnsupportedError("output_hidden_states names single layers")
    if wants_layers and getattr(config, "tie_last_hidden_states", None) is False:
        raise UnsupportedError("tie_last_hidden_states is off")
    embeddings = _embed(decoder, input_ids, inputs_embeds)
    sequences, new = embeddings.shape[:2]

    if cache is None and (config.use_cache if use_cache is None else use_cache):
        cache = DynamicCache(config=config)
    past = Past(decoder, cache, sequences)
    live = read_mask(attention_mask, sequences, past.length + new)
    check_gaps(decoder, live, new, live.shape[1])
    if position_ids is None:
        position_ids = torch.arange(past.length, past.length + new, device=decoder.device)[None]
    elif position_ids.shape[-1] != new or position_ids.ndim < 2:
        raise UnsupportedError("position_ids is not shaped like the input")
    elif attention_mask is None and new > 1 and _restarts(position_ids):
        raise UnsupportedError("position_ids packs several sequences into a row")

    states = _run_layers(
        decoder, embeddings, position_ids, live, past, cache is not None, wants_layers
    )
    output = output_class(
        last_hidden_state=states[-1],
        hidden_states=(embeddings, *states) if wants_layers else None,
        **{CACHE: cache},
    )
    return output.to_tuple() if return_dict is False else output


def _embed(decoder: Decoder, input_ids: Tensor | None, embeddings: Tensor | None) -> Tensor:
    if (input_ids is None) == (embeddings is None):
        raise ValueError("specify exactly one of input_ids and inputs_embeds")
    if embeddings is None:
        embeddings = decoder.module.embed_tokens(input_ids)
    assert embeddings is not None
    if torch.is_grad_enabled() and (
        embeddings.requires_grad or any(p.requires_grad for p in decoder.module.parameters())
    ):
        raise UnsupportedError("gradients are enabled; use torch.no_grad()")
    if (embeddings.dtype, embeddings.device) != (decoder.dtype, decoder.device):
        raise UnsupportedError("the dtype or device of inputs_embeds is not the model's")
    if embeddings.ndim != 3 or embeddings.numel() == 0:
        raise UnsupportedError("the input is no batch of tokens")
    return embeddings


def _restarts(position_ids: Tensor) -> bool:
    """Whether the text positions jump, which transformers takes for the start of a sequence."""
    if position_ids.ndim == 3 and len(position_ids) != 4:
        return False
    text_positions = position_ids[0] if position_ids.ndim == 3 else position_ids
    return bool((text_positions.diff() != 1).any())


def _run_layers(
    decoder: Decoder,
    embeddings: Tensor,
    position_ids: Tensor,
    live: Tensor,
    past: Past,
    will_continue: bool,
    every_layer: bool | None,
) -> list[Tensor]:
    """Runs the live tokens, packed. Returns the normed result, after the layers' if asked for."""
    sequences, new, width = embeddings.shape
    is_live = live[:, -new:]
    counts = is_live.sum(1)
    rows = is_live.flatten().nonzero().squeeze(1).to(decoder.device, non_blocking=True)
    is_dense = len(rows) == sequences * new
    batch = Batch(rows, decoder.rope.tables(position_ids.to(decoder.device), sequences))
    if new > 1 or not is_dense:
        cu_seqlens = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        batch = batch._replace(
            cu_seqlens=cu_seqlens.to(decoder.device, non_blocking=True),
            max_seqlen=int(counts.max()),
        )

    def unpacked(packed: Tensor) -> Tensor:
        if not is_dense:
            packed = packed.new_zeros(sequences * new, width).index_copy_(0, rows, packed)
        return packed.view(sequences, new, width)

    hidden = embeddings.reshape(-1, width).index_select(
        0, rows
    )  # a copy, which the layers may overwrite
    states = []
    past.reserve(new, spare=will_continue)
    for layer, layer_past in zip(decoder.layers, past.open(live, new), strict=True):
        hidden = layer(hidden, batch, layer_past)
        if every_layer and layer is not decoder.layers[-1]:
            states.append(unpacked(hidden.clone()))
    past.commit(new)
    return [*states, unpacked(decoder.norm(hidden))]


@functools.cache
def _output_class(forward: Callable[..., Any]) -> Any:
    """The class that a decoder's own `forward` builds, which its annotation may not name."""
    forward = inspect.unwrap(forward)
    (name,) = (name for name in forward.__code__.co_names if name.endswith("OutputWithPast"))
    return forward.__globals__[name]
