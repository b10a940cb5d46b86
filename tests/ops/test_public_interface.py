"""What users program against. Lines may be added to `signatures.txt`, and keywords to a line."""

import inspect
from pathlib import Path

import pytest
import torch

import hotops
from harness.examples import OPS

PINNED = Path(__file__).with_name("signatures.txt").read_text().splitlines()


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def test_public_names_and_signatures():
    public = {name: getattr(hotops, name) for name in hotops.__all__}
    assert public.pop("reference").__name__ == "hotops.reference"
    assert sorted(name + signature(value) for name, value in public.items()) == PINNED


def test_every_native_op_has_a_reference():
    registered = torch._C._dispatch_get_all_op_names()
    native = {name.removeprefix("hotops::") for name in registered if name.startswith("hotops::")}
    # That one is private, and most of its results are only bounds. test_screen.py judges it.
    assert sorted(native - {"screened_linear"}) == OPS


@pytest.mark.parametrize("op", OPS)
def test_a_reference_has_the_signature_of_its_op(op):
    assert inspect.signature(getattr(hotops.reference, op)) == inspect.signature(
        getattr(hotops, op)
    )
