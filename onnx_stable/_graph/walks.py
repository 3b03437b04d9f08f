"""Walks over linked values, nearest first."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from onnx_stable._graph.values import Value

_Item = TypeVar("_Item", bound=Hashable)
Through = Callable[[Value], object] | None


def walk(
    starts: Iterable[_Item], step: Callable[[_Item], Iterable[_Item]], limit: float = math.inf
) -> list[_Item]:
    """The starts and all that steps reach from them, each once. It ends at about `limit` items."""
    seen = dict.fromkeys(starts)
    found = list(seen)
    for item in found:
        if len(found) >= limit:
            break
        for other in step(item):
            if other not in seen:
                seen[other] = None
                found.append(other)
    return found


def upstream(
    starts: Iterable[Value], through: Through = None, limit: float = math.inf
) -> list[Value]:
    """The values and those that they are made from, as far as each passes the test."""
    return walk(starts, lambda value: filter(through, value.operands), limit)


def downstream(
    starts: Iterable[Value], through: Through = None, limit: float = math.inf
) -> list[Value]:
    """The values and those that are made from them, as far as each passes the test."""

    def results(value: Value) -> Iterable[Value]:
        made = (each for node in value.graph.users.get(value, ()) for each in node.outputs)
        return filter(through, made)

    return walk(starts, results, limit)
