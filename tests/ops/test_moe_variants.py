"""Routing rules, biases and activations other than the defaults."""

import pytest
import torch
from torch import bfloat16, float32, inf, nan

import hotops
from harness import Call, calls, check
from harness.checks import check_refused
from harness.quantised import with_packed_weights
from hotops import ClampedSwiGLU, RoutingRule, _control

PATHS = [1, 20, 100, pytest.param(600, marks=pytest.mark.large)]
CLAMPED = ClampedSwiGLU(alpha=1.3, limit=1.5)


def sigmoid_rule(experts, groups=1, topk_groups=1):
    return RoutingRule("sigmoid", 0.2 * torch.randn(experts), groups, topk_groups, scale=2.5)


def with_biases(call, names=("w13", "w2")):
    biases = {f"{x}_bias": calls.normal(call.dtype, *call[x].shape[:2]) for x in names}
    return call.replace(**biases)


def gpt_oss(dtype, tokens, *sizes, **options):
    options = dict(activation=CLAMPED, interleaved=True, residual=True) | options
    return with_biases(calls.fused_moe(dtype, tokens, *sizes, **options))


@pytest.mark.parametrize(
    ("experts", "topk", "groups", "renormalize"),
    [
        (256, 8, (8, 4), True),
        (64, 4, (1, 1), False),
        (300, 34, (1, 1), True),
        (15, 6, (5, 2), True),
        (384, 40, (32, 9), True),
    ],
)
def test_sigmoid_routing(target, dtype, experts, topk, groups, renormalize):
    options = dict(renormalize=renormalize, routing=sigmoid_rule(experts, *groups))
    check(target, calls.topk_softmax(dtype, 9, experts, topk, **options), precision=float32)


@pytest.mark.parametrize("renormalize", [True, False])
def test_a_scale_for_each_expert(target, renormalize):
    rule = RoutingRule(scale=1.5, expert_scales=torch.randn(70), logit_scale=0.3)
    options = dict(renormalize=renormalize, routing=rule)
    check(target, calls.topk_softmax(bfloat16, 9, 70, 8, **options), precision=float32)


def test_the_bias_chooses_and_does_not_weigh(target):
    """The group of the best expert loses, since a group counts by its two best."""
    scores = torch.tensor([[0.9, 0.1, 0.6, 0.5, 0.4, 0.3]])
    rule = RoutingRule("sigmoid", torch.tensor([0, 0, 0, 0, 0.1, 0.5]), 3, 1, scale=7.0)
    written = check(target, Call("topk_softmax", logits=scores.logit(), topk=2, routing=rule))
    assert written["result[1]"].tolist() == [[5, 4]]
    assert written["result[0]"][0].tolist() == pytest.approx([3, 4])


@pytest.mark.parametrize(
    "rule",
    [
        RoutingRule("sigmoid", None, 8, 2),
        RoutingRule("sigmoid", torch.zeros(128)),
        RoutingRule(scale=2.0, logit_scale=0.5),
    ],
)
def test_any_row_is_routed(target, rule):
    logits = torch.tensor([nan, -inf, inf, 0, 0])[:, None].repeat(1, 128)
    logits[4, 77] = inf
    written = check(target, Call("topk_softmax", logits=logits, topk=8, routing=rule))
    assert written["result[1]"][:4].tolist() == [list(range(8))] * 4
    assert written["result[1]"][4, 0] == 77
    assert written["result[0]"].isfinite().all()


@pytest.mark.parametrize("tokens", PATHS)
def test_sigmoid_routing_beside_a_shared_expert(target, tokens):
    options = dict(shared_width=32, shared_gate=False, residual=True, routing=sigmoid_rule(8, 4, 2))
    check(target, calls.fused_moe(bfloat16, tokens, **options))


@pytest.mark.parametrize("is_packed", [False, True], ids=["plain", "packed"])
@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
def test_one_token_needs_no_launch_for_a_rule_without_groups(target, scoring, is_packed):
    scaled = RoutingRule(expert_scales=torch.randn(8), logit_scale=0.3)
    rule = sigmoid_rule(8) if scoring == "sigmoid" else scaled
    call = calls.fused_moe(bfloat16, 1, 128, 128, routing=rule)
    call = with_packed_weights(call, ("mxfp4", False)) if is_packed else call
    check(target, call, every_policy=False)
    if target.is_gpu and not is_packed:
        with _control.trace() as launches:
            call.to(target.device).run()
        assert [x.kernel for x in launches] == ["token_up", "token_down"]


@pytest.mark.parametrize("tokens", PATHS)
def test_biased_and_clamped_experts(target, dtype, tokens):
    check(target, gpt_oss(dtype, tokens, local=range(1, 7)))


@pytest.mark.parametrize("tokens", PATHS[:3])
@pytest.mark.parametrize(
    ("biases", "options"),
    [
        ([], dict(activation="gelu_tanh")),
        (["w13"], dict(shared_width=32)),
        (["w2"], dict(hidden=77, width=21, interleaved=True)),
    ],
    ids=["gelu", "first bias", "second bias"],
)
def test_each_option_alone(target, biases, options, tokens):
    check(target, with_biases(calls.fused_experts(bfloat16, tokens, **options), biases))


@pytest.mark.parametrize("tokens", [1, 12, 300])
@pytest.mark.parametrize("interleaved", [True, False])
def test_packed_experts(target, interleaved, tokens):
    call = gpt_oss(bfloat16, tokens, 192, 128, local=range(1, 6), interleaved=interleaved)
    check(target, with_packed_weights(call, ("mxfp4", False)), every_policy=tokens < 300)


@pytest.mark.parametrize(("gate", "up", "expected"), [(9, -9, -42), (-9, 1, -4e-6), (nan, 1, nan)])
def test_the_clamps(target, gate, up, expected):
    def tensor(*values):
        return torch.tensor(values, dtype=float32, device=target.device)

    x, w13 = tensor([1]), tensor([[gate], [up]])
    y = hotops.fused_moe(x, x, w13, x[None], 1, activation=ClampedSwiGLU())
    assert y.item() == pytest.approx(expected, rel=0.01, nan_ok=True)


@pytest.mark.parametrize(
    ("argument", "changes"),
    [
        ("scoring", dict(routing=RoutingRule("tanh"))),
        ("scoring", dict(routing=RoutingRule(groups=2))),
        ("selection_bias", dict(routing=sigmoid_rule(7))),
        ("expert_scales", dict(routing=RoutingRule(expert_scales=torch.ones(8).int()))),
        ("groups is 3", dict(routing=sigmoid_rule(8, 3))),
        ("groups is 8", dict(routing=sigmoid_rule(8, 8))),
        ("groups is 0", dict(routing=sigmoid_rule(8, 0))),
        ("topk_groups is 1", dict(routing=sigmoid_rule(8, 4, 1), topk=3)),
        ("topk_groups is 5", dict(routing=sigmoid_rule(8, 4, 5))),
        ("scale", dict(routing=RoutingRule(scale=nan))),
        ("logit_scale", dict(routing=RoutingRule(logit_scale=0.0))),
        ("logit_scale", dict(routing=RoutingRule("sigmoid", logit_scale=2.0))),
        ("activation", dict(activation="gelu")),
        ("limit", dict(activation=ClampedSwiGLU(limit=0.0))),
        ("alpha", dict(activation=ClampedSwiGLU(alpha=inf))),
        ("w13_bias", dict(w13_bias=torch.zeros(8, 32, dtype=bfloat16))),
        ("w2_bias", dict(w2_bias=torch.zeros(8, 64))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(device, argument, changes):
    check_refused(calls.fused_moe(bfloat16, 3).replace(**changes).to(device), argument)
