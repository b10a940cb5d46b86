"""Builds the draft layer that `from_pretrained` can read, for hotops' loop or transformers'."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from hotops._transformers.forward import decoder_forward
from hotops._transformers.subclassing import override, shipped_class

if TYPE_CHECKING:  # That package imports this one.
    from hotops._loading.draft_head import DraftHead

# The attribute in which a model keeps its `DraftWeights`.
DRAFT = "_hotops_draft"


def has_draft_weights(model: Any) -> bool:
    """transformers finds the weights itself if the config counts the layers."""
    return DRAFT in vars(model) and not getattr(model.config, "num_mtp_layers", None)


def draft_decoder(model: Any) -> tuple[Any, Any]:
    """The draft layer, and a patched decoder of its block and its last norm."""
    layer, pattern = _draft_model(model).layers[0], model.get_decoder()
    with torch.device("meta"):
        decoder = shipped_class(pattern)(layer.config)
    decoder.embed_tokens, decoder.rotary_emb = pattern.embed_tokens, pattern.rotary_emb
    decoder.layers[0], decoder.norm = layer.mtp_block, layer.post_norm
    override(decoder, forward=decoder_forward)
    return layer, decoder


def draft_head(model: Any) -> "DraftHead":
    head: DraftHead = vars(model)[DRAFT].head_like(model.lm_head.weight, model.lm_head.bias)
    return head


def candidate_generator(model: Any, original: Callable[..., Any], **arguments: Any) -> Any:
    settings = arguments["generation_config"]
    # transformers prefers these two.
    is_other = settings.prompt_lookup_num_tokens or settings.assistant_early_exit
    if is_other or not (getattr(settings, "use_mtp", None) and has_draft_weights(model)):
        return original(model, **arguments)

    from transformers.cache_utils import MtpCache
    from transformers.generation.candidate_generator import MTPCandidateGenerator

    draft = _draft_model(model)
    # Its constructor would look for the weights on disk, in every call.
    generator = object.__new__(MTPCandidateGenerator)
    vars(generator).update(
        num_mtp_layers=1,
        device=model.device,
        mtp_model=draft,
        mtp_cache=MtpCache(config=draft.config),
        do_sample=settings.do_sample,
        logits_processor=arguments["logits_processor"],
        eos_token_id=getattr(settings, "_eos_token_tensor", None),
        is_main_model_prefill=True,
    )
    return generator


def _draft_model(model: Any) -> Any:
    """One layer of full attention, between the model's own embedding and head."""
    from transformers.modeling_layers import MtpModel

    config, decoder = copy.deepcopy(model.config.get_text_config()), model.get_decoder()
    config.num_mtp_layers, config.mtp_layer_types = 1, ["full_attention"]
    attending = [layer for layer in decoder.layers if hasattr(layer, "self_attn")]
    pattern: Any = SimpleNamespace(
        config=config,
        get_decoder=lambda: SimpleNamespace(layers=attending, rotary_emb=decoder.rotary_emb),
        get_input_embeddings=model.get_input_embeddings,
        lm_head=model.lm_head,
    )
    with torch.device("meta"):
        draft = MtpModel(pattern, 1)
    draft.layers[0] = vars(model)[DRAFT].layer_like(draft.layers[0], model)
    return draft
