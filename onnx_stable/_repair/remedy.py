"""An edit with a cost, and the one loop that tries such edits."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Generic, Protocol, Self, TypeVar

_AS_GOOD = 1.1  # a dearer remedy has to beat a cheaper one by more than this


class Kind(StrEnum):
    """The cheapest first."""

    RULE = "rule"
    SPELLING = "spelling"
    BARRIER = "barrier"
    SCALE = "scale"
    WIDER = "wider type"
    PAIRS = "pairs of floats"


class Attempt(Protocol):
    """A model, as it was judged."""

    @property
    def is_cured(self) -> bool: ...

    def share_left(self, before: Self) -> float:
        """Of the other's error. It is infinite if a right value has become wrong."""


_Judged = TypeVar("_Judged", bound=Attempt)


@dataclass(frozen=True)
class Remedy(Generic[_Judged]):
    kind: Kind
    attempt: Callable[[], _Judged | None]  # None if it cannot be written, or does not run


def cured(
    attempt: _Judged,
    remedies: Callable[[_Judged], Iterable[Remedy[_Judged]]],
    *,
    enough: float,
    useful: float,
    trials: int,
) -> _Judged:
    """Apply remedies, which come cheapest first, until it is cured or none helps.

    One that leaves no more than `enough` of the error is taken at once. Otherwise the best is, if
    it leaves less than `useful`.
    """
    while not attempt.is_cured:
        best, least = None, useful * _AS_GOOD
        for remedy in remedies(attempt):
            if not trials:
                break
            if (trial := remedy.attempt()) is None:
                continue
            trials -= 1
            left = trial.share_left(attempt)
            if left <= enough or (trial.is_cured and left <= 1):
                best = trial
                break
            if left * _AS_GOOD < least:
                best, least = trial, left
        if best is None:
            break
        attempt = best
    return attempt
