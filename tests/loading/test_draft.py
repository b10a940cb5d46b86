"""`generate(use_mtp=True)` on a model from `from_pretrained`."""

import warnings
from itertools import cycle

import pytest
import torch
from safetensors.torch import load_file, save_file

import hotops
import tiny_models
from hotops._loading import draft_head
from hotops._loading.draft import _STORED
from hotops._transformers import drafting, generation
from hotops._transformers.choosing import Chooser
from hotops._transformers.drafting import DRAFT
from hotops._transformers.graphs import eager_decoding
from hotops._transformers.pacing import Pace, tokens_of_each_step
from loading.quantised_samples import changed, needs_samples

PROMPT = torch.arange(1, 12)[None]
GREEDY = dict(max_new_tokens=8, do_sample=False)


@pytest.fixture(autouse=True)
def _three_drafts(monkeypatch):
    """A tiny model's draft layer costs nearly as much as the model, and so would be left idle."""
    monkeypatch.setattr(Pace, "drafts", lambda _, room=3: min(3, room))


def with_drafts(model, prompt, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="hotops")
        try:
            return model.generate(prompt, use_mtp=True, **GREEDY | options)
        except ValueError as error:
            if "stateful models" in str(error):
                pytest.skip("this transformers cannot roll a delta net back")
            raise


def add_draft_layer(folder):
    """A copy of the model's attention layer, in whichever format that has."""
    stored = load_file(folder / "model.safetensors")
    layer = next(name for name in stored if ".self_attn." in name).partition("self_attn")[0]
    draft = {f"layers.0.{k.removeprefix(layer)}": x for k, x in stored.items() if layer in k}
    width = len(draft["layers.0.input_layernorm.weight"])
    for name in "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm":
        draft[f"{name}.weight"] = torch.randn(width) / 4
    draft["fc.weight"] = torch.randn(width, 2 * width) / width
    stored |= {f"mtp.{name}": x.clone() for name, x in draft.items()}
    save_file(stored, folder / "model.safetensors")
    return draft


@pytest.mark.parametrize("kind", ["plain", "int8", pytest.param("mixed", marks=needs_samples)])
def test_drafts_change_no_token(tmp_path, device, kind):
    if kind == "mixed":
        tmp_path = changed(tmp_path, kind)
    else:
        family = "qwen3" if kind == "plain" else "qwen3_5_moe_text"
        tiny_models.build(family).save_pretrained(tmp_path)
    stored = add_draft_layer(tmp_path)
    options = dict(dtype=torch.float32, int8_activations=False, fp8_activations=False)
    quantize = "int8" if kind == "int8" else None
    model = hotops.from_pretrained(tmp_path, quantize=quantize, **options).to(device)
    prompt = PROMPT.to(device)
    expected = model.generate(prompt, **GREEDY)
    assert torch.equal(with_drafts(model, prompt), expected)

    layer, calls = vars(model)[DRAFT]._layer, []
    layer.hnorm.register_forward_hook(lambda *_: calls.append(1))
    assert torch.equal(with_drafts(model, prompt), expected)
    assert calls
    assert torch.equal(layer.hnorm.weight.cpu(), stored["pre_fc_norm_hidden.weight"])
    assert isinstance(layer.mtp_block.self_attn.o_proj.weight, hotops.PackedWeight) == (
        kind != "plain"
    )


def test_the_rounded_head_follows_the_models(tmp_path, device, monkeypatch):
    monkeypatch.setattr(draft_head, "DEVICES", (device,))
    tiny_models.build("qwen3").save_pretrained(tmp_path)
    add_draft_layer(tmp_path)
    model = hotops.from_pretrained(tmp_path, dtype=torch.bfloat16).to(device)
    assert with_drafts(model, PROMPT.to(device)).shape == (1, 19)
    head, first = model.lm_head.weight, drafting.draft_head(model).rounded
    assert first.encoding == "int4"
    assert drafting.draft_head(model).rounded is first
    head.data[7].neg_()
    second = drafting.draft_head(model).rounded
    step = float(head.detach().abs().max()) / 7
    torch.testing.assert_close(second.dequantize(), head.data, atol=step, rtol=0)
    assert drafting.draft_head(model.float()).rounded is None


def test_a_rounded_head_drafts_the_heads_likeliest_tokens(device):
    """The copy alone would miss many of them."""
    torch.manual_seed(0)
    head, bias = torch.randn(20_000, 256).to(device), torch.randn(20_000).to(device)
    states, rounded = torch.randn(200, 256).to(device), draft_head.rounded_head(head)
    best = hotops.linear(states, head, bias).argmax(1)
    assert (hotops.linear(states, rounded, bias).argmax(1) == best).sum() < 180
    # It is missed only where a rival of its own class comes close, which is one in 128.
    assert (draft_head.DraftHead(head, bias, rounded)(states).argmax(1) == best).sum() >= 196


def layers_states(draft, tokens, states):
    """transformers' own code for the draft layer, on the whole text and without a cache."""
    embeddings, positions = draft.embed_tokens(tokens), torch.arange(tokens.shape[1])[None]
    tables = draft.rotary_emb(embeddings, positions.expand(3, -1, -1))
    return draft.layers[0](embeddings, states, tables, None, positions, None)


@pytest.mark.parametrize(("chunk", "in_rounds"), [(None, True), (4, True), (4, False)])
def test_the_logits_of_each_draft(tmp_path, monkeypatch, chunk, in_rounds):
    monkeypatch.setattr(generation, "_may_draft_ahead", lambda *_: in_rounds)
    plain = tiny_models.build("qwen3_5_moe_text")
    plain.save_pretrained(tmp_path)
    add_draft_layer(tmp_path)
    model, drawn, draw = hotops.from_pretrained(tmp_path), [], Chooser.draw

    def noting(chooser, logits, counts):
        drawn.append((int(counts[0]), logits[1].clone()))
        return draw(chooser, logits, counts)

    monkeypatch.setattr(Chooser, "draw", noting)
    inputs = tiny_models.prompts([11, 7])
    options = dict(attention_mask=inputs["attention_mask"], prefill_chunk_size=chunk)
    with tokens_of_each_step() as steps, eager_decoding():
        text = with_drafts(model, inputs["input_ids"], **options)[1:, 4:]
    assert steps[:3] == [1, 1, 1]

    draft = drafting._draft_model(model)
    for count in range(1, 4):
        tokens = text[:, 1 : 7 + count]
        states = plain.model(text[:, : 6 + count]).last_hidden_state
        for index in range(3):
            state = layers_states(draft, tokens, states)[:, -1:]
            logits = plain.lm_head(state)
            tiny_models.assert_close(drawn[3 * (count - 1) + index], (count + index, logits[0, 0]))
            tokens, states = torch.cat([tokens, logits.argmax(2)], 1), torch.cat([states, state], 1)


def two_counters(sequences, length):
    """Each token follows from the one before the last, so a draft needs the state too."""
    places = torch.arange(length)
    return 1 + (torch.randint(12, (sequences, 2))[:, places % 2] + places // 2) % 12


@torch.enable_grad()
def test_a_trained_layers_drafts_are_accepted(tmp_path, monkeypatch, device):
    torch.manual_seed(0)
    tiny_models.build("qwen3_5_text").save_pretrained(tmp_path)
    add_draft_layer(tmp_path)
    model = hotops.from_pretrained(tmp_path)
    with_drafts(model, PROMPT)
    hotops.unpatch(model)
    draft = drafting._draft_model(model)
    weights = torch.nn.ModuleList([model, draft]).requires_grad_().parameters()
    optimiser = torch.optim.Adam(weights, lr=3e-3)
    for _ in range(60):
        text, loss = two_counters(8, 36), 0
        states = model.model(text, use_cache=False).last_hidden_state
        for depth in range(3):
            states = layers_states(draft, text[:, depth:], states[:, :-1]) if depth else states
            logits = model.lm_head(states[:, 1:-1])
            loss += torch.nn.functional.cross_entropy(logits.mT, text[:, depth + 2 :])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    trained = tmp_path / "trained"
    model.save_pretrained(trained)
    stored = load_file(trained / "model.safetensors")
    for name, weight in draft.layers[0].state_dict().items():
        part, _, rest = name.partition(".")
        stored[f"{_STORED[part]}.{rest}"] = weight
    save_file(stored, trained / "model.safetensors")

    text, model = two_counters(4, 36).to(device), hotops.from_pretrained(trained).to(device)
    for in_rounds in True, False:
        numbers = cycle([3, 0, 0])
        monkeypatch.setattr(Pace, "drafts", lambda _, room=3, n=numbers: min(next(n), room))
        monkeypatch.setattr(generation, "_may_draft_ahead", lambda *_, answer=in_rounds: answer)
        with tokens_of_each_step() as steps:
            generated = with_drafts(model, text[:, :6], max_new_tokens=30)
        assert torch.equal(generated, text)
        assert steps[:12] == [4, 1, 1] * 4


def test_a_checkpoint_without_a_draft_layer(tmp_path):
    tiny_models.build("qwen3").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"use_mtp needs mtp\.\* tensors"):
        with_drafts(hotops.from_pretrained(tmp_path), PROMPT)
