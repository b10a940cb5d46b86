import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def native_inference():
    """A test that falls back unawares would compare transformers with itself."""
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("error", message="hotops")
        yield
