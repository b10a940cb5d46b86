"""Accepts drafts with hotops' sampling ops, in place of vLLM's rejection sampler.

A token is drawn at each position, as plain decoding would draw it, and a draft is accepted if it is
that token. For greedy drafts, this has the distribution and the acceptance of the ratio test.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from hotops._ops.sampling import sample
from hotops._vllm.sampler import Sampler


def verify_with_hotops(verifier: Any, drafts: Any) -> None:
    if type(verifier) is RejectionSampler and isinstance(verifier.sampler, Sampler):
        verifier.__class__ = Verifier
        if drafts.rejection_sample_method == "synthetic":
            at_least = torch.tensor([1.0, *drafts.synthetic_acceptance_rates, 0.0])
            device = verifier.synthetic_conditional_rates.device
            verifier.synthetic_logits = at_least.diff().abs().log().to(device)


class _Layout(NamedTuple):
    """Of the logits of some requests, as a table with a row for each request."""

    owners: Tensor  # the request of each row of logits
    rows: Tensor  # `[requests, 1 + drafts]`; a request with fewer drafts repeats its last
    is_draft: Tensor  # `[requests, drafts]`
    places: Tensor  # of the drafts
    seeds: Tensor


class Verifier(RejectionSampler):
    synthetic_logits: Tensor | None = None  # of each number of accepted drafts, in a benchmark
    _batch: Any = None
    _layout: _Layout | None = None  # kept while the runner keeps its batch

    def __call__(self, logits: Tensor, batch: Any, draft_logits: Any = None) -> Any:
        self._batch = batch
        return super().__call__(logits, batch, draft_logits)

    def _verify(
        self,
        logits: Tensor,
        draft_logits: None,
        inputs: Tensor,
        positions: Tensor,
        cu_rows: Tensor,
        requests: Tensor,
        on_host: Any,
        owners: Tensor,
        *more: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, each request's new tokens, and their number. An input of -1 is no draft."""
        if len(owners) == len(self._batch.expanded_idx_mapping):  # vLLM has not cut the batch up.
            owners = self._batch.expanded_idx_mapping
        if self._layout is None or self._layout.owners is not owners:
            self._layout = self._lay_out(owners, cu_rows, requests)
        layout, batch = self._layout, (owners, requests, on_host, positions, inputs, *more)
        rows = layout.rows
        # The usual batch takes one op. At batch 1, the host has little time to spare for more.
        if len(logits) == rows.numel():
            drafts, first_positions = inputs.view(rows.shape)[:, 1:], positions[:: rows.shape[1]]
            tokens, counts = self.sampler.verify(logits, drafts, *batch)
        else:
            drafts = inputs[rows[:, 1:]].where(layout.is_draft, -1)
            first_positions = positions[rows[:, 0]]
            tokens = self.sampler.sample(logits, *batch)[0][rows]
            counts = (tokens[:, :-1] == drafts).cumprod(1).sum(1) + 1
        if self.synthetic_logits is None:
            return logits, tokens, counts.int()

        most = sample(self.synthetic_logits.expand(rows.shape), layout.seeds, first_positions)
        is_accepted = (layout.places < most[:, None]) & (drafts >= 0)  # Gaps are at a row's end.
        torch.where(is_accepted, drafts, tokens[:, :-1], out=tokens[:, :-1])
        return logits, tokens, is_accepted.sum(1, dtype=torch.int32).add_(1)

    def _lay_out(self, owners: Tensor, cu_rows: Tensor, requests: Tensor) -> _Layout:
        first, end = cu_rows[:-1, None], cu_rows[1:, None]
        places = torch.arange(1 + self.num_speculative_steps, device=cu_rows.device)
        rows, seeds = first + places, self.sampler.sampling_states.seeds.gpu[requests]
        return _Layout(owners, rows.minimum(end - 1), rows[:, 1:] < end, places[:-1], seeds)
