import pytest
import tokenizers
import torch
import transformers

WORDS = ["[bold]", "user", "assistant", "é", *(f"w{n}" for n in range(60))]
TEMPLATE = "user {{ messages[0].content }}{% if add_generation_prompt %} assistant{% endif %}"


def save_checkpoint(folder, family="llama", chat_template=None):
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=chat_template
    ).save_pretrained(folder)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(WORDS),
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=32,
        initializer_range=0.3,
        bos_token_id=None,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    return model


def continuation(model, text, count):
    prompt = torch.tensor([[WORDS.index(word) for word in text.split()]])
    return " ".join(WORDS[n] for n in model.generate(prompt, max_new_tokens=count)[0, -count:])


@pytest.mark.parametrize(
    ("template", "seen"), [(None, "é [bold]"), (TEMPLATE, "user é [bold] assistant")]
)
def test_streams_what_the_unpatched_model_answers(command, device, tmp_path, template, seen):
    model = save_checkpoint(tmp_path, chat_template=template)
    outcome = command("generate", tmp_path, "é [bold]", "--max-new-tokens", 6, "--device", device)
    answer, _, speed = outcome.out.splitlines()
    assert answer == continuation(model, seen, 6)
    assert speed.startswith("6 new tokens at ")


def test_compare(command, device, tmp_path):
    model = save_checkpoint(tmp_path)
    arguments = "generate", tmp_path, "w1 w2", "--compare", "--max-new-tokens=5", "--device", device
    report = command(*arguments, "--json").json()
    assert report["text"] == report["unpatched"]["text"] == continuation(model, "w1 w2", 5)
    assert (report["prompt_tokens"], report["new_tokens"]) == (2, 5)
    assert 0 < report["logits"]["relative"] < 1e-4
    assert "gives the same answer" in command(*arguments).out


def test_one_token_has_no_speed(command, tmp_path):
    save_checkpoint(tmp_path)
    report = command("generate", tmp_path, "w1", "--max-new-tokens=1", "--json").json()
    assert (report["new_tokens"], report["tokens_per_s"]) == (1, None)


def test_the_seed_decides_the_sample(command, tmp_path):
    save_checkpoint(tmp_path)
    arguments = "generate", tmp_path, "w1", "--temperature=2", "--max-new-tokens=12", "--json"
    first, again, other = (command(*arguments, "--seed", n).json()["text"] for n in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("prompt", "cause"), [("", "empty"), ("w1 " * 33, "33 tokens"), ("\udcff", "udcff")]
)
def test_a_bad_prompt(command, tmp_path, prompt, cause):
    save_checkpoint(tmp_path)
    assert command("generate", tmp_path, prompt).is_refusal(cause)


def test_a_family_that_hotops_lacks_is_refused(command, tmp_path):
    save_checkpoint(tmp_path, "gpt_neox")
    assert command("generate", tmp_path, "w1").is_refusal("cannot patch")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_damaged_checkpoint(command, tmp_path, name):
    save_checkpoint(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:100])
    assert command("generate", tmp_path, "w1").is_refusal(str(tmp_path))
