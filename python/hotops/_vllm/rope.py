"""The rows of cosines and sines that a batch's tokens take from vLLM's rotary modules."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


class Rope:
    def __init__(self, modules: Mapping[str, Any]) -> None:
        self._tables = {name: module.cos_sin_cache for name, module in modules.items()}
        self._axes = {
            name: _axis_of_each_column(module)
            for name, module in modules.items()
            if getattr(module, "mrope_section", None)
        }

    def __call__(self, positions: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Each token's row, and the tables. `positions` is `[T]`, or `[3, T]` beside images."""
        if positions.ndim == 1:
            return positions, self._tables
        tables = {
            name: self._tables[name].gather(0, positions[axes].T)
            for name, axes in self._axes.items()
        }
        return torch.arange(positions.shape[1], device=positions.device), tables


def _axis_of_each_column(module: Any) -> Tensor:
    """Whether time (0), height or width turns each column of the table."""
    sections = module.mrope_section
    if module.mrope_interleaved:
        axes = [i % 3 if i < 3 * sections[i % 3] else 0 for i in range(sum(sections))]
    else:
        axes = [axis for axis, width in enumerate(sections) for _ in range(width)]
    return torch.tensor(axes * 2, device=module.cos_sin_cache.device)
