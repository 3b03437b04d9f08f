"""The one document tree. `terminal.show` draws it as text, and `html_page.write` as a page."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from onnx_stable._verify.verification import DrawnNode

_TONES = {
    "good": ("passed", "verified", "rewritten", "converted", "repaired", "right", "agree"),
    "warn": ("fixable", "not judged", "note", "partial", "warning", "left alone"),
    "plain": ("info", "change"),
}


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Plot:
    """Only a page has it."""

    caption: str
    draw: Callable[[Figure], None]


@dataclass(frozen=True)
class Drawings:
    """A site's nodes before and after. Only a page has them."""

    output: str
    before: Sequence[DrawnNode]
    after: Sequence[DrawnNode]


@dataclass(frozen=True)
class Section:
    title: str
    marks: Sequence[str] = ()  # verdicts, which stand before the title
    facts: Sequence[tuple[str, str]] = ()  # one without a text is left out
    parts: Sequence[Section | Table | Plot | Drawings] = ()


def tone(mark: str) -> str:
    return next((name for name, marks in _TONES.items() if mark in marks), "bad")


def notes(texts: Iterable[str], mark: str = "note") -> list[Section]:
    return [Section(text, [mark]) for text in texts]
