"""Which kernels an op is built from is a choice among candidates, as each launch is."""

import pytest
from torch import bfloat16

from harness import calls
from hotops import _control
from hotops._tuning.planning import plan


def projection(rows):
    return calls.fused_linear(bfloat16, rows, 64, [8], ["norm_weight"])


def experts(tokens):
    return calls.fused_moe(bfloat16, tokens, hidden=8, width=8, experts=64, topk=2)


def launches_of(call, card):
    launches, refusal = plan(call.run, card, methods=True)
    assert refusal is None
    return launches[0], [(x.kernel, x.target, x.shape) for x in launches[1:]]


@pytest.mark.parametrize(
    ("build", "card", "most", "below", "above"),
    [
        (projection, "a100", 1, "fused_norm", "kernel"),
        (projection, "h200", 8, "fused_norm", "kernel"),
        (projection, "h200", 256, "kernel", "blas"),
        (projection, "a100", 64, "kernel", "blas"),
        (projection, "t4", 4, "fused_norm", "kernel"),
        (projection, "t4", 8, "kernel", "blas"),
        (experts, "h200", 3, "by_token", "by_expert"),
        (experts, "h200", 320, "by_expert", "sorted"),
        (experts, "a100", 768, "by_expert", "sorted"),
        (experts, "t4", 64, "by_token", "sorted"),
    ],
)
def test_past_a_threshold_the_earlier_method_can_be_forced(build, card, most, below, above):
    assert launches_of(build(most), card)[0].policy == f"method={below}"
    method, kernels = launches_of(build(most + 1), card)
    assert method.policy == f"method={above}"
    if below == "fused_norm" and most > 1:  # Its kernel holds no more rows than that.
        assert "method=fused_norm" not in method.candidates
        return
    with _control.forced({method.key: f"method={below}"}):
        forced, other_kernels = launches_of(build(most + 1), card)
    assert (forced.policy, forced.why) == (f"method={below}", "forced")
    assert other_kernels != kernels


def test_a_delta_net_step_can_run_as_its_three_kernels():
    call = calls.fused_delta_net(bfloat16, [1]).replace(cu_seqlens=None)
    assert [x[0] for x in launches_of(call, "h200")[1]] == ["delta_step"]
    with _control.forced({"delta_net_method": "method=chain"}):
        assert [x[0] for x in launches_of(call, "h200")[1]] == ["conv", "delta_rule", "norm"]
