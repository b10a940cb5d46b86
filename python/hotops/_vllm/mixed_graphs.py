"""CUDA graphs of small batches with prompts in them, in place of vLLM's piecewise graphs."""

from collections.abc import Callable
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager, ModelCudaGraphManager


def add_mixed_graphs(runner: Any) -> None:
    """Before the graphs are captured."""
    manager = runner.cudagraph_manager
    manager.__class__ = BothKinds
    manager.builders = [x.get_metadata_builder(0) for groups in runner.attn_groups for x in groups]
    manager.cudagraph_mode = _FullGraphsOfBothKinds()
    manager._candidates.clear()
    manager._capture_descs.clear()
    manager._init_candidates()


class _FullGraphsOfBothKinds:
    """A `CUDAGraphMode` that vLLM lacks: in its own, a graph of mixed batches serves decode too."""

    def decode_mode(self) -> Any:
        return CUDAGraphMode.FULL

    mixed_mode = decode_mode

    def separate_routine(self) -> bool:
        return True

    def has_piecewise_cudagraphs(self) -> bool:
        return False


class _TellingBuilders(CudaGraphManager):
    builders: list[Any]

    def capture(self, prepare: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        def tell_and_prepare(graph: Any, *arguments: Any, **options: Any) -> Any:
            self._tell(serves_any_batch=graph.uniform_token_count is None)
            try:
                return prepare(graph, *arguments, **options)
            finally:
                self._tell(serves_any_batch=False)

        return super().capture(tell_and_prepare, *arguments, **options)

    def _tell(self, serves_any_batch: bool) -> None:
        for builder in self.builders:
            builder.graphs_serve_any_batch = serves_any_batch


class BothKinds(ModelCudaGraphManager, _TellingBuilders):
    """The model's manager prepares each capture, and hands it on to `_TellingBuilders`."""
