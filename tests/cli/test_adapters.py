"""An adapter's folder in the place of a checkpoint."""

import copy
import json
import shutil

import openai
import peft
import pytest

from cli.checkpoints import Checkpoint
from cli.test_serve import LOOPBACK, serve_while
from hotops import _control
from hotops._bench import random_adapters


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, instruct):
    """Its `model` has the adapter merged."""
    folder, base = tmp_path_factory.mktemp("adapter"), copy.deepcopy(instruct.model)
    base.name_or_path = str(instruct.folder)
    config = peft.LoraConfig(target_modules="all-linear", lora_alpha=32, init_lora_weights=False)
    model = peft.get_peft_model(base, config)
    model.save_pretrained(folder, save_embedding_layers=False)
    return Checkpoint(folder, model.merge_and_unload())


def test_generate(command, device, adapter, instruct):
    with _control.trace() as launches:
        outcome = command(
            "generate", adapter.folder, "w1", "--max-new-tokens=8", "--device", device
        )
    expected, unadapted = (x.continuation("user w1 end assistant", 8) for x in (adapter, instruct))
    assert outcome.out.strip() == expected != unadapted
    assert "lora" in {launch.op for launch in launches}


def test_serve(command, adapter, port):
    def ask():
        with openai.OpenAI(base_url=f"http://{LOOPBACK}:{port}/v1", api_key="none") as client:
            request = dict(
                messages=[{"role": "user", "content": "w1"}], temperature=0, max_tokens=8
            )
            answer = client.chat.completions.create(model=str(adapter.folder), **request)
        return answer.choices[0].message.content

    _, answer = serve_while(command, [adapter.folder, "--device=cpu"], port, ask)
    assert answer.strip() == adapter.continuation("user w1 end assistant", 8)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "peft_type 'PREFIX_TUNING'"),
        ({"base_model_name_or_path": None}, "names no checkpoint"),
        ({"base_model_name_or_path": "./moved/away"}, "cannot load './moved/away'"),
    ],
)
def test_an_adapter_that_cannot_be_used(command, adapter, tmp_path, changes, cause):
    file = shutil.copytree(adapter.folder, tmp_path / "adapter") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    assert command("generate", file.parent, "w1").is_refusal(cause)


@pytest.mark.usefixtures("small_sizes")
def test_bench(command, device):
    options = "--layers=2", "--decode=1x8", "--tokens=8", "--no-peers", "--device", device
    report = command(
        "bench", "model", "smollm2-135m", "--lora=1", "--breakdown", *options, "--json"
    )
    (row,) = report.json()["rows"]
    assert {x["name"]: x["calls"] for x in row["breakdown"]["rows"]}["lora"] == 2 * 4


def test_vllms_benchmark_adapts_every_projection(base, tmp_path):
    folders = random_adapters.save_adapters(base.model.config, 2, tmp_path)
    loaded = (peft.PeftModel.from_pretrained(copy.deepcopy(base.model), x) for x in folders)
    first, second = ([x for name, x in m.named_parameters() if "lora_B" in name] for m in loaded)
    assert len(first) == 7 * base.model.config.num_hidden_layers
    assert all(a.any() and not a.equal(b) for a, b in zip(first, second, strict=True))
