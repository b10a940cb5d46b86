"""`hotops bench report`."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from hotops._cli.bench_common import REPORT_FORMAT, share
from hotops._cli.output import figure, printable
from hotops._cli.plot import Comparison, draw

# For each kind of report: the keys of a measurement and of its limit, and their unit.
_KINDS = {
    "model": ("tokens_per_s", "limit_tokens_per_s", "tokens/s"),
    "vllm": ("tokens_per_s", "limit_tokens_per_s", "tokens/s"),
    "ops": ("us", "limit_us", "µs"),
}


def bench_report(
    results: Annotated[
        list[Path], typer.Argument(help="Files that hold what a benchmark printed with --json.")
    ],
    plot: Annotated[
        Path | None, typer.Option(help="Also draw a plot, into this .svg file.")
    ] = None,
) -> None:
    """Print stored results as Markdown tables, and plot them."""
    if plot is not None and plot.suffix.lower() != ".svg":
        raise ValueError(f"--plot is {str(plot)!r}, needs a name that ends in .svg")
    rows = [row for path in results for row in read_results(path)]
    if plot is not None:
        plot.write_text(draw(rows), encoding="utf-8")
    units = dict.fromkeys(row.unit for row in rows)
    print("\n\n".join(_table([row for row in rows if row.unit == unit]) for unit in units))


def read_results(path: Path) -> list[Comparison]:
    try:
        report = json.loads(path.read_bytes())
        if report["format"] != REPORT_FORMAT:
            raise ValueError(f"its format is {report['format']!r}, not {REPORT_FORMAT}")
        return [_comparison(report, row) for row in report["rows"]]
    except KeyError as error:
        cause = f"it lacks a known {error}"
    except RecursionError:
        cause = "it is nested too deeply"
    except (TypeError, AttributeError, ValueError, OverflowError) as error:
        cause = str(error)
    raise ValueError(f"{path} is not a result of `hotops bench --json`: {cause}")


def _comparison(report: dict[str, Any], row: dict[str, Any]) -> Comparison:
    key, limit_key, unit = _KINDS[report["kind"]]
    setting = [
        report.get("model"),
        report.get("layers") and f"{report['layers']} layers",
        report["kind"] == "vllm" and "in vLLM",
        report.get("quantize") and f"{report['quantize']} weights",
        report.get("batch_invariant") and "batch-invariant",
        report["dtype"],
        report["device"],
        report["sms"] and f"{report['sms']} SMs",
    ]
    results = {"hotops": row, **{printable(name): x for name, x in row["peers"].items()}}
    return Comparison(
        printable(", ".join(filter(None, setting))),
        printable(str(row["name"])),
        unit,
        {name: None if "error" in x else _positive(x[key]) for name, x in results.items()},
        None if row.get(limit_key) is None else _positive(row[limit_key]),
    )


def _positive(value: float) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"it holds the figure {value}")
    return float(value)


def _table(rows: Sequence[Comparison]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row.figures))
    lines = [
        ["", rows[0].unit, *names, "limit", "of limit"],
        ["---"] * 2 + ["--:"] * (len(names) + 2),
    ]
    for previous, row in zip([None, *rows], rows, strict=False):
        cells = [figure(row.figures[n]) or "failed" if n in row.figures else "" for n in names]
        setting = "" if previous and previous.setting == row.setting else row.setting
        lines.append(
            [setting, row.name, *cells, figure(row.limit), share(row.of_limit("hotops"), 1)]
        )
    return "\n".join(f"| {' | '.join(map(_as_text, line))} |" for line in lines)


def _as_text(cell: str) -> str:
    return re.sub(r"[\\|<&*`\[~]|\b_", r"\\\g<0>", " ".join(cell.split()))
