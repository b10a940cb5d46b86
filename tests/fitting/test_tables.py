"""How the core loads and changes tuned tables."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import hotops
from emulator import emulated
from harness import calls
from hotops import _control
from hotops._measuring.probes import Sizes
from hotops._measuring.workloads import DeltaHeads, Experts, Heads
from hotops._tuning.planning import calls_of_every_op, plan

pytestmark = pytest.mark.emulated

SAMPLES = Path(__file__).parent / "samples"
SAMPLE = (SAMPLES / "format-1.tuning").read_text()
NAME = "t4-portable-40sms.tuning"
WINNER = "portable threads=128 pack=4 lanes=4"


def launch(rows):
    with _control.trace() as launches:
        hotops.rms_norm(torch.ones(rows, 64), torch.ones(64))
    return launches[0]


def is_default(launch):
    return launch.policy == launch.candidates[0] and launch.why != "tuned"


def test_format_1_steers_its_own_shapes(tuning_folder, capfd):
    (tuning_folder / NAME).write_text(SAMPLE)
    with emulated("t4"):
        assert (launch(2).policy, launch(2).why) == (WINNER, "tuned")
        assert is_default(launch(8))
        assert is_default(launch(4)), "its stored policy is no candidate"
    assert capfd.readouterr().err == ""


def test_a_table_may_be_typed_as_yaml(tuning_folder, capfd):
    typed = SAMPLE.replace("tier: portable", "tier: PORTABLE").replace("sms: 40", 'sms: "40"')
    (tuning_folder / NAME).write_text("---\n" + typed.replace(WINNER, f"'{WINNER}'"))
    with emulated("t4"):
        assert launch(2).policy == WINNER
    assert capfd.readouterr().err == ""


def test_a_released_table_still_steers_every_kernel(tuning_folder):
    """Version 0.1.0 wrote the sample, with the last candidate of each launch of these calls."""
    table = shutil.copy(SAMPLES / "h200-sm90-132sms.tuning", tuning_folder)
    lines = Path(table).read_text().splitlines()
    winners = dict(line.split(": ") for line in lines if "threads=" in line)
    sizes = Sizes(2048, Heads(16, 2, 128), DeltaHeads(2, 4, 128), Experts(256, 16, 2, 128), 4096)
    tuned = {}
    with emulated("h200"):
        for tokens in 1, 16, 512:
            for call in calls_of_every_op(torch.bfloat16, tokens, sizes):
                tuned |= {x.key: x.policy for x in plan(call, "cuda:0")[0] if x.why == "tuned"}
    assert tuned == winners


def test_a_released_winner_for_a_few_rows_keeps_the_norm_apart(tuning_folder):
    def launches():
        call = calls.fused_linear(torch.bfloat16, 4, 64, [8], ["norm_weight"])
        return plan(call.run, "cuda:0")[0]

    with emulated("h200"):
        assert [x.kernel for x in launches()] == ["linear"]
        with _control.forced({"linear_method": "method=kernel"}):
            _, product = launches()
        winner = product.candidates[-1]
        _control.ask("store_winner", 0, product.key, winner)
    with emulated("h200"):
        assert [(x.kernel, x.policy) for x in launches() if x.why == "tuned"] == [
            ("linear", winner)
        ]


@pytest.mark.parametrize(("sequences", "rows"), [(1, 128), (9, 64)])
def test_a_released_winner_for_hoppers_scan_keeps_its_rows(tuning_folder, sequences, rows):
    call = calls.gated_delta_rule(torch.bfloat16, [70] * sequences, (4, 8), (128, 128))
    with emulated("h200"):
        (default,) = plan(call.run, "cuda:0")[0]
        released = f"sm90 threads={2 * rows + 128} chunk=64 rows={rows}"
        _control.ask("store_winner", 0, default.key, released)
    with emulated("h200"):
        (tuned,) = plan(call.run, "cuda:0")[0]
    assert (tuned.why, tuned.target) == ("tuned", "sm90")
    assert tuned.policy.endswith(f"rows={rows}")


def test_a_stored_method_is_taken(tuning_folder):
    def kernels():
        with _control.trace(methods=True) as launches:
            hotops.linear(torch.ones(8, 64), torch.ones(16, 64))
        return launches

    with emulated("t4"):
        method, product = kernels()
        assert product.target == "portable"
        _control.ask("store_winner", 0, method.key, "method=blas")
    with emulated("t4"):
        assert [(x.target, x.why == "tuned") for x in kernels()] == [
            ("method", True),
            ("blas", False),
        ]


def test_a_run_that_nobody_traces_takes_the_winner_too(tuning_folder):
    x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))

    def bits():
        return torch.cat([hotops.rms_norm(pair, torch.ones(64)) for pair in x.split(2)])

    with emulated("t4"):
        default = bits()
        with _control.forced({"norm": WINNER}):
            forced = bits()
    (tuning_folder / NAME).write_text(SAMPLE)
    with emulated("t4"):
        assert torch.equal(bits(), forced)
    assert not torch.equal(default, forced)


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        (NAME, SAMPLE.replace("tuning: 1", "tuning: 2"), "format 2 needs a newer hotops"),
        (NAME, SAMPLE.replace("4 MiB", "6 MiB"), "another card: it has 'l2_bytes: 6 MiB'"),
        (NAME, SAMPLE.replace("card: t4", "card: l4"), "another card: it has 'card: l4'"),
        (NAME, SAMPLE.replace("portable threads=128", "\xff"), "line 18: is not a kernel's"),
        (NAME, SAMPLE[: SAMPLE.index("lanes=3")], "is cut short"),
        (NAME, "", "has no line 'hotops_tuning: 1'"),
        ("l4-sm80-58sms.tuning", SAMPLE, "another card, profile or tier"),
    ],
    ids=["newer", "figure", "card", "damaged", "cut", "empty", "name"],
)
def test_an_unfit_table_is_named_once_and_not_used(tuning_folder, capfd, name, text, reason):
    (tuning_folder / name).write_text(text)
    for _ in range(2):
        with emulated("t4"):
            assert is_default(launch(2))
    (line,) = capfd.readouterr().err.splitlines()
    assert str(tuning_folder / name) in line
    assert reason in line


def test_a_profile_has_a_table_of_its_own(tuning_folder):
    with emulated("h200"), _control.settings(hardware="t4"):
        _control.ask("store_winner", 0, launch(2).key, WINNER)
    with emulated("h200"), _control.settings(hardware="t4"):
        assert launch(2).policy == WINNER
    for card in "h200", "t4":
        with emulated(card):
            assert is_default(launch(2))


def test_stored_winners_make_the_sample(tuning_folder):
    with emulated("t4"):
        for line in SAMPLE.splitlines():
            if line.startswith("norm"):
                _control.ask("store_winner", 0, *line.split(": "))
        for policy in WINNER, "":
            _control.ask("store_winner", 0, "norm rows=1", policy)
    assert [(x.name, x.read_text()) for x in tuning_folder.iterdir()] == [(NAME, SAMPLE)]


def test_writers_at_once_lose_nothing(tuning_folder):
    with emulated("t4"), ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: _control.ask("store_winner", 0, f"k n={i}", WINNER), range(24)))
    assert (tuning_folder / NAME).read_text().count(WINNER) == 24
