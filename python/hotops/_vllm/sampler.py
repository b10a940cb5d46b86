"""The sampler of vLLM's V2 model runner, drawing with `hotops.sample`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from vllm.v1.worker.gpu.sample.sampler import Sampler as VllmSampler

from hotops._ops.sampling import rejection_sample, sample
from hotops._vllm import releases
from hotops._vllm.report import logger


class _Options(NamedTuple):
    requests: Tensor
    edits_logits: bool
    seeds: Tensor
    filters: dict[str, Any]


def draw_with_hotops(sampler: Any) -> None:
    if type(sampler) is VllmSampler:
        sampler.__class__ = Sampler
        sampler.edits = releases.logit_edits(sampler)
    elif not isinstance(sampler, Sampler):
        logger.warning("hotops leaves sampling to this model's own %s", type(sampler).__name__)


class Sampler(VllmSampler):
    # Min-p is among them, since vLLM applies it before top-p, and `sample` would after.
    edits: Sequence[Any]
    _options: _Options | None = None  # kept while the runner keeps its batch

    def sample(
        self, logits: Tensor, *batch: Any, return_logprobs: bool = False
    ) -> tuple[Tensor, Tensor]:
        logits, positions, options = self._prepare(logits, batch)
        return sample(logits, options.seeds, positions, **options.filters), logits

    def verify(self, logits: Tensor, drafts: Tensor, *batch: Any) -> tuple[Tensor, Tensor]:
        """For requests with equally many `drafts`: the tokens drawn, and how many of them stand."""
        width = 1 + drafts.shape[1]
        logits, positions, options = self._prepare(logits, batch)
        return rejection_sample(
            logits.unflatten(0, (-1, width)),
            drafts,
            options.seeds[::width],
            positions[::width],
            **{name: values[::width] for name, values in options.filters.items()},
        )

    def only_draws(self, batch: Any) -> bool:
        """Whether `draw` does all that a call would, for a batch that only decodes."""
        on_host = batch.idx_mapping_np
        reports = self.compute_nans or self.get_logprobs_dims(on_host) is not None
        edits_logits = self._options_of(batch.idx_mapping, on_host).edits_logits
        return not (reports or edits_logits or self.trace_replay_state)

    def draw(self, logits: Tensor, batch: Any, out: Tensor) -> None:
        options = self._options_of(batch.idx_mapping, batch.idx_mapping_np)
        sample(logits, options.seeds, batch.positions[: len(out)], **options.filters, out=out)

    def _prepare(self, logits: Tensor, batch: Sequence[Any]) -> tuple[Tensor, Tensor, _Options]:
        """The logits to draw from, and each row's position and options."""
        requests, on_host, positions = releases.sampled_rows(batch)
        options = self._options_of(requests, on_host)
        if options.edits_logits:
            logits = self.apply_sampling_params(logits, *batch, skip_top_k_top_p=True)
        return logits, positions, options

    def _options_of(self, requests: Tensor, on_host: Any) -> _Options:
        if self._options is None or self._options.requests is not requests:
            self._options = self._gather(requests, on_host)
        return self._options

    def _gather(self, requests: Tensor, on_host: Any) -> _Options:
        states = self.sampling_states
        edits_logits = any(edit[on_host].any() for edit in self.edits)
        seeds, temperature, top_k, top_p = (
            option.gpu[requests]
            for option in (states.seeds, states.temperature, states.top_k, states.top_p)
        )
        if edits_logits:  # They come divided by it, unless it is 0.
            temperature = temperature.sign()
        filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        return _Options(requests, edits_logits, seeds, filters)
