"""A site's nodes as an SVG drawing: inputs at the top, the result at the bottom."""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass, field

from onnx_stable._report.terminal import escape
from onnx_stable._verify.verification import DrawnNode

MOST_NODES = 150
_LONGEST_LABEL = 24
_LETTER, _HEIGHT, _ROW, _GAP = 7.3, 22, 42, 14  # pixels


@dataclass(eq=False)
class _Box:
    label: str
    kind: str  # "op", "value", or "bend" where an edge crosses a row
    sources: list[_Box] = field(default_factory=list)
    row: int = 0
    x: float = 0

    @property
    def shown(self) -> str:
        return (
            self.label
            if len(self.label) <= _LONGEST_LABEL
            else f"…{self.label[1 - _LONGEST_LABEL :]}"
        )

    @property
    def width(self) -> float:
        return len(self.shown) * _LETTER + 14 if self.shown else 0


def text(value: object) -> str:
    return html.escape(escape(value))


def diagram(nodes: Sequence[DrawnNode], output: str) -> str:
    if len(nodes) > MOST_NODES:
        return f"<p>{len(nodes):,} nodes, too many to draw.</p>"
    rows = _in_rows(_boxes(nodes, output))
    _place(rows)
    boxes = [box for row in rows for box in row]
    left = min(box.x - box.width / 2 for box in boxes) - 4
    width = max(box.x + box.width / 2 for box in boxes) + 4 - left
    height = (len(rows) - 1) * _ROW + _HEIGHT + 4
    shapes = [_edge(source, box) for box in boxes for source in box.sources]
    shapes += map(_shape, boxes)
    return (
        f'<svg role="img" width="{width:.0f}" viewBox="{left:.0f} -2 {width:.0f} {height}">'
        f"{''.join(shapes)}</svg>"
    )


def _boxes(nodes: Sequence[DrawnNode], output: str) -> list[_Box]:
    """In an order in which each box follows its sources. A number is drawn wherever it is used."""
    boxes: list[_Box] = []
    makers: dict[str, _Box] = {}
    for node in nodes:
        box = _Box(node.op.removeprefix("onnx_stable."), "op")
        for name in node.inputs:
            if name not in makers or (makers[name].kind == "value" and name[:1] in "-[0123456789"):
                makers[name] = _Box(name, "value")
                boxes.append(makers[name])
            box.sources.append(makers[name])
        boxes.append(box)
        makers |= dict.fromkeys(node.outputs, box)
    return [*boxes, _Box(output, "value", boxes[-1:])]


def _in_rows(boxes: list[_Box]) -> list[list[_Box]]:
    """Each box sits just above its first reader, and a long edge bends through the rows between."""
    for box in reversed(boxes):
        for source in box.sources:
            source.row = min(source.row, box.row - 1)
    top = min(box.row for box in boxes)
    rows: list[list[_Box]] = [[] for _ in range(1 - top)]
    bends: dict[tuple[_Box, int], _Box] = {}
    for box in boxes:
        box.row -= top
        for at, source in enumerate(list(box.sources)):
            for row in range(source.row + 1, box.row):
                if (source, row) not in bends:
                    bends[source, row] = _Box("", "bend", [box.sources[at]], row)
                    rows[row].append(bends[source, row])
                box.sources[at] = bends[source, row]
        rows[box.row].append(box)
    return rows


def _place(rows: list[list[_Box]]) -> None:
    """From the bottom up, put each box as near as it fits to the middle of its readers."""
    for row, below in zip(rows[-2::-1], rows[:0:-1], strict=True):
        wishes: dict[_Box, list[float]] = {box: [] for box in row}
        for reader in below:
            for at, source in enumerate(reader.sources):
                wishes[source].append(reader.x + at - (len(reader.sources) - 1) / 2)
        wanted = {box: sum(places) / max(len(places), 1) for box, places in wishes.items()}
        edge = -float("inf")
        for box in sorted(row, key=wanted.__getitem__):
            box.x = max(wanted[box], edge + _GAP + box.width / 2)
            edge = box.x + box.width / 2
        drift = sum(box.x - wanted[box] for box in row) / len(row)
        for box in row:
            box.x -= drift


def _edge(source: _Box, box: _Box) -> str:
    start, end = source.row * _ROW + _HEIGHT, box.row * _ROW
    middle = (start + end) / 2
    a, b = round(source.x), round(box.x)
    return f'<path d="M{a} {start}C{a} {middle} {b} {middle} {b} {end}"/>'


def _shape(box: _Box) -> str:
    y = box.row * _ROW
    if box.kind == "bend":
        return f'<path d="M{box.x:.0f} {y}v{_HEIGHT}"/>'
    return (
        f'<g class="{box.kind}"><title>{text(box.label)}</title>'
        f'<rect x="{box.x - box.width / 2:.0f}" y="{y}" width="{box.width:.0f}" '
        f'height="{_HEIGHT}" rx="{4 if box.kind == "op" else 11}"/>'
        f'<text x="{box.x:.0f}" y="{y + 15}">{text(box.shown)}</text></g>'
    )
