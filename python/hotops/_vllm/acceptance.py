"""How many tokens each sequence kept in its last step, which says where a delta net resumes."""

from typing import Any

import torch


class Acceptance:
    def __init__(self, model_state: Any, slots_per_request: int) -> None:
        self.slots_per_request = slots_per_request
        self._by_request = model_state.num_accepted_tokens_gpu
        self.counts = torch.zeros_like(self._by_request)  # by row of the batch; graphs read it

    def gather(self, batch: Any) -> None:
        """After vLLM has moved states between blocks, which resets their counts."""
        counts = self.counts[: batch.num_reqs]
        torch.index_select(self._by_request, 0, batch.idx_mapping, out=counts)
        is_prefill = batch.is_prefilling_np | (batch.num_scheduled_tokens > self.slots_per_request)
        if batch.prefill_runs_as_decode_np is not None:
            # vLLM may pad a prompt's last token with drafts, which must be taken back.
            is_prefill &= ~batch.prefill_runs_as_decode_np
        if is_prefill.any():
            mask = torch.tensor(is_prefill.tolist(), pin_memory=counts.is_cuda)
            counts.masked_fill_(mask.to(counts.device, non_blocking=True), 0)
