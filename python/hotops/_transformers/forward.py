"""What `forward` becomes on a patched decoder and on the modules around it."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import masking_utils
from transformers.cache_utils import DynamicCache

from hotops._layers import Batch, UnsupportedError
from hotops._ops.linear import linear
from hotops._transformers.cache import Past
from hotops._transformers.calling import CACHE, Call
from hotops._transformers.fallback import announce, check_context
from hotops._transformers.inspection import head_obstacle
from hotops._transformers.masks import check_windows, has_gaps, read_mask
from hotops._transformers.padding import Padding, live_rows, packed_batch
from hotops._transformers.prompts import GRAPHED_ROWS, Prompt, current_prompt
from hotops._transformers.provenance import survey_of
from hotops._transformers.reading import Reading, current_reading
from hotops._transformers.rope import LateTables
from hotops._transformers.subclassing import NOTES, is_overridden, shipped_class
from hotops._transformers.workspaces import release

# Arguments that reach a decoder on their way to the loss, or that transformers' decoders ignore.
_PASSING_THROUGH = ("num_items_in_batch", "cache_position", "token_type_ids", "tokenizer")
_RECORDED_BY_HOOKS = ("output_attentions", "output_router_logits")
_GRADIENTS = "gradients are enabled; use torch.no_grad()"
_MASKS = {
    "full_attention": "create_causal_mask",
    "sliding_attention": "create_sliding_window_causal_mask",
    "linear_attention": "create_recurrent_attention_mask",
}

_signature = functools.cache(inspect.signature)


class _PaddingMask(dict[str, Any]):
    """Carries a padding mask through Gemma's multimodal model, which leaves a dict alone."""

    def __init__(self, mask: Tensor | None) -> None:
        super().__init__()
        self.mask = mask


class _Images(NamedTuple):
    """Qwen3-VL's DeepStack: for each of the first layers, features of the tokens in `mask`."""

    mask: Any = None
    features: Sequence[Tensor] = ()

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> "_Images":
        mask = options.pop("visual_pos_masks", None)
        features = options.pop("deepstack_visual_embeds", None)
        return cls(mask, () if features is None else list(features))

    def at(self, rows: Tensor, embeddings: Tensor) -> list[Tensor]:
        spread = (
            torch.zeros_like(embeddings).index_put_((self.mask.to(rows.device),), x.to(embeddings))
            for x in self.features
        )
        return [x.flatten(0, 1)[rows] for x in spread]


_NO_IMAGES = _Images()


def announce_foreign_parts(module: nn.Module, reading: Reading) -> None:
    if reading.left:
        announce(module, "transformers runs a part of the decoder", reading.first_obstacle())


def decoder_forward(module: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if isinstance(kwargs.get("attention_mask"), _PaddingMask):
        kwargs["attention_mask"] = kwargs["attention_mask"].mask
    try:
        prompt = current_prompt.get()
        is_checked = prompt is not None and prompt.reading is vars(module).get(NOTES)
        reading = vars(module)[NOTES] if is_checked else current_reading(module)
        return _run(module, reading, _output_class(original), **_by_name(original, args, kwargs))
    except UnsupportedError as reason:
        announce(module, "transformers' own layers run this call", reason)
    return original(module, *args, **kwargs)


def decoder_apply(module: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Behind `.to()` and the like. The last reading would keep the old weights alive."""
    vars(module).pop(NOTES, None)
    release(module)
    return original(module, *args, **kwargs)


def gemma_forward(module: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not _has_shipped_forward(module) or not is_overridden(module.language_model):
        return original(module, *args, **kwargs)
    arguments = _by_name(original, args, kwargs)
    mask = arguments.get("attention_mask")
    images = arguments.get("token_type_ids", arguments.get("mm_token_type_ids"))
    if (
        getattr(module.config.text_config, "use_bidirectional_attention", False) is None
        and "mm_token_type_ids" in arguments
    ):
        images = None  # These sizes of Gemma 4 attend to an image as to text.
    if (images is None or not images.any()) and not isinstance(mask, dict):
        arguments["attention_mask"] = _PaddingMask(mask)
    return original(module, **arguments)


def generator_forward(module: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs on a stand-in whose `lm_head` is hotops', so that the real one stays a plain `Linear`.

    Tools that quantise or wrap linear layers look for exactly that class.
    """
    if not _has_shipped_forward(module):
        announce(module, "PyTorch runs the output head", "forward is custom code")
        return original(module, *args, **kwargs)
    stand_in = object.__new__(type(module))
    head = partial(head_forward, module.lm_head, type(module.lm_head).__call__)
    vars(stand_in).update(vars(module), lm_head=head)
    return original(stand_in, *args, **kwargs)


def head_forward(module: Any, original: Callable[..., Any], input: Tensor) -> Any:
    needs_gradients = torch.is_grad_enabled() and any(
        tensor.requires_grad for tensor in (input, *module.parameters())
    )
    try:
        check_context(input.device, input.dtype)
        if needs_gradients:
            raise UnsupportedError(_GRADIENTS)
        if not (input.is_cpu or input.is_cuda):
            raise UnsupportedError(f"its input is on {input.device}")
        if reason := head_obstacle(module, input):
            raise UnsupportedError(f"lm_head {reason}")
    except UnsupportedError as error:
        announce(module, "PyTorch runs the output head", error)
        return original(module, input)
    rows = input.reshape(-1, input.shape[-1]).contiguous()
    return linear(rows, module.weight, module.bias).view(*input.shape[:-1], len(module.weight))


def _has_shipped_forward(module: nn.Module) -> bool:
    cls = shipped_class(module)
    return cls is not None and not survey_of(cls, "forward", follow=False).replaced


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
    module: nn.Module,
    reading: Reading,
    output_class: Any,
    /,
    input_ids: Tensor | None = None,
    attention_mask: Any = None,
    position_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    use_cache: bool | None = None,
    **options: Any,
) -> Any:
    config = reading.config
    cache = options.pop(CACHE, options.pop("past_key_values", None))
    return_dict = options.pop("return_dict", config.return_dict)
    wants_layers = options.pop("output_hidden_states", config.output_hidden_states)
    images = _Images.taken_from(options) if reading.family.deepstack else _NO_IMAGES
    layer_rows = options.pop("per_layer_inputs", None) if reading.family.layer_ends else None
    if reading.family.may_share_cache:  # It only lets transformers skip rows that the head drops.
        options.pop("logits_to_keep", None)
    check_options(config, options, _PASSING_THROUGH)
    check_context(reading.device, reading.dtype)
    if not isinstance(wants_layers, bool | None):
        raise UnsupportedError("output_hidden_states names single layers")
    if wants_layers and getattr(config, "tie_last_hidden_states", None) is False:
        raise UnsupportedError("tie_last_hidden_states is off")
    given = _checked_input(module, reading, input_ids, inputs_embeds, images)
    if layer_rows is not None and (input_ids is not None or layer_rows.requires_grad):
        raise UnsupportedError("per_layer_inputs comes with input_ids, or needs gradients")
    sequences, new = given.shape[:2]

    use_cache = config.use_cache if use_cache is None else use_cache
    if cache is None and use_cache:
        cache = DynamicCache(config=config)
    prompt = current_prompt.get()
    if prompt is not None and not (prompt.reading is reading and prompt.cache is cache):
        prompt = None
    past = Past(reading, cache, sequences, prompt.workspace.home if prompt else None)
    live = read_mask(attention_mask, sequences, past.length + new)
    if has_gaps(live):
        check_windows(reading.decoder, live.shape[1])
    if position_ids is None:
        position_ids = torch.arange(past.length, past.length + new, device=reading.device)[None]
    elif position_ids.shape[-1] != new or position_ids.ndim < 2:
        raise UnsupportedError("position_ids is not shaped like the input")
    elif attention_mask is None and new > 1 and _restarts(position_ids):
        raise UnsupportedError("position_ids packs several sequences into a row")

    # Last of all, so that a hook on the embedding does not run twice for a call that is declined.
    embeddings = reading.embedding_scale(reading.embed(given) if inputs_embeds is None else given)
    if (embeddings.dtype, embeddings.device) != (reading.dtype, reading.device):
        raise UnsupportedError("the dtype or device of the embeddings is not the model's")
    if reading.embed_layers is not None and layer_rows is None:
        layer_rows = module.get_per_layer_inputs(input_ids, embeddings)  # type: ignore[operator]
    announce_foreign_parts(module, reading)
    options |= {CACHE: cache, "use_cache": use_cache}
    call = _call(reading, embeddings, attention_mask, position_ids, options)
    past.reserve(new, spare=cache is not None, ahead=prompt.ahead if prompt else 0)
    inputs = (embeddings, position_ids, live, past, prompt, images, layer_rows)
    states = call.run(partial(run_layers, reading, *inputs, wants_layers))
    past.commit(new)
    if prompt is not None and prompt.states is not None:
        prompt.states.append(states[-1])
    output = output_class(
        last_hidden_state=states[-1],
        hidden_states=(embeddings, *states) if wants_layers else None,
        **{CACHE: cache},
    )
    return output.to_tuple() if return_dict is False else output


def _checked_input(
    module: nn.Module,
    reading: Reading,
    input_ids: Tensor | None,
    embeddings: Tensor | None,
    images: _Images,
) -> Tensor:
    given = input_ids if embeddings is None else embeddings
    if given is None or (input_ids is not None and embeddings is not None):
        raise ValueError("specify exactly one of input_ids and inputs_embeds")
    # A hook may bring in a tensor that needs gradients, which no weight shows.
    if torch.is_grad_enabled() and (
        reading.left
        or any(x.requires_grad for x in (given, *images.features, *module.parameters()))
    ):
        raise UnsupportedError(_GRADIENTS)
    if given.ndim != (2 if embeddings is None else 3) or given.numel() == 0:
        raise UnsupportedError("the input is no batch of tokens")
    return given


def _call(
    reading: Reading, embeddings: Tensor, mask: Any, position_ids: Tensor, options: dict[str, Any]
) -> Call:
    """What the decoder's own `forward` would prepare for the mixers that stay transformers'."""
    if not reading.left:
        return Call(len(embeddings))
    text_positions: Tensor | None = position_ids
    if reading.family.multimodal_rope and position_ids.ndim == 3:
        text_positions = position_ids[0] if len(position_ids) == 4 else None
    masks, tables, by_rope = {}, {}, {}
    for kind in reading.foreign_layer_types:
        masks[kind] = getattr(masking_utils, _MASKS[kind])(
            config=reading.config,
            inputs_embeds=embeddings,
            attention_mask=mask,
            position_ids=text_positions,
            **{CACHE: options[CACHE]},
        )
        if (rope := kind if reading.family.rope_by_layer_type else "") not in by_rope:
            by_rope[rope] = reading.rope.embeddings(embeddings, position_ids, rope)
        tables[kind] = by_rope[rope]
    if reading.family.may_share_cache:
        options = options | {"shared_kv_states": {}}
    return Call(len(embeddings), masks, tables, options | {"position_ids": text_positions})


def _restarts(position_ids: Tensor) -> bool:
    """Whether the text positions jump, which transformers takes for the start of a sequence."""
    if position_ids.ndim == 3 and len(position_ids) != 4:
        return False
    text_positions = position_ids[0] if position_ids.ndim == 3 else position_ids
    return bool((text_positions.diff() != 1).any())


def run_layers(
    reading: Reading,
    embeddings: Tensor,
    position_ids: Tensor,
    live: Tensor,
    past: Past,
    prompt: Prompt | None,
    images: _Images = _NO_IMAGES,
    layer_rows: Tensor | None = None,
    every_layer: bool | None = False,
) -> list[Tensor]:
    """Returns the normed result, after the results of the other layers if they are asked for."""
    sequences, new, width = embeddings.shape
    decoder, is_live = reading.decoder, live[:, -new:]
    has_padding = not is_live.all()
    skips_padding = has_padding and bool(prompt and prompt.padding_is_unseen)
    computed = is_live if skips_padding else torch.ones_like(is_live)
    rows = live_rows(computed, reading.device)
    batch = Batch(rows, LateTables(reading.rope, position_ids.to(reading.device), sequences))
    batch = batch._replace(
        image_features=images.at(rows, embeddings), longest_context=live.shape[1]
    )
    if layer_rows is not None:
        batch = batch._replace(layer_rows=layer_rows.reshape(sequences * new, -1)[rows])
    is_plain = has_padding == skips_padding and not (every_layer or images.features)
    is_graphed = past.is_home and is_plain and len(rows) <= GRAPHED_ROWS[-1]
    if new > 1 or skips_padding or is_graphed:
        batch = packed_batch(batch, computed)
    if has_padding and not skips_padding:
        padding = Padding(live, new, batch, reading.config._attn_implementation)
        decoder = padding.around(decoder, lambda index: partial(past.columns, index, new))

    def unpacked(packed: Tensor) -> Tensor:
        if skips_padding:
            packed = packed.new_zeros(sequences * new, width).index_copy_(0, rows, packed)
        return packed.view(sequences, new, width)

    states: list[Tensor] = []
    hidden = embeddings.reshape(-1, width).index_select(0, rows)  # the layers overwrite this copy
    places = past.place(live, new, skips_padding)
    if prompt is not None and is_graphed:
        hidden = prompt.run_layers(hidden, batch, past, list(places))
    elif prompt is not None and prompt.shows_only_ends and is_plain and new > 1:
        assert batch.cu_seqlens is not None
        ends = batch.cu_seqlens[1:].long() - 1
        last = decoder.at_ends(hidden, batch, past.open(places), ends)
        hidden = torch.zeros_like(hidden).index_copy_(0, ends, last)
    else:
        keep = (lambda hidden: states.append(unpacked(hidden.clone()))) if every_layer else None
        hidden = decoder(hidden, batch, past.open(places), keep)
    assert decoder.norm is not None
    return [*states[:-1], unpacked(decoder.norm(hidden))]


@functools.cache
def _output_class(forward: Callable[..., Any]) -> Any:
    """The class that a decoder's own `forward` builds, which its annotation may not name."""
    forward = inspect.unwrap(forward)
    (name,) = (name for name in forward.__code__.co_names if name.endswith("OutputWithPast"))
    return forward.__globals__[name]
