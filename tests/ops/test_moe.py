import pytest
import torch
from torch import bfloat16, float32, inf, nan

import hotops
from harness import Call, calls, check
from hotops import _control

large = pytest.mark.large
TOKENS = [1, 4, 5, 32, 33, 130, *(pytest.param(count, marks=large) for count in (512, 513, 1500))]
PATHS = [1, 3, 20, 100, pytest.param(600, marks=large)]


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize(
    ("tokens", "experts", "topk"), [(3, 1, 1), (9, 8, 8), (5, 60, 4), (70, 256, 8), (2, 1000, 22)]
)
def test_topk_softmax(target, dtype, tokens, experts, topk, renormalize):
    call = calls.topk_softmax(dtype, tokens, experts, topk, renormalize=renormalize)
    check(target, call, precision=float32)


def degenerate_logits(dtype):
    logits = torch.tensor([nan, -inf, 0, 0, nan, -0.0], dtype=dtype)[:, None].repeat(1, 128)
    logits[2, 77], logits[4, 100], logits[5, 3:] = inf, -5, 0
    return logits


@pytest.mark.parametrize("renormalize", [True, False])
def test_any_row_is_routed(target, dtype, renormalize):
    call = Call("topk_softmax", logits=degenerate_logits(dtype), topk=8, renormalize=renormalize)
    written = check(target, call, precision=float32)
    lowest = list(range(8))
    ids = [lowest, lowest, [77, *lowest[:7]], lowest, [100, *lowest[:7]], lowest]
    assert written["result[1]"].tolist() == ids
    uniform = 1 / 8 if renormalize else 1 / 128
    assert written["result[0]"][:, 0].tolist() == pytest.approx(
        [uniform, uniform, 1, uniform, 1, uniform]
    )


@pytest.mark.parametrize("tokens", [3, 6, 60])
def test_fused_moe_routes_any_row(target, tokens):
    call = calls.fused_moe(bfloat16, tokens, width=8, experts=128, topk=8)
    check(target, call.replace(router_logits=degenerate_logits(bfloat16).repeat(10, 1)[:tokens]))


ROUTINGS = {
    "even": {},
    "skewed": {"experts": 16, "topk": 3, "skewed": True},
    "range": {"experts": 16, "topk": 4, "local": range(5, 11)},
    "awkward": {"hidden": 77, "width": 21, "experts": 5, "topk": 5},
}


@pytest.mark.parametrize("tokens", [1, 45, pytest.param(1100, marks=large)])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_steps(target, dtype, routing, tokens):
    for call in calls.moe_steps(dtype, tokens, **ROUTINGS[routing]).values():
        check(target, call, nan_results=routing == "range")


@pytest.mark.parametrize(
    ("tokens", "experts"), [(7, 3), (300, 1000), pytest.param(9000, 256, marks=large)]
)
def test_token_index_ignores_any_other_id(target, tokens, experts):
    ids = torch.randint(-2, experts + 4, [tokens, 8], dtype=torch.int32)
    ids[0, :2] = torch.tensor([-(2**31), 2**31 - 1])
    check(
        target, Call("moe_compute_token_index", topk_ids=ids, num_experts=experts, expert_start=2)
    )


def test_token_index_is_a_stable_sort(target):
    ids = torch.tensor([[3, 1], [1, 9], [2, 1]])
    written = check(target, Call("moe_compute_token_index", topk_ids=ids, num_experts=4))
    src_dst, dst_src, sizes = (x.tolist() for x in written.values())
    assert (src_dst, dst_src, sizes) == ([4, 0, 1, -1, 3, 2], [1, 2, 5, 4, 0, -1], [0, 3, 1, 1])


def test_outputs_are_combined_in_one_order(target):
    y = torch.tensor([[1e8], [1], [-1e8], [1]], device=target.device).repeat(1, 64)
    weights, rows = y.new_ones(1, 4), torch.arange(4, device=target.device)
    sums = torch.cat([hotops.moe_output_reduce_sum(y, weights, rows) for _ in range(100)])
    assert (sums == 1).all()


@pytest.mark.parametrize("tokens", TOKENS)
def test_fused_moe(target, dtype, tokens):
    check(target, calls.fused_moe(dtype, tokens, hidden=128, width=64))


@pytest.mark.parametrize("tokens", PATHS)
@pytest.mark.parametrize("routing", ["skewed", "range", "awkward"])
@pytest.mark.parametrize("build", [calls.fused_moe, calls.fused_experts])
def test_routings(target, build, routing, tokens):
    check(target, build(bfloat16, tokens, **ROUTINGS[routing]))


@pytest.mark.parametrize("tokens", PATHS)
@pytest.mark.parametrize(
    "options",
    [
        {"shared_width": 32, "residual": True},
        {"shared_width": 104, "shared_gate": False, "renormalize": False},
        {"shared_width": 13, "local": range(6, 8)},
    ],
    ids=["as wide", "wider", "narrower"],
)
def test_shared_expert(target, dtype, options, tokens):
    check(target, calls.fused_moe(dtype, tokens, **options))


@large
@pytest.mark.parametrize("tokens", [1, 16, 200])
@pytest.mark.parametrize(
    ("hidden", "width", "experts", "topk"),
    [(2048, 128, 4, 2), (256, 1000, 4, 2), (64, 64, 256, 8), (64, 16, 64, 40)],
)
def test_wide_layers(target, tokens, hidden, width, experts, topk):
    check(
        target, calls.fused_moe(bfloat16, tokens, hidden, width, experts, topk, shared_width=width)
    )


@pytest.mark.parametrize(
    ("width", "topk", "biased"), [(512, 8, False), (40, 16, False), (264, 9, True)]
)
def test_a_group_of_lanes_for_each_slice_of_the_second_product(target, width, topk, biased):
    shapes = dict(local=range(2, 19), shared_width=0 if biased else width, residual=True)
    call = calls.fused_moe(bfloat16, 1, 72, width, 20, topk, **shapes)
    call = call.replace(w2_bias=calls.normal(bfloat16, 17, 72)) if biased else call
    with _control.trace("h200") as launches:
        call.run()
    assert "depth_groups=18" in launches[-1].policy
    check(target, call)


@pytest.mark.parametrize("tokens", PATHS)
def test_ids_may_repeat_or_be_padding(target, tokens):
    call = calls.fused_experts(bfloat16, tokens, topk=4, shared_width=32, residual=True)
    call["topk_ids"][:, 1] = call["topk_ids"][:, 0]
    call["topk_ids"][::2, 3] = -1
    call["topk_weights"][::2, 3] = nan
    check(target, call.replace(topk_weights=call["topk_weights"].to(bfloat16)))


@pytest.mark.parametrize("tokens", PATHS)
def test_experts_that_no_token_takes_are_not_read(target, tokens):
    call = calls.fused_moe(bfloat16, tokens, skewed=True)
    call["w13"][::2] = call["w2"][::2] = nan
    check(target, call)


@pytest.mark.parametrize("tokens", [2, 20, 100])
def test_a_rank_that_no_token_visits_gives_zeros(target, tokens):
    call = calls.fused_moe(bfloat16, tokens, skewed=True, local=range(2, 3))
    assert (check(target, call)["result"] == 0).all()


def test_the_five_steps_compose_to_fused_moe(target):
    call = calls.fused_moe(float32, 9).to(target.device)
    weights, ids = hotops.topk_softmax(call["router_logits"], 2)
    src_dst, dst_src, sizes = hotops.moe_compute_token_index(ids, 8)
    rows = hotops.moe_expand_input(call["x"], dst_src, 2)
    rows = hotops.silu_and_mul(hotops.moe_group_gemm(rows, call["w13"], sizes))
    rows = hotops.moe_group_gemm(rows, call["w2"], sizes)
    torch.testing.assert_close(
        hotops.moe_output_reduce_sum(rows, weights, src_dst), call.run()["result"]
    )
