"""Profiles and tuned tables that Hypothesis writes, and damages."""

import re
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from emulator import emulated
from hotops import _control
from hotops._measuring.probes import Sizes
from hotops._tuning.planning import calls_of_every_op, plan

SAMPLES = Path(__file__).parent / "samples"
TABLE = "t4-portable-40sms.tuning"
UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}

# An example takes milliseconds here, so these tests can afford more of them than the ops'.
many = settings(max_examples=10 * settings().max_examples)


def powers_of_two(least, most):
    return st.integers(least, most).map(lambda power: 2**power)


def sizes(least, most):
    """Also whole numbers of each unit."""
    return st.one_of(
        st.integers(-(-least // unit), most // unit).map(unit.__mul__)
        for unit in UNITS.values()
        if unit <= most
    )


FIGURES = st.fixed_dictionaries(
    {
        "name": st.from_regex(r'\w([\w :"\\/()-]{0,20}\w)?', fullmatch=True),
        "tier": st.sampled_from(["portable", "sm80", "sm90"]),
        "sms": st.integers(1, 1024),
        "lanes": powers_of_two(5, 6),
        "threads_per_block": powers_of_two(6, 14),
        "threads_per_sm": st.integers(64, 2**16),
        "registers_per_sm": st.integers(2**14, 2**20),
        "shared_bytes_per_block": sizes(2**10, 2**20),
        "shared_bytes_per_sm": sizes(2**20, 2**24),
        "load_bytes": powers_of_two(2, 4),
        "bandwidth_gbps": st.integers(0, 10**6),
        "l2_bytes": sizes(0, 2**34),
        "memory_bytes": sizes(2**20, 2**50),
    }
)
BLANKS = st.sampled_from(["", " ", "\t "])
LINE_ENDS = st.sampled_from(["\n", "\r\n", " # sms: 3\n", "\n\n"])


@st.composite
def typed(draw, figures):
    """A profile of these figures, as someone might type it."""
    text = ""
    for key, value in draw(st.permutations([("hotops_profile", 1), *figures.items()])):
        if "bytes" in key:
            unit = draw(st.sampled_from([x for x in UNITS if value % UNITS[x] == 0]))
            value = f"{value // UNITS[unit]}{draw(BLANKS)}{unit}"
        text += f"{draw(BLANKS)}{key}{draw(BLANKS)}:{draw(BLANKS)}{value}{draw(LINE_ENDS)}"
    return text.encode()


@st.composite
def damaged(draw, sample):
    """A sample with one stretch replaced."""
    whole = (SAMPLES / sample).read_bytes()
    start = draw(st.sampled_from(range(len(whole))))
    stop = start + draw(st.integers(0, 12) | st.just(len(whole)))
    junk = draw(st.binary(max_size=8) | st.integers().map(lambda number: b"%d" % number))
    return whole[:start] + junk + whole[stop:]


@contextmanager
def stored(name, contents):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        path.write_bytes(contents)
        yield path


def refusal_of(function, *arguments):
    try:
        function(*arguments)
    except ValueError as error:
        return str(error)
    return None


@many
@given(FIGURES, st.data())
def test_a_profile_is_read_as_it_was_meant(figures, data):
    usual = {"dependent_launch": figures["tier"] == "sm90"}
    with stored("card.profile", data.draw(typed(figures))) as path:
        assert _control.profile(str(path)) == figures | usual


@given(FIGURES, st.data(), st.sampled_from([1, 4, 64, 1024]))
def test_any_profile_gives_launches_or_a_refusal(figures, data, tokens):
    with stored("card.profile", data.draw(typed(figures))) as path:
        for call in calls_of_every_op(torch.bfloat16, tokens, Sizes()):
            launches, refusal = plan(call, str(path))
            assert "no launch of" in refusal if refusal else launches


@many
@given(damaged("format-1.profile"))
def test_a_damaged_profile_is_refused_by_name_or_gives_sound_figures(contents):
    with stored("card.profile", contents) as path:
        if refusal := refusal_of(_control.profile, str(path)):
            assert refusal.startswith(str(path))
            assert "\n" not in refusal
            return
        card = _control.profile(str(path))
    assert card["sms"] > 0
    assert card["lanes"] in (32, 64)
    assert card["threads_per_block"] % 64 == 0
    assert 0 < card["shared_bytes_per_block"] <= card["shared_bytes_per_sm"]


def test_the_manuals_profile_is_read():
    manual = (SAMPLES.parents[2] / "docs/fitting.md").read_bytes()
    with stored("card.profile", re.search(rb"^hotops_profile:[^`]*", manual, re.M)[0]) as path:
        assert _control.profile(str(path))["name"] == "My card"


LAUNCHES = st.integers(1, 5).map("norm rows={}".format)
POLICIES = st.just("") | powers_of_two(6, 10).map("portable threads={}".format)


@pytest.mark.emulated
@given(FIGURES, st.lists(st.tuples(LAUNCHES, POLICIES), min_size=1, max_size=8))
def test_a_table_holds_the_last_winner_of_each_launch(figures, stores):
    """Under any profile, whose name becomes part of the table's. An empty policy removes one."""
    lines = [f"{key}: {value}\n" for key, value in {"hotops_profile": 1, **figures}.items()]
    with (
        stored("card.profile", "".join(lines).encode()) as profile,
        emulated("h200"),
        _control.settings(hardware=profile, tuning=profile.parent),
    ):
        for launch, policy in stores:
            _control.ask("store_winner", 0, launch, policy)
        table = Path(_control.ask("tuned_table", 0))
        assert set(profile.parent.iterdir()) == {profile, table}
        winners = re.findall(r"^(norm .*): (.*)$", table.read_text(encoding="utf-8"), re.M)
    assert winners == sorted(entry for entry in dict(stores).items() if entry[1])


@pytest.mark.emulated
@many
@given(damaged("format-1.tuning"))
def test_a_damaged_table_is_refused_and_kept_or_takes_a_winner(contents):
    with stored(TABLE, contents) as path, emulated("t4"), _control.settings(tuning=path.parent):
        if refusal := refusal_of(_control.ask, "store_winner", 0, "norm rows=1", "sm80 threads=64"):
            assert refusal.startswith(str(path))
            assert path.read_bytes() == contents
        else:
            assert _control.ask("tuned_table", 0) == str(path)
            assert b"\nnorm rows=1: sm80 threads=64\n" in path.read_bytes()
