"""vLLM's V2 model runner, with less work on the host in each step of decode.

At small batches the host, not the card, would set the pace.
"""

from collections.abc import Callable
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.input_batch import combine_sampled_and_draft_tokens, prepare_pos_seq_lens

from hotops._vllm import releases
from hotops._vllm.forward import FusedForward
from hotops._vllm.mixed_graphs import add_mixed_graphs
from hotops._vllm.report import HOST_WORK, SAMPLING, Report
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
        runner, report = self.model_runner, self._report()
        if SAMPLING in report.replaced:
            runner.sampler.use_flashinfer = False  # It would be compiled only to measure memory.
        if HOST_WORK in report.replaced:
            runner.__class__ = Runner
            modules = runner.get_model().modules()
            (runner.fused,) = (x.hotops_forward for x in modules if hasattr(x, "hotops_forward"))
            if report.has_all_mixers:
                state = runner.model_state
                state.prepare_attn = _unless_replaying(state.prepare_attn)

    def compile_or_warm_up_model(self) -> Any:
        """Memory has been measured by now, with room for vLLM's own handling of logits."""
        if SAMPLING in self._report().replaced:
            draw_with_hotops(self.model_runner.sampler)
        return super().compile_or_warm_up_model()

    def _report(self) -> Report:
        return getattr(self.model_runner.get_model(), "hotops_report", Report())


def _unless_replaying(build_metadata: Callable[..., Any]) -> Callable[..., Any]:
    """A graph reads the buffers that it was captured with, and hotops' metadata is nothing else.

    Of those buffers, only the table of checkpoints is filled, and then cleared, by building.
    """
    had_checkpoints = False

    def build(batch: Any, mode: Any, *arguments: Any, **options: Any) -> Any:
        nonlocal had_checkpoints
        has_checkpoints = bool(releases.checkpoints_in(batch))
        is_ready = mode == CUDAGraphMode.FULL and not (has_checkpoints or had_checkpoints)
        had_checkpoints = has_checkpoints
        return None if is_ready else build_metadata(batch, mode, *arguments, **options)

    return build


class Runner(VllmRunner):
    fused: FusedForward
    # The last step's tokens by request, and its batch, if it only decoded.
    _decoded: tuple[dict[str, int], Any] | None = None

    def capture_model(self, **options: Any) -> Any:
        self._forget_batch()
        if self.get_model().hotops_report.wants_mixed_graphs:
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
            return self._advanced(self._decoded[1])
        batch = super().prepare_inputs(scheduler_output, *arguments)
        self._decoded = None if batch.is_prefilling_np.any() else (scheduled, batch)
        self.fused.only_ends_are_read = not releases.scores_prompts(self)
        return batch

    def _forget_batch(self) -> None:
        self._decoded, self.fused.only_ends_are_read = None, False

    def _advanced(self, batch: Any) -> Any:
        """The same requests, one token on."""
        buffers, requests = self.input_buffers, self.req_states
        batch.num_computed_tokens_np = requests.num_computed_tokens_np[batch.idx_mapping_np]
        lengths = batch.seq_lens_cpu_upper_bound.numpy()
        lengths[: batch.num_reqs] = batch.num_computed_tokens_np + 1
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
            batch.num_reqs,
        )
        return batch
