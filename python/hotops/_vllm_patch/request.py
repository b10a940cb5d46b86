"""What a tree is to be fitted to."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """By default the widest head of vLLM's kernels, and the experts of Qwen3.6-35B-A3B."""

    head_size: int = 256
    experts: int = 256  # 0 in a dense model
    expert_width: int = 512  # on one card
    top_k: int = 8


@dataclass(frozen=True)
class Request:
    """Backups store its fields."""

    hardware: str | None  # None for this machine's card
    conservative: bool = False
    allow_split: bool = False
    device_name: str | None = None
    workload: Workload = Workload()
