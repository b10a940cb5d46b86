"""Loads this rank's share of gpt-oss's MXFP4 experts, which are stored all in one tensor.

vLLM's loader would copy them into the padded buffers of its own kernels, so it never sees them.
"""

import re
from typing import Any

from torch import Tensor

from hotops._loading.assembly import gathered
from hotops._loading.pieces import take_columns, take_rows
from hotops._loading.schemes import Layer, mxfp4_experts
from hotops._vllm.shares import inner_share

_NAME = re.compile(r"((.*\.experts)\.(gate_up|down)_proj)_(blocks|scales|bias)")
_PARTS = ("blocks", "scales", "bias")


class StackedExperts:
    def __init__(self, model: Any, rounding_encodings: tuple[str, ...]) -> None:
        self._modules, self._rounding_encodings = dict(model.named_modules()), rounding_encodings
        self._held: dict[str, Tensor] = {}
        self.packed: dict[str, Tensor] = {}  # by the names of the model's parameters

    def takes(self, name: str, tensor: Tensor) -> bool:
        """Whether the tensor is one of these. A weight is packed once its bias has come too."""
        if (match := _NAME.fullmatch(name)) is None:
            return False
        stored, owner, role, _ = match.groups()
        if (owner := f"{owner}.routed_experts") in self._modules:  # or else in another stage
            self._held[name] = tensor
            if all(f"{stored}_{part}" in self._held for part in _PARTS):
                self._load(stored, owner, is_up=role == "gate_up")
        return True

    def finish(self) -> None:
        for name in self._held:
            stored = name.rpartition("_")[0]
            missing = next(part for part in _PARTS if f"{stored}_{part}" not in self._held)
            raise ValueError(f"the checkpoint lacks {stored}_{missing}")

    def _load(self, stored: str, owner: str, is_up: bool) -> None:
        experts, prefix = self._modules[owner], "w13" if is_up else "w2"
        tensors = {f"{stored}_{part}": self._held.pop(f"{stored}_{part}") for part in _PARTS}
        count, hidden, (inner, own) = (
            experts.global_num_experts,
            experts.w2_weight.shape[1],
            inner_share(experts),
        )
        shape = (2 * inner, hidden) if is_up else (hidden, inner)
        rows = slice(2 * own.start, 2 * own.stop) if is_up else slice(0, hidden)
        local = list(range(count))
        if experts.expert_map is not None:
            places = experts.expert_map.tolist()
            local = sorted((x for x in local if places[x] >= 0), key=places.__getitem__)

        read, columns = (
            mxfp4_experts(tensors, stored, count, *shape),
            range(hidden) if is_up else own,
        )
        pieces = (take_columns(stored, take_rows(read(x), rows), columns) for x in local)
        like = getattr(experts, f"{prefix}_weight")
        self.packed[f"{owner}.{prefix}_weight"] = gathered(
            stored, pieces, like, like.device, self._rounding_encodings
        )

        module, _, role = stored.rpartition(".")
        bias = Layer(tensors, module).get(f"{role}_bias", (count, shape[0]))[local, rows]
        is_counted = is_up or experts.moe_config.tp_rank == 0  # The ranks' results are summed.
        getattr(experts, f"{prefix}_bias").data.copy_(bias * is_counted)
