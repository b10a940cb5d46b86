"""What a model asks of one card, from its transformers config alone."""

import ctypes
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers

from hotops._loading.assembly import empty_model
from hotops._models.loading import loading, weight_bytes_under
from hotops._models.recipes import recipe_of
from hotops._models.shapes import SHAPES, for_text
from hotops._vllm_patch.request import Workload

_FLOAT_BYTES = 4
# The names that configs give to one figure.
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_EXPERT_WIDTH = ("moe_intermediate_size", "intermediate_size")
_WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
# Tensor parallelism leaves these whole: routers, and the projections into a latent space.
_REPLICATED = {"gate", "router", "shared_expert_gate", "q_a_proj", "kv_a_proj_with_mqa"}


class Footprint(ctypes.Structure):
    """Mirrors vllm_tree::Footprint."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "weight_bytes",
            "full_bytes_per_token",
            "window_bytes_per_token",
            "window",
            "state_bytes",
            "activation_bytes_per_token",
            "vocabulary",
            "positions",
        )
    )


class Model:
    def __init__(self, name: str, cards: int) -> None:
        self._name, self._cards = name, cards
        with loading(name, "a built-in shape, a config.json, its folder or a name on the Hub"):
            if shape := SHAPES.get(name.lower()):
                self._whole = for_text(transformers.AutoConfig.for_model(**shape))
            else:
                self._whole = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        self._config = self._whole.get_text_config()
        if getattr(self._config, "is_heterogeneous", False):
            raise ValueError(f"the layers of {name} differ in their sizes, and a plan has only one")

        self._heads = self._figure("num_attention_heads")
        self._hidden = self._figure("hidden_size")
        self._head_size = self._optional("head_dim") or self._hidden // self._heads
        self._kv_heads = self._optional("num_key_value_heads") or self._heads
        if getattr(self._config, "new_decoder_architecture", False):  # The larger Falcons.
            self._kv_heads = self._figure("num_kv_heads")
        elif getattr(self._config, "multi_query", False):
            self._kv_heads = 1
        if self._heads % cards or max(self._kv_heads, cards) % min(self._kv_heads, cards):
            raise ValueError(
                f"the {self._heads} query heads and {self._kv_heads} KV heads of {name} "
                f"cannot be shared evenly by {cards} GPUs"
            )

    def workload(self) -> Workload:
        if not (experts := self._optional(*_EXPERTS)):
            return Workload(self._head_size, 0, 0, 0)
        width = self._figure(*_EXPERT_WIDTH) // self._cards
        return Workload(self._head_size, experts, width, self._figure("num_experts_per_tok"))

    def footprint(self, element_bytes: int, weight_bytes: int | None) -> Footprint:
        """`weight_bytes` overrides the count of the whole model's."""
        footprint = Footprint(
            activation_bytes_per_token=self._activations() * element_bytes,
            vocabulary=self._figure("vocab_size"),
            positions=self._figure("max_position_embeddings"),
        )
        for kind, layers in self._layers().items():
            if kind in ("full_attention", "attention"):
                footprint.full_bytes_per_token += layers * self._kv_elements() * element_bytes
            elif kind in _WINDOWS:
                footprint.window_bytes_per_token += layers * self._kv_elements() * element_bytes
                footprint.window = self._figure(_WINDOWS[kind])
            elif kind in ("linear_attention", "mamba"):
                footprint.state_bytes += layers * self._state_bytes(element_bytes)
            else:
                raise ValueError(f"cannot count the memory of {self._name}'s {kind!r} layers")
        whole, share = self._parameters()
        weight_bytes = weight_bytes or self._quantised_bytes() or whole * element_bytes
        footprint.weight_bytes = weight_bytes * share // whole
        return footprint

    def _optional(self, *names: str) -> int:
        values = (getattr(self._config, name, None) for name in names)
        return next((x for x in values if isinstance(x, int) and 0 < x < 2**31), 0)

    def _figure(self, *names: str) -> int:
        if not (value := self._optional(*names)):
            raise ValueError(f"the config of {self._name} needs a positive {names[0]}")
        return value

    def _layers(self) -> Counter[str]:
        for name in ("layer_types", "layers_block_type"):
            if kinds := getattr(self._config, name, None):
                return Counter(kinds)
        kind = "sliding_attention" if self._optional("sliding_window") else "full_attention"
        return Counter({kind: self._figure("num_hidden_layers")})

    def _kv_elements(self) -> int:
        """Of a token in a layer. With more cards than KV heads, each card still holds a head."""
        if latent := self._optional("kv_lora_rank"):
            return latent + self._figure("qk_rope_head_dim")
        return 2 * max(self._kv_heads // self._cards, 1) * self._head_size

    def _state_bytes(self, element_bytes: int) -> int:
        """Of a sequence in a layer: a float32 recurrent state, and the convolution's inputs."""
        if heads := self._optional("linear_num_value_heads"):
            values = heads * self._figure("linear_value_head_dim")
            key_size = self._figure("linear_key_head_dim")
            keys = self._figure("linear_num_key_heads") * key_size
            taps = self._figure("linear_conv_kernel_dim")
        else:
            values = self._figure("mamba_expand") * self._hidden
            key_size = self._figure("mamba_d_state")
            groups = self._optional("mamba_n_groups")  # The first Mamba has none.
            keys = groups and max(groups, self._cards) * key_size
            taps = self._figure("mamba_d_conv")
        convolution = (2 * keys + values) * (taps - 1) * element_bytes
        return (values * key_size * _FLOAT_BYTES + convolution) // self._cards

    def _activations(self) -> int:
        """Of a token at the peak: a few hidden rows, and the widest block's results."""
        model = self.workload()
        widest = max(
            3 * (self._optional("intermediate_size") or 4 * self._hidden) // self._cards,
            model.top_k * (3 * model.expert_width + self._hidden),
            4 * self._heads * self._head_size // self._cards,
        )
        return 4 * self._hidden + widest

    def _parameters(self) -> tuple[int, int]:
        """Of the whole model, and on one card."""
        sees = hasattr(self._whole, "vision_config")
        auto_model: Any = (
            transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        )
        with loading(self._name, "a language model"), torch.device("meta"):
            model = auto_model.from_config(self._whole, trust_remote_code=False)
        whole = share = 0
        for name, weight in model.named_parameters():
            module = name.rsplit(".", 2)[-2]
            cards = self._cards
            if weight.dim() == 1 or module in _REPLICATED:
                cards = 1
            elif module in ("k_proj", "v_proj"):
                cards = min(cards, self._kv_heads)
            whole += weight.numel()
            share += weight.numel() // cards
        return whole, share

    def _quantised_bytes(self) -> int:
        """A quantised model's size is its files'; 0 for any other."""
        if recipe := recipe_of(self._config):
            model = empty_model(self._config, torch.device("cpu"), torch.bfloat16, None)
            return weight_bytes_under(recipe, model)
        if not getattr(self._whole, "quantization_config", None):
            return 0
        path = Path(self._name)
        folder = path.parent if path.is_file() else path
        if size := sum(file.stat().st_size for file in folder.glob("*.safetensors")):
            return size
        raise ValueError(f"{self._name} is quantised: pass --weights-gib, or its weights' folder")
