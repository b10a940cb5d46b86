"""CUDA graphs of small batches with prompts in them, in place of vLLM's piecewise graphs."""

from collections.abc import Callable
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager


def capture_both_kinds(runner: Any, capture: Callable[[], int]) -> int:
    """Returns the bytes that the graphs take. vLLM's modes have full graphs of one kind only."""
    decode = runner.cudagraph_manager
    mixed = ModelCudaGraphManager(runner.vllm_config, runner.device, CUDAGraphMode.FULL, 1)
    builders = [group.get_metadata_builder(0) for groups in runner.attn_groups for group in groups]
    size = 0
    for manager in (mixed, decode):  # the larger first, whose memory the others then reuse
        for builder in builders:
            builder.graphs_serve_any_batch = manager is mixed
        runner.cudagraph_manager = manager
        size += capture()
    runner.cudagraph_manager = _BothKinds(decode, mixed)
    return size


class _BothKinds:
    def __init__(self, decode: Any, mixed: Any) -> None:
        self._decode, self._mixed = decode, mixed

    def dispatch(self, *batch: Any, **options: Any) -> Any:
        graph = self._decode.dispatch(*batch, **options)
        return graph if graph in self._decode.graphs else self._mixed.dispatch(*batch, **options)

    def run_fullgraph(self, graph: Any) -> Any:
        return (self._decode if graph in self._decode.graphs else self._mixed).run_fullgraph(graph)
