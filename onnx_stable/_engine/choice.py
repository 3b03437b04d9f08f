"""Which sites may be rewritten."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from onnx_stable._errors import InputError
from onnx_stable._records import some_of

Place = tuple[str, str]  # a site's scope and output
_MOST_LISTED = 5


class Refusal(NamedTuple):
    reason: str
    by_choice: bool = False


@dataclass(frozen=True)
class Choice:
    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    refused: Mapping[Place, str] = field(default_factory=dict)
    listed: frozenset[Place] | None = None  # the sites that there are while none is left out

    @classmethod
    def of(cls, only: Iterable[str], skip: Iterable[str]) -> Choice:
        return cls(_patterns(only), _patterns(skip))

    def refusing(self, reasons: Mapping[Place, str]) -> Choice:
        return replace(self, refused={**self.refused, **reasons})

    def refusal_of(self, place: Place) -> Refusal | None:
        name = place[1]
        if any(_matches(name, pattern) for pattern in self.skip):
            return Refusal("--skip names it", by_choice=True)
        if self.only and not any(_matches(name, pattern) for pattern in self.only):
            return Refusal("--only does not name it", by_choice=True)
        if self.listed is not None and place not in self.listed:
            return Refusal("it is part of a site that was not chosen", by_choice=True)
        return Refusal(self.refused[place]) if place in self.refused else None

    def doubts(self, sites: Collection[str], names: Collection[str]) -> Iterator[str]:
        """Of patterns that fit no site. One that fits no name at all is a mistake."""
        for option, patterns in (("--only", self.only), ("--skip", self.skip)):
            for pattern in patterns:
                if any(_matches(name, pattern) for name in sites):
                    continue
                listed = ", ".join(map(str, itertools.islice(sites, _MOST_LISTED)))
                more = ", ..." if len(sites) > _MOST_LISTED else ""
                known = f"the sites are {listed}{more}" if sites else "the model has none"
                words = f"{option} {pattern!r} names no site; {known}"
                # A model without sites is unharmed, and may be one of many, or rewritten already.
                if sites and not any(_matches(name, pattern) for name in names):
                    raise InputError(words)
                yield words


EVERY_SITE = Choice()


def _patterns(given: Iterable[str]) -> tuple[str, ...]:
    patterns = (given,) if isinstance(given, str) or not isinstance(given, Iterable) else (*given,)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise InputError(
                f"a site, a node or a value is named by a string, not by {type(pattern).__name__}"
            )
    return tuple(map(str, patterns))


def _matches(name: str, pattern: str) -> bool:
    """A name may itself hold a bracket or a star."""
    return name == pattern or fnmatchcase(str(name), pattern)


def matching(globs: Iterable[str], names: Sequence[str], option: str, noun: str) -> set[str]:
    """The names that an option's globs choose. One that chooses none is a mistake."""
    found: set[str] = set()
    for glob in _patterns(globs):
        if not (own := {name for name in names if _matches(name, glob)}):
            raise InputError(
                f"{option} {glob!r} names no {noun}; the model has {some_of(names, 5)}"
            )
        found |= own
    return found
