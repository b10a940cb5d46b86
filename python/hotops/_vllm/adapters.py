"""Where vLLM keeps its LoRA adapters, and each token's choice among them.

vLLM wraps its linear layers once the model is loaded. It copies adapters into tensors that never
move, so a graph also serves the adapters that are loaded after its capture.
"""

from typing import Any

from torch import Tensor, nn

from hotops._layers.adapters import LowRank


def is_lora_linear(module: nn.Module) -> bool:
    return type(module).__module__.startswith("vllm.lora.layers.") and (
        "lora_a_stacked" in vars(module) and "output_slices" in vars(module)
    )


def stacked_slices(wrapper: Any) -> list[LowRank]:
    """vLLM has folded each adapter's scale into its B."""
    slices, start = [], 0
    stacks = wrapper.lora_a_stacked, wrapper.lora_b_stacked, wrapper.output_slices
    for a, b, columns in zip(*stacks, strict=True):
        slices.append(LowRank(a[:, 0], b[:, 0, :columns], start))
        start += columns
    return slices


class TokenMapping:
    """The runner writes each token's slot to one buffer before each step, or -1 for no adapter."""

    def __init__(self, punica: Any) -> None:
        self._punica, self._slots = punica, punica._token_lora_indices
        # A step's padding reads on into memory that vLLM has not initialised.
        self._slots[punica.indices_len[0] or 0 :] = -1

    @classmethod
    def of(cls, decoder: nn.Module) -> "TokenMapping | None":
        wrapper = next(filter(is_lora_linear, decoder.modules()), None)
        return None if wrapper is None else cls(wrapper.punica_wrapper)

    def indices(self, tokens: int) -> Tensor | None:
        """None if no token has an adapter."""
        slots: Tensor = self._slots[:tokens]
        if slots.is_cpu:
            return slots if (slots >= 0).any() else None
        # vLLM's own kernels go by this flag, so it captures graphs both with and without it.
        return None if self._punica.token_mapping_meta.no_lora_flag_cpu.item() else slots
