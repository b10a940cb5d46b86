"""vLLM's V2 model runner, with less work on the host in each step of decode.

At small batches the host, not the card, would set the pace.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.input_batch import combine_sampled_and_draft_tokens, prepare_pos_seq_lens

from hotops._graph import GraphRecorder
from hotops._vllm import releases, steady
from hotops._vllm.acceptance import Acceptance
from hotops._vllm.forward import FusedForward
from hotops._vllm.head import ScreenedHead
from hotops._vllm.keepers import StateKeeper
from hotops._vllm.mixed_graphs import add_mixed_graphs
from hotops._vllm.report import HOST_WORK, SAMPLING, VERIFYING, Report
from hotops._vllm.sampler import draw_with_hotops

if current_platform.is_cpu():
    from vllm.v1.worker.cpu.model_runner import CPUModelRunner as VllmRunner
    from vllm.v1.worker.cpu_worker import CPUWorker as VllmWorker
else:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner as VllmRunner
    from vllm.v1.worker.gpu_worker import Worker as VllmWorker


class Worker(VllmWorker):
    def load_model(self, *arguments: Any, **options: Any) -> None:
        super().load_model(*arguments, **options)
        runner, report = self.model_runner, _report_of(self.model_runner.get_model())
        if SAMPLING in report.replaced:
            runner.sampler.use_flashinfer = False  # It would be compiled only to measure memory.
        if HOST_WORK in report.replaced:
            runner.__class__ = Runner
            runner.take_over()

    def compile_or_warm_up_model(self) -> Any:
        """Memory has been measured by now, with room for vLLM's own handling of logits."""
        runner, report = self.model_runner, _report_of(self.model_runner.get_model())
        if SAMPLING in report.replaced:
            draw_with_hotops(runner.sampler)
        if VERIFYING in report.replaced:
            from hotops._vllm.verifier import verify_with_hotops

            verify_with_hotops(runner.rejection_sampler, self.vllm_config.speculative_config)
        return super().compile_or_warm_up_model()


def _report_of(model: Any) -> Report:
    return getattr(model, "hotops_report", Report())


class Runner(VllmRunner):
    fused: FusedForward
    _drafter: Any = None  # its model, if it has one
    _knows_drafter = True  # It has no attention but hotops', and leaves the batch's buffers alone.
    _drafter_is_eager = False  # in the step under way
    _has_all_metadata = False  # Neither model reads any but hotops'.
    _had_checkpoints = False
    # The last step's tokens by request, and its batch, if it only decoded.
    _decoded: tuple[dict[str, int], Any] | None = None
    _graph: Any = None  # that vLLM chose for the step under way
    _head: ScreenedHead | None = None  # if there may be steady steps
    _steady: steady.SteadyDecode | None = None

    def take_over(self) -> None:
        """Once the models are loaded."""
        model, state = self.get_model(), self.model_state
        (self.fused,) = (x.hotops_forward for x in model.modules() if hasattr(x, "hotops_forward"))
        if self.speculative_config is not None:
            self._drafter = self.get_draft_model()
            self._knows_drafter = self._drafter is None or _report_of(self._drafter).has_all_mixers
            if keepers := [x for x in self.fused.keepers if isinstance(x, StateKeeper)]:
                self.fused.acceptance = Acceptance(self, keepers)
        self._has_all_metadata = _report_of(model).has_all_mixers and self._knows_drafter
        state.prepare_attn = partial(self._metadata, state.prepare_attn)
        if self._has_all_metadata and steady.may_be_steady(self.vllm_config):
            self._head = ScreenedHead(self)

    def execute_model(self, scheduler_output: Any, *arguments: Any, **options: Any) -> Any:
        is_alike = (
            self._head is not None
            and self._decoded is not None
            and self._decoded[0] == scheduler_output.num_scheduled_tokens
            and steady.only_advances(scheduler_output)
        )
        if not is_alike:
            self._steady = None
        elif self._steady is not None:
            return self._steady.run_model(scheduler_output)
        output = super().execute_model(scheduler_output, *arguments, **options)
        if is_alike and self._graph.cg_mode == CUDAGraphMode.FULL and self._head is not None:
            self._steady = steady.SteadyDecode(self, self._graph, self._recorder, self._head)
        return output

    def sample_tokens(self, grammar_output: Any) -> Any:
        may_draw = grammar_output is None and self.execute_model_state is not None
        if may_draw and self._steady is not None and self._steady.draws:
            return self._steady.draw()
        return super().sample_tokens(grammar_output)

    def on_target_weights_replaced(self) -> None:
        self._forget_batch()
        super().on_target_weights_replaced()

    @cached_property
    def _recorder(self) -> GraphRecorder:
        return steady.recorder_with_room(self)

    def _metadata(
        self, build: Callable[..., Any], batch: Any, mode: Any, *more: Any, **options: Any
    ) -> Any:
        """A graph reads the buffers that it was captured with, which are all of hotops' metadata.

        Of those buffers, only the table of checkpoints is filled, and then cleared, by building.
        """
        if self.fused.acceptance is not None:
            block_tables, _, groups, *_ = more
            if groups is self.attn_groups:  # A drafter may ask for its own, after the step.
                self.fused.acceptance.gather(batch, block_tables)
        has_checkpoints = bool(releases.checkpoints_in(batch))
        is_replayed = mode == CUDAGraphMode.FULL and not self._drafter_is_eager
        is_ready = is_replayed and not (has_checkpoints or self._had_checkpoints)
        self._had_checkpoints = has_checkpoints
        if is_ready and self._has_all_metadata:
            return None
        return build(batch, mode, *more, **options)

    def capture_model(self, **options: Any) -> Any:
        self._forget_batch()
        if self.get_model().hotops_report.wants_mixed_graphs and self._knows_drafter:
            add_mixed_graphs(self)
        return super().capture_model(**options)

    def _dummy_run(self, *arguments: Any, **options: Any) -> Any:
        self._forget_batch()  # It overwrites the batch's buffers.
        return super()._dummy_run(*arguments, **options)

    def add_requests(self, scheduler_output: Any) -> None:
        # Without new requests, 0.25.1 would only upload the same sampling options again.
        if scheduler_output.scheduled_new_reqs:
            self._decoded = None
            super().add_requests(scheduler_output)

    def prepare_inputs(self, scheduler_output: Any, *arguments: Any) -> Any:
        scheduled = scheduler_output.num_scheduled_tokens
        if self._decoded is not None and self._decoded[0] == scheduled:
            self._graph, batch = releases.graph_among(arguments), self._decoded[1]
            self.advance_on_host(batch)
            self.advance_on_device(batch)
            return batch
        batch = super().prepare_inputs(scheduler_output, *arguments)
        may_keep = self._knows_drafter and not batch.is_prefilling_np.any()
        self._decoded = (scheduled, batch) if may_keep else None
        if self.speculative_config is None:
            self.fused.only_ends_are_read = not releases.scores_prompts(self)
        elif self._drafter is not None and self._knows_drafter:
            # Its first pass takes the model's batch, and has no graphs of mixed ones.
            graph = releases.graph_among(arguments)
            self._drafter_is_eager = graph not in self.speculator.prefill_cudagraph_manager.graphs
        return batch

    def _get_num_drafted_and_verified(self, batch: Any) -> Any:
        """These statistics take nine launches. Without them, vLLM counts the scheduled drafts."""
        is_full = batch.num_draft_tokens == batch.num_reqs * self.num_speculative_steps
        if is_full and self._drafter is not None and self._decoded is not None:
            return None, None  # A model always has a draft, where a lookup may have none.
        return super()._get_num_drafted_and_verified(batch)

    def _forget_batch(self) -> None:
        self._decoded, self._steady, self.fused.only_ends_are_read = None, None, False
        self._drafter_is_eager = self._drafter is not None

    def advance_on_host(self, batch: Any) -> None:
        """These two take the same requests one step on."""
        batch.num_computed_tokens_np = self.req_states.num_computed_tokens_np[batch.idx_mapping_np]
        lengths = batch.seq_lens_cpu_upper_bound.numpy()
        lengths[: batch.num_reqs] = batch.num_computed_tokens_np + batch.num_scheduled_tokens

    def advance_on_device(self, batch: Any) -> None:
        buffers, requests = self.input_buffers, self.req_states
        prepare_pos_seq_lens(
            batch.idx_mapping,
            batch.query_start_loc,
            requests.num_computed_tokens.gpu,
            buffers.positions,
            buffers.seq_lens,
        )
        combine_sampled_and_draft_tokens(
            buffers.input_ids,
            batch.idx_mapping,
            requests.last_sampled_tokens,
            batch.query_start_loc,
            batch.seq_lens,
            requests.prefill_len.gpu,
            requests.draft_tokens,
            batch.cu_num_logits,
            len(batch.logits_indices),
        )
