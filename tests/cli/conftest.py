import json
from typing import NamedTuple

import pytest

from hotops._cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.out + self.err
        return json.loads(self.out)

    def is_refusal(self, cause):
        assert (self.status, self.out) == (2, "")
        (line,) = self.err.splitlines()
        return line.startswith("hotops: ") and cause in line


@pytest.fixture
def command(capsys):
    """Runs `hotops` in this process."""

    def run(*arguments):
        capsys.readouterr()
        return Outcome(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run
