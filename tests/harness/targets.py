"""The kernels that a test can be aimed at."""

import os
from dataclasses import dataclass

import torch

from hotops import _control

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
INSTRUCTION_SETS = ["avx512_bf16", "avx512", "avx2", "baseline"]
# `make test-sanitized-gpu` sets it, since torch's allocator would hide the ends of tensors.
SANITIZED = "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ


@dataclass(frozen=True)
class Target:
    """An instruction set or GPU tier.

    `device` only says where tensors live. `is_gpu` says whose rules hold, so a subclass can run GPU
    kernels on CPU tensors.
    """

    device: str
    level: str
    is_gpu: bool

    def __str__(self):
        return f"{self.device}-{self.level}"

    def activate(self):
        if self.is_gpu:
            return _control.settings(gpu_tier=self.level)
        return _control.settings(cpu_isa=self.level)


def levels_from(best, levels):
    return levels[levels.index(best) :]


def available_targets():
    isas = levels_from(_control.hardware("cpu")["isa"], INSTRUCTION_SETS)
    targets = [Target("cpu", isa, is_gpu=False) for isa in isas]
    if "cuda" in DEVICES:
        tiers = levels_from(_control.hardware("cuda")["tier"], ["sm90", "sm80", "portable"])
        targets += [Target("cuda", tier, is_gpu=True) for tier in tiers]
    return targets
