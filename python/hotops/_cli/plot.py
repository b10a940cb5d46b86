"""Draws benchmark results as bars, each a share of its row's limit."""

from collections.abc import Sequence
from itertools import cycle, groupby
from typing import NamedTuple
from xml.etree import ElementTree

from hotops._cli.output import figure

_OURS = "#d9480f"
_PEERS = ("#1971c2", "#868e96", "#2f9e44", "#9c36b5")
_MARGIN, _LINE, _BAR, _GAP = 16, 15, 12, 9
_AXIS_WIDTH, _NOTE_WIDTH, _LETTER_WIDTH = 420, 170, 6.6


class Comparison(NamedTuple):
    setting: str  # the model and the machine
    name: str
    unit: str
    figures: dict[str, float | None]  # by contender; None if it failed
    limit: float | None

    def of_limit(self, contender: str) -> float | None:
        value = self.figures[contender]
        if value is None or self.limit is None:
            return None
        return value / self.limit if self.unit.endswith("/s") else self.limit / value


def draw(rows: Sequence[Comparison]) -> str:
    """An SVG of the rows that have a limit."""
    rows = [row for row in rows if row.limit is not None]
    if not rows:
        raise ValueError("nothing to plot: no row has a limit")
    peers = dict.fromkeys(name for row in rows for name in row.figures if name != "hotops")
    colours = {"hotops": _OURS, **dict(zip(peers, cycle(_PEERS)))}
    longest = max(row.of_limit(name) or 0 for row in rows for name in row.figures)
    axis = 2 * _MARGIN + round(_LETTER_WIDTH * max(len(row.name) for row in rows))
    canvas = _Canvas(axis, _AXIS_WIDTH / max(longest, 1))
    for setting, group in groupby(rows, lambda row: row.setting):
        canvas.heading(setting)
        for row in group:
            canvas.bars(row, colours)
    return canvas.finished()


class _Canvas:
    """Grows downwards."""

    def __init__(self, axis: int, limit_width: float) -> None:
        self._axis, self._limit_width = axis, limit_width
        self._y = _MARGIN
        self._root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
        self._root.set("style", "font: 12px sans-serif; fill: #212529")
        self._add("rect", width="100%", height="100%", rx=6, fill="white")

    def heading(self, text: str) -> None:
        self._text(_MARGIN, self._y, text, style="font-weight: bold")
        self._y += _LINE + _GAP

    def bars(self, row: Comparison, colours: dict[str, str]) -> None:
        shares = {name: share for name in row.figures if (share := row.of_limit(name))}
        height = _LINE * max(len(shares), 1)
        end = self._axis + self._limit_width
        self._add(
            "rect", x=self._axis, y=self._y, width=self._limit_width, height=height, fill="#f1f3f5"
        )
        self._text(_MARGIN, self._y, row.name)
        limit = f"limit {figure(row.limit)} {row.unit}"
        self._text(self._axis + _AXIS_WIDTH + _GAP, self._y, limit, fill="#868e96")
        for line, (name, share) in enumerate(shares.items()):
            y, width = self._y + line * _LINE, share * self._limit_width
            self._add("rect", x=self._axis, y=y + 1, width=width, height=_BAR, fill=colours[name])
            label, tip = f"{name} {figure(row.figures[name])}", self._axis + width
            if tip + _LETTER_WIDTH * len(label) < end:
                self._text(tip + 4, y, label)
            else:
                self._text(tip - 4, y, label, fill="white", style="text-anchor: end")
        self._y += height + _GAP

    def finished(self) -> str:
        caption = "Speed as a share of the measured limit (the grey track); longer is faster."
        self._text(_MARGIN, self._y, caption, fill="#868e96")
        width, height = self._axis + _AXIS_WIDTH + _NOTE_WIDTH, self._y + _LINE + _MARGIN
        self._root.attrib |= {"viewBox": f"0 0 {width} {height}", "width": str(width)}
        ElementTree.indent(self._root)
        return ElementTree.tostring(self._root, encoding="unicode") + "\n"

    def _text(self, x: float, top: float, text: str, **attributes: str) -> None:
        self._add("text", x=x, y=top + _BAR - 1, **attributes).text = text

    def _add(self, tag: str, **attributes: str | float) -> ElementTree.Element:
        as_text = {k: v if isinstance(v, str) else f"{v:.5g}" for k, v in attributes.items()}
        return ElementTree.SubElement(self._root, tag, as_text)
