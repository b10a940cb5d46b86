import re
from pathlib import Path

import hotops

MANUAL = (Path(__file__).parents[2] / "docs/ops.md").read_text(encoding="utf-8")


def test_the_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    exec(example, {})


def test_every_op_is_documented():
    assert [op for op in hotops.reference.__all__ if f"{op}(" not in MANUAL] == []
