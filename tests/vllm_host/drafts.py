"""Checkpoints of drafters, and drafts that are right up to a chosen position."""

import json
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hotops._vllm import releases
from loading.test_draft import add_draft_layer
from tiny_models import VOCABULARY

DRAFTS = 3
MTP = dict(method="mtp", num_speculative_tokens=DRAFTS)
NGRAM = dict(method="ngram", num_speculative_tokens=DRAFTS, prompt_lookup_min=1)
# Each number of accepted drafts is equally likely, whatever they are.
FORCED = dict(rejection_sample_method="synthetic", synthetic_acceptance_rates=[0.75, 0.5, 0.25])

verifies_drafts = pytest.mark.skipif(
    not releases.installed().verifies_drafts, reason="this vLLM speculates without hotops"
)


def with_mtp_layer(saved):
    """Its weights are the attention layer's in reverse, so that neither can pass for the other."""
    folder, layers = Path(saved.folder), {"mtp_num_hidden_layers": 1}
    torch.manual_seed(0)
    add_draft_layer(folder)
    stored = load_file(folder / "model.safetensors")
    for name, weight in stored.items():
        if name.startswith("mtp.") and weight.dtype in (torch.float32, torch.bfloat16):
            stored[name] = weight.flip(0) if weight.ndim else weight
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_bytes())
    config.get("text_config", config).update(layers)
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return saved


def eagle3(folder, width, taps):
    """The settings of a random EAGLE-3 drafter, which shares its model's embedding and head."""
    sizes = dict(num_hidden_layers=1, num_attention_heads=2, head_dim=32, intermediate_size=64)
    transformers.LlamaConfig(
        architectures=["LlamaForCausalLMEagle3"],
        vocab_size=VOCABULARY,
        hidden_size=width,
        eagle_aux_hidden_state_layer_ids=taps,
        **sizes,
    ).save_pretrained(folder)
    layer = {f"self_attn.{role}_proj": (64, 2 * width) for role in "qkv"}
    layer |= {"self_attn.o_proj": (width, 64), "mlp.down_proj": (width, 64)}
    layer |= {"mlp.gate_proj": (64, width), "mlp.up_proj": (64, width)}
    layer |= dict.fromkeys(["hidden_norm", "input_layernorm", "post_attention_layernorm"], (width,))
    shapes = {f"midlayer.{name}": shape for name, shape in layer.items()}
    shapes |= {"fc": (width, len(taps) * width), "norm": (width,)}
    weights = {f"{name}.weight": torch.randn(shape) / 8 for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    return dict(method="eagle3", model=str(folder), num_speculative_tokens=DRAFTS)


@torch.no_grad()
def plain_answers(saved, token_lists, tokens):
    """What transformers' own code decodes greedily."""
    texts = [list(ids) for ids in token_lists]
    for _ in range(tokens):
        ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, texts)), batch_first=True)
        for text, logits in zip(texts, saved.model(ids, use_cache=False).logits, strict=True):
            text.append(int(logits[len(text) - 1].argmax()))
    return [text[-tokens:] for text in texts]


def plant_drafts(worker, token_lists, answers):
    """The drafter still runs, but its drafts become the answer's, with one wrong in most steps."""
    runner, ahead = worker.model_runner, {}
    for number, (ids, answer) in enumerate(zip(token_lists, answers, strict=True)):
        for done in range(1, len(answer)):
            ahead[(*ids, *answer[:done])] = number, answer[done:]
    propose, requests = type(runner.speculator).propose, runner.req_states
    worker.accepted, turns = Counter(), Counter()

    def propose_planted(batch, metadata, slots, states, taps, sampled, *more, **options):
        arguments = batch, metadata, slots, states, taps, sampled, *more
        drafts = propose(runner.speculator, *arguments, **options).clone()
        if batch.num_draft_tokens:
            worker.accepted.update((sampled.cpu().numpy() - 1)[batch.num_draft_tokens_per_req > 0])
        for row, request in enumerate(batch.idx_mapping_np):
            text = requests.all_token_ids.gpu[request, : requests.total_len.gpu[request]].tolist()
            number, rest = ahead.get(tuple(text), (-1, []))
            planted, wrong = rest + [0] * (DRAFTS + 1), (number + turns[number]) % (DRAFTS + 1)
            turns[number] += bool(sampled[row])
            planted[wrong] = (planted[wrong] + 1) % VOCABULARY
            drafts[row] = torch.tensor(planted[:DRAFTS])
        return drafts

    runner.speculator.propose = propose_planted


def accepted_counts(worker):
    """Each number of drafts that some step accepted since they were planted."""
    return sorted(map(int, worker.accepted))
