"""The emulator catches what it is there to catch."""

import pytest
import torch

import hotops
from emulator import emulated, library
from harness import calls, check
from harness.targets import Target
from hotops import _control

pytestmark = pytest.mark.emulated

PORTABLE = Target("cpu", "portable", is_gpu=True)
CARDS = {32: "t4", 64: "bi-v100"}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("lanes", CARDS)
def test_a_removed_barrier_is_caught(lanes, seed):
    call = calls.rms_norm(torch.float32, [2, 2048])
    with emulated(CARDS[lanes], seed=seed):
        check(PORTABLE, call)
    with (
        emulated(CARDS[lanes], seed=seed, mutant="no barrier"),
        pytest.raises(pytest.fail.Exception, match="are NaN"),
    ):
        check(PORTABLE, call)


def test_an_assumed_width_of_32_is_caught_at_64_lanes_only():
    call = calls.rms_norm(torch.float32, [2, 2048])
    with emulated(CARDS[64]):
        check(PORTABLE, call)
    with emulated(CARDS[32], mutant="width of 32"):
        check(PORTABLE, call)
    with (
        emulated(CARDS[64], mutant="width of 32"),
        pytest.raises(pytest.fail.Exception, match="largest error"),
    ):
        check(PORTABLE, call)


def run_specimen(name, faulty, profile="h200", threads=128, shared_bytes=2048, cluster=1):
    """How many threads got a wrong value."""
    arguments = name, faulty, profile, threads, shared_bytes, cluster
    return _control.ask("run_specimen", *arguments, library=library())


@pytest.mark.parametrize(
    "name", ["shuffle as barrier", "unwritten shared memory", "unawaited copy", "unawaited cluster"]
)
def test_a_race_gives_wrong_values(name):
    assert run_specimen(name, faulty=False, cluster=2) == 0
    assert run_specimen(name, faulty=True, cluster=2) > 0


@pytest.mark.parametrize("profile", CARDS.values())
@pytest.mark.parametrize(
    ("name", "report"),
    [
        ("barrier in a branch", "divergent barrier"),
        ("two barriers", r"divergent barrier: others are at .*specimens\.cu"),
        ("shuffle in a branch", "divergent shuffle"),
        ("shuffle by half a group", "divergent barrier or shuffle"),
        ("misaligned pack", r"misaligned access at specimens\.cu:\d+"),
        ("past shared memory", r"thread 127 .* overran shared memory, to byte 2048"),
    ],
)
def test_a_fault_is_reported_and_survived(profile, name, report):
    with pytest.raises(RuntimeError, match=report):
        run_specimen(name, True, profile)
    assert run_specimen(name, False, profile) == 0


@pytest.mark.parametrize(
    ("name", "launch", "report"),
    [
        ("two barriers", {"threads": 96}, "multiples of 64"),
        ("two barriers", {"threads": 1088}, "too many threads"),
        ("two barriers", {"shared_bytes": 32 * 1024 + 1}, "too much shared memory"),
        ("two barriers", {"cluster": 2}, "too large a cluster"),
        ("unawaited copy", {}, "sm80 instruction"),
    ],
)
def test_the_profile_is_enforced(name, launch, report):
    with pytest.raises(RuntimeError, match=report):
        run_specimen(name, False, "bi-v100-32k", **launch)


def test_the_seed_alone_draws_the_order():
    def races(seed):
        with emulated("h200", seed=seed):
            return [run_specimen("shuffle as barrier", faulty=True) for _ in range(4)]

    assert races(1) == races(1) != races(2)


def test_the_cpu_kernels_return_when_it_is_switched_off():
    def target():
        with _control.trace() as launches:
            hotops.rms_norm(torch.ones(1, 8), torch.ones(8))
        return launches[0].target

    with emulated("bi-v100"):
        assert target() == "portable"
    assert target() == _control.hardware("cpu")["isa"]
