"""Quantised checkpoints of tiny models, each with the plain model that it stands for."""

import json

import safetensors.torch
import torch

import tiny_models

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Both vLLM and llama.cpp have the activation's constants built in.
GPT_OSS = dict(
    hidden_size=96, intermediate_size=64, head_dim=64, swiglu_alpha=1.702, swiglu_limit=7.0
)


def _rewrite(folder, change, **quantization):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


@torch.no_grad()
def mxfp4_gpt_oss(folder, **changes):
    model, stored = tiny_models.build("gpt_oss", **GPT_OSS | changes), {}
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim == 3:
            experts, depth, rows = weight.shape
            codes = torch.randint(16, [experts, rows, depth // 32, 32], generator=generator)
            scales = torch.randint(121, 124, codes.shape[:3], generator=generator)
            weight.copy_((_E2M1[codes] * 2.0 ** (scales[..., None] - 127)).flatten(2).mT)
            stored[f"{name}_blocks"] = (codes[..., 0::2] | codes[..., 1::2] << 4).byte()
            stored[f"{name}_scales"] = scales.byte()

    def change(tensors):
        for name in stored:
            tensors.pop(name.rpartition("_")[0], None)
        tensors.update(stored)

    model.save_pretrained(folder)
    _rewrite(folder, change, quant_method="mxfp4")
    return model


@torch.no_grad()
def fp8(folder, family, **changes):
    """In blocks, as DeepSeek's own checkpoints are. Experts are stored one by one."""
    model, scale = tiny_models.build(family, **changes), 2**-7

    def is_rounded(name):
        return ".layers." in name and name.removesuffix(".weight").endswith(("_proj", "_mqa"))

    for name, weight in model.named_parameters():
        if is_rounded(name):
            weight.copy_((weight / scale).to(torch.float8_e4m3fn).float() * scale)

    def change(tensors):
        for name in [name for name in tensors if tensors[name].ndim == 3]:
            owner, _, role = name.rpartition(".")
            roles = ["gate_proj", "up_proj"] if role == "gate_up_proj" else [role]
            for expert, matrix in enumerate(tensors.pop(name)):
                for role, part in zip(roles, matrix.chunk(len(roles)), strict=True):
                    tensors[f"{owner}.{expert}.{role}.weight"] = part
        for name in list(filter(is_rounded, tensors)):
            blocks = [-(-size // 32) for size in tensors[name].shape]
            tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full(blocks, scale)

    model.save_pretrained(folder)
    scheme = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[32, 32])
    _rewrite(folder, change, **scheme)
    return model
