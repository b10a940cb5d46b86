"""Runs the portable and sm80 kernels' own source on CPU tensors, as a card of any profile would."""

import contextlib
import ctypes
import fcntl
import functools
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from harness.targets import Target
from hotops import _control
from hotops._native import LIBRARY_FOLDER

SOURCES = Path(__file__).parent
SANITIZED = hasattr(ctypes.CDLL(None), "__asan_init")
BUILD = SOURCES.parents[1] / "build" / ("emulator-sanitized" if SANITIZED else "emulator")


def build():
    def cmake(*arguments):
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        done = subprocess.run(
            ["cmake", *arguments], env=environment, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"the emulator does not build:\n{done.stdout}{done.stderr}")

    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (BUILD / "build.ninja").exists():
            cmake("-S", SOURCES, "-B", BUILD, "-G", "Ninja", f"-DSANITIZE={SANITIZED}")
        cmake("--build", BUILD, "--parallel", str(len(os.sched_getaffinity(0))))


@functools.cache
def library():
    """The emulator, brought up to date with the sources."""
    build()
    ctypes.CDLL(str(LIBRARY_FOLDER / "libhotops.so"), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(BUILD / "libemulator.so"))


@contextlib.contextmanager
def emulated(profile, tier=None, seed=0, mutant=""):
    """Ops on CPU tensors run the GPU kernels meanwhile. `seed` draws the order of their threads."""
    _control.ask("start_emulator", profile, seed, mutant, library=library())
    try:
        with _control.settings(gpu_tier=tier):
            yield
    finally:
        _control.ask("stop_emulator", library=library())


@dataclass(frozen=True)
class EmulatedTarget(Target):
    name: str
    profile: str

    def __str__(self):
        return f"emulated-{self.name}"

    def activate(self):
        return emulated(self.profile, self.level, int(os.environ.get("EMULATOR_SEED", 0)))


TARGETS = {
    name: EmulatedTarget("cpu", tier, True, name, profile)
    for name, tier, profile in [
        ("lanes32", "portable", "t4"),
        ("lanes64", "portable", "bi-v100"),
        ("sm80", "sm80", "a100"),
        # All that Hopper runs, clusters too, but for the *_sm90.cu files.
        ("sm90", "sm90", "h200"),
    ]
}
