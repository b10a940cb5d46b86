"""Reads a transformers decoder into hotops' layers.

It is read anew for each call and holds no copies, so nothing goes stale when a patched model is
moved, cast, loaded into or wrapped. Modules are `Any` here: each family has classes of its own.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops._layers import (
    MLP,
    Attention,
    DecoderLayer,
    DeltaNet,
    MixtureOfExperts,
    Norm,
    Projection,
    UnsupportedError,
    check_limits,
)
from hotops._ops.moe import SharedExpert
from hotops._transformers.families import Family, family_of
from hotops._transformers.inspection import ACTIVATIONS, obstacles
from hotops._transformers.rope import Rope

_STANDARD_ATTENTION = (None, "eager", "sdpa", "flex_attention")


class Decoder(NamedTuple):
    module: Any
    layers: list[DecoderLayer]
    norm: Norm
    rope: Rope
    device: torch.device
    dtype: torch.dtype


def read_decoder(module: Any) -> Decoder:
    family = family_of(module)
    assert family is not None
    like = any_weight(module)
    for name, reason in obstacles(module, like):
        raise UnsupportedError(f"{name} {reason}")
    config = module.config
    _check_config(config, module.training)
    window = config.sliding_window if family.window_from_config else None
    layers = [
        DecoderLayer(_mixer(layer, family, window), _feed_forward(layer, family))
        for layer in list(module.layers)[: config.num_hidden_layers]
    ]
    for layer in layers:
        check_limits(layer)
    tables = {layer.mixer.rope for layer in layers if isinstance(layer.mixer, Attention)}
    if not tables:
        raise UnsupportedError("no layer has attention, so a cache cannot tell its length")
    rope = Rope(module.rotary_emb, sorted(tables), family.multimodal_rope)
    return Decoder(module, layers, _norm(module.norm, family), rope, like.device, like.dtype)


def any_weight(decoder: Any) -> Tensor:
    """The embedding's weight, with which all the others must agree."""
    weight: Tensor = next(decoder.parameters())
    return weight


def read_projection(*linears: Any) -> Projection:
    biases = [bias for linear in linears if (bias := linear.bias) is not None]
    if 0 < len(biases) < len(linears):
        raise UnsupportedError("only some of the projections that share an input have a bias")
    return Projection([linear.weight for linear in linears], biases)


def _check_config(config: Any, training: bool) -> None:
    attention = config._attn_implementation
    if attention not in _STANDARD_ATTENTION and not attention.startswith("flash_attention"):
        raise UnsupportedError(f"the attention implementation is {attention!r}")
    is_causal = getattr(config, "is_causal", None) is not False
    if not is_causal or getattr(config, "use_bidirectional_attention", False):
        raise UnsupportedError("attention is bidirectional")
    if training and (config.attention_dropout or getattr(config, "router_jitter_noise", 0)):
        raise UnsupportedError("training mode adds dropout or router noise")


def _norm(module: Any, family: Family) -> Norm:
    eps = module.eps if family.norm_offset else module.variance_epsilon
    return Norm(module.weight, eps, family.norm_offset)


def _mixer(layer: Any, family: Family, window: int | None) -> Attention | DeltaNet:
    norm = _norm(layer.input_layernorm, family)
    if "linear_attn" in layer._modules:
        return _delta_net(layer.linear_attn, norm)
    module = layer.self_attn
    qkv = read_projection(module.q_proj, module.k_proj, module.v_proj)
    # Counted from the weights, which stay right when heads are pruned.
    query_heads, kv_heads, _ = (weight.shape[0] // module.head_dim for weight in qkv.weights)
    has_norms = "q_norm" in module._modules
    return Attention(
        norm,
        qkv,
        read_projection(module.o_proj),
        query_heads // 2 if family.gated_attention else query_heads,
        kv_heads,
        module.head_dim,
        module.scaling,
        rope=module.layer_type if family.rope_by_layer_type else "",
        window=window or vars(module).get("sliding_window"),
        softcap=(family.attention_softcap and module.attn_logit_softcapping) or 0.0,
        gated=family.gated_attention,
        query_norm=_norm(module.q_norm, family) if has_norms else None,
        key_norm=module.k_norm.weight if has_norms else None,
        post_norm=_norm(layer.post_attention_layernorm, family) if family.post_norms else None,
    )


def _delta_net(module: Any, norm: Norm) -> DeltaNet:
    if module.activation not in ("silu", "swish"):
        raise UnsupportedError(f"the delta net's activation is {module.activation}, not SiLU")
    return DeltaNet(
        norm,
        read_projection(module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a),
        read_projection(module.out_proj),
        module.conv1d.weight.squeeze(1),
        module.A_log,
        module.dt_bias,
        Norm(module.norm.weight, module.norm.variance_epsilon),
        module.num_v_heads,
        module.head_k_dim,
        module.head_v_dim,
    )


def _feed_forward(layer: Any, family: Family) -> MLP | MixtureOfExperts:
    module = layer.mlp
    if family.post_norms:
        norm = _norm(layer.pre_feedforward_layernorm, family)
        post_norm = _norm(layer.post_feedforward_layernorm, family)
    else:
        norm, post_norm = _norm(layer.post_attention_layernorm, family), None
    if "experts" in module._modules:
        return _mixture(module, norm)
    gate_up = read_projection(module.gate_proj, module.up_proj)
    return MLP(norm, gate_up, _activation(module), read_projection(module.down_proj), post_norm)


def _mixture(module: Any, norm: Norm) -> MixtureOfExperts:
    router, experts = module.gate, module.experts
    if _activation(experts) != "silu":
        raise UnsupportedError(f"the experts' activation is {_activation(experts)}, not SiLU")
    router_weights = [router.weight]
    shared_expert = None
    if (shared := module._modules.get("shared_expert")) is not None:
        router_weights.append(module.shared_expert_gate.weight)
        shared_expert = SharedExpert(
            shared.gate_proj.weight, shared.up_proj.weight, shared.down_proj.weight
        )
    return MixtureOfExperts(
        norm,
        Projection(router_weights),
        experts.gate_up_proj,
        experts.down_proj,
        router.top_k,
        vars(router).get("norm_topk_prob", True),
        shared_expert,
    )


def _activation(module: Any) -> str:
    name = type(module.act_fn).__name__
    if name not in ACTIVATIONS:
        raise UnsupportedError(f"there is no kernel for the activation {module.act_fn}")
    return ACTIVATIONS[name]
