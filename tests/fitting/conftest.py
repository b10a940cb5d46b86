import pytest

from hotops import _control
from hotops._cli import main


@pytest.fixture
def run(capsys):
    """Runs the command, and returns (status, stdout, stderr)."""
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())


@pytest.fixture
def tuning_folder(tmp_path):
    with _control.settings(tuning=tmp_path):
        yield tmp_path
