"""Random LoRA adapters on every projection of a decoder's attention, delta nets and MLPs."""

import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from hotops._measuring.random_packed import SPREAD
from hotops._models.adapters import require_peft

RANK = 16
_PROJECTIONS = (
    r"(?!.*(vision|visual|audio)).*\.layers\.\d+\.(self_attn|linear_attn|mlp)\.\w*proj\w*"
)


def add_adapter(model: Any) -> None:
    """In the model's dtype, as vLLM keeps its adapters."""
    peft = require_peft()
    config = peft.LoraConfig(r=RANK, target_modules=_PROJECTIONS, init_lora_weights=False)
    peft.get_peft_model(model, config, autocast_adapter_dtype=False).eval()


def save_adapters(config: Any, count: int, parent: Path) -> list[str]:
    """For a checkpoint of this config. Returns their folders."""
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    linears = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and re.fullmatch(_PROJECTIONS, name)
    }
    targets = sorted({name.rpartition(".")[2] for name in linears})
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    generator = torch.Generator().manual_seed(0)
    folders = [parent / f"adapter{number}" for number in range(count)]
    for folder in folders:
        weights = {
            f"base_model.model.{name}.lora_{factor}.weight": (
                SPREAD * torch.randn(shape, generator=generator)
            ).half()
            for name, x in linears.items()
            for factor, shape in (("A", (RANK, x.in_features)), ("B", (x.out_features, RANK)))
        }
        folder.mkdir()
        save_file(weights, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(settings))
    return list(map(str, folders))
