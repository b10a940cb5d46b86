"""One patched model that several threads use at once, as a server's would."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tiny_models import CACHE_KINDS, build, patched, prompts


@pytest.mark.parametrize("family", CACHE_KINDS)
def test_each_thread_gets_the_tokens_that_it_would_alone(family):
    model = patched(build(family))

    def generate(length):
        return model.generate(**prompts([length, 2], seed=length), max_new_tokens=12)

    lengths = [3, 9, 20, 33]
    with ThreadPoolExecutor(len(lengths)) as pool:
        together = list(pool.map(generate, lengths))
    for length, tokens in zip(lengths, together, strict=True):
        assert torch.equal(tokens, generate(length))
