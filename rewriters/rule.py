"""What a rule is made of: a description for users, and a finder that proposes a fix."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from onnx_stable._graph.memo import Unsupported
from onnx_stable._graph.values import Value
from onnx_stable._records import RuleInfo
from onnx_stable.rewriters.algebra.evaluation import evaluator_for
from onnx_stable.rewriters.algebra.reading import filled, follows_exponential, read
from onnx_stable.rewriters.algebra.rounding import divides_out_its_own_error
from onnx_stable.rewriters.algebra.terms import Term, plain


def is_read_through(value: Value) -> bool:
    """Is the value part of an exponential term, rather than one of its plain inputs?"""
    return follows_exponential(value) and (
        value.op in ("Log", "Tanh") or read(value) != plain(value)
    )


@dataclass(frozen=True)
class Fix:
    rule: RuleInfo
    build: Callable[[], Value]  # in any float type; it may raise Unsupported
    inside: Callable[[Value], bool] = is_read_through  # which values the report spells out
    companions: Callable[[], dict[Value, Value]] = dict  # other values to replace along with it
    remark: str = ""  # follows the new formula in the report


@dataclass(frozen=True)
class LeftAlone:
    rule: RuleInfo
    reason: str
    inside: Callable[[Value], bool] = is_read_through
    by_choice: bool = True  # otherwise the site is still a hazard, which `check` reports


Find = Callable[[Value], Fix | LeftAlone | None]


@dataclass(frozen=True)
class Finder:
    find: Find
    only_for: str  # if set, the finder is not asked, and reports nothing, while that rule is off
    if_model_has: frozenset[str]  # one of these operators; most models then skip most finders


# Nothing is huge without one of these, or without a division by something tiny.
GROWING = ("Exp", "Expm1", "Cosh", "Sinh", "Pow")
DIVIDING = ("Div", "Reciprocal", "Pow")

RULES: dict[str, RuleInfo] = {}
FINDERS: dict[str, list[Finder]] = defaultdict(list)  # by root operator, in the order asked


def rule(name: str, identity: str, breaks: str, *, default: bool = True) -> RuleInfo:
    RULES[name] = RuleInfo(name, identity, breaks, default)
    return RULES[name]


def finds(
    *roots: str, only_for: RuleInfo | None = None, if_model_has: Iterable[str] = ()
) -> Callable[[Find], Find]:
    def register(find: Find) -> Find:
        finder = Finder(find, only_for.name if only_for else "", frozenset(if_model_has))
        for op in roots:
            FINDERS[op].append(finder)
        return find

    return register


def _checked(root: Value, term: Term) -> Term:
    if divides_out_its_own_error(term):
        raise Unsupported(
            "both sides of its division depend on one probability, one of them through operators "
            "that have no stable form"
        )
    return filled(term, root)


def stable_value(root: Value, term: Term) -> Value:
    """The term, computed safely in the root's shape."""
    return evaluator_for(root, term).value(_checked(root, term))


def stable_log(root: Value, term: Term) -> Value:
    """The term's logarithm, computed safely in the root's shape."""
    return evaluator_for(root, term).log(_checked(root, term))


def one_of(*values: Value) -> Callable[[Value], bool]:
    return lambda value: value in values
