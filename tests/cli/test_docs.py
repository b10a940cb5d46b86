"""The docs' examples. Those that need a GPU, a large model or another library are only parsed."""

import ast
import re
import shlex

import pytest
import typer

import tiny_models
from cli.pages import MODEL, PAGES, ROOT, commands, python_blocks
from hotops._cli import app
from hotops._layers.families import FAMILIES, NAMES
from hotops._models import answers

HOTOPS = typer.main.get_command(app)
COMMANDS = [command for page in PAGES for command in commands(page)]
BLOCKS = {
    f"{page.name}-{number}": block
    for page in PAGES
    for number, block in enumerate(python_blocks(page), 1)
}
# Blocks that import nothing are fragments. test_serve.py runs the one that imports openai.
PROGRAMS = [
    name
    for name, block in BLOCKS.items()
    if (imports := set(re.findall(r"^(?:from|import) (\w+)", block, re.MULTILINE)))
    and not imports & {"openai", "vllm"}
]


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_parses(line):
    command, words = HOTOPS, shlex.split(line)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    assert command.make_context("hotops", words).args == []


@pytest.mark.parametrize("line", [x for x in COMMANDS if x.startswith(("generate", "chat"))])
def test_a_command_answers(command, instruct, monkeypatch, line):
    monkeypatch.setattr(answers, "TIMED_TOKENS", 2)
    words = [instruct.folder if word == MODEL else word for word in shlex.split(line)]
    assert instruct.folder in words
    outcome = command(*words, "--max-new-tokens=2", stdin=b"w1\n")
    assert (outcome.status, bool(outcome.out.strip())) == (0, True), outcome.err


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_is_python(name):
    assert ast.parse(BLOCKS[name]).body


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.filterwarnings("error:hotops")
def test_a_program_runs(instruct, name):
    program = BLOCKS[name].replace(MODEL, str(instruct.folder))
    exec(program.replace("generate(...)", "generate(max_new_tokens=2, bos_token_id=1)"), {})


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_readme_lists_every_family():
    assert NAMES in (ROOT / "README.md").read_text(encoding="utf-8")
    assert FAMILIES.keys() == {*tiny_models.FAMILIES, *tiny_models.VISION_FAMILIES}


def test_every_stored_result_opens_and_is_linked(command):
    stored = sorted((ROOT / "docs/results").glob("*.json"))
    results = (ROOT / "docs/results.md").read_text(encoding="utf-8")
    assert [path.name for path in stored if f"(results/{path.name})" not in results] == []
    assert [path.name for path in stored if command("bench", "report", path).status != 0] == []
