"""What a site owes to the nodes around it, so that fixing it never makes the model worse."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from typing import NamedTuple

from onnx_stable._analysis.facts import facts
from onnx_stable._analysis.safeguards import readers_of, results_of
from onnx_stable._build.builder import builder_of
from onnx_stable._graph.constants import is_fixed, split_constant
from onnx_stable._graph.dtypes import BOOL, is_float
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import (
    COMPARING,
    EXPONENTIAL,
    KEEPING_SMALL,
    POINTWISE,
    REDUCING,
    SCALING,
    SELECTING,
)
from onnx_stable._graph.values import Value
from onnx_stable._graph.walks import downstream, walk
from onnx_stable.rewriters.algebra.doubts import UNKNOWN_ERROR, magnifies_an_unknown_error
from onnx_stable.rewriters.algebra.reading import (
    LOGARITHMS,
    follows_exponential,
    is_read_through,
    log_argument,
    read,
)
from onnx_stable.rewriters.algebra.rounding import divides_out_its_own_error, is_coarse
from onnx_stable.rewriters.algebra.sites import CANCELLING_ERRORS, DIVIDING, value_fix
from onnx_stable.rewriters.algebra.terms import LogisticGap, NormalGap, Term
from onnx_stable.rewriters.explog.differences import differences_from
from onnx_stable.rewriters.explog.logs import is_log_site
from onnx_stable.rewriters.explog.neighbours import (
    LOST_BASE,
    POOLING,
    POWERS,
    is_magnified_with_a_site,
    is_site,
    sites_behind,
    weights_a_log_site,
)
from onnx_stable.rewriters.explog.ratios import value_site
from onnx_stable.rewriters.explog.remainders import REMAINDERS
from onnx_stable.rewriters.explog.zeros import excess_beside_its_logarithm, has_a_common_zero
from onnx_stable.rewriters.rule import Example, Fix, Hold, Rule, finds
from onnx_stable.rewriters.spellings import multiple

_MOST_VISITED, _MOST_FOLLOWED, _MOST_STEPS, _MOST_HELD = 256, 16, 4, 64
_ORIGINS = ("Sigmoid", "Sub", "Add")
_ENDS_OF_A_BIN = ("Add", "Erf", "Sigmoid", "Tanh")
_FOLLOWING = POINTWISE | SELECTING | REDUCING
_FORMULA = (_FOLLOWING | {"Concat", "CumSum", "MatMul", "Pad", "Trilu"}) - EXPONENTIAL
_MEETING = COMPARING | {"Add", "Div", "Max", "Min", "Sub"}


class _Trace(NamedTuple):
    """One way in which a value depends on a probability."""

    is_stable: bool  # a site recomputes it from the logits
    is_log: bool
    can_be_absorbed: bool  # a site further on may yet read through it


def _descendants(source: Value) -> Iterator[Value]:
    """Each after those that it is made from."""
    waiting, seen = [(source.serial, source)], {source}
    while waiting and len(seen) < _MOST_VISITED:
        _, value = heapq.heappop(waiting)
        yield value
        for result in (each for node in value.readers for each in node.outputs):
            if result.same is result and result not in seen:
                seen.add(result)
                heapq.heappush(waiting, (result.serial, result))


def _is_output(value: Value) -> bool:
    return value.scope is not None and any(each.same is value for each in value.scope.outputs)


def _is_complement(value: Value) -> bool:
    """1 - p or 1 + erf(x), told at a glance, which spares reading every sum of the model."""
    split = split_constant(value) if any(x.op not in ("", "Exp") for x in value.inputs) else None
    return bool(split and abs(split[0]) in (0.5, 1) and split[1].op != "Exp")


def _is_a_bin(value: Value) -> bool:
    """cdf(b) - cdf(a). Most differences are told from one at a glance."""
    is_open = value.op == "Sub" and all(multiple(x).core.op in _ENDS_OF_A_BIN for x in value.inputs)
    return is_open and isinstance(read(value).sole, LogisticGap | NormalGap)


def _is_shared(p: Value) -> bool:
    """By itself, or once scaled, moved or joined with its like, as 1 + erf(x) is halved."""
    if len(p.readers) == 1 and p.op != "Sigmoid" and not _is_complement(p):
        return False
    for _ in range(_MOST_STEPS):
        if len(p.readers) != 1:
            return bool(p.readers)
        (node,) = p.readers
        if node.op in LOGARITHMS or not node.outputs:
            return False
        is_joined = any(x.tensor is None and not is_read_through(x) for x in node.inputs)
        if is_joined and node.op not in ("Div", "Mul"):
            return False
        p = node.outputs[0].same
    return False


def _meets_its_stable_twin(p: Value) -> bool:
    """Does p, as the runtime has it, meet a site's exact p? Then their errors no longer cancel."""
    traces = {p: {_Trace(False, False, True)}}
    for value in _descendants(p):
        if value is p:
            continue
        found = {trace for each in value.inputs for trace in traces.get(each, ())}
        is_mended = is_site(value)
        is_open = is_mended or is_read_through(value)
        traces[value] = found = {
            _Trace(
                trace.is_stable or (is_mended and trace.can_be_absorbed),
                value.op in LOGARITHMS or (trace.is_log and value.op != "Exp"),
                trace.can_be_absorbed and is_open,
            )
            for trace in found
        }
        is_mixed = any(a.is_stable > b.is_stable for a in found for b in found if a[1] == b[1])
        if is_mixed and (not is_open or _is_output(value)):
            return True
        if value.dtype == BOOL:  # no error gets through a comparison, so none cancels after it
            found.clear()
    return False


def _is_origin(p: Value) -> bool:
    """Is it where the runtime loses a probability's digits?"""
    if p.op not in _ORIGINS or not follows_exponential(p) or not is_coarse(p):
        return False
    return p.op == "Sigmoid" or _is_a_bin(p) or any(read(each).is_constant for each in p.inputs)


def _argument(value: Value) -> list[Value]:
    """The one tensor that the value is a function of, element by element, if there is one."""
    varying = {each for each in value.inputs if is_float(each) and not is_fixed(each)}
    is_function = value.op in _FOLLOWING and value.op not in EXPONENTIAL and is_float(value)
    return [*varying] if is_function and len(varying) == 1 else []


def _counterparts(p: Value) -> Iterator[Value]:
    """For f(p), compared with or taken from an f(q): the values from q to f(q)."""

    def results(value: Value) -> list[Value]:
        return [each for each in readers_of(value) if _argument(each) and not is_site(each)]

    def functions(chain: list[Value]) -> set[str]:
        """Logarithms are alike, whatever kind of probability each is of."""
        ops = {each.op for each in chain}
        return {"Log"} if ops.intersection(LOGARITHMS) else ops & EXPONENTIAL

    for value in walk([p], results, _MOST_FOLLOWED):
        for meeting in (each for each in readers_of(value) if each.op in _MEETING):
            chains = [walk([each], _argument, _MOST_FOLLOWED) for each in meeting.inputs]
            is_sum = meeting.op == "Add" and all(multiple(x).scale > 0 for x in meeting.inputs)
            if not is_sum and all(functions(each) == functions(chains[0]) for each in chains):
                yield from (each for chain in chains if p not in chain for each in chain)


def _must_be_exact(p: Value) -> bool:
    """Probabilities that meet have errors that are alike, so one being exact obliges the others."""
    met = walk([p], lambda each: _counterparts(each) if _is_origin(each) else (), _MOST_VISITED)
    return (
        is_magnified_with_a_site(p)
        or weights_a_log_site(p)
        or any(
            is_site(each)
            or (_is_origin(each) and _is_shared(each) and _meets_its_stable_twin(each))
            for each in met
        )
    )


@Rule(
    "shared-probability",
    "sigmoid(x), 1 - p, a power or a difference that a site's result meets -> mended with it",
    "its error cancelled in the naive graph, as in p * relu(w / p), and beside a fix would not",
    fixes=Example("Sigmoid(x) * Relu(w / Sigmoid(x))", w=[1, 2], x=[-20, 3]),
    leaves="Sigmoid(x) * Relu(w * Sigmoid(x))",
    finders=(excess_beside_its_logarithm, *POWERS, *REMAINDERS),
)
@finds(*_ORIGINS)
def shared_probability(root: Value) -> Fix | None:
    p = root.same
    is_worth_asking = p.op == "Sigmoid" or _is_complement(p) or _is_a_bin(p) or _is_shared(p)
    if not is_worth_asking or not _is_origin(p) or not _must_be_exact(p):
        return None
    return value_fix(root, read(root))


@memoized
def _term_of_site(root: Value) -> Term | None:
    if root.op in LOGARITHMS:
        return log_argument(root) if is_log_site(root) else None
    return value_site(root)


def _formula_with_an_unknown_error(root: Value) -> list[Value]:
    term = _term_of_site(root)
    is_held = term and magnifies_an_unknown_error(term, root.op in LOGARITHMS)
    return _whole_formula(root) if is_held else []


def _formulas_beside_a_lost_logarithm(root: Value) -> list[Value]:
    """Its -inf, beside one that is mended, would make 0 of a quotient or of a sigmoid."""
    x = root.inputs[0]
    multiples = results_of(root, SCALING | POOLING, _MOST_STEPS)
    quotients = [
        y for each in multiples for y in readers_of(each) if y.op == "Div" and y.inputs[1] is each
    ]
    meetings = [
        each
        for each in (*quotients, *differences_from(root))
        if any(sites_behind(y) for y in each.inputs if y not in multiples)
    ]
    is_lost = meetings and facts(x).low <= 0 and magnifies_an_unknown_error(read(x), True)
    return [part for each in meetings for part in _whole_formula(each)] if is_lost else []


def _formula_whose_errors_cancel(root: Value) -> list[Value]:
    term = _term_of_site(root)
    return _whole_formula(root) if term and divides_out_its_own_error(term) else []


def _formula_with_a_common_zero(root: Value) -> list[Value]:
    return _whole_formula(root) if has_a_common_zero(root) else []


def _whole_formula(root: Value) -> list[Value]:
    """A part that was mended would turn the rest's infinity into a wrong number."""

    def operands(value: Value) -> tuple[Value, ...]:
        is_undone = value.op == "Exp" and builder_of(value).is_site(value.inputs[0])
        is_sloped = value.op in KEEPING_SMALL and read(value.inputs[0]).is_exponential
        return value.inputs if value.op in _FORMULA or is_undone or is_sloped else ()

    parts = walk([root, *differences_from(root)], operands, _MOST_HELD)
    # Nor may a later site read it beside another spelling of one of those parts.
    later = downstream([root], lambda x: x.op in _FORMULA, _MOST_FOLLOWED)
    shared = {x for x in parts if x is not root and follows_exponential(x)}
    meetings = (x for x in later if x is not root and not shared.isdisjoint(x.inputs))
    parts += downstream(meetings, lambda x: x.op in _FORMULA, _MOST_FOLLOWED)
    # A site that reads through the root, or through a held probability, would mend that too.
    inexact = [root, *(x for x in parts if is_coarse(x))]
    return parts + downstream(
        inexact, lambda x: x.op in _FORMULA and is_read_through(x), _MOST_HELD
    )


_HELD_ROOTS = frozenset([*DIVIDING, "Mul", *LOGARITHMS])
UNMENDABLE = (
    Hold(_formula_whose_errors_cancel, _HELD_ROOTS, CANCELLING_ERRORS),
    Hold(_formula_with_an_unknown_error, _HELD_ROOTS, f"its formula takes {UNKNOWN_ERROR}"),
    Hold(
        _formulas_beside_a_lost_logarithm, frozenset(["Log"]), f"its formula takes {UNKNOWN_ERROR}"
    ),
    Hold(
        _formula_with_a_common_zero,
        frozenset(["Div", "Mul"]),
        "both sides of its division reach 0 together, and their errors cancel only as written",
    ),
    LOST_BASE,
)
RULES = (shared_probability,)
