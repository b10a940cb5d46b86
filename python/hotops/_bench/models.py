"""Models to run: a checkpoint, or a well-known shape with random weights."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from hotops._transformers import PatchReport, patch

SHAPES: dict[str, dict[str, Any]] = {
    "qwen3.6-35b-a3b": {
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 248_320,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "max_position_embeddings": 262_144,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "max_position_embeddings": 40_960,
    },
    "smollm2-135m": {
        "model_type": "llama",
        "vocab_size": 49_152,
        "hidden_size": 576,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "intermediate_size": 1536,
        "tie_word_embeddings": True,
        "max_position_embeddings": 8192,
    },
}

_auto_model: Any = transformers.AutoModelForCausalLM


def find_model(
    name: str,
    device: str | torch.device,
    dtype: torch.dtype = torch.bfloat16,
    layers: int | None = None,
) -> Any:
    """An unpatched model: one of `SHAPES`, perhaps cut to `layers`, or else a checkpoint."""
    if config := shape_config(name, layers):
        return random_model(config, torch.device(device), dtype)
    with loading(name, f"a built-in shape ({', '.join(SHAPES)}), a folder or a name on the Hub"):
        return load_checkpoint(name, torch.device(device), dtype)


def shape_config(name: str, layers: int | None) -> Any:
    """The config of one of `SHAPES`, or None for any other name."""
    if (shape := SHAPES.get(name.lower())) is None:
        if layers:
            raise ValueError(f"--layers cuts only the built-in shapes: {', '.join(SHAPES)}")
        return None
    shape = shape | ({"num_hidden_layers": layers} if layers else {})
    config = transformers.AutoConfig.for_model(**shape, bos_token_id=None, eos_token_id=None)
    if set(getattr(config, "layer_types", ())) == {"linear_attention"}:
        raise ValueError("--layers must be at least 4 here, to reach the first attention layer")
    return config


@contextmanager
def loading(name: str, expected: str = "a folder or a name on the Hub") -> Iterator[None]:
    """Says which model failed to load; the libraries that read one raise all kinds of errors."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ValueError(f"cannot load {name!r}, which should be {expected}: {cause}") from error


def load_checkpoint(name: str, device: torch.device, dtype: torch.dtype | str) -> Any:
    return _auto_model.from_pretrained(name, dtype=dtype).to(device).eval()


def random_model(config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        _require_room(weight_bytes(_auto_model.from_config(config, dtype=dtype)), device)
    torch.manual_seed(0)
    with device:
        model = _auto_model.from_config(config, dtype=dtype).eval()
    if not config.tie_word_embeddings:
        torch.nn.init.normal_(model.get_input_embeddings().weight, std=embedding_spread(config))
    return model


def embedding_spread(config: Any) -> float:
    """Unless a token outweighs what the layers add to it, all tokens go to the same experts."""
    return 0.02 if config.tie_word_embeddings else float(config.num_hidden_layers**0.5)


def weight_bytes(model: torch.nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def _require_room(needed: int, device: torch.device) -> None:
    if device.type == "cuda":
        room = torch.cuda.get_device_properties(device).total_memory
    else:
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > room:
        raise ValueError(
            f"the weights take {needed / 2**30:.1f} GiB, but {device} has {room / 2**30:.1f}; "
            "try --layers"
        )


def require_patch(model: torch.nn.Module) -> PatchReport:
    """Patches a model, or says why none of it would run on hotops."""
    report = patch(model)
    if not report.replaced:
        module, reason = next(iter(report.skipped.items()))
        raise ValueError(f"cannot patch this model: {module} {reason}")
    return report
