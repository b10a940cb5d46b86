"""The folder of a LoRA adapter, as PEFT saves it, in the place of a checkpoint."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_CONFIG = "adapter_config.json"


def is_adapter(name: str) -> bool:
    return Path(name, _CONFIG).is_file() and not Path(name, "config.json").exists()


def base_of(name: str) -> str:
    """The checkpoint that an adapter names. Any other model is its own base."""
    if not is_adapter(name):
        return name
    config = json.loads(Path(name, _CONFIG).read_text(encoding="utf-8"))
    if (kind := config.get("peft_type")) != "LORA":
        raise ValueError(f"its {_CONFIG} has the peft_type {kind!r}, needs 'LORA'")
    if config.get("alora_invocation_tokens"):  # Only a PeftModel looks for them.
        raise ValueError(f"its {_CONFIG} has alora_invocation_tokens, which no command follows")
    base = config.get("base_model_name_or_path")
    if not (isinstance(base, str) and base) or is_adapter(base):
        raise ValueError(f"its {_CONFIG} names no checkpoint in base_model_name_or_path")
    return base


def tokenizer_of(name: str) -> str:
    """An adapter may bring a tokenizer, with the chat template that it was trained on."""
    return name if Path(name, "tokenizer_config.json").is_file() else base_of(name)


def require_peft() -> Any:
    if find_spec("peft") is None:
        raise ImportError("an adapter needs PEFT: pip install peft")
    import peft

    return peft


def with_adapter(model: Any, folder: str) -> Any:
    """The same model, whose layers PEFT has wrapped."""
    if not any(Path(folder).glob("adapter_model.*")):  # PEFT would go on to ask the Hub.
        raise ValueError("it has no adapter_model.safetensors")
    device = str(model.device)
    adapted = require_peft().PeftModel.from_pretrained(model, folder, torch_device=device)
    return adapted.get_base_model().eval()
