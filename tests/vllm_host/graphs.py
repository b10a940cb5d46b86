"""vLLM's CUDA graphs. On a CPU, vLLM's own code captures and replays tapes in their place."""

from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu import cudagraph_utils

from hotops import _tape
from hotops._vllm import forward
from vllm_host.engines import ON_CUDA, engine

_REQUESTS, _TOKENS = [2, 4], [16]  # Few sizes, so that most batches are padded.


@contextmanager
def engine_with_graphs(saved, compilation=(), requests=_REQUESTS, **options):
    """Also gives the number of replays of each kind of graph."""
    manager, replays = cudagraph_utils.CudaGraphManager, Counter()
    replay = manager.run_fullgraph

    def counted(owner, graph):
        if isinstance(owner, cudagraph_utils.ModelCudaGraphManager):
            replays["verify" if graph.uniform_token_count else "mixed"] += 1
        else:
            replays["later drafts" if graph.uniform_token_count == 1 else "first draft"] += 1
        replay(owner, graph)

    sizes = dict(
        decode_cudagraph_capture_request_sizes=requests,
        prefill_cudagraph_capture_token_sizes=_TOKENS,
    )
    graphs = dict(compilation_config=sizes | dict(compilation)) if ON_CUDA else {}
    with (
        engine(saved, max_num_seqs=max(requests), **graphs | options) as llm,
        mock.patch.object(manager, "run_fullgraph", counted),
    ):
        if not ON_CUDA:
            llm.collective_rpc(_capture_tapes, args=(sizes,))
        yield llm, replays


def _capture_tapes(worker, sizes):
    from triton.runtime.interpreter import InterpretedFunction

    runner, mode = worker.model_runner, CUDAGraphMode.FULL_DECODE_ONLY
    limits = dict(cudagraph_mode=mode, max_cudagraph_capture_size=max(_TOKENS))
    vars(runner.compilation_config).update(sizes | limits)
    runner.get_model().hotops_report.wants_mixed_graphs = True
    runner._recorder = SimpleNamespace(run_and_record=partial(_run_and_tape, InterpretedFunction))
    stand_ins = [
        (cudagraph_utils, "graph_capture", lambda *_: nullcontext(SimpleNamespace(stream=None))),
        (cudagraph_utils, "capture_pool", lambda *_: nullcontext()),
        (cudagraph_utils, "current_stream", lambda: None),
        (type(cudagraph_utils.current_platform), "get_global_graph_pool", lambda _: None),
        (torch.cuda, "CUDAGraph", partial(_tape._Recording, runs_alone=False)),
        (torch.cuda, "graph", partial(_recording, InterpretedFunction)),
        (forward, "_MOST_TAPED_SEQUENCES", 0),
    ]
    with ExitStack() as stack:
        for stand_in in stand_ins:
            stack.enter_context(mock.patch.object(*stand_in))
        runner.cudagraph_manager = cudagraph_utils.ModelCudaGraphManager(
            runner.vllm_config, runner.device, mode, {runner.decode_query_len: runner.max_num_reqs}
        )
        # A tape cannot repeat vLLM's attention.
        if runner.speculator is not None:
            runner.speculator.init_cudagraph_manager(mode if runner._knows_drafter else mode.NONE)
        runner.capture_model(profile_only=True)


def _run_and_tape(triton_kernel, work):
    with _recording(triton_kernel, tape := _tape._Recording(runs_alone=False), None, None):
        work()
    return tape.replay


@contextmanager
def _recording(triton_kernel, tape, pool, stream):
    launch = triton_kernel.run

    def launch_and_record(*arguments, **options):
        tape._calls.append(partial(launch, *arguments, **options))
        with _disable_current_modes():
            tape._calls[-1]()

    with mock.patch.object(triton_kernel, "run", launch_and_record), tape:
        yield
