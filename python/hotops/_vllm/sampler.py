"""The sampler of vLLM's second model runner, drawing with `hotops.sample`."""

from typing import Any, NamedTuple

from torch import Tensor
from vllm.v1.worker.gpu.sample import sampler

from hotops._ops.sampling import sample


class _Options(NamedTuple):
    requests: Tensor
    edits_logits: bool
    seeds: Tensor
    filters: dict[str, Any]


class Sampler(sampler.Sampler):
    _options: _Options | None = None  # kept while the runner keeps its batch

    def sample(
        self,
        logits: Tensor,
        requests: Tensor,
        requests_on_host: Any,
        positions: Tensor,
        *past: Tensor,
        return_logprobs: bool = False,
    ) -> tuple[Tensor, Tensor]:
        options = self._options
        if options is None or options.requests is not requests:
            options = self._options = self._gather(requests, requests_on_host)
        if options.edits_logits:
            logits = self.apply_sampling_params(
                logits, requests, requests_on_host, positions, *past, skip_top_k_top_p=True
            )
        return sample(logits, options.seeds, positions, **options.filters), logits

    def _gather(self, requests: Tensor, on_host: Any) -> _Options:
        states = self.sampling_states
        edits = (
            self.logit_bias_state.use_logit_bias,
            self.penalties_state.use_penalty,
            self.bad_words_state.num_bad_words.np,
            states.min_p.np,  # vLLM applies it before top-p, and `sample` would after
        )
        edits_logits = any(edit[on_host].any() for edit in edits)
        seeds, temperature, top_k, top_p = (
            option.gpu[requests]
            for option in (states.seeds, states.temperature, states.top_k, states.top_p)
        )
        if edits_logits:  # They come divided by it, unless it is 0.
            temperature = temperature.sign()
        filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        return _Options(requests, edits_logits, seeds, filters)
