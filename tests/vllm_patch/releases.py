"""Real releases of vLLM, fetched once from the package index into an ignored folder."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
from filelock import FileLock

OLD, CURRENT = "0.6.3", "0.25.1"
CACHE = Path(__file__).parents[2] / "build/vllm"
_PLATFORMS = ("manylinux1_x86_64", "manylinux_2_28_x86_64")


def package_of(version):
    """The release's Python and JSON files. Tests change only copies of them."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{version}.lock"):
        if not (CACHE / version).exists():
            _fetch(version)
    return CACHE / version / "vllm"


def _pip(*arguments):
    command = [sys.executable, "-m", "pip", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def _fetch(version):
    """Takes the wheel, since pip would run the build script of the smaller source archive."""
    if _pip("index", "versions", "pip", "--retries=0", "--timeout=10").returncode:
        pytest.skip("no package index is within reach")
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        options = ["--no-deps", "--no-cache-dir", "--python-version=3.12", f"--dest={folder}"]
        platforms = [f"--platform={platform}" for platform in _PLATFORMS]
        download = _pip("download", *options, *platforms, "--only-binary=:all:", f"vllm=={version}")
        assert download.returncode == 0, download.stderr
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            names = [name for name in wheel.namelist() if name.endswith((".py", ".json"))]
            wheel.extractall(Path(folder, version), names)
        Path(folder, version).rename(CACHE / version)
