import os
import signal
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

import emulator
from harness.targets import DEVICES, SANITIZED, available_targets
from hotops import _control

settings.register_profile(
    "short",
    max_examples=10,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("short"), max_examples=500)
settings.load_profile("short")

os.environ["HOTOPS_TUNING"] = os.devnull  # The tables of whoever runs the tests have no say.
# A shell's background job inherits an ignored Ctrl-C, which some tests press.
signal.signal(signal.SIGINT, signal.default_int_handler)

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(2)


def pytest_addoption(parser):
    parser.addoption(
        "--emulate",
        action="append",
        default=[],
        choices=emulator.TARGETS,
        help="run only the GPU kernels' tests, on the emulator; may be repeated",
    )
    parser.addoption(
        "--shard",
        nargs=2,
        type=int,
        default=[0, 1],
        metavar=("FIRST", "STEP"),
        help="run only every STEPth test, for tools under which xdist's workers hang",
    )


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        emulated = [emulator.TARGETS[name] for name in metafunc.config.getoption("emulate")]
        metafunc.parametrize("target", emulated or available_targets(), ids=str, indirect=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def wanted(item):
        needs_emulator = "emulated" in item.keywords
        if not config.getoption("emulate"):
            return not needs_emulator
        return needs_emulator or ("target" in item.fixturenames and "large" not in item.keywords)

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    first, step = config.getoption("shard")
    items[:] = list(filter(wanted, items))[first::step]


@pytest.fixture(autouse=True)
def _seed():
    """No test's random values depend on which tests ran before it."""
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def _the_usual_recursion_limit():
    """torch's compiler raises it for good, which would change what is nested too deeply."""
    limit = sys.getrecursionlimit()
    yield
    sys.setrecursionlimit(limit)


def require_a_live_context(device):
    """A fault on the GPU fails every later call of its process; xdist replaces a dead worker."""
    if device != "cuda":
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)
        pytest.exit("an earlier test broke the CUDA context")


@pytest.fixture(params=DEVICES)
def device(request):
    require_a_live_context(request.param)
    return request.param


@pytest.fixture
def target(request):
    """Each instruction set and GPU tier of this machine, in force during the test."""
    require_a_live_context(request.param.device)
    # cuBLAS's Hopper kernels crash racecheck, and initcheck misses their stores.
    with request.param.activate(), _control.forced({"blas": "off"} if SANITIZED else {}):
        yield request.param
