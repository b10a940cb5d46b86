"""Random quantised weights in every format, and what they stand for."""

import torch
from torch import bfloat16, float8_e4m3fn, float16, float32, int8, uint8
from torch.utils import _pytree as pytree

import hotops
from harness.call import Call

BITS = {"int4": 4, "int5": 5, "int6": 6, "int8": 8, "e4m3": 8, "e2m1": 4}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
WHOLE_ROW = 2**20

# The encoding, group size, dtype of the scales, offsets, and size and dtype of the super groups.
FORMATS = {
    "q4_0": ("int4", 32, float16),
    "q5_0": ("int5", 32, float16),
    "q5_1": ("int5", 32, float16, "mins"),
    "q8_0": ("int8", 32, float16),
    "q4_k": ("int4", 32, int8, "mins", 256, float16),
    "q6_k": ("int6", 16, int8, None, 256, float16),
    "mxfp4": ("e2m1", 32, uint8),
    "nvfp4": ("e2m1", 16, float8_e4m3fn, None, WHOLE_ROW, float32),
    "awq": ("int4", 128, bfloat16, "zero_points"),
    "int8_by_row": ("int8", WHOLE_ROW, float32),
    "int8_of_48": ("int8", 48, float32, "zero_points", 96, float32),
    "int5_of_16": ("int5", 16, bfloat16, "mins"),
    "int6_of_64": ("int6", 64, float16, "zero_points"),
    "fp8": ("e4m3", 128, float32),
}
WAYS = [
    (name, rounds)
    for name in FORMATS
    for rounds in (False, True)
    if (name, rounds) != ("fp8", True)
]


def random_parts(
    shape, encoding, group_size, scale_dtype, offsets=None, super_size=0, super_dtype=None
):
    """The arguments of `pack_weight`, for a weight of about a projection's magnitude."""
    *leading, depth = shape
    groups, top = (*leading, -(-depth // group_size)), 2 ** BITS[encoding]
    codes = torch.randint(top, shape, dtype=uint8)
    if encoding == "e4m3":
        codes[codes & 127 == 127] = 1  # in the place of NaN
    size = depth**-0.5 / {"e4m3": 100, "e2m1": 3}.get(encoding, top / 3)
    parts = {"codes": codes, "encoding": encoding, "group_size": group_size}
    if super_size:
        fine = 30 * (0.5 + torch.rand(groups))
        coarse = size / 30 * (0.5 + torch.rand(*leading, -(-depth // super_size)))
        parts |= {"super_scales": coarse.to(super_dtype), "super_group_size": super_size}
    else:
        fine = size * (0.5 + torch.rand(groups))
    if scale_dtype == uint8:
        return parts | {"scales": (fine.log2() + 127).to(uint8)}
    signs = 1 if offsets else torch.randint(2, groups) * 2 - 1
    parts["scales"] = (fine * signs).to(scale_dtype)
    if offsets == "zero_points":
        parts["zero_points"] = torch.randint(top, groups, dtype=uint8)
    elif offsets == "mins" and super_size:
        parts |= {
            "mins": fine.flip(-1).to(scale_dtype),
            "super_mins": parts["super_scales"] * top / 2,
        }
    elif offsets == "mins":
        parts["mins"] = (fine * top * torch.rand(groups)).to(scale_dtype)
    return parts


def meaning(codes, scales, encoding, group_size, super_group_size=0, **optional):
    """The formula of the manual, in float64."""

    def spread(numbers, size):
        return numbers.double()[..., torch.arange(codes.shape[-1]) // size]

    def factor(numbers, name):
        whole = spread(optional[name], super_group_size) if name in optional else 1
        return spread(numbers, group_size) * whole

    if encoding == "e4m3":
        values = codes.view(float8_e4m3fn).double()
    elif encoding == "e2m1":
        values = E2M1[codes.long()].double()
    elif "zero_points" in optional:
        values = codes - spread(optional["zero_points"], group_size)
    else:
        values = codes.double() - ("mins" not in optional) * 2 ** (BITS[encoding] - 1)
    scales = 2 ** (scales.double() - 127) if scales.dtype == uint8 else scales
    mins = factor(optional["mins"], "super_mins") if "mins" in optional else 0
    return values * factor(scales, "super_scales") - mins


def random_weight(like, name, rounds_inputs=False):
    parts = random_parts(like.shape, *FORMATS[name])
    option = "fp8_activations" if parts["encoding"] == "e4m3" else "int8_activations"
    return hotops.pack_weight(**parts, **{option: rounds_inputs}, dtype=like.dtype)


def with_packed_weights(call, *ways):
    """Replaces the call's weights by random ones, which take the `ways` in turn. None keeps one."""
    ways = iter(ways * 5)

    def replace(weight):
        way = next(ways) if weight.ndim > 1 else None
        return weight if way is None else random_weight(weight, *way)

    names = [
        name
        for name in ("weight", "weights", "w13", "w2", "shared_expert")
        if name in call.arguments
    ]
    packed = {name: pytree.tree_map_only(torch.Tensor, replace, call[name]) for name in names}
    return Call(call.op, **call.arguments | packed)
