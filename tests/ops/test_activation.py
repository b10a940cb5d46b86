import pytest
import torch

from harness import Call, calls, check

KINDS = ["silu", "gelu", "gelu_tanh"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(2, 3420), (7, 512), (3, 2, 33)], ids=str)
def test_kinds(target, dtype, kind, shape):
    check(target, calls.activation(dtype, shape, kind))


@pytest.mark.parametrize(
    "shape",
    [(40, 1), (96,), (2, 3, 2, 24), pytest.param((70_000, 8), marks=pytest.mark.large)],
    ids=str,
)
def test_shapes(target, shape):
    check(target, calls.activation(torch.bfloat16, shape, out=calls.nans(torch.bfloat16, *shape)))


@pytest.mark.parametrize("kind", KINDS)
def test_gates_far_from_zero_saturate(target, dtype, kind):
    gates = torch.tensor([-6e4, -1e3, -90, 90, 1e3, 6e4], dtype=dtype)
    call = calls.activation(dtype, (1, 6), kind)
    result = check(target, call.replace(x=torch.cat([gates, torch.ones_like(gates)])))["result"]
    torch.testing.assert_close(result, gates.relu())


def test_the_activation_is_rounded_before_the_product(target):
    # silu(1) = 0.73106 rounds to 0.73047. Unrounded, the product would round to 0.73828125.
    x = torch.tensor([[1.0] * 64 + [1.0078125] * 64], dtype=torch.bfloat16)
    assert (check(target, Call("silu_and_mul", x=x))["result"] == 0.734375).all()
