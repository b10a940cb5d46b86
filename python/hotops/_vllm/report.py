"""What hotops replaced in a model, and what it left to vLLM."""

import logging
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

BLOCKS = {
    "attention": "attention, with its norms, rope and projections",
    "delta_net": "delta net, with its norms and projections",
    "mlp": "MLP, with its norm and activation",
    "moe": "experts, with their norm and router",
}
HEAD = "output head"
WHOLE = "the whole model"
SAMPLING = "sampling"
DRAFTING = "drafting"
VERIFYING = "accepting drafts"
HOST_WORK = "preparing each decode step"

# A child of vLLM's logger follows its level and format.
logger = logging.getLogger("vllm.hotops")


@dataclass
class Report:
    replaced: dict[str, int] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)  # each part, and why
    modules_left: dict[str, str] = field(default_factory=dict)  # the same, inside the decoder
    has_all_mixers: bool = False  # then no metadata but hotops' is read
    wants_mixed_graphs: bool = False

    def add(self, part: str, obstacle: str | None) -> None:
        if obstacle:
            self.left[part] = obstacle
        else:
            self.replaced[part] = 1

    def module_rows(self) -> dict[str, str]:
        """The modules that stay vLLM's, and why, with the same one of all layers in one row."""
        return _grouped(self.modules_left)

    def rows(self) -> dict[str, str]:
        """Each part, and what runs it."""
        left = self.module_rows() | self.left
        rows = {part: f"hotops ({count})" for part, count in self.replaced.items()}
        return rows | {part: f"vLLM: {reason}" for part, reason in left.items()}

    def log(self, config: Any, architecture: str) -> None:
        """Once for each stage of a pipeline."""
        parallel, rows = config.parallel_config, self.rows()
        if parallel.rank % parallel.tensor_parallel_size:
            return
        width = max(map(len, rows))
        table = "".join(f"\n  {part:{width}}  {who}" for part, who in rows.items())
        level = logging.INFO if self.replaced and not self.modules_left else logging.WARNING
        logger.log(level, "hotops in %s:%s", architecture, table)


def _grouped(reasons: Mapping[str, str]) -> dict[str, str]:
    """One row for a module that stays vLLM's in several layers for one reason."""
    kinds = {name: (re.sub(r"\.\d+\b", ".*", name), reason) for name, reason in reasons.items()}
    counts = Counter(kinds.values())
    return {
        name if counts[kind] == 1 else f"{kind[0]} ({counts[kind]})": f"it {reasons[name]}"
        for name, kind in kinds.items()
    }
