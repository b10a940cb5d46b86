"""Where things are in a vLLM tree."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

# A file's name is its path within the package. Newer releases' names come first.
DECODE = ("attention/ops/paged_attn.py",)
PREFILL = ("v1/attention/ops/prefix_prefill.py", "attention/ops/prefix_prefill.py")
FLASH_ATTENTION = ("attention/ops/triton_flash_attention.py",)
MOE = ("model_executor/layers/fused_moe/fused_moe.py",)
CUSTOM_OPS = ("_custom_ops.py",)
MOE_TILES = "model_executor/layers/fused_moe/configs"
BACKUP = ".hotops-backup.json"

_LANDMARKS = (*DECODE, *PREFILL, *FLASH_ATTENTION, *MOE, *CUSTOM_OPS, BACKUP)


@dataclass(frozen=True)
class Tree:
    root: Path
    package: Path

    @staticmethod
    def find(root: Path) -> "Tree":
        for package in (root / "vllm", root):
            if any((package / name).is_file() for name in _LANDMARKS):
                return Tree(root, package)
        if not root.is_dir():
            raise NotADirectoryError(f"{root} is not a folder")
        raise ValueError(f"{root} is no vLLM tree: name the vllm package, or the folder holding it")

    def path(self, name: str) -> Path:
        """Refuses a way through a symbolic link, since other trees may share its target."""
        path = self.package / name
        target = Path(os.path.realpath(path))
        if target != self.package.resolve() / name:
            raise ValueError(f"{path} leads to {target}; patch a copy of the tree without links")
        return path

    def from_root(self, name: str) -> str:
        return (self.package / name).relative_to(self.root).as_posix()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Waits for other commands on this tree."""
        folder = os.open(self.package, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)
