"""Replays after the world has changed. `check` also replays every call that it is given."""

import pytest
import torch
from torch import bfloat16

import hotops
from harness import calls
from harness.accuracy import same
from harness.checks import capture
from harness.examples import example
from harness.memory import dirty_workspaces
from harness.quantised import with_packed_weights

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_a_replay_reads_the_input_again():
    x, weight = torch.ones(2, 128, device="cuda"), torch.ones(128, device="cuda")
    graph, y = capture(lambda: hotops.rms_norm(x, weight, eps=0.0))
    x.fill_(-1)
    graph.replay()
    torch.testing.assert_close(y, x)


@pytest.mark.parametrize("op", ["fused_moe", "fused_linear", "sample"])
def test_a_larger_call_moves_no_buffer_of_a_graph(op):
    def build(tokens):
        return example(op, tokens=tokens).to("cuda")

    small = build(1)
    eager = small.run()["result"]
    graph, replayed = capture(small.run)
    build(4096).run()
    canaries = [
        torch.full([2**power], 7, device="cuda") for power in range(6, 22) for _ in range(4)
    ]
    graph.replay()
    assert torch.equal(replayed["result"], eager)
    assert all((canary == 7).all() for canary in canaries)


def test_lengths_change_between_replays():
    call = calls.attention(bfloat16, [2048] * 16, heads=(8, 1)).to("cuda")
    with dirty_workspaces():
        graph, replayed = capture(call.run)
    for length in 2048, 1, 0, 777:
        call["seq_lens"].fill_(length)
        graph.replay()
        assert torch.equal(replayed["result"], call.run()["result"])


def test_a_rising_offset_draws_new_tokens():
    call = calls.sample(bfloat16, 1, 1024).to("cuda")
    call["logits"].zero_()
    graph, replayed = capture(call.run)
    tokens = []
    for _ in range(100):
        call["offsets"].add_(1)
        graph.replay()
        tokens.append(replayed["result"].clone())
    assert len(torch.cat(tokens).unique()) > 80


def test_each_op_waits_for_the_one_before():
    """A kernel may start before the last one ends, and must not read its inputs that early."""
    moe = calls.fused_moe(bfloat16, 2, hidden=512, width=256, shared_width=256).to("cuda")
    weight, norm = calls.projection(bfloat16, 1024, 512).cuda(), calls.normal(bfloat16, 512).cuda()

    def chain(between):
        x = moe["x"]
        for step in [
            lambda x: hotops.rms_norm(x, norm),
            lambda x: hotops.linear(x, weight),
            hotops.silu_and_mul,
            lambda x: hotops.fused_linear(x, [weight], norm_weight=norm, activation="silu"),
            lambda x: moe.replace(x=x, router_logits=x[:, :8], residual=x).run()["result"],
        ] * 10:
            x = step(x)
            between()
        return x

    expected = chain(torch.cuda.synchronize)
    assert expected.isfinite().all()
    graph, replayed = capture(lambda: chain(lambda: None))
    for _ in range(5):
        graph.replay()
        assert same(replayed, expected).all()


def test_a_chain_of_small_products_gives_the_same_bits_from_a_graph():
    """These are the products of Qwen3-0.6B's layers, whose loads overlap and pause."""
    shapes = [(4096, 1024), (1024, 2048), (6144, 1024), (1024, 3072)]
    qkv, output, up, down = (calls.projection(bfloat16, *shape).cuda() for shape in shapes)
    start, norm = calls.normal(bfloat16, 1, 1024).cuda(), calls.normal(bfloat16, 1024).cuda()

    def chain(between):
        x = start.clone()
        for _ in range(8):
            heads = between(hotops.fused_linear(x, [qkv], norm_weight=norm))
            between(hotops.fused_linear(heads[:, :2048], [output], residual=x, out=x))
            hidden = between(hotops.fused_linear(x, [up], norm_weight=norm, activation="silu"))
            between(hotops.fused_linear(hidden, [down], residual=x, out=x))
        return x

    expected = chain(lambda x: (torch.cuda.synchronize(), x)[1])
    assert expected.isfinite().all()
    graph, replayed = capture(lambda: chain(lambda x: x))
    for _ in range(200):
        graph.replay()
        assert torch.equal(replayed, expected)


def assert_replays_wait_for(weight, run, expected):
    """`run` writes `weight` and then reads it, so a read that comes too early finds zeros."""
    graph, replayed = capture(run)
    for _ in range(50):
        weight.zero_()
        graph.replay()
        assert torch.equal(replayed, expected)


BRIEF_CALLS = {
    "nothing": lambda: None,
    "rope": lambda: example("rope_and_cache", tokens=1),
    "delta step": lambda: calls.fused_delta_net(bfloat16, [1], sizes=(128, 128), cu_seqlens=None),
    "merge": lambda: calls.attention(bfloat16, [1024], heads=(16, 2), head_size=256),
    "small product": lambda: calls.fused_linear(bfloat16, 1, 1024, [64]),
}


@pytest.mark.parametrize("between", BRIEF_CALLS)
@pytest.mark.parametrize("rows", [1, 4, 32])
def test_a_weight_is_not_read_while_an_earlier_kernel_may_write_it(rows, between):
    """A brief kernel lets the next one start while the one before it still runs."""
    brief = (call := BRIEF_CALLS[between]()) and call.to("cuda")
    source = calls.normal(bfloat16, 4096, 2048).cuda()
    x, scale = source[:rows].clone(), torch.ones_like(source[0])
    weight = torch.zeros_like(source)

    def run():
        hotops.rms_norm(source, scale, out=weight)
        if brief:
            brief.run()
        return hotops.linear(x, weight)

    expected = run()
    assert_replays_wait_for(weight, run, expected)


@pytest.mark.parametrize("between", [0, 1, 3])
def test_a_weight_is_not_read_while_small_products_may_write_it(between):
    """Each lets the next start at once, so several run together."""
    x, first = calls.normal(bfloat16, 1, 256).cuda(), calls.projection(bfloat16, 16384, 256).cuda()
    weight = x.new_zeros(64, 256)

    def run():
        hotops.linear(x, first, out=weight.view(1, -1))
        others = [hotops.linear(x, first[:64]) for _ in range(between)]
        return torch.cat([hotops.linear(x, weight), *others])

    expected = run()
    assert expected.all()
    assert_replays_wait_for(weight, run, expected)


@pytest.mark.parametrize(("sequences", "head_size"), [(1, 256), (4, 256), (1, 128)])
def test_a_weight_is_not_read_while_attention_may_write_it(sequences, head_size):
    """A lone sequence's merge lets the next kernel start while both of its kernels still run."""
    call = calls.attention(bfloat16, [8192] * sequences, heads=(16, 2), head_size=head_size)
    call = call.to("cuda")
    x = calls.normal(bfloat16, 1, head_size).cuda()
    weight = torch.zeros_like(call["query"])

    def run():
        call.replace(out=weight).run()
        return hotops.linear(x, weight.flatten(0, 1))

    expected = run()
    assert expected.all()
    assert_replays_wait_for(weight, run, expected)


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("way", [None, ("fp8", False), ("q4_k", False)], ids=str)
def test_the_second_product_of_experts_never_takes_an_earlier_routing(way, tokens):
    """It reads the ids before its wait, from memory that the call before has used too."""
    call = calls.fused_moe(bfloat16, tokens, 512, 512, experts=32, topk=1, shared_width=512)
    call = (with_packed_weights(call, way) if way else call).to("cuda")
    logits = calls.normal(bfloat16, 24, tokens, 32).cuda()

    def run(between):
        return torch.stack(
            [(call.replace(router_logits=own).run()["result"], between())[0] for own in logits]
        )

    expected = run(torch.cuda.synchronize)
    graph, replayed = capture(lambda: run(lambda: None))
    for _ in range(50):
        graph.replay()
        assert torch.equal(replayed, expected)
