"""vLLM's second model runner, with less work on the host in each step of decode.

At small batches the host, not the card, would set the pace.
"""

from collections.abc import Callable
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.model_executor.warmup import qwen_triton_warmup
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.input_batch import combine_sampled_and_draft_tokens, prepare_pos_seq_lens
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from hotops._vllm.mixed_graphs import capture_both_kinds
from hotops._vllm.report import HOST_WORK, SAMPLING, Report
from hotops._vllm.sampler import Sampler


class Worker(gpu_worker.Worker):
    def compile_or_warm_up_model(self) -> Any:
        """Memory has been measured by now, with room for vLLM's own handling of logits."""
        runner = self.model_runner
        replaced = getattr(runner.get_model(), "hotops_report", Report()).replaced
        if replaced:  # vLLM would compile delta-net kernels that never run.
            qwen_triton_warmup._qwen_gdn_warmup_config = lambda layers: None
        if HOST_WORK in replaced:
            runner.__class__ = Runner
            runner.model_state.prepare_attn = _unless_replaying(runner.model_state.prepare_attn)
        if SAMPLING in replaced:
            runner.sampler.__class__ = Sampler
        return super().compile_or_warm_up_model()


def _unless_replaying(build_metadata: Callable[..., Any]) -> Callable[..., Any]:
    """A graph reads the buffers that it was captured with, and hotops' metadata is nothing else."""

    def build(batch: Any, mode: Any, *arguments: Any, **options: Any) -> Any:
        is_replay = mode == CUDAGraphMode.FULL
        return None if is_replay else build_metadata(batch, mode, *arguments, **options)

    return build


class Runner(GPUModelRunner):
    # The last step's tokens by request, and its batch, if it only decoded.
    _decoded: tuple[dict[str, int], Any] | None = None

    def capture_model(self) -> int:
        capture: Callable[[], int] = super().capture_model
        if self.get_model().hotops_report.wants_mixed_graphs:
            return capture_both_kinds(self, capture)
        return capture()

    def add_requests(self, scheduler_output: Any) -> None:
        """Without new ones, vLLM would only upload the same sampling options again."""
        if scheduler_output.scheduled_new_reqs:
            self._decoded = None
            super().add_requests(scheduler_output)

    def prepare_inputs(self, scheduler_output: Any, batch_desc: Any) -> Any:
        scheduled = scheduler_output.num_scheduled_tokens
        if self._decoded is not None and self._decoded[0] == scheduled:
            return self._advanced(self._decoded[1])
        batch = super().prepare_inputs(scheduler_output, batch_desc)
        self._decoded = None if batch.is_prefilling_np.any() else (scheduled, batch)
        return batch

    def _advanced(self, batch: Any) -> Any:
        """The same requests, one token on. Their lengths on the host go stale, and are not read."""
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
            batch.num_reqs,
        )
        return batch
