"""Reads an engine's decoder into hotops' layers, which refer to its weights and copy none.

Modules are known by their roles, which are the names that checkpoints give their weights. They are
`Any` here, since each engine and family has classes of its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from hotops._layers.adapters import Adapters, LowRank, TokenAdapters
from hotops._layers.attention import Attend, Attention
from hotops._layers.decoder import Decoder, DecoderLayer, FeedForward, Mixer
from hotops._layers.delta_net import DeltaNet, order_of_interleaved
from hotops._layers.dense import MLP, AnyNorm, AnyProjection, Norm, Projection, Scale
from hotops._layers.families import Family
from hotops._layers.foreign import Foreign, ForeignBlock, ForeignProjection, Function
from hotops._layers.latent import Latent
from hotops._layers.moe import Experts, ExpertsBesideMLP, MixtureOfExperts
from hotops._layers.obstacles import ObstacleError, names_in_code, require, require_within
from hotops._layers.per_layer import InputBranch, LayerEmbedding, LayerEnd
from hotops._ops.moe import RoutingRule, SharedExpert
from hotops._packed import PackedWeight

_Part = TypeVar("_Part")

# transformers' and torch's classes, and the names by which `fused_linear` knows them.
ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}

# The linear layers of each role, for each way in which an engine may have fused them.
_QKV = (["qkv_proj"], ["q_proj", "k_proj", "v_proj"])
_LOW_RANK_QKV = (["fused_qkv_a_proj"], ["q_a_proj", "kv_a_proj_with_mqa"])
_GATE_UP = (["gate_up_proj"], ["gate_proj", "up_proj"])
_QKV_Z_B_A = (
    ["in_proj_qkvz", "in_proj_ba"],
    ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"],
)
# What a layer of Gemma 4 may have besides its two blocks and their norms.
_OPTIONAL = (
    "act_fn",
    "per_layer_input_gate",
    "per_layer_projection",
    "post_per_layer_input_norm",
    "router",
    "experts",
    "pre_feedforward_layernorm_2",
    "post_feedforward_layernorm_1",
    "post_feedforward_layernorm_2",
)


class AttentionFacts(NamedTuple):
    """The fields of `Attention` that each engine keeps in a place of its own."""

    query_heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: str | None
    window: int | None
    softcap: float
    queries_grow: bool
    attend: Attend | None = None
    source: int | None = None


class Reader(ABC):
    """One reading of one decoder. An engine's adapter fills in the abstract methods.

    Whatever raises `ObstacleError` costs the smallest part that the engine can run in its place: a
    norm or a projection, else the block, else the layer. `left` then holds that module and why.
    """

    token_adapters: TokenAdapters | None = None  # where tokens choose among the adapters

    def __init__(self, family: Family, config: Any) -> None:
        self.family = family
        self.left: dict[nn.Module, str] = {}
        self._unexplained = family.unexplained(config)
        self._accounted: set[nn.Module] = set()

    @abstractmethod
    def obstacle(self, module: nn.Module) -> str | None:
        """Why `module` itself, apart from its children, is not the engine's plain code."""

    @abstractmethod
    def require_linear(self, module: Any) -> None:
        """Raises unless `module` is a plain linear layer."""

    @abstractmethod
    def low_rank(self, module: Any) -> list[LowRank] | None:
        """What `module` adds to its `base_layer`, or None unless it is a LoRA wrapper."""

    @abstractmethod
    def attention_facts(self, module: Any) -> AttentionFacts: ...

    @abstractmethod
    def experts(self, block: Any) -> Experts:
        """Of a module that has `experts` and their router."""

    @abstractmethod
    def call(self, module: Any) -> Function:
        """Calls a norm, a linear layer or a feed-forward module on packed tokens."""

    @abstractmethod
    def call_mixer(self, module: Any) -> Function: ...

    @abstractmethod
    def call_layer(self, layer: Any) -> Function: ...

    def read(self, layers: Iterable[Any], norm: Any) -> Decoder:
        read = [self._layer(layer) for layer in layers]
        ends = {index: end for index, (_, end) in enumerate(read) if end is not None}
        return Decoder([layer for layer, _ in read], norm and self._any_norm(norm), ends)

    def with_layer_embedding(self, decoder: Decoder, module: Any) -> Decoder:
        """For the engine's decoder `module`, if it has an embedding for each layer."""
        if not has_layer_embedding(module):
            return decoder
        takes_all = len(decoder.layer_ends) == len(decoder.layers)
        require(takes_all, module, "has an embedding for each layer, and a layer runs its own code")
        embedding = LayerEmbedding(
            self.any_projection(module.per_layer_model_projection),
            module.config.hidden_size**-0.5,
            self.norm(module.per_layer_projection_norm),
            module.config.num_hidden_layers,
            0.5**0.5,
        )
        return decoder._replace(layer_embedding=embedding)

    def take(self, module: Any, *weights: str) -> Any:
        """Raises unless hotops may stand in for `module`, knowing only of these weights of it."""
        if reason := self.obstacle(module):
            raise ObstacleError(module, reason)
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            require(tensor is None or name in weights, module, f"has a {name} that no block uses")
        if self._unexplained and module._modules:
            for name in sorted(self._unexplained & names_in_code(module.__class__)):
                raise ObstacleError(module, f"reads the config's {name}, which is unknown")
        self._accounted.add(module)
        return module

    def account_for(self, module: nn.Module) -> None:
        """For a module that the adapter answers for, with all that is in it."""
        self._accounted.update(module.modules())

    def norm(self, module: Any, offset: float | None = None) -> Norm:
        eps = _eps_of(self.take(module, "weight"))
        return Norm(module.weight, eps, self.family.norm_offset if offset is None else offset)

    def projection(self, modules: Sequence[Any]) -> Projection:
        linears, slices, start = [], [], 0
        for module in modules:
            own = self.low_rank(module)
            linear = module if own is None else module.base_layer
            self.require_linear(self.take(linear, "weight", "bias"))
            if own is not None:
                self._require_nothing_else(linear)
                self.account_for(module)
                slices += [part._replace(start=start + part.start) for part in own]
            linears.append(linear)
            start += len(linear.weight)
        biased = [linear for linear in linears if linear.bias is not None]
        if 0 < len(biased) < len(linears):
            raise ObstacleError(biased[0], "has a bias, unlike the projections beside it")
        adapters = Adapters.of(slices, self.token_adapters)
        return Projection([x.weight for x in linears], [x.bias for x in biased], adapters=adapters)

    def any_projection(self, *linears: Any) -> AnyProjection:
        if projection := self._attempt(lambda: self.projection(linears), *linears):
            return projection
        return ForeignProjection([self.call(linear) for linear in linears])

    def activation(self, module: Any) -> str:
        name = type(module).__name__
        require(name in ACTIVATIONS, module, f"is a {name}, for which there is no kernel")
        return ACTIVATIONS[name]

    def rotates(self, attention: Any) -> bool:
        return not self.family.optional_rope or bool(attention.use_rope)

    def rotates_neighbours(self, attention: Any) -> bool:
        """Of latent attention."""
        return bool(attention.config.rope_interleave)

    def delta_net(self, module: Any, norm: AnyNorm, post_norm: AnyNorm | None) -> DeltaNet:
        self.take(module, "A_log", "dt_bias")
        activations = {module.activation, getattr(module.norm, "activation", "silu")}
        require(activations <= {"silu", "swish"}, module, "has an activation other than SiLU")
        conv_weight = self.take(module.conv1d, "weight").weight.squeeze(1)
        require_within(256, module, "a head size", max(module.head_k_dim, module.head_v_dim))
        require_within(8, module, "a convolution's width", conv_weight.shape[1])
        net = DeltaNet(
            norm,
            self.any_projection(*_in_role(module, _QKV_Z_B_A)),
            self.any_projection(module.out_proj),
            conv_weight,
            module.A_log,
            module.dt_bias,
            self.norm(module.norm, offset=0.0),
            len(module.A_log),
            module.head_k_dim,
            module.head_v_dim,
            post_norm,
        )
        is_interleaved = self.family.interleaved_delta_net
        return net._replace(column_order=order_of_interleaved(net)) if is_interleaved else net

    def _attempt(self, read: Callable[[], _Part], *modules: nn.Module) -> _Part | None:
        """What `read` makes of `modules`, or None if they stay the engine's."""
        try:
            part = read()
            for module in modules:
                self._require_nothing_else(module)
            return part
        except ObstacleError as obstacle:
            self.left.setdefault(obstacle.module, obstacle.reason)
        except AttributeError as error:
            self.left.setdefault(modules[0], f"is built in a way that is unknown: {error}")
        for module in modules:
            self.account_for(module)
        return None

    def _require_nothing_else(self, module: nn.Module) -> None:
        """A weight or a hook that no block has met belongs to work that hotops would leave out."""
        for child in module._modules.values():
            if child is not None and child not in self._accounted:
                self._require_nothing_else(self.take(child))

    def _layer(self, layer: Any) -> tuple[DecoderLayer, LayerEnd | None]:
        def read() -> tuple[DecoderLayer, LayerEnd | None]:
            self.take(layer, *["layer_scalar"] * self.family.layer_ends)
            norms: list[Any] = [name and getattr(layer, name) for name in self.family.norms]
            mixer, feed_forward = mixer_of(layer), feed_forward_of(layer)
            optional = [layer._modules.get(name) for name in _OPTIONAL if self.family.layer_ends]
            # Before any block is read, so that a layer that stays the engine's is named alone.
            self._accounted.update(filter(None, [mixer, feed_forward, *norms, *optional]))
            self._require_nothing_else(layer)
            after = Scale(layer.residual_multiplier) if self.family.multipliers else None
            blocks: list[Any] = [
                self._any_norm(norm) if norm else otherwise
                for norm, otherwise in zip(norms, [Scale(), after] * 2, strict=True)
            ]
            end = self._layer_end(layer) if self.family.layer_ends else None
            if end is not None and layer.enable_moe_block:
                second: FeedForward = self._experts_beside_mlp(layer, *blocks[2:])
            else:
                second = self._feed_forward(feed_forward, *blocks[2:])
            return DecoderLayer(self._mixer(mixer, *blocks[:2]), second), end

        whole = self._attempt(read, layer)
        return whole or (DecoderLayer(Foreign(self.call_layer(layer)), None), None)

    def _layer_end(self, layer: Any) -> LayerEnd:
        if not layer.hidden_size_per_layer_input:
            return LayerEnd(layer.layer_scalar)
        # vLLM's layer has no module for it.
        function = layer._modules.get("act_fn")
        branch = InputBranch(
            self.any_projection(layer.per_layer_input_gate),
            self.activation(self.take(function)) if function else "gelu_tanh",
            self.any_projection(layer.per_layer_projection),
            self._any_norm(layer.post_per_layer_input_norm),
        )
        return LayerEnd(layer.layer_scalar, branch)

    def _any_norm(self, module: Any) -> AnyNorm:
        return self._attempt(lambda: self.norm(module), module) or Foreign(self.call(module))

    def _mixer(self, module: Any, norm: AnyNorm, post_norm: AnyNorm | None) -> Mixer:
        read = self.delta_net if hasattr(module, "A_log") else self._attention
        mixer = self._attempt(lambda: read(module, norm, post_norm), module)
        return mixer or ForeignBlock(norm, self.call_mixer(module), post_norm)

    def _attention(self, module: Any, norm: AnyNorm, post_norm: AnyNorm | None) -> Attention:
        facts = self.attention_facts(self.take(module, *["sinks"] * self.family.sinks))
        require_within(512, module, "a head size", facts.head_size)
        if self.family.latent_attention:
            linears, parts = self._latent_parts(module)
        else:
            linears, parts = self._plain_parts(module, facts)
        return Attention(
            norm,
            self.any_projection(*linears),
            self.any_projection(module.o_proj),
            **facts._asdict(),
            **parts,
            post_norm=post_norm,
        )

    def _plain_parts(self, module: Any, facts: AttentionFacts) -> tuple[list[Any], dict[str, Any]]:
        """The linear layers of the input, and the fields of `Attention` that hold other weights."""
        family, has_keys = self.family, facts.source is None
        linears = _in_role(module, _QKV) if has_keys else [module.q_proj]
        parts: dict[str, Any] = {"gated": family.gated_attention}
        if family.sinks:
            parts["sinks"] = module.sinks
        if family.norms_span_heads:
            parts["whole_norms"] = norms = self.norm(module.q_norm), self.norm(module.k_norm)
            is_whole = len(norms[0].weight) == facts.query_heads * facts.head_size
            require(is_whole, module, "normalises queries across the heads of other ranks")
        elif hasattr(module, "q_norm"):
            query_norm = self.norm(module.q_norm)
            key_norm = self.norm(module.k_norm) if has_keys else query_norm
            is_per_head = len(query_norm.weight) == len(key_norm.weight) == facts.head_size
            require(is_per_head, module, "normalises queries and keys across their heads")
            if query_norm.eps != key_norm.eps:
                raise ObstacleError(module.k_norm, "differs from q_norm in its eps")
            require(facts.rope is not None, module, "normalises queries that it does not rotate")
            parts |= {"query_norm": query_norm, "key_norm": key_norm.weight if has_keys else None}
        if family.normalises_values and has_keys:
            ones = module.q_norm.weight.new_ones(facts.head_size)
            parts["value_norm"] = self._weightless_norm(module.v_norm, ones)
            if linears[-1] is None:
                linears, parts["values_from_keys"] = linears[:-1], True
        return linears, parts

    def _latent_parts(self, module: Any) -> tuple[list[Any], dict[str, Any]]:
        (up,) = self._unbiased(module.kv_b_proj)
        require(not isinstance(up, PackedWeight), module.kv_b_proj, "is packed")
        rank, key_size, rotated = (
            module.kv_lora_rank,
            module.qk_nope_head_dim,
            module.qk_rope_head_dim,
        )
        require_within(512, module, "a latent", rank)
        require_within(576, module, "a latent with its rotated key", rank + rotated)
        require_within(512, module, "a head size", key_size + rotated)
        require_within(key_size + rotated, module, "values", module.v_head_dim)
        require(rank % 2 == 0, module, "has a latent of an odd width")
        query_up = None
        if module.q_lora_rank is not None:
            query_up = self._any_norm(module.q_a_layernorm), self.any_projection(module.q_b_proj)
        latent = Latent(
            self.norm(module.kv_a_layernorm),
            up.view(-1, key_size + module.v_head_dim, rank),
            key_size,
            rotated,
            self.rotates_neighbours(module),
            query_up,
        )
        if query_up is None:
            return [module.q_proj, module.kv_a_proj_with_mqa], {"latent": latent}
        return _in_role(module, _LOW_RANK_QKV), {"latent": latent}

    def _weightless_norm(self, module: Any, factors: Tensor) -> Norm:
        """A norm that has no weights of its own, followed by a product with `factors`."""
        return Norm(factors, _eps_of(self.take(module)))

    def _feed_forward(self, module: Any, norm: AnyNorm, post_norm: AnyNorm | None) -> FeedForward:
        read = self._mixture if hasattr(module, "experts") else self._mlp
        block = self._attempt(lambda: read(self.take(module), norm, post_norm), module)
        return block or ForeignBlock(norm, self.call(module), post_norm)

    def _mlp(self, module: Any, norm: AnyNorm, post_norm: AnyNorm | None) -> MLP:
        function = module.activation_fn if hasattr(module, "activation_fn") else module.act_fn
        activation = self.activation(self.take(function))
        gate_up = self.any_projection(*_in_role(module, _GATE_UP))
        return MLP(norm, gate_up, activation, self.any_projection(module.down_proj), post_norm)

    def _mixture(self, module: Any, norm: AnyNorm, post_norm: AnyNorm | None) -> MixtureOfExperts:
        require(post_norm is None, module, "is followed by a norm")
        experts, family = self.experts(module), self.family
        extras = ["bias"] * family.clamped_experts + [
            "e_score_correction_bias"
        ] * family.sigmoid_routing
        router = self.take(router_of(module), "weight", *extras)
        weights, shared_expert = [router.weight], None
        _check_routing(module, experts, len(router.weight))
        role = "shared_experts" if family.sigmoid_routing else "shared_expert"
        if (shared := getattr(module, role, None)) is not None:
            activation = self.activation(self.take(self.take(shared).act_fn))
            require(activation == "silu", shared, f"has the activation {activation}, not SiLU")
            *gate_up, down = self._unbiased(*_in_role(shared, _GATE_UP), shared.down_proj)
            halves = gate_up if len(gate_up) == 2 else gate_up[0].chunk(2)
            shared_expert = SharedExpert(halves[0], halves[1], down)
            weights += [] if family.sigmoid_routing else self._unbiased(module.shared_expert_gate)
        biases = [router.bias] if family.clamped_experts else []
        return MixtureOfExperts(norm, Projection(weights, biases), experts, shared_expert)

    def _experts_beside_mlp(
        self, layer: Any, norm: AnyNorm, post_norm: AnyNorm
    ) -> ExpertsBesideMLP:
        router = self.take(layer.router, "scale", "per_expert_scale", "root_size")
        logit_scale = len(router.scale) ** -0.5
        rule = RoutingRule(expert_scales=router.per_expert_scale, logit_scale=logit_scale)
        experts = self.experts(layer)._replace(routing=rule)
        _check_routing(layer, experts, len(router.per_expert_scale))
        router_norm = self._weightless_norm(router.norm, router.scale)
        projection = Projection(self._unbiased(router.proj))
        for module in (router, layer.experts):
            self._require_nothing_else(module)
        mlp = self._feed_forward(
            layer.mlp, norm, self._any_norm(layer.post_feedforward_layernorm_1)
        )
        assert isinstance(mlp, MLP | ForeignBlock)
        return ExpertsBesideMLP(
            mlp,
            router_norm,
            projection,
            self._any_norm(layer.pre_feedforward_layernorm_2),
            experts,
            self._any_norm(layer.post_feedforward_layernorm_2),
            post_norm,
        )

    def _unbiased(self, *linears: Any) -> list[Tensor]:
        for linear in linears:
            self.require_linear(self.take(linear, "weight"))
        return [linear.weight for linear in linears]


def is_decoder(module: nn.Module) -> bool:
    names = module._modules.keys()
    return {"layers", "norm"} <= names and not names.isdisjoint(["embed_tokens", "embedding"])


def has_layer_embedding(decoder: nn.Module) -> bool:
    return decoder._modules.get("embed_tokens_per_layer") is not None


def mixer_of(layer: Any) -> Any:
    name = next((name for name in ("linear_attn", "attn") if hasattr(layer, name)), "self_attn")
    return getattr(layer, name)


def feed_forward_of(layer: Any) -> Any:
    return layer.block_sparse_moe if hasattr(layer, "block_sparse_moe") else layer.mlp


def router_of(block: Any) -> Any:
    return block.gate if hasattr(block, "gate") else block.router


def _eps_of(norm: Any) -> float:
    eps: float | None = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    is_rms = eps is not None and "RMSNorm" in type(norm).__name__
    require(is_rms, norm, f"is a {type(norm).__name__}, not an RMS norm")
    assert eps is not None
    return eps


def _check_routing(module: nn.Module, experts: Experts, count: int) -> None:
    rule = experts.routing
    require_within(2048, module, "a number of experts", count)
    require_within(32, module, "a number of groups of experts", rule.groups)
    require_within(count // rule.groups * rule.topk_groups, module, "a top-k", experts.topk)


def _in_role(module: Any, layouts: tuple[list[str], list[str]]) -> list[Any]:
    fused, separate = layouts
    return [getattr(module, name) for name in (fused if hasattr(module, fused[0]) else separate)]
