"""How vLLM calls a decoder, and how the decoder calls its modules.

vLLM has classes of its own for some families, and builds others from transformers' classes.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.rotary_embedding import (
    DeepseekScalingRotaryEmbedding,
    MRotaryEmbedding,
    RotaryEmbedding,
)
from vllm.sequence import IntermediateTensors

from hotops._layers.batch import QUERY_SCALES, QueryGrowth
from hotops._layers.dense import Scale
from hotops._layers.families import Family
from hotops._layers.foreign import Function
from hotops._layers.obstacles import require
from hotops._layers.reading import has_layer_embedding
from hotops._vllm.rope import Rope

# From a residual stream that it may overwrite, positions and image features, to the result.
Run = Callable[[Tensor, Tensor, Sequence[Tensor]], Tensor]


class Convention(ABC):
    positions: Tensor  # of the step under way, for the modules that stay vLLM's

    def __init__(self, decoder: Any, family: Family, config: Any) -> None:
        self.decoder, self.family, self.config = decoder, family, config
        self._query_growth: QueryGrowth | None = None
        self._embedding_scale = Scale()
        self._layer_rows: Tensor | None = None
        if family.multipliers and get_pp_group().is_first_rank:
            self._embedding_scale = Scale(config.model_config.hf_text_config.embedding_multiplier)

    @abstractmethod
    def forward(self, run: Run) -> Callable[..., Any]:
        """What takes the place of the decoder's `forward`."""

    @abstractmethod
    def rope_name(self, attention: Any) -> str:
        """The table of an attention module. Raises if no table can say how it rotates."""

    @abstractmethod
    def queries_grow(self, attention: Any) -> bool: ...

    def rope(self) -> Rope:
        """The tables that `rope_name` has named, and the one that `queries_grow` asks for."""
        rope = self._rotations()
        if self._query_growth is None:
            return rope
        scales = self._query_growth.table(self._every_position())
        return rope._replace(tables={**rope.tables, QUERY_SCALES: scales})

    @abstractmethod
    def _rotations(self) -> Rope: ...

    def layer_rows(self, tokens: int) -> Tensor:
        """This step's rows of the embedding for each layer. They stay in one place, for graphs."""
        assert self._layer_rows is not None
        return self._layer_rows[:tokens]

    def _keep_layer_rows(self, rows: Tensor) -> None:
        if self._layer_rows is None:
            most = self.config.scheduler_config.max_num_batched_tokens
            self._layer_rows = rows.new_empty(most, rows[0].numel())
        self.layer_rows(len(rows)).copy_(rows.flatten(1))

    def _every_position(self) -> Tensor:
        # A run that only measures numbers all the tokens of a batch as one sequence.
        rows = max(
            self.config.model_config.max_model_len,
            self.config.scheduler_config.max_num_batched_tokens,
        )
        return torch.arange(rows, device=self.positions.device)

    @abstractmethod
    def call(self, module: Any) -> Function: ...

    @abstractmethod
    def call_mixer(self, module: Any) -> Function: ...

    @abstractmethod
    def call_layer(self, layer: Any, reduce: Function) -> Function: ...


def convention_of(decoder: Any, family: Family, config: Any) -> Convention:
    kind = _TransformersClasses if isinstance(decoder, PreTrainedModel) else _VllmClasses
    return kind(decoder, family, config)


class _VllmClasses(Convention):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ropes: dict[str, Any] = {}
        if "embedding" in self.decoder._modules:  # gpt-oss's name for it
            vars(self.decoder)["embed_tokens"] = self.decoder.embedding

    def forward(self, run: Run) -> Callable[..., Any]:
        is_last_stage = get_pp_group().is_last_rank
        has_residual = any(map(_takes_residual, self.decoder.layers)) and not self.family.layer_ends
        has_layer_rows = has_layer_embedding(self.decoder)

        def forward(
            input_ids: Tensor | None,
            positions: Tensor,
            intermediate_tensors: Any = None,
            inputs_embeds: Tensor | None = None,
            per_layer_inputs: Tensor | None = None,
            *,
            deepstack_input_embeds: Any = None,
            **others: Any,
        ) -> Any:
            _refuse_if_given(others)
            self.positions = positions
            if intermediate_tensors is not None:
                hidden = intermediate_tensors["hidden_states"].clone()
                if has_residual:
                    hidden += intermediate_tensors["residual"]
            elif inputs_embeds is not None:
                hidden = inputs_embeds.clone()
            else:
                hidden = self.decoder.embed_input_ids(input_ids)
                positions = positions if positions.ndim == 1 else positions[0]  # Text has one axis.
            if has_layer_rows:
                if inputs_embeds is None:
                    per_layer_inputs = self.decoder.get_per_layer_inputs(input_ids)
                if per_layer_inputs is None:
                    _refuse_if_given({"inputs_embeds without per_layer_inputs": inputs_embeds})
                else:
                    self._keep_layer_rows(per_layer_inputs)
            features = (
                [
                    deepstack_input_embeds[f"deepstack_input_embeds_{layer}"]
                    for layer in range(self.decoder.start_layer, len(deepstack_input_embeds))
                ]
                if deepstack_input_embeds
                else []
            )
            hidden = run(self._embedding_scale(hidden), positions, features)
            if is_last_stage:
                return hidden
            residual = {"residual": torch.zeros_like(hidden)} if has_residual else {}
            return IntermediateTensors({"hidden_states": hidden, **residual})

        # Mistral passes `t_cond` on for a speech model, whose layers have weights of their own.
        known = {*inspect.signature(forward).parameters, "t_cond"}
        if not self.family.deepstack:  # Granite's vision model means something else by it.
            known.remove("deepstack_input_embeds")
        if not self.family.layer_ends:
            known.remove("per_layer_inputs")
        for name, parameter in inspect.signature(self.decoder.forward).parameters.items():
            is_known = name in known or parameter.kind == parameter.VAR_KEYWORD
            require(is_known, self.decoder, f"takes {name}, which hotops does not know")
        return forward

    def rope_name(self, attention: Any) -> str:
        rope = attention.rotary_emb
        looks_up_a_table = type(rope).forward_native in (
            RotaryEmbedding.forward_native,
            MRotaryEmbedding.forward_native,
            DeepseekScalingRotaryEmbedding.forward_native,
        )
        require(looks_up_a_table, attention, f"rotates with {type(rope).__name__}")
        has_known_pairs = rope.is_neox_style or self.family.latent_attention
        require(has_known_pairs, attention, "rotates neighbouring columns together")
        name = str(id(rope))  # vLLM shares a module between layers that rotate alike.
        self._ropes[name] = rope
        return name

    def queries_grow(self, attention: Any) -> bool:
        if grow := getattr(attention, "do_llama_4_scaling", False):
            period = attention.llama_4_scaling_original_max_position_embeddings
            self._query_growth = QueryGrowth(attention.llama_4_scaling_beta, period)
        return grow

    def _rotations(self) -> Rope:
        return Rope.of_vllm(self._ropes)

    def call(self, module: Any) -> Function:
        return lambda x: _first(module(x))

    def call_mixer(self, module: Any) -> Function:
        names = inspect.signature(type(module).forward).parameters

        def call(x: Tensor) -> Tensor:
            arguments: dict[str, Any] = {"hidden_states": x}
            if "positions" in names:
                arguments["positions"] = self.positions
            if "llama_4_scaling" in names:  # A config that has one keeps the whole decoder vLLM's.
                arguments["llama_4_scaling"] = None
            if "output" in names:
                arguments["output"] = torch.empty_like(x)
            result = module(**arguments)
            y: Tensor = arguments.get("output", result)
            return y

        return call

    def call_layer(self, layer: Any, reduce: Function) -> Function:
        if not _takes_residual(layer):
            return lambda x: layer(self.positions, x)

        def call(x: Tensor) -> Tensor:
            update, residual = layer(positions=self.positions, hidden_states=x, residual=None)
            return reduce(update) if residual is None else reduce(update).add(residual)

        return call


class _TransformersClasses(Convention):
    """Their tensors have an axis for a batch of one."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._rope_names: set[str] = set()

    def forward(self, run: Run) -> Callable[..., Any]:
        def forward(
            input_ids: Tensor | None = None,
            *,
            position_ids: Tensor,
            inputs_embeds: Tensor | None = None,
            use_cache: bool = False,
            return_dict: bool = False,  # The result can be read either way.
            **others: Any,
        ) -> Any:
            _refuse_if_given(others)
            self.positions = position_ids
            if inputs_embeds is None:
                hidden = self.decoder.embed_tokens(input_ids)[0]
            else:
                hidden = inputs_embeds[0].clone()
            result: Any = run(self._embedding_scale(hidden), position_ids[0], ())[None]
            return BaseModelOutputWithPast(last_hidden_state=result)

        has_cores = any("attn" in module._modules for module in self.decoder.modules())
        require(has_cores, self.decoder, "is handed its attention layers with each call")
        family = self.family
        is_usual = not (family.layer_ends or family.sinks or family.sigmoid_routing)
        require(is_usual, self.decoder, "is transformers' class, and hotops reads only vLLM's")
        require(not self.family.multimodal_rope, self.decoder, "has positions on three axes")
        return forward

    def rope_name(self, attention: Any) -> str:
        name, kind = self._layer_type(attention), self.decoder.rotary_emb.rope_type
        kind = kind[name] if name else kind
        require(kind not in ("dynamic", "longrope"), attention, "rotates by the text's length")
        self._rope_names.add(name)
        return name

    def queries_grow(self, attention: Any) -> bool:
        if self.family.queries_grow:
            self._query_growth = QueryGrowth.of_config(attention.config)
        return self.family.queries_grow

    def _rotations(self) -> Rope:
        positions = self._every_position()[None]
        tables = {}
        for name in self._rope_names:
            cos_sin = self._cos_sin(name, positions.float(), positions)
            tables[name] = torch.cat([part[0].chunk(2, dim=1)[0] for part in cos_sin], dim=1)
        return Rope(tables, {})

    def call(self, module: Any) -> Function:
        return lambda x: _first(module(x[None]))[0]

    def call_mixer(self, module: Any) -> Function:
        return self._with_positions(module, module)

    def call_layer(self, layer: Any, reduce: Function) -> Function:
        return self._with_positions(layer, layer.self_attn)

    def _with_positions(self, module: Any, attention: Any) -> Function:
        def call(x: Tensor) -> Tensor:
            cos_sin = self._cos_sin(self._layer_type(attention), x, self.positions)
            return _first(module(x[None], position_embeddings=cos_sin, attention_mask=None))[0]

        return call

    def _layer_type(self, attention: Any) -> str:
        is_by_type = self.family.rope_by_layer_type
        return self.decoder.config.layer_types[attention.layer_idx] if is_by_type else ""

    def _cos_sin(self, layer_type: str, like: Tensor, positions: Tensor) -> Any:
        return self.decoder.rotary_emb(like, positions, *filter(None, [layer_type]))


def _takes_residual(layer: Any) -> bool:
    """Most layers leave their last sum to the next one's norm."""
    return "residual" in inspect.signature(type(layer).forward).parameters


def _first(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def _refuse_if_given(arguments: Mapping[str, Any]) -> None:
    if given := [name for name, value in arguments.items() if value is not None]:
        raise NotImplementedError(
            f"hotops does not know the decoder's argument {', '.join(given)}; "
            "set HOTOPS_DISABLE=1 to run this model on vLLM alone"
        )
