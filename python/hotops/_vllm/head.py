"""A model's output head, behind a screen for batches that need only their largest logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from hotops._ops.screen import Screen, pays_to_screen
from hotops._packed import PackedWeight, stored_bytes
from hotops._vllm.report import HEAD


class ScreenedHead:
    def __init__(self, runner: Any) -> None:
        """Before vLLM measures memory, so that it counts the screen among the weights."""
        self._runner, self._screen = runner, Screen()
        self._model_bytes = sum(map(stored_bytes, runner.get_model().parameters()))
        if (weight := self._weight_to_screen(rows=1, top_k=1)) is not None:
            self._screen.fill(weight)
            runner.model_memory_usage += self._screen.codes.nbytes + self._screen.spans.nbytes

    def for_batch(self, batch: Any) -> Callable[[Tensor], Tensor]:
        """What gives the logits. The screen is filled anew, since the weights may have changed."""
        options, requests = self._runner.sampler.sampling_states, batch.idx_mapping_np
        is_greedy = options.temperature.np[requests] == 0
        top_k = int(np.where(is_greedy, 1, options.top_k.np[requests]).max())
        if (weight := self._weight_to_screen(batch.num_reqs, top_k)) is None:
            return self._runner.model_state.compute_sample_logits  # type: ignore[no-any-return]
        self._screen.fill(weight)
        return partial(self._screen.logits, weight=weight, top_k=top_k)

    def _weight_to_screen(self, rows: int, top_k: int) -> Tensor | None:
        model = self._runner.get_model()
        owners = [x for x in model.modules() if hasattr(x, "lm_head")]
        if HEAD not in model.hotops_report.replaced or len(owners) != 1:
            return None
        head = owners[0].lm_head
        processor: Any = getattr(owners[0], "logits_processor", None)
        if type(processor) is not LogitsProcessor or processor.soft_cap or processor.scale != 1:
            return None
        if getattr(head, "bias", None) is not None or isinstance(head.weight, PackedWeight):
            return None
        weight: Tensor = head.weight[: processor.org_vocab_size]  # without its padding
        return weight if pays_to_screen(weight, self._model_bytes, rows, top_k) else None
