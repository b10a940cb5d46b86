"""Options that several subcommands take."""

from enum import Enum
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    import torch


class DType(str, Enum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"

    def in_torch(self) -> "torch.dtype":
        import torch

        dtype: torch.dtype = getattr(torch, self.value)
        return dtype


DTypeOption = Annotated[DType, typer.Option(help="The type of weights and activations.")]
DeviceOption = Annotated[
    str | None,
    typer.Option(help="cpu, cuda or cuda:N.", show_default="the GPU, if there is one"),
]


def find_device(name: str | None) -> "torch.device":
    import torch

    gpus = [f"cuda:{ordinal}" for ordinal in range(torch.cuda.device_count())]
    if not torch.cuda.is_available():
        gpus = []
    if name is None:
        name = "cuda" if gpus else "cpu"
    known = ["cpu", *gpus]
    if (full_name := "cuda:0" if name == "cuda" else name) not in known:
        raise ValueError(f"--device is {name!r}, but torch finds only {', '.join(known)}")
    return torch.device(full_name)
