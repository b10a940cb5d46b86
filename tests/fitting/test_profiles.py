"""Named profiles, profile files, and the launches that are chosen for them."""

import json
from pathlib import Path

import pytest
import torch

import hotops
from emulator import emulated
from hotops import _control
from hotops._measuring.probes import Sizes
from hotops._measuring.workloads import DeltaHeads, Experts, Heads
from hotops._tuning.planning import calls_of_every_op, plan

SAMPLE = Path(__file__).parent / "samples" / "format-1.profile"
SAMPLE_FIGURES = {
    "name": "Sample card",
    "tier": "portable",
    "sms": 20,
    "lanes": 64,
    "threads_per_block": 512,
    "threads_per_sm": 2048,
    "registers_per_sm": 131072,
    "shared_bytes_per_block": 48 << 10,
    "shared_bytes_per_sm": 128 << 10,
    "load_bytes": 4,
    "l2_bytes": 6 << 20,
    "memory_bytes": 34089730048,
    "bandwidth_gbps": 600,
    "dependent_launch": False,
}
NVIDIA_PROFILES = ["b200", "h200", "h100", "a100", "l4", "rtx-5090", "rtx-4090", "t4"]
PROFILES = [*NVIDIA_PROFILES, "bi-v100", "bi-v100-48k", "bi-v100-32k"]
TIERS = ["portable", "sm80", "sm90"]
METHODS = {"linear_method", "experts_method", "groups_method", "delta_net_method"}
HEAD_SIZES = [*range(8, 513, 8), 2, 50, 510]


def edited(tmp_path, old, new):
    assert old in SAMPLE.read_text()
    path = tmp_path / "my card.profile"
    path.write_bytes(SAMPLE.read_text().replace(old, new).encode())
    return str(path)


@pytest.mark.parametrize(
    ("tier", "expected"),
    [
        ("sm80", False),
        ("sm90", True),
        ("sm80\ndependent_launch: 1", True),
        ("sm90\ndependent_launch: 0", False),
    ],
)
def test_dependent_launch_follows_the_tier_unless_a_file_says(tmp_path, tier, expected):
    assert _control.profile(edited(tmp_path, "portable", tier))["dependent_launch"] is expected


def test_a_profile_may_leave_the_bandwidth_unknown(tmp_path, run):
    path = tmp_path / "card.profile"
    figures = {"hotops_profile": 1} | _control.profile("h200") | {"bandwidth_gbps": 0}
    del figures["dependent_launch"]
    path.write_text("".join(f"{key}: {value}\n" for key, value in figures.items()))
    assert run("policy", "--hardware", str(path), "--tokens", "1", "--tokens", "64")[0] == 0


def test_each_profile_says_where_its_figures_come_from():
    sources = _control.profile_sources()
    assert list(sources) == PROFILES
    assert all(sources.values())
    assert all("Assumed" in sources[name] for name in PROFILES if name.startswith("bi-v100"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_every_launch_fits_every_card(dtype):
    """Head sizes come with layers of many widths, few and many tokens, and few and many heads."""
    cards = {name: _control.profile(name) for name in [*PROFILES, str(SAMPLE)]}
    for index, size in enumerate(HEAD_SIZES):
        width = 32 * size
        experts = Experts(4 * size, 64, 1 + index % 8, width)
        heads = Heads(*[(32, 8), (16, 1), (3, 3)][index % 3], size)
        sizes = Sizes(width, heads, DeltaHeads(2, 4, (size - 1) % 256 + 1), experts, 600 * size)
        for tokens in 1, [3, 17, 70][index // 3 % 3]:
            for call in calls_of_every_op(dtype, tokens, sizes):
                for name, card in cards.items():
                    require_fit(*plan(call, name), card)


def require_fit(launches, refusal, card):
    assert refusal is None
    assert launches
    for launch in launches:
        if launch.target == "blas":
            continue
        fits = (
            TIERS.index(launch.target) <= TIERS.index(card["tier"])
            and launch.threads % 64 == 0
            and 0 < launch.threads <= card["threads_per_block"]
            and 0 < launch.threads * launch.registers <= card["registers_per_sm"]
            and 0 <= launch.shared_bytes <= card["shared_bytes_per_block"]
        )
        assert fits, (launch, card)
        assert launch.why


def test_a_launch_that_cannot_fit_is_refused_by_name(tmp_path, run):
    path = edited(tmp_path, "48 KiB", "1 KiB")
    ids = torch.zeros(4, 2, dtype=torch.int32)
    _, refusal = plan(lambda: hotops.moe_compute_token_index(ids, 2048), path)
    assert refusal.startswith("moe_compute_token_index: no launch of ")
    assert refusal.endswith("experts=2048) fits Sample card")
    status, out, _ = run("policy", "--hardware", path)
    assert status == 1
    assert "Refused: moe_compute_token_index: no launch of " in out


def test_format_1_is_read():
    assert _control.profile(str(SAMPLE)) == SAMPLE_FIGURES


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("\n", "  # a note: ünïcode\n\n\t"),
        ("# A hardware", "\ufeff# A hardware"),
        (": ", " :\t"),
        ("48 KiB", "48KiB"),
        ("48 KiB", "49152"),
        ("730048\n", "730048"),
        ("# A hardware", "---\n# A hardware"),
        ("730048\n", "730048\n...\n"),
        ("portable", "PORTABLE"),
        ("sms: 20", 'sms: "20"  # counted'),
        ("48 KiB", "'48 KiB'"),
        ("hotops_profile: 1", "'hotops_profile': '1'"),
        ("Sample card", '"Sample card"'),
    ],
)
def test_a_file_may_be_typed_in_many_ways(tmp_path, old, new):
    assert _control.profile(edited(tmp_path, old, new)) == SAMPLE_FIGURES


def test_a_quoted_name_may_hold_a_hash(tmp_path):
    assert _control.profile(edited(tmp_path, "Sample card", "'Card #2'"))["name"] == "Card #2"


def test_control_characters_do_not_reach_the_terminal(tmp_path, run):
    name = "A\x1b[2J\x07\x9b\r\x7fZ"
    path = Path(edited(tmp_path, "Sample card", name)).rename(tmp_path / name)
    printed = run("policy", "--hardware", path, "--tokens", 1)[1]
    assert "name A?[2J?????Z," in printed
    path.write_bytes(path.read_bytes().replace(b"portable", name.encode()))
    printed += run("policy", "--hardware", path)[2] + run("policy", "--hardware", name)[2]
    assert printed.count("hotops: ") == 2
    assert printed.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sms:", "smms:", "line 6: a profile has no key 'smms'"),
        ("sms: 20\n", "", "has no value for sms"),
        ("sms: 20", "sms: 20\nsms: 16", "line 7: repeats sms"),
        ("sms: 20", "sms = 20", "line 6: is not of the form 'key: value'"),
        ("sms: 20", "sms: 0", "line 6: sms is '0', needs a whole number from 1 to 1024"),
        ("sms: 20", "sms: -20", "sms is '-20'"),
        ("131072", "131,072", "registers_per_sm is '131,072'"),
        ("48 KiB", "48 KB", "followed by KiB, MiB or GiB"),
        ("48 KiB", "48", "shared_bytes_per_block is '48'"),
        ("48 KiB", "256 KiB", "more shared memory than an SM"),
        ("6 MiB", "9007199254740993 GiB", "l2_bytes is"),
        ("512", "768", "threads_per_block is 768, needs a power of two"),
        ("portable", "sm70", "needs one of sm90, sm80, portable"),
        ("hotops_profile: 1", "hotops_profile: 2\n{", "line 3: format 2 needs a newer hotops"),
        ("hotops_profile: 1", "", "has no line 'hotops_profile: 1'"),
        ("A hard", "A\0 hard", "line 1: is not UTF-8 text"),
        pytest.param("sms: 20", "#" * (4 << 20), "has over 4 MiB", id="huge"),
    ],
)
def test_a_wrong_file_gets_one_line(tmp_path, run, old, new, message):
    path = edited(tmp_path, old, new)
    status, out, err = run("policy", "--hardware", path)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert path in err
    assert message in err


@pytest.mark.parametrize(
    ("name", "message"), [("h2000", "the profiles are b200, h200"), ("/", "/: cannot be read")]
)
def test_a_wrong_name_gets_one_line(run, name, message):
    status, out, err = run("policy", "--hardware", name)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_policy_shows_every_op(run):
    status, out, _ = run("policy", "--hardware", "BI-V100-32k", "--json")
    report = json.loads(out)
    assert status == 0
    assert report["hardware"]["shared_bytes_per_block"] == 32 << 10
    assert {x["op"] for x in report["launches"]} == set(hotops.reference.__all__)
    assert {x["target"] for x in report["launches"]} <= {"portable", "blas"}
    _, out, _ = run("policy", "--hardware", "bi-v100-32k")
    assert report["source"] in out
    choices = report["launches"] + report["methods"]
    assert all(x["policy"] in out and x["why"] in out for x in choices)
    assert {x["kernel"] for x in report["methods"]} == METHODS


def test_policy_shows_a_model(run):
    status, out, _ = run("policy", "qwen3.6-35b-a3b", "--hardware", "h200", "--json")
    launches = json.loads(out)["launches"]
    assert status == 0
    assert any("weight_rows=12352 depth=2048" in x["shape"] for x in launches if x["tokens"] == 1)
    ops = {"fused_delta_net", "fused_moe", "flash_attn_with_block_tables"}
    assert ops <= {x["op"] for x in launches if x["tokens"] == 2048}


@pytest.mark.emulated
@pytest.mark.parametrize("card", ["h200", "bi-v100-48k", str(SAMPLE)])
def test_doctor_writes_the_card_itself_and_overwrites_nothing(tmp_path, run, card):
    path = tmp_path / "card.profile"
    with emulated(card), _control.settings(hardware="t4"):
        assert run("doctor", "--write-profile", path)[0] == 0
    with emulated("l4"):
        assert run("doctor", "--write-profile", path)[0] == 2
    assert _control.profile(str(path)) == _control.profile(card)


@pytest.mark.emulated
def test_a_profile_never_exceeds_the_card():
    with emulated("t4"), _control.settings(hardware=SAMPLE):
        assert _control.hardware("cuda:0") == SAMPLE_FIGURES | {
            "lanes": 32,
            "threads_per_sm": 1024,
            "registers_per_sm": 65536,
            "shared_bytes_per_sm": 64 << 10,
            "l2_bytes": 4 << 20,
            "memory_bytes": 14 << 30,
        }
