"""Finds a decoder's weights in a GGUF file, and undoes what llama.cpp's converter did to them."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from hotops._layers.families import FAMILIES
from hotops._loading import gguf_config
from hotops._loading.gguf_files import GgufFiles
from hotops._loading.hub import Repository
from hotops._loading.pieces import Piece, alternating, joined, row_ranges, take_rows
from hotops._packed import Quantised
from hotops._transformers.fallback import warn

_OUTSIDE_LAYERS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
}
_IN_LAYERS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
# Some converters store these one below the other.
_FUSED = {
    "attn_qkv": ["attn_q", "attn_k", "attn_v"],
    "attn_qkv_gate": ["attn_qkv", "attn_gate"],
    "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
}
_NAME = re.compile(r"(?:model\.layers\.(\d+)\.)?(.*?)(\.weight|\.bias)?")


class _Place(NamedTuple):
    """Where the rows of a parameter lie. The elements of a vector count as its rows."""

    name: str
    first_row: int = 0


class GgufCheckpoint:
    int8_encodings: tuple[str, ...] = ("int4", "int5", "int6", "int8", "e2m1")
    allows_fp8_activations = False

    def __init__(self, repository: Repository, file: str) -> None:
        self._files = GgufFiles(repository, file)
        self.name = str(self._files.paths[0])
        self.config = gguf_config.model_config(self._files)
        self.is_quantised = not all(tensor.is_plain for tensor in self._files.tensors.values())
        self._unread = set(self._files.tensors) - {"rope_freqs.weight"}

    def usual_dtype(self, device: torch.device) -> torch.dtype:
        """A file does not say. On a CPU, bfloat16 adds 40% to the error of int8 activations."""
        sizes: Counter[str] = Counter()
        for tensor in self._files.tensors.values():
            sizes[tensor.type.name] += math.prod(tensor.shape)
        overflows = FAMILIES[self.config.model_type].overflows_float16
        # Plain weights take this dtype too, so many of 16 bits rule float32 out.
        has_halves = 20 * (sizes["F16"] + sizes["BF16"]) > sizes.total()
        if device.type != "cpu" or (has_halves and (overflows or sizes["BF16"])):
            return torch.bfloat16
        return torch.float32 if overflows else torch.float16

    def generation_config(self) -> Any:
        return gguf_config.generation_config(self._files)

    def tokenizer(self) -> Any:
        # AutoTokenizer would first read the config in its own way, which knows fewer families.
        path = self._files.paths[0]
        return transformers.TokenizersBackend.from_pretrained(path.parent, gguf_file=path.name)

    def read(self, name: str, shape: torch.Size) -> Iterator[Piece]:
        layer, role, suffix = _NAME.fullmatch(name).groups("")  # type: ignore[union-attr]
        block = f"blk.{layer}." if layer else ""
        stored = _IN_LAYERS[role] if layer else _OUTSIDE_LAYERS[role]
        if (
            stored == "post_attention_norm"
            and f"{block}{stored}{suffix}" not in self._files.tensors
        ):
            stored = "ffn_norm"
        if ".experts." in name:
            yield from self._experts(block + stored, shape)
            return
        place = self._place(block, stored, suffix, shape)
        order = self._row_order(stored, shape[0])
        if len(shape) == 1:
            vector = self._files.rows(place.name, slice(0, 1))
            assert isinstance(vector, Tensor)
            vector = vector[0, place.first_row :][: shape[0]].float()
            yield self._as_trained(stored, vector if order is None else vector[order])
        elif order is not None:
            yield take_rows(self._rows(place, slice(0, shape[0])), order)
        else:
            for rows in row_ranges(shape[0], shape[-1]):
                yield (
                    self._with_grouped_columns(place, rows)
                    if stored == "ssm_out"
                    else self._rows(place, rows)
                )

    def finish(self) -> None:
        for name in sorted(self._unread):
            layer = re.match(r"blk\.(\d+)\.", name)
            if not layer or int(layer[1]) < self.config.num_hidden_layers:  # or else a draft layer
                raise ValueError(f"the file has {name}, which hotops does not know")
        if growth := self._files.growth:
            warn(
                f"expands the file's {', '.join(sorted(growth))} weights to 8 bits, "
                f"which takes {growth.total() / 2**20:,.1f} MiB more memory"
            )

    def _rows(self, place: _Place, rows: slice) -> Piece:
        shifted = slice(place.first_row + rows.start, place.first_row + rows.stop)
        return self._files.rows(place.name, shifted)

    def _claim(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._files.tensors:
            raise ValueError(f"the file lacks {name}")
        stored = self._files.tensors[name].shape
        if [size for size in stored if size != 1] != [size for size in shape if size != 1]:
            raise ValueError(f"{name} has shape {list(stored)}, needs {list(shape)}")
        self._unread.discard(name)

    def _place(self, block: str, stored: str, suffix: str, shape: torch.Size) -> _Place:
        for fused, parts in _FUSED.items():
            if stored in parts and (name := block + fused + suffix) in self._files.tensors:
                sizes = self._sizes_of(fused)
                self._claim(name, (sum(sizes), *shape[1:]))
                return _Place(name, sum(sizes[: parts.index(stored)]))
        self._claim(block + stored + suffix, shape)
        return _Place(block + stored + suffix)

    def _sizes_of(self, fused: str) -> list[int]:
        config = self.config
        if fused == "attn_qkv":
            gates = 1 + FAMILIES[config.model_type].gated_attention
            heads = [gates * config.num_attention_heads, *[config.num_key_value_heads] * 2]
            return [count * config.head_dim for count in heads]
        heads = config.linear_num_value_heads
        values = heads * config.linear_value_head_dim
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        return [2 * keys + values, values] if fused == "attn_qkv_gate" else [heads, heads]

    def _experts(self, name: str, shape: torch.Size) -> Iterator[Piece]:
        names = [name]
        if "gate_up" in name and name not in self._files.tensors:
            names = [name.replace("gate_up", half) for half in ("gate", "up")]
        rows = shape[1] // len(names)
        for name in names:
            self._claim(name, (shape[0], rows, *shape[2:]))
        if len(shape) == 2:  # gpt-oss's biases
            biases: Any = [self._files.rows(x, slice(0, shape[0])) for x in names]
            yield torch.stack(biases, dim=-1)
            return
        alternate = len(names) == 2 and FAMILIES[self.config.model_type].clamped_experts
        # An expert's gate and up are one weight, so they need one type.
        expand = len({self._files.tensors[name].type for name in names}) > 1
        for first in range(0, shape[0] * rows, rows):
            parts = [self._files.rows(x, slice(first, first + rows), expand) for x in names]
            yield alternating(*parts) if alternate else joined(parts)

    def _as_trained(self, stored: str, vector: Tensor) -> Tensor:
        if stored == "ssm_a":
            return (-vector).log()
        if stored.endswith("norm") and stored != "ssm_norm":
            return vector - FAMILIES[self.config.model_type].norm_offset
        return vector

    def _row_order(self, stored: str, rows: int) -> Tensor | None:
        """For each row of the parameter, the stored row. None if they are the same."""
        config, order = self.config, torch.arange(rows, device="cpu")
        if stored in ("attn_q", "attn_k") and config.model_type in ("llama", "mixtral"):
            # llama.cpp turns neighbouring rows together, and transformers the halves of a head.
            return order.view(-1, config.head_dim // 2, 2).transpose(1, 2).flatten()
        if stored in ("attn_qkv", "attn_gate", "ssm_conv1d"):
            values = config.linear_num_value_heads * config.linear_value_head_dim
            return torch.cat([order[: rows - values], self._by_key_head(order[rows - values :])])
        if stored in ("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt.bias"):
            return self._by_key_head(order)
        return None

    def _by_key_head(self, values: Tensor) -> Tensor:
        """The file deals value heads out to the key heads in turn; transformers groups them."""
        keys, heads = self.config.linear_num_key_heads, self.config.linear_num_value_heads
        return torch.unflatten(values, -1, (heads // keys, keys, -1)).transpose(-3, -2).flatten(-3)

    def _with_grouped_columns(self, place: _Place, rows: slice) -> Piece:
        piece, head_size = self._rows(place, rows), self.config.linear_value_head_dim
        if self.config.linear_num_key_heads == self.config.linear_num_value_heads:
            return piece
        if isinstance(piece, Tensor):
            return self._by_key_head(piece)
        if head_size % piece.group_size:
            raise ValueError(f"{place.name} has groups that span its heads of {head_size}")
        # A head moves with its scales, so no super group may span two heads.
        size = math.gcd(piece.super_group_size, head_size) if piece.super_group_size else 0
        parts = piece._asdict()
        for field, part in parts.items():
            if isinstance(part, Tensor):
                repeats = piece.super_group_size // size if field.startswith("super") else 1
                parts[field] = self._by_key_head(part.repeat_interleave(repeats, dim=1))
        return Quantised(**parts)._replace(super_group_size=size)
