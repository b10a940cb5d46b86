import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import hotops
from harness import calls
from harness.examples import OPS, example


class NativeCalls(TorchDispatchMode):
    """Records the calls of `torch.ops.hotops`, without NaN, which opcheck takes for a change."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "hotops":
            self.calls.append((op, tree_map_only(torch.Tensor, torch.nan_to_num, arguments)))
        return op(*arguments, **keywords or {})


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("op", OPS)
def test_opcheck(device, op):
    call = example(op).to(device)
    with NativeCalls() as native:
        call.run()
    ((native_op, arguments),) = native.calls
    assert set(torch.library.opcheck(native_op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("op", OPS)
def test_one_graph_gives_the_eager_bits(device, op):
    eager, traced = (call := example(op)).to(device), call.to(device)
    compiled = torch.compile(getattr(hotops, op), fullgraph=True, backend="aot_eager")
    actual = compiled(**traced.arguments), traced.tensors
    expected = getattr(hotops, op)(**eager.arguments), eager.tensors
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


def test_dynamic_shapes_under_inductor(device):
    """Inductor asserts that real results have the sizes and strides of the fake ones."""
    compiled = torch.compile(hotops.fused_moe, fullgraph=True, dynamic=True)
    for tokens in 1, 7, 64:
        call = calls.fused_moe(torch.bfloat16, tokens, hidden=2880, experts=4).to(device)
        actual, expected = compiled(**call.arguments), call.run()["result"]
        assert actual.stride() == expected.stride()
        assert torch.equal(actual, expected)
