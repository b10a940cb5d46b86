"""Puts a model that vLLM has built, and not yet loaded, on hotops' layers."""

from typing import Any

from torch import nn
from vllm.config import CUDAGraphMode
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from hotops._layers import UnsupportedError
from hotops._layers.families import FAMILIES
from hotops._layers.reading import is_decoder
from hotops._vllm.conventions import convention_of
from hotops._vllm.coverage import device_obstacle, model_obstacle
from hotops._vllm.forward import FusedForward
from hotops._vllm.keepers import install_keepers
from hotops._vllm.reading import VllmReader, layers_of
from hotops._vllm.report import BLOCKS, HEAD, HOST_WORK, SAMPLING, WHOLE, Report
from hotops._vllm.runner_choice import runner_obstacle, sampler_obstacle
from hotops._vllm.weights import keep_weights_of, multiply_with_hotops


def adopt(model: nn.Module, config: Any) -> Report:
    """Replaces every block that hotops can run. The report gives the reason for each other one."""
    try:
        report = _adopt_decoder(model, config)
    except UnsupportedError as reason:
        return Report(left={WHOLE: str(reason)})
    if config.model_config.runner_type == "generate":
        if get_pp_group().is_last_rank:
            report.add(HEAD, _adopt_head(model, config))
            report.add(SAMPLING, sampler_obstacle(config))
        report.add(HOST_WORK, runner_obstacle(config))
    report.add("embedding", "it is one lookup")
    if config.model_config.is_multimodal_model:
        report.add("vision tower", "hotops covers decoders only")

    # hotops' blocks are fused already, so nothing is compiled, and there are no pieces to capture.
    compilation = config.compilation_config
    if compilation.cudagraph_mode.has_piecewise_cudagraphs():
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
        report.wants_mixed_graphs = report.has_all_mixers
    return report


def _adopt_decoder(model: nn.Module, config: Any) -> Report:
    """Raises before it has changed anything."""
    if reason := model_obstacle(config) or device_obstacle(config):
        raise UnsupportedError(reason)
    found = [module for module in model.modules() if is_decoder(module)]
    if len(found) != 1:
        raise UnsupportedError(f"it has {len(found)} decoders of the usual layout, not one")
    module: Any = found[0]
    family = FAMILIES[config.model_config.hf_text_config.model_type]
    convention = convention_of(module, family, config)
    obstacles: dict[nn.Module, str | None] = {}
    reader = VllmReader(convention, obstacles)
    decoder = reader.read_decoder()
    left = {name: reader.left[x] for name, x in model.named_modules() if x in reader.left}
    if not (blocks := decoder.native_blocks()):
        raise UnsupportedError(" ".join(next(iter(left.items()))))
    forward = FusedForward(convention, obstacles, reader.left.keys())
    module.forward, module.hotops_forward = convention.forward(forward), forward
    module.do_not_compile = True

    keep_weights_of(decoder, module)
    forward.keepers = install_keepers(decoder, layers_of(module), config)
    replaced = {BLOCKS[kind]: count for kind, count in blocks.items()}
    return Report(replaced, modules_left=left, has_all_mixers=None not in forward.keepers)


def _adopt_head(model: nn.Module, config: Any) -> str | None:
    if config.model_config.head_dtype != config.model_config.dtype:
        return "its dtype differs from the model's"
    # With tied weights, some classes have no head but the embedding.
    heads = [module for module in model.modules() if isinstance(module, ParallelLMHead)]
    heads += [module.embed_tokens for module in model.modules() if is_decoder(module)]
    for head in heads:
        if hasattr(head, "quant_method"):
            multiply_with_hotops(head)
    return None
