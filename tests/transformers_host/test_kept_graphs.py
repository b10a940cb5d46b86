"""Graphs and their memory are kept between `generate` calls. On the CPU, tapes stand in."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import hotops
from harness.quantised import random_weight
from hotops._layers import Decoder
from hotops._loading.assembly import set_weight
from hotops._measuring.interception import intercepted
from hotops._models.loading import random_model
from hotops._transformers import workspaces
from hotops._transformers.calling import CACHE
from hotops._transformers.graphs import eager_decoding
from tiny_models import CACHE_KINDS, FAMILIES, announced, assert_close, build, patched, prompts

HYBRID = "qwen3_5_moe_text"
WITH_LOGITS = dict(max_new_tokens=5, return_dict_in_generate=True, output_logits=True)


@pytest.fixture(autouse=True)
def budget(monkeypatch):
    def set_to(nbytes):
        monkeypatch.setattr(workspaces, "_budget", lambda device: nbytes)

    set_to(1 << 24)
    return set_to


@pytest.fixture
def passes(monkeypatch):
    """The number of rows in each pass through the layers that Python makes."""
    rows, original = [], Decoder.__call__

    def counting(decoder, hidden, *rest):
        rows.append(len(hidden))
        return original(decoder, hidden, *rest)

    monkeypatch.setattr(Decoder, "__call__", counting)
    return rows


def assert_same(ours, theirs, **options):
    actual, expected = (model.generate(**WITH_LOGITS | options) for model in (ours, theirs))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(actual.logits, expected.logits)


def homes(model):
    shelf = workspaces._idle_shelves[model.model]
    return [workspace.home for workspace in shelf._workspaces.values()]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_later_call_replays_the_prompt_and_the_steps(family, device, passes):
    model = build(family, device)
    ours = patched(model)
    assert_same(ours, model, **prompts([14, 9], device))
    assert set(passes) == {32, 2}
    passes.clear()
    assert_same(ours, model, **prompts([6, 11], device, seed=2))
    assert not passes


@pytest.mark.parametrize("family", CACHE_KINDS)
def test_prompts_of_any_length_in_any_order(family, device, passes):
    model = build(family, device)
    ours = patched(model)
    for length in (16, 1, 520, 17):
        assert_same(ours, model, **prompts([length], device, seed=length))
    assert {rows for rows in passes if rows > 1} == {16, 520, 32}


def test_each_call_follows_its_own_options(device, lag):
    model, inputs = build(HYBRID, device), prompts([9, 4], device)
    ours, free = patched(model), model.generate(**inputs, max_new_tokens=8)
    gaps = inputs["attention_mask"].index_fill(1, torch.tensor([6], device=device), 0)
    for options in (
        dict(),
        dict(repetition_penalty=1.7),
        dict(repetition_penalty=0.6),
        dict(suppress_tokens=list(range(60))),
        dict(suppress_tokens=list(range(60, 120))),
        dict(eos_token_id=free[:, 11].tolist(), return_dict_in_generate=True),
        dict(eos_token_id=free[:, 13].tolist(), return_dict_in_generate=True, pad_token_id=3),
        dict(attention_mask=gaps),
        dict(prefill_chunk_size=4),
        dict(no_repeat_ngram_size=1),
        dict(do_sample=True, top_k=1),
        dict(),
    ):
        results = [x.generate(**inputs | options, max_new_tokens=8) for x in (ours, model)]
        assert torch.equal(*(getattr(result, "sequences", result) for result in results)), options


def test_a_seed_gives_the_same_text_whatever_is_kept(device):
    model = patched(build(HYBRID, device).bfloat16())

    def text(seed, length=9):
        torch.manual_seed(seed)
        return model.generate(**prompts([length], device), max_new_tokens=12, do_sample=True)

    first = text(1)
    assert not torch.equal(text(2), first)
    assert torch.equal(text(1), first)
    text(1, length=1030)  # which needs a larger home
    assert torch.equal(text(1), first)
    with eager_decoding():
        assert torch.equal(text(1), first)


def write_in_place(model):
    model.model.layers[0].mlp.up_proj.weight.neg_()


def replace_data(model):
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.data = -weight.data


def replace_head(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))


def change_eps(model):
    model.model.norm.eps = 1.0


def change_soft_cap(model):
    model.config.final_logit_softcapping = 0.5


def change_rope(model):
    for frequencies in model.model.rotary_emb.buffers():
        frequencies.mul_(3)


def move_there_and_back(model):
    write_in_place(model.double())
    model.float()


@pytest.mark.parametrize(
    "change",
    [
        write_in_place,
        replace_data,
        replace_head,
        change_eps,
        change_soft_cap,
        change_rope,
        move_there_and_back,
    ],
)
def test_a_change_between_calls_takes_effect(change, device):
    model, inputs = build("gemma3_text", device), prompts([9], device)
    ours = patched(model)
    before = ours.generate(**inputs, **WITH_LOGITS)
    change(model)
    change(ours)
    assert_same(ours, model, **inputs)
    assert not torch.equal(ours.generate(**inputs, **WITH_LOGITS).logits[-1], before.logits[-1])


@pytest.mark.parametrize("name", ["model.layers.0.mlp", "lm_head"])
def test_a_hook_that_is_added_between_calls_runs(name, device):
    model, inputs = build("llama", device), prompts([9], device)
    ours = patched(model)
    assert_same(ours, model, **inputs)
    for x in (ours, model):
        x.get_submodule(name).register_forward_hook(lambda _, inputs, output: -output)
    with announced("forward hooks"):
        assert_same(ours, model, **inputs)


def test_a_packed_embedding(device, passes):
    model = build("llama", device)
    packed = random_weight(model.model.embed_tokens.weight, "q8_0").to(device)
    set_weight(model, "model.embed_tokens.weight", packed.dequantize())
    ours = copy.deepcopy(model)
    set_weight(ours, "model.embed_tokens.weight", packed)
    assert not hotops.patch(ours).skipped
    assert_same(ours, model, **prompts([14], device))
    passes.clear()
    assert_same(ours, model, **prompts([6], device, seed=2))
    assert not passes


def test_packed_weights_that_have_moved_are_followed(device):
    from loading.packed_models import small_shape

    config = transformers.AutoConfig.for_model(**small_shape("llama-3.1-8b-int4"))
    model, inputs = random_model(config, torch.device(device), torch.bfloat16), prompts([9], device)
    hotops.patch(model)
    model.generate(**inputs, **WITH_LOGITS)
    first, second = (layer.mlp.up_proj.weight for layer in model.model.layers)
    torch.utils.swap_tensors(first, second)  # as `.to()` does
    assert_same(model, patched(model), **inputs)


def test_a_mode_sees_every_op_of_the_prompt_once(device):
    model, inputs, ops = patched(build("llama", device)), prompts([9], device), []
    expected = model.generate(**inputs, max_new_tokens=1)
    with intercepted(lambda op, _, run: (ops.append(op), run())[1]):
        assert torch.equal(model.generate(**inputs, max_new_tokens=1), expected)
    assert ops.count("flash_attn_with_block_tables") + ops.count("paged_attention") == 2


@pytest.mark.parametrize("family", CACHE_KINDS)
def test_conversations_take_turns_and_keep_their_caches(family, device, lag, passes):
    def converse(model):
        texts = [prompts([length], device, seed=length)["input_ids"] for length in (9, 4)]
        caches = [transformers.DynamicCache(config=model.config) for _ in texts]
        for _ in range(3):
            for index, (text, cache) in enumerate(zip(texts, caches, strict=True)):
                options = dict(attention_mask=torch.ones_like(text), past_key_values=cache)
                text = model.generate(text, max_new_tokens=5, **options)
                texts[index] = torch.cat([text, text[:, :3]], dim=1)
        return texts

    model = build(family, device)
    assert_close(converse(patched(model)), converse(model))
    assert len(passes) <= 4  # the first prompt and step, which a GPU runs and then captures


@pytest.mark.parametrize("family", CACHE_KINDS)
def test_a_cache_that_is_kept_unannounced_is_not_overwritten(family, device, monkeypatch):
    model, inputs, caches = build(family, device), prompts([9], device), []
    prefill = transformers.GenerationMixin._prefill

    def keeping(model, ids, settings, arguments, **options):
        caches.append(arguments[CACHE])
        return prefill(model, ids, settings, arguments, **options)

    def next_logits(model):
        with monkeypatch.context() as patcher:
            patcher.setattr(transformers.GenerationMixin, "_prefill", keeping)
            text = model.generate(**inputs, max_new_tokens=4)
        model.generate(**prompts([12], device, seed=2), max_new_tokens=4)
        return model(text[:, -1:], past_key_values=caches[-1]).logits

    assert_close(next_logits(patched(model)), next_logits(model))


@pytest.mark.parametrize("family", CACHE_KINDS)
def test_a_text_outgrows_its_home(family, device, budget, lag):
    model, inputs = build(family, device), prompts([9, 4], device)
    ours = patched(model)
    budget(60_000)

    def next_logits(model):
        result = model.generate(**inputs, max_new_tokens=70, return_dict_in_generate=True)
        model.generate(**prompts([5, 7], device, seed=2), max_new_tokens=4)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 70), value=1)
        last = result.sequences[:, -1:]
        return result.sequences, model(last, mask, past_key_values=result.past_key_values).logits

    assert_close(next_logits(ours), next_logits(model))
    assert 25 <= homes(ours)[0].capacity < 70


def test_kept_memory_is_bounded_and_goes_with_the_model(device, budget):
    model, limit = patched(build("llama", device)), 4 << 20
    budget(limit)
    for sequences in (1, 2, 3, 1, 300):
        model.generate(**prompts([3] * sequences, device), max_new_tokens=3)
        spare_pages = 4 * 128 * 2 * 24 * 4 * len(homes(model))
        assert 0 < sum(home.nbytes for home in homes(model)) <= limit + spare_pages
    for let_go in (hotops.unpatch, torch.nn.Module.half, None):
        other = copy.deepcopy(model)
        other.generate(**prompts([3], device), max_new_tokens=4)
        gc.disable()
        try:
            home = weakref.ref(homes(other)[0])
            other = let_go and (let_go(other), other)
            assert home() is None
        finally:
            gc.enable()


def test_threads_share_no_workspace(device):
    model = build(HYBRID, device)
    ours, inputs = patched(model), [prompts([5, n], device, seed=n) for n in range(2, 10)]
    with ThreadPoolExecutor(3) as pool:
        texts = list(pool.map(lambda x: ours.generate(**x, max_new_tokens=5), inputs))
    assert_close(texts, [model.generate(**x, max_new_tokens=5) for x in inputs])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_graphs_outlive_torchs_blas_memory():
    model, inputs = build("llama", "cuda", intermediate_size=8192), prompts([100], "cuda")
    ours = patched(model)
    torch._C._cuda_clearCublasWorkspaces()  # torch hands out the streams of earlier tests again
    for penalty in (1.0, 1.1, 1.2):  # Each replaces the step's graph, and keeps the prompt's.
        assert_same(ours, model, **inputs, repetition_penalty=penalty)
        torch._C._cuda_clearCublasWorkspaces()  # as `torch.compile` does
        torch.cuda.empty_cache()
