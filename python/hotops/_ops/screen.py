"""An output head for top-k sampling that reads half the bytes. src/ops/screen explains it."""

import torch
from torch import Tensor

from hotops import _control
from hotops._native import native_op
from hotops._packed import PackedWeight

_screened_linear = native_op("screened_linear")

MOST_ROWS = 4
MOST_TOP_K = 128
_MOST_DEPTH = 4096
_STEP_COLUMNS = 32
_LEAST_BYTES = 32 << 20  # A smaller screen saves less time than its second kernel takes.
_MOST_OF_MODEL = 0.025
_MOST_OF_CARD = 0.01


def pays_to_screen(weight: Tensor, model_bytes: int, rows: int, top_k: int) -> bool:
    """`top_k` counts the largest logits that must be right, and is 0 if all must."""
    is_plain = not isinstance(weight, PackedWeight) and weight.is_contiguous()
    if not (is_plain and weight.is_cuda and weight.itemsize == 2):
        return False
    card = torch.cuda.get_device_properties(weight.device)
    most_bytes = min(model_bytes * _MOST_OF_MODEL, card.total_memory * _MOST_OF_CARD)
    return (
        rows <= MOST_ROWS
        and 0 < top_k <= MOST_TOP_K
        and _LEAST_BYTES <= weight.numel() <= most_bytes
        and weight.shape[1] <= _MOST_DEPTH
        and weight.shape[1] % _STEP_COLUMNS == weight.data_ptr() % _STEP_COLUMNS == 0
        and _control.hardware(weight.device)["tier"] != "portable"
    )


class Screen:
    """Its tensors stay in place while the weight keeps its shape, so graphs can hold them."""

    def __init__(self) -> None:
        self.codes = self.spans = torch.empty(0, device="cpu")

    def fill(self, weight: Tensor) -> None:
        if (self.codes.shape, self.codes.device) != (weight.shape, weight.device):
            spans = torch.empty(len(weight), 2, dtype=torch.float32, device=weight.device)
            self.codes, self.spans = torch.empty_like(weight, dtype=torch.int8), spans
        torch.ops.hotops_loading.fill_screen(self.codes, self.spans, weight.detach())

    def logits(
        self, x: Tensor, weight: Tensor, top_k: int, out: Tensor | None = None, whole: bool = False
    ) -> Tensor:
        """Each row's `top_k` largest are those of `linear(x, weight)`. The rest are smaller.

        If `whole`, the rest are right too, which takes longer than `linear` alone.
        """
        if out is None:
            out = x.new_empty(len(x), len(weight))
        _screened_linear(out, x, weight, self.codes, self.spans, top_k, whole)
        return out
