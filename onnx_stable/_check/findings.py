"""What `check` reports."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np

from onnx_stable._graph.provenance import SourceLine

_MOST_SHOWN = 8


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    INFO = "info"

    @property
    def rank(self) -> int:
        """The gravest has the least."""
        return list(Severity).index(self)


@dataclass(frozen=True)
class Finding:
    rule: str  # a rule's name, or one of the hazards that no rule repairs
    output: str
    nodes: tuple[str, ...]
    formula: str
    breaks: str  # the inputs at which it goes wrong
    fixable: bool  # by `rewrite`
    remedy: str
    scope: str = ""
    source: SourceLine | None = None
    severity: Severity = Severity.WARNING
    sample: str | None = None  # the name of the given inputs that show it, or of the saved ones
    inputs: Mapping[str, Any] | None = field(
        default=None, repr=False, compare=False
    )  # that a search found

    @property
    def title(self) -> str:
        place = f" at {self.output}" if self.output else ""
        return self.rule + place + (f" in {self.scope}" if self.scope else "")

    def facts(self) -> list[tuple[str, str]]:
        found = [
            ("nodes", ", ".join(self.nodes)),
            ("form", self.formula),
            ("breaks", self.breaks),
            ("input", "; ".join(_shown(*item) for item in (self.inputs or {}).items())),
            ("sample", self.sample or ""),
            ("source", str(self.source or "")),
            ("remedy", self.remedy),
        ]
        return [(label, text) for label, text in found if text]


@dataclass(frozen=True)
class Report:
    """The result of `check`. Notes are advice, and do not count against `passed`."""

    findings: tuple[Finding, ...]
    notes: tuple[str, ...] = ()
    fail_on: Severity = Severity.INFO

    @property
    def passed(self) -> bool:
        return all(finding.severity.rank > self.fail_on.rank for finding in self.findings)


def _shown(name: str, value: Any) -> str:
    """Most of a shrunk input is one value, so only the rest is listed."""
    array = np.asarray(value)
    if array.dtype == object or not array.size:
        return f"{name} of shape {list(array.shape)}"
    flat = array.astype(np.float64).ravel()
    values, counts = np.unique(flat, return_counts=True)
    usual = values[np.argmax(counts)]
    others = np.flatnonzero(flat != usual)
    if len(others) > _MOST_SHOWN:
        return f"{name}{list(array.shape)} from {values[0]:.7g} to {values[-1]:.7g}"
    places = [[*map(int, np.unravel_index(at, array.shape))] for at in others]
    listed = ", ".join(
        f"{flat[at]:.7g} at {place}" for at, place in zip(others, places, strict=True)
    )
    shape = list(array.shape) if array.ndim else ""
    return f"{name}{shape} = " + (f"{listed}, else {usual:.7g}" if listed else f"{usual:.7g}")
