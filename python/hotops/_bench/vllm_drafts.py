"""Speculative decoding in `hotops bench vllm`, at an acceptance that no weights decide."""

from typing import Any

DRAFTS = 3
TOKENS_PER_STEP = 3.0
SPECULATIVE_CONFIG = {
    "method": "mtp",
    "num_speculative_tokens": DRAFTS,
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_length": TOKENS_PER_STEP,
}

_UNQUANTISED = ("mtp.fc", "mtp.layers.0.mlp.gate", "mtp.layers.0.mlp.shared_expert_gate")


def add_mtp_layer(name: str, published: Any) -> None:
    """To the config of a built-in shape."""
    text = published.get_text_config()
    if not text.model_type.startswith("qwen3_5"):
        raise ValueError(f"--draft mtp needs a model with an MTP layer, which {name} lacks")
    text.mtp_num_hidden_layers = 1
    if plain := getattr(published, "quantization_config", {}).get("modules_to_not_convert"):
        plain += _UNQUANTISED


def mark(row: dict[str, Any]) -> None:
    """Every table and plot shows a row's name beside its figures."""
    row["name"] += f", synthetic acceptance of {TOKENS_PER_STEP} tokens per step"
    for result in (row, *row["peers"].values()):
        if row["phase"] == "decode" and "step_us" in result:  # It was timed per token.
            result["step_us"] *= TOKENS_PER_STEP


def quantises_mtp_layer(quantization_config: dict[str, Any]) -> bool:
    """A config that lists the quantised layers lists none of the MTP layer's."""
    return "quantized_layers" not in quantization_config
