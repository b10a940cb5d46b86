"""What hotops replaced in a model, and what it left to vLLM."""

import logging
from dataclasses import dataclass, field

from hotops._layers import MLP, Attention, DeltaNet, MixtureOfExperts

FAMILIES = "Llama, Mistral, Mixtral, Qwen2, Qwen3, Qwen3-MoE, Qwen3.5/3.6 and Gemma 2/3"
BLOCKS = {
    Attention: "attention, with its norms, rope and projections",
    DeltaNet: "delta net, with its norms and projections",
    MLP: "MLP, with its norm and activation",
    MixtureOfExperts: "experts, with their norm and router",
}
HEAD = "output head"
WHOLE = "the whole model"
SAMPLING = "sampling"
HOST_WORK = "the host's work in decode"
LEFT_ALWAYS = {"embedding": "it is one lookup"}

# A child of vLLM's logger follows its level and format.
logger = logging.getLogger("vllm.hotops")


@dataclass
class Report:
    replaced: dict[str, int] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)  # each part, and why
    wants_mixed_graphs: bool = False

    def add(self, part: str, obstacle: str | None) -> None:
        if obstacle:
            self.left[part] = obstacle
        else:
            self.replaced[part] = 1

    def log(self, architecture: str) -> None:
        rows = {part: f"hotops ({count})" for part, count in self.replaced.items()}
        rows |= {part: f"vLLM: {reason}" for part, reason in self.left.items()}
        width = max(map(len, rows))
        table = "".join(f"\n  {part:{width}}  {who}" for part, who in rows.items())
        level = logging.INFO if self.replaced else logging.WARNING
        logger.log(level, "hotops in %s:%s", architecture, table)
