"""Reads a vLLM decoder into hotops' layers, which refer to its weights and copy none."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_world_size, tensor_model_parallel_all_reduce
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding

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
from hotops._layers.dense import Reduction
from hotops._ops.moe import SharedExpert

_NORM_OFFSETS = {"RMSNorm": 0.0, "GemmaRMSNorm": 1.0}


class Decoder(NamedTuple):
    layers: list[DecoderLayer]
    keepers: list[Any]  # for each layer, the module to which vLLM gives its cache
    ropes: dict[str, Any]
    norm: Norm


def read_decoder(module: Any) -> Decoder:
    decoder = Decoder([], [], {}, _norm(module.norm))
    for source in module.layers:
        if hasattr(source, "linear_attn"):
            mixer: Attention | DeltaNet = _delta_net(source)
            decoder.keepers.append(source.linear_attn)
        else:
            mixer = _attention(source)
            decoder.keepers.append(source.self_attn.attn)
            decoder.ropes[mixer.rope] = source.self_attn.rotary_emb
        layer = DecoderLayer(mixer, _feed_forward(source))
        check_limits(layer)
        _check_all_weights_count(source, layer)
        decoder.layers.append(layer)
    return decoder


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise UnsupportedError(otherwise)


def _check_all_weights_count(source: Any, layer: DecoderLayer) -> None:
    """A weight that no block reads belongs to arithmetic that hotops would leave out."""
    used = {id(tensor if tensor._base is None else tensor._base) for tensor in _tensors(layer)}
    for name, weight in source.named_parameters():
        is_added_by_rank_0 = name.endswith(("o_proj.bias", "down_proj.bias"))
        _require(id(weight) in used or is_added_by_rank_0, f"no block uses a layer's {name}")


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for part in value:
            yield from _tensors(part)


def _reduction() -> Reduction | None:
    return tensor_model_parallel_all_reduce if get_tensor_model_parallel_world_size() > 1 else None


def _norm(module: Any) -> Norm:
    name = type(module).__name__
    _require(name in _NORM_OFFSETS, f"there is no kernel for {name}")
    return Norm(module.weight, module.variance_epsilon, _NORM_OFFSETS[name])


def _projection(*linears: Any) -> Projection:
    biases = [linear.bias for linear in linears if linear.bias is not None]
    return Projection([linear.weight for linear in linears], biases)


def _output(linear: Any) -> Projection:
    """A projection whose input is split between the ranks."""
    biases = [linear.bias] if linear.bias is not None and linear.tp_rank == 0 else []
    return Projection([linear.weight], biases, _reduction())


def _has_post_norms(layer: Any) -> bool:
    return hasattr(layer, "pre_feedforward_layernorm")


def _attention(layer: Any) -> Attention:
    module = layer.self_attn
    core, rope = module.attn, module.rotary_emb
    _require(core.attn_type == "decoder", "attention is not causal")
    _require(not getattr(module, "do_llama_4_scaling", False), "queries scale with their position")
    looks_up_a_table = type(rope).forward_native in (
        RotaryEmbedding.forward_native,
        MRotaryEmbedding.forward_native,
    )
    _require(looks_up_a_table, f"there is no kernel for {type(rope).__name__}")
    _require(rope.is_neox_style, "rope pairs neighbouring columns")
    has_norms = hasattr(module, "q_norm")
    return Attention(
        _norm(layer.input_layernorm),
        _projection(module.qkv_proj),
        _output(module.o_proj),
        core.num_heads,
        core.num_kv_heads,
        core.head_size,
        module.scaling,
        rope=str(id(rope)),  # vLLM shares a module between layers that rotate alike
        window=core.sliding_window,
        softcap=getattr(core.impl, "logits_soft_cap", None) or 0.0,
        gated=getattr(module, "attn_output_gate", False),
        query_norm=_norm(module.q_norm) if has_norms else None,
        key_norm=module.k_norm.weight if has_norms else None,
        post_norm=_norm(layer.post_attention_layernorm) if _has_post_norms(layer) else None,
    )


def _delta_net(layer: Any) -> DeltaNet:
    module = layer.linear_attn
    activations = {module.activation, module.norm.activation}
    _require(activations <= {"silu", "swish"}, "the delta net's activations are not SiLU")
    _require(
        module.get_state_dtype()[1] == torch.float32,
        "the delta net's state is not float32; pass --mamba-ssm-cache-dtype float32",
    )
    return DeltaNet(
        _norm(layer.input_layernorm),
        _projection(module.in_proj_qkvz, module.in_proj_ba),
        _output(module.out_proj),
        module.conv1d.weight.squeeze(1),
        module.A_log,
        module.dt_bias,
        Norm(module.norm.weight, module.norm.eps),
        len(module.A_log),
        module.head_k_dim,
        module.head_v_dim,
    )


def _feed_forward(layer: Any) -> MLP | MixtureOfExperts:
    module = layer.block_sparse_moe if hasattr(layer, "block_sparse_moe") else layer.mlp
    if _has_post_norms(layer):
        norm = _norm(layer.pre_feedforward_layernorm)
        post_norm = _norm(layer.post_feedforward_layernorm)
    else:
        norm, post_norm = _norm(layer.post_attention_layernorm), None
    if hasattr(module, "experts"):
        return _mixture(module, norm)
    gate_up, down = _projection(module.gate_up_proj), _output(module.down_proj)
    return MLP(norm, gate_up, _activation(module.act_fn), down, post_norm)


def _activation(module: Any) -> str:
    name = type(module).__name__
    _require(name in ("SiluAndMul", "GeluAndMul"), f"there is no kernel for {name}")
    if name == "SiluAndMul":
        return "silu"
    return "gelu_tanh" if module.approximate == "tanh" else "gelu"


def _mixture(module: Any, norm: Norm) -> MixtureOfExperts:
    experts = module.experts.routed_experts
    is_plain = experts.scoring_func == "softmax" and experts.activation.value == "silu"
    _require(is_plain, "the experts are not SwiGLU behind a softmax")
    router, shared_expert = [module.gate], None
    if (shared := getattr(module, "shared_expert", None)) is not None:
        router.append(module.shared_expert_gate)
        gate, up = shared.gate_up_proj.weight.chunk(2)
        shared_expert = SharedExpert(gate, up, shared.down_proj.weight)
    return MixtureOfExperts(
        norm,
        _projection(*router),
        experts.w13_weight,
        experts.w2_weight,
        experts.top_k,
        experts.renormalize,
        shared_expert,
        _first_expert(experts.expert_map),
        _reduction(),
    )


def _first_expert(expert_map: Tensor | None) -> int:
    if expert_map is None:
        return 0
    local = [expert for expert, index in enumerate(expert_map.tolist()) if index >= 0]
    _require(local[-1] - local[0] < len(local), "a rank's experts are not consecutive")
    return local[0]
