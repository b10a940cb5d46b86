"""Where vLLM's modules keep what the shared reader asks for."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import (
    get_pp_group,
    get_tensor_model_parallel_world_size,
    tensor_model_parallel_all_reduce,
)
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear
from vllm.model_executor.models.utils import PPMissingLayer, extract_layer_index

from hotops._layers import Decoder, DeltaNet, ObstacleError, Projection
from hotops._layers.adapters import LowRank
from hotops._layers.dense import AnyNorm
from hotops._layers.foreign import Function
from hotops._layers.moe import Experts
from hotops._layers.obstacles import require
from hotops._layers.reading import AttentionFacts, Reader
from hotops._ops.moe import RoutingRule
from hotops._vllm import coverage
from hotops._vllm.adapters import is_lora_linear, stacked_slices
from hotops._vllm.conventions import Convention
from hotops._vllm.weights import epilogue_of

_ENGINE_PACKAGES = ("vllm.", "transformers.", "torch.nn.")
_PIPELINE_HOOK = "_inject_intermediate_hidden_states"  # It hands on what `forward` is given.
# The transformers back end generates a `forward` for a block of experts, which calls this.
_FUSED_EXPERTS = "vllm_model_executor_models_transformers_fusers_moe__run_moe"

_GATED_ACTIVATIONS = {"SiluAndMul": "silu", "GeluAndMul": "gelu"}

_DECODER_PARTS = ("embed_tokens", "embedding", "layers", "norm", "rotary_emb")
# Gemma 4's. The first two only group the others, for the compiler.
_PER_LAYER_PARTS = (
    "self_decoder",
    "cross_decoder",
    "embed_tokens_per_layer",
    "per_layer_model_projection",
    "per_layer_projection_norm",
)
_PER_LAYER_SCALES = ("embed_scale_per_layer", "per_layer_input_scale", "per_layer_projection_scale")

# The attributes of vLLM's modules that would change their arithmetic, and their usual values.
_USUAL_ATTENTION = {"dual_chunk_attention_config": None}
_USUAL_LATENT = {"is_sparse": False, "g_proj": None}
_USUAL_DELTA_NET = {"beta_scale": 1.0}
_USUAL_LINEAR = {"skip_bias_add": False, "gather_output": False, "input_is_parallel": True}
_USUAL_EXPERTS = {
    "scoring_func": "softmax",
    "use_grouped_topk": False,
    "custom_routing_function": None,
    "routed_scaling_factor": 1.0,
    "swiglu_limit": None,
    "swiglu_alpha": None,
    "swiglu_beta": None,
    "e_score_correction_bias": None,
    "apply_router_weight_on_input": False,
    "w13_bias": None,
    "w2_bias": None,
    "replicate_shared_expert": False,
}


class VllmReader(Reader):
    def __init__(self, convention: Convention, obstacles: dict[nn.Module, str | None]) -> None:
        """`obstacles` keeps what was found of each module, so that a later reading agrees."""
        super().__init__(convention.family, convention.config.model_config.hf_text_config)
        self._convention, self._config, self._obstacles = convention, convention.config, obstacles
        is_split = get_tensor_model_parallel_world_size() > 1
        self._reduce = tensor_model_parallel_all_reduce if is_split else None

    def read_decoder(self) -> Decoder:
        has_ends, config = self.family.layer_ends, self._config
        module = self.take(self._convention.decoder, "normalizer", *_PER_LAYER_SCALES * has_ends)
        skips_rows = getattr(module, "fast_prefill_enabled", False)
        require(not skips_rows, module, "uses --kv-sharing-fast-prefill")
        # `Taps` runs slices of the layers, which lose their ends. An MTP layer shares caches.
        drafts = config.speculative_config
        looks_inside = drafts is not None and (
            drafts.uses_aux_hidden_states or drafts.method == "mtp"
        )
        require(not (has_ends and looks_inside), module, "has a drafter that reads its layers")
        is_scaled = self.family.latent_attention and config.model_config.dtype == torch.float16
        require(not is_scaled, module, "scales its residual stream down in float16")
        # Some classes build the last norm in every stage of a pipeline.
        norm = module.norm if get_pp_group().is_last_rank else None
        for name, child in module.named_children():
            is_known = name in _DECODER_PARTS + _PER_LAYER_PARTS * has_ends
            require(is_known or not list(child.parameters()), module, f"has an unknown {name}")
        decoder = self.with_layer_embedding(self.read(layers_of(module), norm), module)
        if decoder.layer_embedding is None:
            return decoder
        is_whole = get_pp_group().world_size == 1
        require(is_whole, module, "passes an embedding for each layer along a pipeline")
        embedding = decoder.layer_embedding._replace(kept_rows=self._convention.layer_rows)
        return decoder._replace(layer_embedding=embedding)

    def obstacle(self, module: nn.Module) -> str | None:
        if module not in self._obstacles:
            self._obstacles[module] = _obstacle(module)
        return self._obstacles[module]

    def require_linear(self, module: Any) -> None:
        require(isinstance(module, LinearBase), module, "is not one of vLLM's linear layers")
        if self._reduce:
            _require_usual(module, _USUAL_LINEAR)

    def low_rank(self, module: Any) -> list[LowRank] | None:
        return stacked_slices(self.take(module)) if is_lora_linear(module) else None

    def projection(self, modules: Sequence[Any]) -> Projection:
        projection = super().projection(modules)
        first = modules[0].base_layer if is_lora_linear(modules[0]) else modules[0]
        if not isinstance(first, RowParallelLinear) or first.tp_size == 1:
            return projection
        biases = projection.biases if first.tp_rank == 0 else []
        return projection._replace(biases=biases, reduce=self._reduce)

    def activation(self, module: Any) -> str:
        # A wrapper that would quantise the result for a quantised layer.
        module = self.take(getattr(module, "act", module))
        if (name := type(module).__name__) not in _GATED_ACTIVATIONS:
            return super().activation(module)
        is_tanh = getattr(module, "approximate", None) == "tanh"
        return "gelu_tanh" if is_tanh else _GATED_ACTIVATIONS[name]

    def attention_facts(self, module: Any) -> AttentionFacts:
        if self.family.latent_attention:
            return self._latent_facts(module)
        rotates, core = self.rotates(module), module.attn
        expected = {"attn_output_gate": self.family.gated_attention, "use_rope": rotates}
        _require_usual(module, _USUAL_ATTENTION | expected)
        rope = self._rope_of(module, rotates)
        self.account_for(core)
        if reason := self._core_obstacle(core):
            self.left[core] = reason
        return AttentionFacts(
            core.num_heads,
            core.num_kv_heads,
            core.head_size,
            core.impl.scale,
            rope,
            core.sliding_window,
            getattr(core.impl, "logits_soft_cap", None) or 0.0,
            self._convention.queries_grow(module),
            attend=core if reason else None,
            source=self._source_of(core),
        )

    def _latent_facts(self, module: Any) -> AttentionFacts:
        if reason := coverage.latent_obstacle(self._config):
            raise ObstacleError(module, reason)
        wrapper = self.take(module.mla_attn)  # It holds the module's own layers once more.
        _require_usual(wrapper, _USUAL_LATENT)
        require(not is_hooked(wrapper.mla_attn), wrapper, "has hooks on its attention")
        half_row = (module.kv_lora_rank + module.qk_rope_head_dim) // 2
        rope = self._rope_of(module, rotates=True)
        return AttentionFacts(
            wrapper.num_heads, 1, half_row, module.scaling, rope, None, 0.0, False
        )

    def _rope_of(self, module: Any, rotates: bool) -> str | None:
        name = self._convention.rope_name(module) if rotates else None
        if hasattr(module, "rotary_emb"):
            self.take(module.rotary_emb, *module.rotary_emb._buffers)
            self.account_for(module.rotary_emb)
        return name

    def rotates_neighbours(self, attention: Any) -> bool:
        return not attention.rotary_emb.is_neox_style

    def delta_net(self, module: Any, norm: AnyNorm, post_norm: AnyNorm | None) -> DeltaNet:
        if reason := coverage.delta_net_obstacle(self._config):
            raise ObstacleError(module, reason)
        layout = {"gqa_interleaved_layout": self.family.interleaved_delta_net}
        _require_usual(module, _USUAL_DELTA_NET | layout)
        require(
            module.get_state_dtype()[1:] == (torch.float32,),
            module,
            "has a state that is not float32; pass --mamba-ssm-cache-dtype float32",
        )
        if is_lora_linear(module.conv1d):  # vLLM too reads only its weight.
            self.account_for(module.conv1d)
        return super().delta_net(module, norm, post_norm)

    def _source_of(self, core: Any) -> int | None:
        name = core.kv_sharing_target_layer_name
        return extract_layer_index(name) if name and self.family.may_share_cache else None

    def experts(self, block: Any) -> Experts:
        if reason := coverage.experts_obstacle(self._config):
            raise ObstacleError(block, reason)
        runner, experts, family = block.experts, block.experts.routed_experts, self.family
        for module in (runner, experts):
            if reason := self.obstacle(module):
                raise ObstacleError(module, reason)
        self.account_for(runner)
        usual = dict(_USUAL_EXPERTS)
        if family.sigmoid_routing:
            usual |= {
                "scoring_func": "sigmoid",
                "use_grouped_topk": True,
                "is_fused_shared_expert_enabled": False,
            }
            del usual["routed_scaling_factor"], usual["e_score_correction_bias"]
        if family.clamped_experts:
            del usual["w13_bias"], usual["w2_bias"]
        if family.layer_ends:  # That function applies the router's scale for each expert.
            usual["custom_routing_function"] = block.router.routing_function
        for module in (block, runner, experts):
            _require_usual(module, usual)
        return Experts(
            experts.w13_weight,
            experts.w2_weight,
            experts.top_k,
            experts.renormalize,
            _first_expert(block, experts.expert_map),
            self._reduce,
            _sigmoid_rule(block) if family.sigmoid_routing else RoutingRule(),
            **epilogue_of(experts),
        )

    def call(self, module: Any) -> Function:
        return self._summed(module, self._convention.call(module))

    def call_mixer(self, module: Any) -> Function:
        return self._summed(module, self._convention.call_mixer(module))

    def call_layer(self, layer: Any) -> Function:
        is_partial = getattr(layer, "mlp_output_is_partial", False)
        reduce = tensor_model_parallel_all_reduce if is_partial else Tensor.detach
        return self._convention.call_layer(layer, reduce)

    def _core_obstacle(self, core: Any) -> str | None:
        if core.attn_type != "decoder":
            return "is not causal"
        if core.kv_cache_dtype not in ("auto", *coverage.FP8_CACHES):
            return f"has a KV cache in {core.kv_cache_dtype}"
        is_shared = core.kv_sharing_target_layer_name and not self.family.may_share_cache
        has_extras = is_shared or core.has_sink != self.family.sinks
        if type(core).__name__ != "Attention" or has_extras or core.impl.alibi_slopes is not None:
            return "is not plain attention"
        return self.obstacle(core) or coverage.attention_obstacle(self._as_the_user_set_it())

    def _as_the_user_set_it(self) -> Any:
        """For Gemma 4's two head sizes, vLLM names Triton's back end in the place of none."""
        backend = self._config.attention_config.backend
        if not self.family.may_share_cache or getattr(backend, "name", None) != "TRITON_ATTN":
            return self._config
        config = copy.copy(self._config)
        config.attention_config = copy.copy(config.attention_config)
        config.attention_config.backend = None
        return config

    def _summed(self, module: Any, function: Function) -> Function:
        """Some modules leave the sum over the ranks to the next norm, which is hotops' here."""
        if (reduce := self._reduce) is None:
            return function
        if hasattr(module, "experts"):
            is_partial = getattr(module.experts.moe_config, "skip_final_all_reduce", False)
        else:
            outputs = [x for x in module.modules() if isinstance(x, RowParallelLinear)]
            is_partial = any(not linear.reduce_results for linear in outputs)
        return (lambda x: reduce(function(x))) if is_partial else function


def layers_of(decoder: Any) -> list[Any]:
    """Those of this stage of a pipeline."""
    return [layer for layer in decoder.layers if not isinstance(layer, PPMissingLayer)]


def is_hooked(module: nn.Module) -> bool:
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return any(getattr(hook, "__name__", "") != _PIPELINE_HOOK for hook in hooks)


def _obstacle(module: nn.Module) -> str | None:
    if is_hooked(module):
        return "has hooks"
    is_generated = _FUSED_EXPERTS in getattr(
        getattr(module.forward, "__code__", None), "co_names", ()
    )
    for code in [type(module)] if is_generated else [type(module), module.forward]:
        if not (package := getattr(code, "__module__", None) or "").startswith(_ENGINE_PACKAGES):
            return f"runs code from {package or 'elsewhere'}"
    return None


def _require_usual(module: Any, usual: dict[str, Any]) -> None:
    for name, value in usual.items():
        actual = getattr(module, name, value)
        is_usual = actual is None if value is None else actual == value
        require(is_usual, module, f"has a {name} that hotops does not follow")


def _sigmoid_rule(block: Any) -> RoutingRule:
    experts, bias = block.experts.routed_experts, block.gate.e_score_correction_bias
    require(bias is not None, block, "ranks each group of experts by its best one")
    groups = experts.num_expert_group, experts.topk_group
    return RoutingRule("sigmoid", bias, *groups, block.routed_scaling_factor)


def _first_expert(block: Any, expert_map: Tensor | None) -> int:
    if expert_map is None:
        return 0
    local = [expert for expert, index in enumerate(expert_map.tolist()) if index >= 0]
    require(local[-1] - local[0] < len(local), block, "has experts that are not consecutive")
    return local[0]
