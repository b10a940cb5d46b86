"""The references against definitions that share no code with them."""

import math

import pytest
import torch
from torch import float64
from torch.nn import functional

from harness import calls
from hotops import reference


def test_attention_is_pytorchs():
    call = calls.attention(float64, [37], [37], heads=(6, 2), block_size=5)
    keys, values = (
        call[cache][call["block_tables"][0, :8]].flatten(0, 1)[:37].transpose(0, 1)
        for cache in ("key_cache", "value_cache")
    )
    expected = functional.scaled_dot_product_attention(
        call["query"].transpose(0, 1), keys, values, is_causal=True, enable_gqa=True
    )
    torch.testing.assert_close(call.run(reference)["result"], expected.transpose(0, 1))


def test_attention_options_by_hand():
    cache, one = (
        torch.tensor([3.0, 8.0], dtype=float64).view(1, 2, 1, 1),
        torch.ones(1, 1, 1).double(),
    )
    options = {"scale": 0.5, "softcap": 2.0, "gate": 0 * one, "return_lse": True}
    per_head = {"alibi_slopes": torch.tensor([0.25]), "sinks": torch.tensor([1.0])}
    context = cache, cache, calls.indices([[0]]), calls.indices([2])
    out, lse = reference.paged_attention(one, *context, **options, **per_head)
    first, second = math.exp(2 * math.tanh(0.75) - 0.25), math.exp(2 * math.tanh(2))
    total = first + second + math.e
    assert out.item() == pytest.approx(0.5 * (3 * first + 8 * second) / total)
    assert lse.item() == pytest.approx(math.log(total))


def test_rope_is_a_complex_product():
    call = calls.rotary_embedding(float64, 5, (2, 1), 16, is_neox=False)
    turn = torch.complex(*call["cos_sin_cache"][call["positions"], None].chunk(2, -1))
    expected = torch.view_as_real(torch.view_as_complex(call["query"].view(5, 2, 8, 2)) * turn)
    torch.testing.assert_close(call.run(reference)["query"], expected.flatten(2))


def test_moe_is_a_sum_of_mlps():
    call = calls.fused_moe(float64, 6, renormalize=False)
    gate, up = torch.einsum("th,eih->tei", call["x"], call["w13"]).chunk(2, -1)
    every_expert = torch.einsum("tei,ehi->teh", functional.silu(gate) * up, call["w2"])
    weights, ids = call["router_logits"].softmax(-1).topk(2)
    expected = (every_expert.take_along_dim(ids[..., None], 1) * weights[..., None]).sum(1)
    torch.testing.assert_close(call.run(reference)["result"], expected)


def test_convolution_is_pytorchs():
    call = calls.causal_conv1d(float64, [9], biased=True)
    inputs = torch.cat([call["state"][call["slots"][0]], call["x"].T], dim=1)
    expected = functional.conv1d(inputs, call["weight"][:, None], call["bias"], groups=len(inputs))
    torch.testing.assert_close(call.run(reference)["result"], functional.silu(expected).T)
    assert torch.equal(call["state"][call["slots"][0]], inputs[:, -3:])


def test_the_delta_rule_is_a_product_of_householder_steps():
    call = calls.gated_delta_rule(float64, [4], heads=(2, 4), sizes=(9, 5), l2norm=False)
    call = call.replace(state=call["state"].double())
    state = call["state"][call["slots"][0], 1].clone()
    for k, v, g, beta in zip(
        call["k"][:, 0], *(call[x][:, 1] for x in ("v", "g", "beta")), strict=True
    ):
        state = math.exp(g) * state @ (torch.eye(9) - beta * k.outer(k)) + beta * v.outer(k)
    torch.testing.assert_close(call.run(reference)["result"][-1, 1], state @ call["q"][-1, 0] / 3)


def test_sampling_in_python_integers():
    gamma = 0x9E3779B97F4A7C15

    def mix(x):
        x %= 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    def draw(logits, seed, offset):
        def score(i):
            uniform = ((mix(key + (i + 1) * gamma) >> 32) + 0.5) / 2**32
            return logits[i] / 2 - math.log(-math.log1p(-uniform))

        key = mix(seed ^ mix(offset + gamma))
        return max(sorted(range(len(logits)), key=lambda i: -logits[i])[:30], key=score)

    assert mix(gamma) == 0xE220A8397B1DCDAF  # SplitMix64's first output from seed 0.
    call = calls.sample(float64, 20, 50, temperature=2.0, top_k=30)
    rows = (call[name].tolist() for name in ("logits", "seeds", "offsets"))
    assert call.run(reference)["result"].tolist() == list(map(draw, *rows))
