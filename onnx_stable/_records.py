"""What the rewriter says about a model, and the words that every report shares."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from dataclasses import dataclass

EXACT = "exact"  # the referee, where a runtime is asked for
RUNTIMES = (
    *("cpu", "cpu-unoptimized", "cuda", "webgpu"),
    *("openvino", "tract", "opencv", "reference", EXACT),
)


@dataclass(frozen=True)
class Site:
    """A subgraph that was replaced."""

    rule: str
    output: str  # the value that keeps its name and is now computed differently
    nodes: tuple[str, ...]  # the naive nodes, root last; an unnamed one goes by its first output
    before: str
    after: str
    scope: str = ""  # the subgraphs and function calls around the root; empty in the main graph
    nodes_added: int = 0  # constants apart; what sites share is counted for one of them


@dataclass(frozen=True)
class Skipped:
    """A naive subgraph that was seen and left alone."""

    rule: str
    output: str
    nodes: tuple[str, ...]
    before: str
    reason: str
    scope: str = ""
    by_choice: bool = False  # the rule is off, or the author already guards the site


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some_of(names: Collection[object], most: int = 3) -> str:
    more = len(names) - most
    return ", ".join(map(str, itertools.islice(names, most))) + f" and {more:,} more" * (more > 0)
