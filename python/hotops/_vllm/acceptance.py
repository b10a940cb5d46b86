"""How many tokens each sequence kept in its last step, which says where a delta net resumes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Acceptance:
    def __init__(self, runner: Any, keepers: Sequence[Any]) -> None:
        self._runner, self._keepers = runner, {keeper.layer_name: keeper for keeper in keepers}
        self._by_request = runner.model_state.num_accepted_tokens_gpu
        self.slots_per_request: int = runner.decode_query_len
        self.counts = torch.zeros_like(self._by_request)  # by row of the batch; graphs read it

    def gather(self, batch: Any, block_tables: Sequence[Tensor]) -> None:
        """After vLLM has moved states between blocks, which resets their counts."""
        counts = self.counts[: batch.num_reqs]
        torch.index_select(self._by_request, 0, batch.idx_mapping, out=counts)
        is_prefill = batch.is_prefilling_np | (batch.num_scheduled_tokens > self.slots_per_request)
        if batch.prefill_runs_as_decode_np is not None:  # A graph of decode may take these.
            is_prefill &= ~batch.prefill_runs_as_decode_np
        if batch.num_draft_tokens and is_prefill.any():
            # vLLM pads a prompt of one token with drafts, and they too must be taken back.
            for row in (is_prefill & (batch.num_draft_tokens_per_req > 0)).nonzero()[0]:
                self._clear_state(int(row), block_tables)
                is_prefill[row] = False
        if is_prefill.any():
            mask = torch.tensor(is_prefill.tolist(), pin_memory=counts.is_cuda)
            counts.masked_fill_(mask.to(counts.device, non_blocking=True), 0)

    def _clear_state(self, row: int, block_tables: Sequence[Tensor]) -> None:
        """A sequence with drafts always resumes from its slot, even if it has no past."""
        groups = self._runner.kv_cache_config.kv_cache_groups
        for group, table in zip(groups, block_tables, strict=True):
            slot = table[row, (self.slots_per_request - 1) // group.block_size, None].long()
            for name in self._keepers.keys() & group.layer_names:
                for states in self._keepers[name].kv_cache:
                    states.index_fill_(0, slot, 0)
