"""Draws the document tree as one page. Every string from a model is escaped."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Sequence

from matplotlib.figure import Figure

from onnx_stable._report.diagram import diagram, text
from onnx_stable._report.tree import Drawings, Plot, Section, Table, tone

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2329; background: #f5f6f8; margin: 0 }
main { max-width: 960px; margin: 0 auto; padding: 24px 16px }
h1 { font-size: 24px; margin: 0 0 4px } h2 { font-size: 19px; margin: 28px 0 8px }
h3 { font-size: 16px; margin: 0 0 10px } h1, h2, h3, p, dd, td { overflow-wrap: anywhere }
section { background: #fff; border: 1px solid #dde1e6; border-radius: 8px; padding: 16px;
  margin: 12px 0 }
.badge { border-radius: 4px; padding: 1px 8px; color: #fff; font-size: 13px; font-weight: 600;
  white-space: nowrap }
.good { background: #1d7a46 } .bad { background: #b3261e } .warn { background: #8a6100 }
.plain { background: #5b6670 }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 3px 16px; margin: 0 }
dt, th, figcaption { color: #5b6670; font-weight: 400 } dd { margin: 0 }
dd, td, svg text { font: 12.5px/1.8 ui-monospace, "DejaVu Sans Mono", monospace }
table { border-collapse: collapse; margin: 12px 0 }
th, td { padding: 2px 14px; text-align: right; border-bottom: 1px solid #e6e9ed }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
img { width: 100%; max-width: 840px } a { color: inherit } ul { padding: 0; list-style: none }
li { margin: 4px 0 }
.graphs { display: flex; flex-wrap: wrap; gap: 12px; margin-top: 8px }
figure { flex: 1 1 280px; min-width: 0; margin: 0; padding: 8px; border: 1px solid #e6e9ed;
  border-radius: 6px; max-height: 640px; overflow: auto }
svg { display: block; margin: 4px auto; max-width: 100% }
svg path { fill: none; stroke: #8a949e } svg text { text-anchor: middle; font-size: 12px }
.value rect { fill: #f0f2f4; stroke: #c3cad1 }
.before .op rect { fill: #fbe9eb; stroke: #d1495b }
.after .op rect { fill: #e0f2f4; stroke: #00798c }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def page(title: str, sections: Iterable[Section]) -> str:
    body = "\n".join(_section(each, "h2") for each in sections)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{text(title)}</title><style>{_STYLE}</style></head>\n"
        f"<body><main><h1>{text(title)}</h1>\n{body}\n</main></body></html>\n"
    )


def _section(section: Section, tag: str) -> str:
    badges = (f'<span class="badge {tone(mark)}">{text(mark)}</span> ' for mark in section.marks)
    heading = "".join(badges) + text(section.title)
    if tag != "h2" and not (section.facts or section.parts):
        return f"<p>{heading}</p>"
    facts = "".join(f"<dt>{text(a)}</dt><dd>{text(b)}</dd>" for a, b in section.facts if b)
    content = f"<{tag}>{heading}</{tag}><dl>{facts}</dl>" + "\n".join(map(_part, section.parts))
    return content if tag == "h2" else f"<section>{content}</section>"


def _part(part: Section | Table | Plot | Drawings) -> str:
    if isinstance(part, Section):
        return _section(part, "h3")
    if isinstance(part, Table):
        rows = "".join(_row(cells, "td") for cells in part.rows)
        return f"<table>{_row(part.header, 'th')}{rows}</table>"
    if isinstance(part, Plot):
        picture = base64.b64encode(png(part)).decode()
        return f'<img alt="{text(part.caption)}" src="data:image/png;base64,{picture}">'
    figures = (
        f'<figure class="{side}"><figcaption>{side}</figcaption>'
        f"{diagram(nodes, part.output)}</figure>"
        for side, nodes in (("before", part.before), ("after", part.after))
    )
    return f'<div class="graphs">{"".join(figures)}</div>'


def _row(cells: Sequence[str], tag: str) -> str:
    return f"<tr>{''.join(f'<{tag}>{text(cell)}</{tag}>' for cell in cells)}</tr>"


def png(plot: Plot) -> bytes:
    figure, picture = Figure(figsize=(8.4, 3.6), dpi=150, layout="constrained"), io.BytesIO()
    plot.draw(figure)
    figure.axes[0].spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False, markerscale=1.6)
    figure.savefig(picture, format="png", metadata={"Software": None})
    return picture.getvalue()
