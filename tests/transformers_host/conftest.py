import warnings
from collections import Counter

import pytest
import torch

from hotops._transformers import decoding, generation


@pytest.fixture(autouse=True)
def native_inference():
    """A test that falls back unawares would compare transformers with itself."""
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("error", message="hotops")
        # The tests use the name that every supported release of transformers accepts.
        warnings.filterwarnings("ignore", message="`past_key_values` is deprecated")
        yield


@pytest.fixture(params=[0, generation.LAG["cuda"]], ids=["prompt", "lagging"])
def lag(request, monkeypatch):
    """The CPU's loop as it is, and with the host as far behind as it is on a GPU."""
    monkeypatch.setitem(generation.LAG, "cpu", request.param)


@pytest.fixture
def steps(monkeypatch):
    """Counts the fast loop's steps, and how many of them ran through Python."""
    counts = Counter()

    def count(name, cls, method):
        original = getattr(cls, method)

        def counting(self, *args):
            counts[name] += 1
            return original(self, *args)

        monkeypatch.setattr(cls, method, counting)

    count("all", decoding.FastLoop, "take_step")
    count("in_python", decoding.Step, "__call__")
    return counts
