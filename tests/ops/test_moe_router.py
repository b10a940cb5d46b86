"""fused_moe with the router's weights in the place of its logits."""

import pytest
import torch
from torch import bfloat16, float32

import hotops
from harness import calls, check, check_refused
from harness.checks import capture
from harness.memory import dirty_workspaces
from harness.quantised import with_packed_weights
from hotops import ClampedSwiGLU, RouterWeights, RoutingRule, _control


def routed(dtype, tokens, hidden=64, experts=8, topk=2, shared_width=0, width=32, **options):
    sizes = hidden, width, experts, topk
    call = calls.fused_moe(
        dtype, tokens, *sizes, shared_width=shared_width, shared_gate=False, **options
    )
    router = RouterWeights(
        calls.projection(dtype, experts, hidden),
        calls.normal(dtype, hidden),
        calls.projection(dtype, 1, hidden) if shared_width else None,
        eps=0.25,
        weight_offset=1.0,
    )
    return call.replace(router_logits=router)


def in_two_ops(call):
    x, router, rule = call["x"], call["router_logits"], call.arguments.get("routing")
    weights = [w for w in (router.weight, router.shared_weight) if w is not None]
    dtype = float32 if rule and rule.scoring == "sigmoid" else x.dtype
    normed = torch.empty_like(x)
    logits = hotops.fused_linear(
        x,
        weights,
        norm_weight=router.norm_weight,
        eps=router.eps,
        weight_offset=router.weight_offset,
        norm_out=normed,
        out=x.new_empty(len(x), sum(map(len, weights)), dtype=dtype),
    )
    call = call.replace(x=normed, router_logits=logits[:, : len(router.weight)])
    if router.shared_weight is not None:
        call = call.replace(shared_expert=call["shared_expert"]._replace(logits=logits[:, -1]))
    return call.run()["result"]


def kernels_of(call):
    with _control.trace() as launches:
        call.run()
    return [launch.kernel for launch in launches]


@pytest.mark.parametrize("tokens", [0, 1, 3, 40])
@pytest.mark.parametrize("shared_width", [0, 32, 48])
def test_against_the_reference(target, dtype, tokens, shared_width):
    """Every expert is chosen, since a rounding could otherwise change the choice."""
    check(target, routed(dtype, tokens, 64, 5, 5, shared_width, residual=True))


CASES = {
    "qwen3.6": {"hidden": 2048, "experts": 256, "topk": 8, "shared_width": 32, "residual": True},
    "more pairs than threads": {"hidden": 520, "experts": 601, "topk": 10},
    "one rank's experts": {"experts": 12, "topk": 4, "local": range(4, 8)},
    "clamped": {"experts": 9, "activation": ClampedSwiGLU(), "renormalize": False},
    "scaled": {"hidden": 1024, "experts": 64, "routing": RoutingRule(scale=2, logit_scale=0.5)},
}


def case(name, dtype=bfloat16):
    return routed(dtype, 1, **CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_a_lone_token_keeps_the_bits_of_two_ops_and_on_hopper_saves_a_launch(target, dtype, name):
    call = case(name, dtype).to(target.device)
    with dirty_workspaces():
        assert torch.equal(call.run()["result"], in_two_ops(call))
    is_folded = kernels_of(call) == ["token_up", "token_down"]
    assert is_folded == (target.level == "sm90" and dtype != float32)


@pytest.mark.parametrize("reason", ["long rows", "sigmoid", "groups", "packed", "invariant"])
def test_the_router_keeps_its_launch(target, reason):
    if reason == "invariant" and (target.device, target.level) == ("cpu", "sm90"):
        pytest.skip("the emulator lacks Hopper's invariant kernels")
    call = routed(bfloat16, 1, 4104 if reason == "long rows" else 128, width=128)
    if reason == "sigmoid":
        call = call.replace(routing=RoutingRule("sigmoid", 0.2 * torch.randn(8)))
    if reason == "groups":
        call = call.replace(routing=RoutingRule("sigmoid", groups=4, topk_groups=2))
    call = (with_packed_weights(call, ["fp8"]) if reason == "packed" else call).to(target.device)
    with _control.settings(batch_invariant=reason == "invariant"):
        assert torch.equal(call.run()["result"], in_two_ops(call))
        assert "linear" in kernels_of(call)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["qwen3.6", "more pairs than threads"])
def test_no_replay_on_cuda_reads_the_logits_of_the_one_before(name):
    call = case(name).to("cuda")
    graph, replayed = capture(call.run)
    for _ in range(50):
        call["x"].normal_()
        graph.replay()
        assert torch.equal(replayed["result"], in_two_ops(call))


@pytest.mark.parametrize(
    ("field", "shape", "message"),
    [
        ("weight", (8, 56), "router.weight"),
        ("weight", (1, 64), "topk is 2"),
        ("norm_weight", (56,), "router.norm_weight"),
        ("shared_weight", (2, 64), "router.shared_weight"),
        ("shared_weight", (1, 64), "needs a shared_expert"),
    ],
)
def test_a_router_that_does_not_fit_is_refused(device, field, shape, message):
    call = routed(bfloat16, 1)
    router = call["router_logits"]._replace(**{field: calls.normal(bfloat16, *shape)})
    check_refused(call.replace(router_logits=router).to(device), message)
