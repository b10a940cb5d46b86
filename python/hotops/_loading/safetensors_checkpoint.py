"""Finds a decoder's weights among the tensors of a safetensors checkpoint."""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hotops._layers.families import FAMILIES
from hotops._loading.assembly import int8_encodings_of
from hotops._loading.hub import Repository
from hotops._loading.pieces import Piece, joined, require_alike, row_ranges
from hotops._loading.schemes import Layer, Rows, Scheme, is_needed, mxfp4_experts

_MIXTRAL = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class _Tensors(Mapping[str, Tensor]):
    """Reads without mapping the files, whose pages would count as the process's memory."""

    def __init__(self, repository: Repository) -> None:
        index = repository.json("model.safetensors.index.json")
        self._listed: dict[str, str] = index["weight_map"] if index else {}
        self._files: dict[str, Any] = {}
        for file in sorted(set(self._listed.values())) or ["model.safetensors"]:
            try:
                opened: Any = safe_open(repository.path(file), "pt", backend="pread")
            except SafetensorError as error:
                first = next((name for name, where in self._listed.items() if where == file), None)
                holds = f", which holds {first} and others," if first else ""
                raise ValueError(f"{file}{holds} is truncated or damaged: {error}") from error
            self._files |= dict.fromkeys(opened.keys(), opened)
        self.unread = set(self._files)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> Tensor:
        self.unread.discard(name)
        tensor: Tensor = self._files[name].get_tensor(name)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def get_plain(self, name: str, shape: tuple[int, ...]) -> Tensor:
        layer, _, suffix = name.rpartition(".")
        tensor = Layer(self, layer).get(suffix, shape)
        if not tensor.is_floating_point() or tensor.itemsize == 1:
            raise ValueError(f"{name} has dtype {tensor.dtype}, but no scales that hotops knows")
        return tensor


class SafetensorsCheckpoint:
    """Of a multimodal checkpoint, only the language model is read."""

    def __init__(self, repository: Repository, config: Any, scheme: Scheme | None) -> None:
        self.name, self.is_quantised = repository.name, scheme is not None
        self._repository, self._scheme = repository, scheme
        self.allows_fp8_activations = scheme is not None and scheme.allows_fp8_activations
        self._tensors = _Tensors(repository)
        self._decoder = self._prefix("embed_tokens.") or "model."
        self._head = self._prefix("lm_head.")
        self.has_draft_layer = any(name.startswith("mtp.") for name in self._tensors)

        self.config = copy.deepcopy(config.get_text_config())
        self.int8_encodings = int8_encodings_of(self.config)
        vars(self.config).pop("quantization_config", None)
        self._dtype = self.config.dtype or config.dtype or torch.bfloat16
        is_tied = self.config.tie_word_embeddings or getattr(config, "tie_word_embeddings", False)
        # Quantisers give a tied head a quantised copy of the embedding, or store it twice.
        has_own_head = any(
            f"{self._head}lm_head.{suffix}" in self._tensors
            for suffix in ("weight_scale", "weight_scale_inv", "scales")
        )
        self.config.tie_word_embeddings = is_tied and not has_own_head

    def usual_dtype(self, device: torch.device) -> torch.dtype:
        dtype: torch.dtype = self._dtype
        return dtype

    def generation_config(self) -> Any:
        settings = self._repository.json("generation_config.json")
        return settings and transformers.GenerationConfig.from_dict(settings)

    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.name, **self._repository.options)

    def read(self, name: str, shape: torch.Size) -> Iterator[Piece]:
        stored = self._stored_name(name)
        if f"{stored}_blocks" in self._tensors:
            yield from map(mxfp4_experts(self._tensors, stored, *shape), range(shape[0]))
        elif FAMILIES[self.config.model_type].is_transposed(name):
            yield self._tensors.get_plain(stored, (shape[0], shape[2], shape[1])).mT
        elif stored.endswith("_proj_bias"):
            yield self._tensors.get_plain(stored, shape)
        elif ".experts." in name and stored not in self._tensors:
            yield from self._experts(stored, *shape)
        elif len(shape) == 2 and self._scheme is not None:
            rows = self._matrix(stored.removesuffix(".weight"), *shape)
            first = rows(slice(0, min(shape[0], 1)))
            is_plain = isinstance(first, Tensor)
            yield from map(rows, [slice(0, shape[0])] if is_plain else row_ranges(*shape))
        else:
            yield self._tensors.get_plain(stored, shape)

    def finish(self) -> None:
        layers = re.compile(re.escape(self._decoder) + r"layers\.(\d+)\.")
        for name in sorted(self._tensors.unread):
            layer = layers.match(name)
            is_used = layer and int(layer[1]) < self.config.num_hidden_layers
            if layer and is_used and is_needed(name) and not self._is_spare(name, int(layer[1])):
                raise ValueError(f"the checkpoint has {name}, which hotops does not know")

    def _is_spare(self, name: str, layer: int) -> bool:
        """A layer that reads another's keys and values may still have weights for its own."""
        sharing = getattr(self.config, "num_kv_shared_layers", 0)
        reads_others = layer >= self.config.num_hidden_layers - sharing
        return reads_others and re.search(r"\.self_attn\.[kv]_(proj|norm)\.", name) is not None

    def _prefix(self, module: str) -> str:
        """What comes before a module's name. A draft layer may have such a module too."""
        names = [name for name in self._tensors.unread if module in name and "mtp" not in name]
        return min(names, key=len, default="").partition(module)[0]

    def _stored_name(self, name: str) -> str:
        if name.startswith("mtp."):
            return name
        if name.startswith("lm_head."):
            return self._head + name
        stored = self._decoder + name.removeprefix("model.")
        mixtral = stored.replace(".mlp.", ".block_sparse_moe.")
        router = mixtral.partition(".block_sparse_moe.")[0] + ".block_sparse_moe.gate.weight"
        return mixtral if router in self._tensors else stored

    def _matrix(self, layer: str, rows: int, depth: int) -> Rows:
        if self._scheme is None:
            return self._tensors.get_plain(f"{layer}.weight", (rows, depth)).__getitem__
        return self._scheme.read(Layer(self._tensors, layer), rows, depth)

    def _experts(self, stored: str, count: int, rows: int, depth: int) -> Iterator[Piece]:
        """Stored one by one, with gate and up apart."""
        owner, _, role = stored.rpartition(".")
        roles = ["gate_proj", "up_proj"] if role == "gate_up_proj" else [role]
        if ".block_sparse_moe." in owner:
            roles = [_MIXTRAL[role] for role in roles]
        rows //= len(roles)
        for expert in range(count):
            layers = [f"{owner}.{expert}.{role}" for role in roles]
            parts = [self._matrix(layer, rows, depth)(slice(0, rows)) for layer in layers]
            require_alike(f"{owner}.{expert}", parts[0], parts[-1])
            yield joined(parts)
