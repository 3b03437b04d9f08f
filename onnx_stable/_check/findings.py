"""What `check` reports."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class SourceLine:
    """Where the exporter says a node came from."""

    file: str
    line: int
    code: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f": {self.code}" if self.code else "")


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

    @property
    def title(self) -> str:
        return f"{self.rule} at {self.output}" + (f" in {self.scope}" if self.scope else "")

    def facts(self) -> list[tuple[str, str]]:
        found = [
            ("nodes", ", ".join(self.nodes)),
            ("form", self.formula),
            ("breaks", self.breaks),
            ("source", str(self.source or "")),
            ("remedy", self.remedy),
        ]
        return [(label, text) for label, text in found if text]


@dataclass(frozen=True)
class Report:
    """The result of `check`. Notes are advice, and do not count against `passed`."""

    findings: tuple[Finding, ...]
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return not self.findings
