"""Puts a model that vLLM has built, and not yet loaded, on hotops' layers."""

from collections import Counter
from typing import Any

from torch import Tensor
from vllm.config import CUDAGraphMode

from hotops._layers import Attention, DeltaNet, UnsupportedError
from hotops._ops.linear import linear
from hotops._vllm.backends import PagedBackend, RecurrentBackend
from hotops._vllm.coverage import uncovered_settings
from hotops._vllm.forward import FusedForward
from hotops._vllm.reading import Decoder, read_decoder
from hotops._vllm.report import BLOCKS, HEAD, HOST_WORK, LEFT_ALWAYS, SAMPLING, WHOLE, Report
from hotops._vllm.runner_choice import runner_obstacle, sampler_obstacle


def adopt(model: Any, config: Any, prefix: str) -> Report:
    """Changes all of the decoder or, for a reason in the report, nothing."""
    if reasons := uncovered_settings(config, prefix):
        return Report(left={WHOLE: "; ".join(reasons)})
    try:
        language_model = getattr(model, "language_model", model)
        module = language_model.model
        head = getattr(language_model, "lm_head", module.embed_tokens)
        decoder = read_decoder(module)
    except UnsupportedError as reason:
        return Report(left={WHOLE: str(reason)})
    except AttributeError as error:
        return Report(left={WHOLE: f"this version of vLLM builds it otherwise: {error}"})

    _keep_weights_as_loaded(language_model)
    _install_backends(decoder)
    head.quant_method.apply = _head
    module.forward = FusedForward(module)
    # The blocks are fused already, and leave a compiler nothing to do, nor pieces to capture.
    module.do_not_compile = True
    compilation = config.compilation_config
    if had_pieces := compilation.cudagraph_mode.has_piecewise_cudagraphs():
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY

    blocks = Counter(BLOCKS[type(block)] for layer in decoder.layers for block in layer)
    report = Report({**blocks, HEAD: 1}, dict(LEFT_ALWAYS))
    # Such a graph has room for a sequence a token, and the delta rule would launch blocks for each.
    report.wants_mixed_graphs = had_pieces and BLOCKS[DeltaNet] not in blocks
    report.add(SAMPLING, sampler_obstacle(config))
    report.add(HOST_WORK, runner_obstacle(config))
    if language_model is not model:
        report.add("vision tower", "hotops covers decoders only")
    return report


def _keep_weights_as_loaded(model: Any) -> None:
    """vLLM would repack them for its own kernels, and drop the originals."""
    for module in model.modules():
        if (method := getattr(module, "quant_method", None)) is not None:
            method.process_weights_after_loading = lambda layer: None


def _install_backends(decoder: Decoder) -> None:
    for layer, keeper in zip(decoder.layers, decoder.keepers, strict=True):
        if isinstance(layer.mixer, Attention):
            keeper.attn_backend = PagedBackend
        else:
            keeper.get_attn_backend = lambda: RecurrentBackend


def _head(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(x, layer.weight, bias)
