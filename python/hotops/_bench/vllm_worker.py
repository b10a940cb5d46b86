"""What `hotops bench vllm` adds to vLLM's workers: random weights, and a look at the back ends."""

import math
import zlib
from typing import Any

import torch
from torch import Tensor
from vllm import envs, model_inspection
from vllm.config import get_current_vllm_config
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from hotops._bench.vllm_drafts import quantises_mtp_layer
from hotops._measuring.random_packed import CODE_SPREADS, SPREAD, RandomPacked, random_codes
from hotops._models.loading import embedding_spread
from hotops._models.recipes import GROUP_SIZE, recipe_of
from hotops._packed import PackedWeight
from hotops._vllm.coverage import RANDOM_WEIGHTS, is_drafter, is_packed
from hotops._vllm.releases import uses_second_runner
from hotops._vllm.report import WHOLE, Report

_NVFP4_GROUP_SCALE = 256
_MXFP4_EXPONENT = 127 + round(math.log2(SPREAD / CODE_SPREADS["e2m1"]))
# vLLM's parameters that have one value throughout, by the ends of their names.
_CONSTANTS = {
    "input_scale": 16 / 448,
    "weight_scale_2": SPREAD / CODE_SPREADS["e2m1"] / _NVFP4_GROUP_SCALE,
    "weight_scale": SPREAD / CODE_SPREADS["e4m3"],
    "weight_scale_inv": SPREAD / CODE_SPREADS["e4m3"],
    "scales": SPREAD / CODE_SPREADS["int4"],
    "qzeros": 0x77777777,  # GPTQ stores each zero point less one.
    "e_score_correction_bias": 0.0,
    "router.scale": 1.0,
    "router.per_expert_scale": 1.0,
}
# The scales of groups that take one byte each.
_BYTE_SCALES = {torch.float8_e4m3fn: _NVFP4_GROUP_SCALE, torch.uint8: _MXFP4_EXPONENT}
_CACHE_SCALES = (".q_scale", ".k_scale", ".v_scale", ".prob_scale")


class RandomLoader(DummyModelLoader):
    """vLLM's dummy weights are so small that all tokens would go to the same experts."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        config = get_current_vllm_config()
        described = config.model_config.model_arch_config.quantization_config
        if is_packed(config) and (not is_drafter(model_config) or quantises_mtp_layer(described)):
            _pack(model, config)
        for name, weight in model.named_parameters():
            # Norms and the cache's scales were built neutral.
            if not ("norm" in name or name.endswith(_CACHE_SCALES) or type(weight) is PackedWeight):
                weight.data = weight.data.contiguous()  # A placeholder has no memory yet.
                spread = (
                    embedding_spread(model_config.hf_text_config) if "embed" in name else SPREAD
                )
                _fill(name, weight.data, spread)


def _pack(model: Any, config: Any) -> None:
    from hotops._vllm.packing import install_packed, rounding_encodings

    if (recipe := recipe_of(config.model_config.hf_text_config)) is None:
        raise ValueError("random packed weights need one of the built-in quantised shapes")
    weights = dict(model.named_parameters())
    device = next(iter(weights.values())).device
    packed = RandomPacked(device, config.model_config.dtype, rounding_encodings(config))
    for name, like in weights.items():
        if kind := recipe.kind_of(name):
            install_packed(model, name, packed.like(name, kind, like))


def _fill(name: str, weight: Tensor, spread: float) -> None:
    """In any of the built-in shapes' formats, the weights get a spread of about `spread`."""
    generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
    constant = next((value for end, value in _CONSTANTS.items() if name.endswith(end)), None)
    if constant is not None:
        weight.fill_(_BYTE_SCALES.get(weight.dtype, constant))
    elif name.endswith("g_idx"):
        weight.copy_(torch.arange(weight.shape[-1]) // GROUP_SIZE)
    elif weight.dtype == torch.float8_e4m3fn:
        weight.view(torch.uint8).copy_(random_codes("e4m3", weight.shape, generator))
    elif weight.is_floating_point():
        weight.normal_(std=spread, generator=generator)
    else:
        encoding, pairs = "e2m1" if weight.itemsize == 1 else "int4", weight.view(torch.uint8)
        low, high = random_codes(encoding, (2, *pairs.shape), generator)
        torch.add(low, high, alpha=16, out=pairs)


register_model_loader(RANDOM_WEIGHTS)(RandomLoader)


def _quantised_backends(model: Any) -> dict[str, str]:
    """Older releases do not collect them."""
    layers: Any = getattr(model_inspection, "collect_layer_backends", lambda _: [])(model)
    found = {}
    for kind, part in ("linear", "quantised linear layers"), ("moe", "experts"):
        if names := {x.backend for x in layers if x.kind == kind} - {"unquantized"}:
            found[part] = " and ".join(sorted(names))
    return found


class Inspector:
    def hotops_backends(self: Any) -> dict[str, Any]:
        model, backends = self.get_model(), {}
        for layer in self.vllm_config.compilation_config.static_forward_context.values():
            if hasattr(layer, "gdn_prefill_backend"):
                is_cpu = self.device.type == "cpu"
                backends["delta net"] = "CPU" if is_cpu else layer.gdn_prefill_backend
            elif hasattr(layer, "attn_backend"):
                version = getattr(layer.impl, "vllm_flash_attn_version", None)
                backends["attention"] = f"{layer.attn_backend.get_name()} {version or ''}".strip()
        for module in model.modules():
            if backend := getattr(getattr(module, "quant_method", 0), "unquantized_backend", None):
                backends["experts"] = backend.name
        if self.vllm_config.quant_config is not None:
            backends |= _quantised_backends(model)
        if self.device.type == "cuda":
            compilation = self.vllm_config.compilation_config
            backends["sampler"] = "flashinfer" if envs.VLLM_USE_FLASHINFER_SAMPLER else "triton"
            backends["model runner"] = "V2" if uses_second_runner(self.vllm_config) else "V1"
            backends["graphs"] = compilation.cudagraph_mode.name
            is_compiled = not all(getattr(x, "do_not_compile", True) for x in model.modules())
            backends["compiler"] = compilation.backend if is_compiled else "none"
        left = _why_left(model)
        if not left and getattr(self.vllm_config.speculative_config, "method", None) == "mtp":
            left = _why_left(self.model_runner.get_draft_model())
        modules = getattr(model, "hotops_report", Report()).module_rows()
        return {"backends": backends, "left": left, "modules_left": modules}


def _why_left(model: Any) -> str | None:
    report = getattr(model, "hotops_report", None)
    return "the plugin is not active" if report is None else report.left.get(WHOLE)
