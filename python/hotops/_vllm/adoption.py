"""Puts a model that vLLM has built, and not yet loaded, on hotops' layers."""

from collections.abc import Callable
from typing import Any

from torch import nn
from vllm.config import CUDAGraphMode
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from hotops._layers import UnsupportedError
from hotops._layers.families import family_of
from hotops._layers.reading import is_decoder
from hotops._vllm.conventions import Convention, convention_of
from hotops._vllm.coverage import device_obstacle, drafter_obstacle, model_obstacle
from hotops._vllm.forward import FusedForward
from hotops._vllm.keepers import install_keepers
from hotops._vllm.mtp import MtpReader, mtp_forward
from hotops._vllm.reading import VllmReader, layers_of
from hotops._vllm.report import (
    BLOCKS,
    DRAFTING,
    HEAD,
    HOST_WORK,
    SAMPLING,
    VERIFYING,
    WHOLE,
    Report,
)
from hotops._vllm.runner_choice import runner_obstacle, sampler_obstacle, verifier_obstacle
from hotops._vllm.taps import Taps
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
    if config.speculative_config is not None:
        report.add(VERIFYING, sampler_obstacle(config) or verifier_obstacle(config))
        if obstacle := drafter_obstacle(config):  # Otherwise the MTP layer has a report of its own.
            report.add(DRAFTING, obstacle)
    report.add("embedding", "it is one lookup")
    if config.model_config.is_multimodal_model:
        report.add("vision tower", "hotops covers decoders only")
    report.wants_mixed_graphs = _give_up_pieces(config) and report.has_all_mixers
    return report


def adopt_drafter(model: nn.Module, config: Any) -> Report:
    """The same for an MTP layer. `config` is that of the model which it drafts for."""
    try:
        if obstacle := drafter_obstacle(config):
            raise UnsupportedError(obstacle)
        report = _adopt_decoder(model, config, MtpReader, mtp_forward)
    except UnsupportedError as reason:
        return Report(left={WHOLE: str(reason)})
    model.do_not_compile = True  # type: ignore[assignment]
    is_requantised = config.speculative_config.draft_lm_head_quantization
    report.add(HEAD, "vLLM quantises it" if is_requantised else _adopt_head(model, config))
    _give_up_pieces(config)
    return report


def _give_up_pieces(config: Any) -> bool:
    """hotops' blocks are fused already, so nothing is compiled, and no pieces can be captured."""
    compilation = config.compilation_config
    if had_pieces := bool(compilation.cudagraph_mode.has_piecewise_cudagraphs()):
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
    return had_pieces


def _decoder_forward(model: nn.Module, convention: Convention, fused: FusedForward) -> Any:
    forward, drafts = convention.forward(fused), convention.config.speculative_config
    if drafts is not None and drafts.uses_aux_hidden_states:
        fused.taps = Taps(model, convention.decoder)
        return fused.taps.handing_over(forward)
    return forward


def _adopt_decoder(
    model: nn.Module,
    config: Any,
    reader_class: type[VllmReader] = VllmReader,
    make_forward: Callable[[nn.Module, Convention, FusedForward], Any] = _decoder_forward,
) -> Report:
    """Raises before it has changed anything."""
    if reason := model_obstacle(config) or device_obstacle(config):
        raise UnsupportedError(reason)
    found = [module for module in model.modules() if is_decoder(module)]
    if len(found) != 1:
        raise UnsupportedError(f"it has {len(found)} decoders of the usual layout, not one")
    module: Any = found[0]
    if (family := family_of(config.model_config.hf_text_config)) is None:
        raise UnsupportedError("it drafts for a model of another family")
    convention = convention_of(module, family, config)
    obstacles: dict[nn.Module, str | None] = {}
    reader = reader_class(convention, obstacles)
    decoder = reader.read_decoder()
    left = {name: reader.left[x] for name, x in model.named_modules() if x in reader.left}
    if not (blocks := decoder.native_blocks()):
        raise UnsupportedError(" ".join(next(iter(left.items()))))
    forward = FusedForward(convention, obstacles, reader.left.keys(), reader_class)
    module.forward, module.hotops_forward = make_forward(model, convention, forward), forward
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
