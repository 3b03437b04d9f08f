"""What a rule is: a description for users, finders that propose a fix, and its own examples."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from onnx_stable._errors import InputError
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.values import Value

Inside = Callable[[Value], bool]  # which values around the root a report spells out


def one_of(*values: Value) -> Inside:
    return lambda value: value in values


@dataclass(frozen=True)
class Fix:
    build: Callable[[], Value]  # in any float type; it may raise Unsupported
    inside: Inside = lambda value: False
    remark: str = ""  # follows the new formula in the report
    caveat: Callable[[Value], str] = lambda built: ""  # a remark that only the built form shows


@dataclass(frozen=True)
class LeftAlone:
    reason: str
    inside: Inside = lambda value: False
    by_choice: bool = True  # otherwise the site is still a hazard, which `check` reports


Find = Callable[[Value], Fix | LeftAlone | None]


@dataclass(frozen=True)
class Finder:
    find: Find
    roots: tuple[str, ...]  # it is shown the outputs of these operators
    # One of these operators or element types, so that most models skip most finders.
    if_model_has: frozenset[str | int] = frozenset()
    # It comes after all the others, and even while its rule is off: it only informs the report.
    is_remark: bool = False
    only_if: Callable[[Value], object] | None = None  # asked once for all that share it
    is_carrying: bool = False  # it only takes an earlier site's result further


def finds(
    *roots: str, if_model_has: Iterable[str | int] = (), is_remark: bool = False
) -> Callable[[Find], Finder]:
    return lambda find: Finder(find, roots, frozenset(if_model_has), is_remark)


@dataclass(frozen=True)
class Hold:
    """Keeps the sites before a node as they are, where fixing them would harm that node."""

    find: Callable[[Value], Iterable[Value]]
    roots: frozenset[str]
    reason: str


class Example:
    """A formula in ONNX's operators, with inputs at which its naive graph is wrong.

    `means` is what it stands for, where an exporter's spelling is wrong even in real numbers.
    """

    def __init__(
        self, formula: str, dtype: str = "float32", opset: int = 18, means: str = "", **inputs: Any
    ) -> None:
        self.formula, self.dtype, self.opset, self.inputs = formula, dtype, opset, inputs
        self.means = means or formula


@dataclass(frozen=True)
class Rule:
    name: str  # public and permanent
    identity: str
    breaks: str  # where the naive form fails
    fixes: Example
    leaves: str  # a look-alike over the same inputs
    finders: tuple[Finder, ...] = ()
    default: bool = True
    stays_finite: bool = False  # the naive form only loses digits, of a result near 0
    mends_loading: bool = False  # so it also applies to nodes that nothing reads
    # The named forms that are this rule's: while it is disabled, no other rule's site gets one.
    forms: tuple[str, ...] = ()

    def __call__(self, finder: Finder) -> Rule:
        """As a decorator: this rule, with the finder."""
        return replace(self, finders=(finder, *self.finders))


@dataclass(frozen=True)
class RuleSet:
    """Where two rules want one value, the earlier gets it."""

    rules: tuple[Rule, ...]
    enabled: frozenset[str]
    disabled: frozenset[str] = frozenset()  # by name, as against merely not opted into
    holds: tuple[Hold, ...] = ()
    # Other values to replace along with a site. If that raises Unsupported, the site stays too.
    companions: tuple[Callable[[Graph, Value], dict[Value, Value]], ...] = ()

    @classmethod
    def of(cls, *rules: Rule, **settings: Any) -> RuleSet:
        return cls(rules, frozenset(rule.name for rule in rules if rule.default), **settings)

    def __iter__(self) -> Iterator[Rule]:
        return iter(self.rules)

    def choose(self, enable: Iterable[str] = (), disable: Iterable[str] = ()) -> RuleSet:
        added, removed = self._named(enable), self._named(disable)
        return replace(
            self, enabled=(self.enabled | added) - removed, disabled=self.disabled | removed
        )

    def get(self, name: str) -> Rule | None:
        return next((rule for rule in self if rule.name == name), None)

    def _named(self, names: Iterable[str]) -> frozenset[str]:
        chosen = frozenset([names] if isinstance(names, str) else names)
        known = frozenset(rule.name for rule in self)
        for name in sorted(chosen - known - {"all"}, key=str):
            raise InputError(f"unknown rule {name!r}; `onnx-stable rules` lists them")
        return known if "all" in chosen else chosen
