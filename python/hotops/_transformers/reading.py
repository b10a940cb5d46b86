"""Reads a transformers decoder into hotops' layers, and again whenever it has changed."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hotops._layers import (
    Attention,
    Batch,
    Decoder,
    DeltaNet,
    Norm,
    ObstacleError,
    UnsupportedError,
)
from hotops._layers.adapters import LowRank
from hotops._layers.batch import QueryGrowth
from hotops._layers.dense import Scale
from hotops._layers.families import Family, family_of
from hotops._layers.foreign import Function
from hotops._layers.moe import Experts
from hotops._layers.obstacles import require
from hotops._layers.reading import (
    AttentionFacts,
    Reader,
    has_layer_embedding,
    is_decoder,
    router_of,
)
from hotops._ops.moe import ClampedSwiGLU, RoutingRule
from hotops._packed import stored_bytes
from hotops._transformers import calling
from hotops._transformers.adapters import active_slices, is_lora_linear
from hotops._transformers.inspection import Inspection, weight_obstacle
from hotops._transformers.provenance import names_in_method, survey_of
from hotops._transformers.rope import Rope
from hotops._transformers.subclassing import NOTES, shipped_class
from hotops._transformers.watching import Watch
from hotops._transformers.workspaces import release


class Reading(NamedTuple):
    """A decoder as hotops runs it. It refers to the decoder's parts, and not to the decoder."""

    decoder: Decoder
    config: Any
    family: Family
    embed: Function
    embedding_scale: Scale  # for given embeddings too
    rope: Rope
    layer_types: list[str]
    left: dict[str, str]  # why each module stays transformers', by its name within the decoder
    like: Tensor  # an empty, plain tensor of the weights' dtype and device
    weight_bytes: int
    children: object
    watch: Watch
    embed_layers: Function | None = None  # gives `Batch.layer_rows`

    @property
    def device(self) -> torch.device:
        return self.like.device

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    @property
    def foreign_layer_types(self) -> set[str]:
        """The types of the layers in which transformers' own module mixes the tokens."""
        pairs = zip(self.decoder.layers, self.layer_types, strict=True)
        return {kind for (mixer, _), kind in pairs if not isinstance(mixer, Attention | DeltaNet)}

    def with_tokens(self, batch: Batch, tokens: Tensor) -> Batch:
        """`batch`, with all that the layers take from its token ids."""
        if self.embed_layers is None:
            return batch
        return batch._replace(layer_rows=self.embed_layers(tokens[:, None].clone()).flatten(1))

    def counts(self) -> dict[str, int]:
        """How many blocks and norms of each kind run on hotops."""
        counts = self.decoder.native_blocks()
        blocks = self.decoder.blocks()
        norms = [self.decoder.norm, *(part for block in blocks for part in block)]
        norms += [norm for block in blocks for norm in getattr(block, "whole_norms", ())]
        key_norms = sum(getattr(block, "key_norm", None) is not None for block in blocks)
        if counts:
            counts["rms_norm"] = sum(isinstance(norm, Norm) for norm in norms) + key_norms
        return dict(+counts)

    def first_obstacle(self) -> str:
        name, reason = next(iter(self.left.items()))
        others = len(self.left) - 1
        return f"{name} {reason}" + (f" (and {others} more modules stay its own)" if others else "")


def current_reading(module: Any) -> Reading:
    """The last reading of a patched decoder, unless anything that it rests on has changed."""
    reading: Reading | None = vars(module).get(NOTES)
    if not (
        reading is not None
        and reading.children is module._modules
        and reading.config is module.config
        and reading.watch.holds()
    ):
        vars(module).pop(NOTES, None)
        release(module)  # What was kept refers to the old weights.
        reading = vars(module)[NOTES] = read_decoder(module)
    return reading


def read_decoder(module: Any, may_be_meta: bool = False) -> Reading:
    """Raises where no part of the decoder can run on hotops."""
    config, watch = module.config, Watch()
    family = family_of(config)
    if family is None:
        raise UnsupportedError(f"its model_type is {config.model_type!r}")
    _lay_out_by_rows(module, family)
    watch.settings(vars(config))
    watch.collection(module._modules.values())
    rotary = getattr(module, "rotary_emb", None)
    for part in module.modules():
        if part is not module:
            # Dynamic scalings rewrite the rotary module's frequencies as they run.
            watch.module(part, ("forward", "_kernel_repo") if part is rotary else None)
    _check_decoder(module, family, watch)
    like = _check_weights(module, may_be_meta)

    layers = list(module.layers)[: config.num_hidden_layers]
    layer_types = _layer_types(config, family, len(layers))
    reader = _Reader(module, family, Inspection(module, layers, like, watch), layer_types)
    decoder = reader.with_layer_embedding(reader.read(layers, module.norm), module)
    _check_shared_caches(decoder, layers, family)
    names = {part: name for name, part in module.named_modules()}
    attentions = [mixer for mixer, _ in decoder.layers if isinstance(mixer, Attention)]
    tables = {block.rope for block in attentions if block.rope is not None}
    growth = QueryGrowth.of_config(config) if family.queries_grow else None
    return Reading(
        decoder,
        config,
        family,
        module.embed_tokens,
        Scale(watch.get(vars(module), "embedding_multiplier") if family.multipliers else 1),
        Rope(rotary, sorted(tables), family.multimodal_rope, growth, family.rope_table_repeats),
        layer_types,
        {names[part]: reason for part, reason in reader.left.items()},
        torch.empty(0, dtype=like.dtype, device=like.device),
        sum(map(stored_bytes, module.parameters())),
        module._modules,
        watch,
        module.embed_tokens_per_layer if has_layer_embedding(module) else None,
    )


def _lay_out_by_rows(module: nn.Module, family: Family) -> None:
    """Changes only the strides of transposed experts, so transformers can still use them."""
    for name, weight in module.named_parameters() if family.transposed_experts else ():
        is_plain = type(weight) is nn.Parameter and weight.ndim == 3
        if is_plain and family.is_transposed(name) and not weight.mT.is_contiguous():
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.data.mT.contiguous().mT


def _check_shared_caches(decoder: Decoder, layers: list[Any], family: Family) -> None:
    """transformers hands shared keys from module to module, past the cache."""
    mixers = [getattr(layer, "self_attn", None) for layer in layers if family.may_share_cache]
    is_shared = any(getattr(mixer, "is_kv_shared_layer", False) for mixer in mixers)
    if is_shared and not all(isinstance(mixer, Attention) for mixer, _ in decoder.layers):
        raise UnsupportedError(
            "its layers share keys and values, and one of them runs its own code"
        )


def _check_decoder(module: Any, family: Family, watch: Watch) -> None:
    """hotops replaces the decoder's own `forward`, so that must be the one that it knows."""
    config, cls = module.config, shipped_class(module)
    has_parts = is_decoder(module) and "rotary_emb" in module._modules
    if cls is None or "forward" not in vars(cls) or not has_parts:
        raise UnsupportedError("its class is not one of transformers' decoders")
    survey = survey_of(cls, "forward")
    watch.include_bindings(survey.watch)
    if survey.replaced:
        raise UnsupportedError(f"it runs {survey.replaced}, which is custom code")
    for name in sorted(family.unexplained(config) & names_in_method(cls, "forward")):
        raise UnsupportedError(f"it reads the config's {name}, which hotops does not know")
    if has_layer_embedding(module):
        scales = [
            watch.get(vars(module), f"per_layer_{x}_scale") for x in ("input", "model_projection")
        ]
        if scales != [2**-0.5, config.hidden_size**-0.5]:
            raise UnsupportedError("it scales the embedding of each layer in a way of its own")
    is_causal = getattr(config, "is_causal", None) is not False
    # An image's tokens see each other only through a mask, which the call then shows.
    if not is_causal or getattr(config, "use_bidirectional_attention", None) not in (
        None,
        False,
        "vision",
    ):
        raise UnsupportedError("attention is bidirectional")


def _check_weights(module: Any, may_be_meta: bool) -> Tensor:
    like: Tensor = next(module.parameters())
    if not (like.is_cpu or like.is_cuda or may_be_meta):
        raise UnsupportedError(f"its embedding is on {like.device}, not on the CPU or a GPU")
    if reason := weight_obstacle(like, like):
        raise UnsupportedError(f"its embedding {reason}")
    for name, weight in module.named_parameters():
        if weight.device != like.device and not weight.is_meta:  # offloaded ones come back
            raise UnsupportedError(f"{name} {weight_obstacle(weight, like)}")
    return like


def _layer_types(config: Any, family: Family, count: int) -> list[str]:
    """Which mask each layer gets from the decoder's own `forward`."""
    if family.window_from_config:
        return ["full_attention" if config.sliding_window is None else "sliding_attention"] * count
    # Llama has no such list, and ignores one that a config brings along.
    has_types = "layer_types" in type(config).__dataclass_fields__
    kinds = list(config.layer_types)[:count] if has_types else ["full_attention"] * count
    if len(kinds) < count:
        raise UnsupportedError("the config's layer_types are fewer than the layers")
    if set(kinds) <= {"linear_attention"}:
        raise UnsupportedError("no layer has attention, so a cache cannot tell its length")
    return kinds


class _Reader(Reader):
    def __init__(
        self, decoder: Any, family: Family, inspection: Inspection, layer_types: list[str]
    ) -> None:
        super().__init__(family, decoder.config)
        self._config = decoder.config
        self._inspection = inspection
        self._rotary = decoder.rotary_emb
        self._layer_types = {
            part: kind
            for layer, kind in zip(decoder.layers, layer_types, strict=False)
            for part in (layer, *layer.children())
        }
        per_layer = [decoder.embed_tokens_per_layer] if has_layer_embedding(decoder) else []
        for part in (decoder.embed_tokens, self._rotary, *per_layer):
            if reason := inspection.obstacle_to_calling(part):
                self.left[part] = reason

    def obstacle(self, module: nn.Module) -> str | None:
        if isinstance(module, nn.Dropout) and module.training and module.p:
            return "adds dropout in training mode"
        return self._inspection.obstacle(module)

    def require_linear(self, module: Any) -> None:
        require(isinstance(module, nn.Linear), module, "is no linear layer")

    def low_rank(self, module: Any) -> list[LowRank] | None:
        if not is_lora_linear(module):
            return None
        return active_slices(module, self._inspection.like, self._inspection.watch)

    def attention_facts(self, module: Any) -> AttentionFacts:
        if reason := self.left.get(self._rotary):
            raise ObstacleError(self._rotary, reason)
        has_dropout = module.training and module.attention_dropout
        require(not has_dropout, module, "adds dropout in training mode")
        layer_type = self._layer_types[module]
        query_heads = self._config.num_attention_heads
        if self.family.latent_attention:
            require(module.num_key_value_groups == 1, module, "repeats the heads that it expands")
            half_row = (module.kv_lora_rank + module.qk_rope_head_dim) // 2
            return AttentionFacts(query_heads, 1, half_row, module.scaling, "", None, 0.0, False)
        kv_heads = query_heads // module.num_key_value_groups
        # Counted from the weights where they show it, which stay right when heads are pruned.
        keys = getattr(module, "k_proj", None)
        if isinstance(keys, nn.Linear) and type(keys.weight) is nn.Parameter:
            kv_heads = len(keys.weight) // module.head_dim
            query_heads = kv_heads * module.num_key_value_groups
        rope = layer_type if self.family.rope_by_layer_type else ""
        return AttentionFacts(
            query_heads,
            kv_heads,
            module.head_dim,
            module.scaling,
            rope=rope if self.rotates(module) else None,
            window=self._config.sliding_window if layer_type == "sliding_attention" else None,
            softcap=(self.family.attention_softcap and module.attn_logit_softcapping) or 0.0,
            queries_grow=self.family.queries_grow,
            source=self._source_of(module),
        )

    def _source_of(self, module: Any) -> int | None:
        """The last layer of the same type that has keys of its own."""
        if not (self.family.may_share_cache and module.is_kv_shared_layer):
            return None
        kinds = self._config.layer_types
        own = range(len(kinds) - self._config.num_kv_shared_layers)
        return max(index for index in own if kinds[index] == self._layer_types[module])

    def experts(self, block: Any) -> Experts:
        has_noise = block.training and getattr(block, "jitter_noise", 0)
        require(not has_noise, block, "adds router noise in training mode")
        router = router_of(block)
        if self.family.clamped_experts:
            return self._clamped_experts(block.experts, router)
        module = self.take(block.experts, "gate_up_proj", "down_proj")
        activation = self.activation(self.take(module.act_fn))
        has_kernel = activation in ("silu", "gelu_tanh")
        require(has_kernel, module, f"has the activation {activation}, not SiLU or tanh GELU")
        can_choose = "norm_topk_prob" in survey_of(type(router), "forward").names
        renormalize = bool(router.norm_topk_prob) if can_choose else True
        topk = self._config.top_k_experts if self.family.layer_ends else router.top_k
        routing = RoutingRule()
        if self.family.sigmoid_routing:
            groups = router.num_group, router.topk_group
            routing = RoutingRule(
                "sigmoid", router.e_score_correction_bias, *groups, router.routed_scaling_factor
            )
        matrices = module.gate_up_proj, module.down_proj
        return Experts(*matrices, topk, renormalize, routing=routing, activation=activation)

    def _clamped_experts(self, module: Any, router: Any) -> Experts:
        self.take(module, "gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")
        require(router.bias.dtype == router.weight.dtype, router, "has a bias of another dtype")
        return Experts(
            module.gate_up_proj.mT,
            module.down_proj.mT,
            router.top_k,
            renormalize=True,
            activation=ClampedSwiGLU(module.alpha, module.limit),
            w13_bias=module.gate_up_proj_bias,
            w2_bias=module.down_proj_bias,
            interleaved=True,
        )

    def call(self, module: Any) -> Function:
        return partial(calling.call_module, module)

    def call_mixer(self, module: Any) -> Function:
        return partial(calling.call_mixer, module, self._layer_types[module])

    def call_layer(self, layer: Any) -> Function:
        return partial(calling.call_layer, layer, self._layer_types[layer])
