"""Decode steps of a batch whose requests stay the same, without vLLM's Python.

vLLM has a graph of the model, and launches some twenty kernels around it. Here they are fewer.
If the batch lasts, those before the model become one graph, and those after it another.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from hotops._graph import GraphRecorder
from hotops._vllm import releases
from hotops._vllm.head import ScreenedHead
from hotops._vllm.sampler import Sampler

_STEPS_BEFORE_CAPTURE = 3  # Most batches of a busy server end before a capture would pay.
_MOST_LOGITS_IN_GRAPHS = 1 << 25  # vLLM has not counted them, but leaves a margin.


def may_be_steady(config: Any) -> bool:
    """Whether a step consists of nothing but what `SteadyDecode` does."""
    if not releases.installed().replays_steps:
        return False
    extras = (
        config.speculative_config,
        config.lora_config,
        config.kv_transfer_config,
        config.ec_transfer_config,
        config.aux_output_config.enabled,
        config.model_config.enable_prompt_embeds,
        config.cache_config.kv_sharing_fast_prefill,
        config.parallel_config.world_size > 1,
        config.parallel_config.enable_eplb,
        config.observability_config.cudagraph_metrics,
    )
    return not any(extras)


def only_advances(scheduled: Any) -> bool:
    """Of a scheduler's output with the same tokens by request as the last."""
    return not (
        scheduled.scheduled_new_reqs
        or scheduled.finished_req_ids
        or scheduled.preempted_req_ids
        or scheduled.scheduled_encoder_inputs
        or scheduled.free_encoder_mm_hashes
        or scheduled.encoder_input_updates
        or scheduled.mamba_prefill_checkpoints
    )


def _most_drawn_by_graph(runner: Any) -> int:
    return int(min(runner.max_num_reqs, _MOST_LOGITS_IN_GRAPHS // runner.vocab_size))


def recorder_with_room(runner: Any) -> GraphRecorder:
    """A pool never shrinks, so each larger batch would otherwise leave its logits behind in it."""
    config, recorder = runner.model_config, GraphRecorder(runner.device)
    rows = _most_drawn_by_graph(runner)
    hidden = torch.zeros(rows, config.get_hidden_size(), dtype=config.dtype, device=runner.device)
    recorder.run_and_record(lambda: runner.model_state.compute_sample_logits(hidden))
    return recorder


class _Tokens(AsyncModelRunnerOutput):
    def __init__(self, requests: list[str], tokens: Tensor) -> None:
        self._requests = requests
        self._tokens = tokens.to("cpu", non_blocking=True, copy=True)
        self._arrived = torch.Event(blocking=True)
        self._arrived.record()

    def get_output(self) -> ModelRunnerOutput:
        self._arrived.synchronize()
        return ModelRunnerOutput(req_ids=self._requests, sampled_token_ids=self._tokens.tolist())

    def get_kv_connector_output(self) -> None:
        return None


class SteadyDecode:
    def __init__(
        self, runner: Any, graph: Any, recorder: GraphRecorder, head: ScreenedHead
    ) -> None:
        """`runner` has just run the model by its `graph`, and has not sampled yet."""
        self._runner, self._graph, self._recorder, self._head = runner, graph, recorder, head
        self._state = runner.execute_model_state
        self._batch = batch = self._state.input_batch
        self._steps = 0
        self._replays: dict[Hashable, Callable[[], None]] = {}
        self._logits_of: Callable[[Tensor], Tensor] = runner.model_state.compute_sample_logits
        sampler = runner.sampler
        self.draws = (
            isinstance(sampler, Sampler)
            and sampler.only_draws(batch)
            and runner.masked_token_ids is None
        )
        self._tokens = batch.positions.new_empty(batch.num_reqs, 1)
        self._ones = batch.seq_lens.new_ones(batch.num_reqs)
        self._zeros = torch.zeros_like(self._ones)
        self._is_image = self._zeros.bool()

    def run_model(self, scheduled: Any) -> None:
        runner, tables = self._runner, self._runner.block_tables
        self._steps += 1
        runner.update_requests(scheduled)
        if any(scheduled.scheduled_cached_reqs.new_block_ids):
            tables.apply_staged_writes()
        runner.advance_on_host(self._batch)
        # Those writes move the counts of blocks on to the next of a few buffers.
        self._run(tables.num_blocks.gpu.data_ptr(), self._prepare, self._has_lasted)
        runner.cudagraph_manager.run_fullgraph(self._graph)
        runner.execute_model_state = self._state

    def draw(self) -> AsyncModelRunnerOutput:
        """In the place of the runner's `sample_tokens`, if `draws`."""
        self._runner.execute_model_state = None
        by_graph = self._has_lasted and self._batch.num_reqs <= _most_drawn_by_graph(self._runner)
        if by_graph and "draw" not in self._replays:
            self._logits_of = self._head.for_batch(self._batch)
        self._run("draw", self._draw, by_graph)
        return _Tokens(self._batch.req_ids, self._tokens)

    @property
    def _has_lasted(self) -> bool:
        return self._steps >= _STEPS_BEFORE_CAPTURE

    def _run(self, name: Hashable, work: Callable[[], None], by_graph: bool) -> None:
        if not by_graph:
            work()
        elif replay := self._replays.get(name):
            replay()
        else:
            self._replays[name] = self._recorder.run_and_record(work)

    def _prepare(self) -> None:
        runner, batch, state = self._runner, self._batch, self._runner.model_state
        runner.advance_on_device(batch)
        tables, _ = runner.prepare_attn(batch)
        computed = runner.req_states.num_computed_tokens.gpu
        state.preprocess_state(batch, tables, runner.kv_cache_config, computed)
        if runner.uses_inputs_embeds:
            tokens = batch.input_ids[: batch.num_tokens]
            state.encoder_runner.get_inputs_embeds(tokens, [], self._is_image)
        state.prepare_inputs(batch, runner.req_states)

    def _draw(self) -> None:
        runner, batch = self._runner, self._batch
        logits = self._logits_of(self._state.hidden_states[: batch.num_reqs])
        runner.sampler.draw(logits, batch, self._tokens[:, 0])
        runner.postprocess_sampled(
            batch.idx_mapping, self._tokens, self._ones, self._zeros, batch.query_start_loc
        )
