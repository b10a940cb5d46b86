import pytest
import torch
from torch import bfloat16, float32

from harness import calls, check

SHAPES = [
    pytest.param(1, (8, 2), 128, None, id="one token"),
    pytest.param(19, (3, 1), 40, None, id="40"),
    pytest.param(6, (4, 2), 256, 64, id="64 of 256"),
    pytest.param(6, (2, 2), 81, 22, id="22 of 81"),
    pytest.param(3, (2, 1), 512, None, id="512"),
    pytest.param(150, (32, 8), 64, None, id="many", marks=pytest.mark.large),
]


@pytest.mark.parametrize("is_neox", [True, False], ids=["halves", "pairs"])
@pytest.mark.parametrize(("tokens", "heads", "head_size", "rotated"), SHAPES)
class TestShapes:
    def test_rotary_embedding(self, target, dtype, tokens, heads, head_size, rotated, is_neox):
        call = calls.rotary_embedding(dtype, tokens, heads, head_size, rotated, is_neox=is_neox)
        check(target, call)

    def test_rope_and_cache(self, target, dtype, tokens, heads, head_size, rotated, is_neox):
        options = {"norms": ["query_norm", "key_norm"], "weight_offset": 1.0, "is_neox": is_neox}
        check(target, calls.rope_and_cache(dtype, tokens, heads, head_size, rotated, **options))


def test_flat_heads_a_float32_table_and_no_key(target, dtype):
    call = calls.rotary_embedding(dtype, 7, (4, 2), 64, 32, table_dtype=float32)
    check(target, call.replace(query=call["query"].flatten(1), key=call["key"].flatten(1)))
    check(target, call.replace(key=None))


@pytest.mark.parametrize("norms", [[], ["query_norm"], ["key_norm"], ["value_norm"]], ids=str)
def test_each_norm_is_optional(target, norms):
    check(target, calls.rope_and_cache(bfloat16, 11, (4, 2), 64, 32, float32, 5, norms, eps=0.5))


@pytest.mark.parametrize("tokens", [1, 512])
def test_columns_past_the_table_are_left_alone(target, tokens):
    call = calls.rotary_embedding(float32, tokens, (1, 1), 128, 64)
    call["positions"].fill_(1)
    call["query"][:] = torch.tensor([1] + [0] * 63 + [7] * 64)
    expected = torch.tensor([0.5403] + [0] * 31 + [0.8415] + [0] * 31 + [7] * 64)
    assert (check(target, call)["query"] - expected).abs().max() < 1e-4
