"""Accepts drafts with `hotops.sample`, in place of vLLM's rejection sampler.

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
            self._layout = self._lay_out(owners, cu_rows)
        _, rows, is_draft = self._layout
        batch = owners, requests, on_host, positions, inputs, *more
        tokens, drafts = self.sampler.sample(logits, *batch)[0][rows], inputs[rows[:, 1:]]
        if self.synthetic_logits is None:
            is_accepted = (tokens[:, :-1] == drafts) & is_draft
        else:
            counts = sample(
                self.synthetic_logits.expand(rows.shape),
                self.sampler.sampling_states.seeds.gpu[requests],
                positions[rows[:, 0]],
            )
            is_accepted = (rows[:, 1:] - rows[:, :1] <= counts[:, None]) & (drafts >= 0) & is_draft
            tokens[:, :-1] = torch.where(is_accepted, drafts, tokens[:, :-1])
        return logits, tokens, is_accepted.cumprod(1).sum(1, dtype=torch.int32).add_(1)

    def _lay_out(self, owners: Tensor, cu_rows: Tensor) -> _Layout:
        first, end = cu_rows[:-1, None], cu_rows[1:, None]
        rows = first + torch.arange(1 + self.num_speculative_steps, device=cu_rows.device)
        return _Layout(owners, rows.minimum(end - 1), rows[:, 1:] < end)
