"""The commands that the docs show. Most need a GPU or a large model, so they are only parsed."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from hotops._cli import app

ROOT = Path(__file__).parents[2]
COMMAND = re.compile(r"^ *(?:[A-Z_]+=\S+ )*hotops ([^#>\n]*)", re.MULTILINE)
BLOCK = re.compile(r"^```sh\n.*?^```|^    [^\n]*", re.MULTILINE | re.DOTALL)
COMMANDS = [
    command.strip()
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for block in BLOCK.findall(page.read_text(encoding="utf-8"))
    for command in COMMAND.findall(block)
]


@pytest.mark.parametrize("line", COMMANDS)
def test_it_parses(line):
    command, words = typer.main.get_command(app), shlex.split(line)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    assert command.make_context("hotops", words).args == []
