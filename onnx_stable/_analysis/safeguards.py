"""Recognises arithmetic that already guards its own range or rounding, whoever wrote it.

Taken alone, `log(1 + e)` or `m * exp(s - shift)` looks naive. What makes it safe is around it: the
rounding error is added back, or the shift was measured. Rules neither start nor read through such
a value.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator

from onnx_stable._analysis.facts import facts
from onnx_stable._analysis.idioms import (
    as_excess,
    as_selection,
    extreme_of,
    is_unless_nan,
    offset_of,
    shared_maximum,
    without_casts,
)
from onnx_stable._graph import ports
from onnx_stable._graph.constants import split_constant, uniform
from onnx_stable._graph.dtypes import FLOAT16, is_float
from onnx_stable._graph.formats import largest, smallest_normal
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import CASTING, COMPARING, MULTIPLYING, RESHAPING
from onnx_stable._graph.values import Context, Value
from onnx_stable._graph.walks import walk

_MOST_VISITED = 48
_LEAST_SERIES_EDGE = 0.02  # below it, float32's exp(x) - 1 is off by more than 1e-5
_CARRYING = RESHAPING | CASTING | {"Expand", "Neg", "Clip", "Min", "Max", "Where", "Transpose"}
_LIMITING = CASTING | {"Clip", "Min", "Max", "Where", "Neg"}  # old opsets spell Clip with these
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_MEASURING = _CARRYING | {"Add", "Sub", "Abs", "ReduceMax", "ReduceMin"}
_DECIDING = (
    RESHAPING | CASTING | COMPARING | {*_ARITHMETIC, "Not", "And", "Or", "Where", "ReduceSum"}
)


@memoized
def is_safeguarded(value: Value) -> bool:
    tests = _TESTS.get(value.op, ())
    return any(test(value) for test in tests) or is_a_fallback(value)


def is_a_fallback(value: Value) -> bool:
    return value.same in _fallbacks(value.graph)


def readers_of(value: Value) -> Iterator[Value]:
    """The first output of each node that reads it, past any Casts."""
    for node in value.same.readers:
        for result in node.outputs[:1]:
            if result.op in CASTING:
                yield from readers_of(result) if result.inputs[0] is value.same else ()
            elif result.same is result:
                yield result


def results_of(start: Value, ops: Container[str], limit: float = _MOST_VISITED) -> list[Value]:
    """The value, and what these operators make of it."""
    return results_that(start, lambda result: result.op in ops, limit)


def results_that(start: Value, passes: Callable[[Value], object], limit: float) -> list[Value]:
    """The value, and what is made of it as far as each result passes the test."""

    def results(value: Value) -> Iterator[Value]:
        return filter(passes, (each.same for node in value.readers for each in node.outputs))

    return walk([start.same], results, limit)


def _upstream(start: Value, through: Container[str]) -> list[Value]:
    def operands(value: Value) -> Iterable[Value]:
        inputs = [source for _, source in ports.sources(value)] or value.inputs
        return filter(is_float, inputs)

    return walk([start], lambda each: operands(each) if each.op in through else (), _MOST_VISITED)


def _offset(value: Value, by: float) -> Value | None:
    """x, if the value is x + by."""
    return next((each for each in value.inputs if offset_of(value, each) == by), None)


# Rounding that is put back


def _reads_back_rounding(value: Value) -> bool:
    """(1 + e) - 1, which is meant to differ from e."""
    total = _offset(value, -1)
    return total is not None and _offset(_unsigned(total), 1) is not None


def _unsigned(value: Value) -> Value:
    return value.inputs[0] if value.op == "Abs" else value


def _addends_beside(value: Value) -> Iterator[Value]:
    for reader in readers_of(value):
        if reader.op in ("Add", "Sub"):
            yield from (each for each in reader.inputs if each is not value)


def _is_corrected_log(value: Value) -> bool:
    """log(1 + e) with a series in its place near 0, or plus its rounding, if e cannot overflow."""
    total = _unsigned(value.inputs[0])
    split = split_constant(total) if total.op in ("Add", "Sub") else None
    if split and split[1].op == "Exp" and facts(total).high > largest(total.dtype):
        return False
    return (split is not None and gives_way_near_zero(value)) or any(
        any(map(_reads_back_rounding, _upstream(other, ("Div", "Sub"))))
        for other in _addends_beside(value)
    )


def _feeds_corrected_logs(value: Value) -> bool:
    readers = [*readers_of(value)] if _offset(value, 1) else []
    readers = [each for r in readers for each in (readers_of(r) if r.op == "Abs" else [r])]
    return bool(readers) and all(each.op == "Log" and is_safeguarded(each) for each in readers)


def _far_arm(choice: Value) -> Value | None:
    """b, for Where(abs(x) < c, a, b) or the same as a blend."""
    test, _, far = as_selection(choice) or (choice, None, None)
    is_near_zero = test.op == "Less" and test.inputs[0].op == "Abs"
    return far if is_near_zero and (uniform(test.inputs[1]) or 0) >= _LEAST_SERIES_EDGE else None


def gives_way_near_zero(value: Value) -> bool:
    readers = (each for each in readers_of(value) if each not in _fallbacks(value.graph))
    choices = [x for r in readers for x in ((r.op == "Mul" and [*readers_of(r)]) or [r])]
    return bool(choices) and all(_far_arm(each) is value.same for each in choices)


def _blends_a_series(total: Value) -> bool:
    """Its series reads x within the edge alone, so no infinity meets the 0 that hides it."""
    test, near, _ = as_selection(total) or (total, total, None)
    if near is total or not _far_arm(total):
        return False
    x = test.inputs[0].inputs[0]
    ends = (each for each in _upstream(near, _ARITHMETIC) if each.op in _LIMITING)
    return any(x in _upstream(end, _LIMITING) for end in ends)


def _only_serves_near_zero(quotient: Value) -> bool:
    """x / y, as a part of the series in Where(abs(x) < c, series, ...)."""
    x = quotient.inputs[0]
    x = x.inputs[0] if x.op == "Neg" else x
    sizes = [each for each in readers_of(x) if each.op == "Abs"] if x.tensor is None else []
    for test in (each for size in sizes for each in readers_of(size) if each.op == "Less"):
        for choice in readers_of(test) if 0 < (uniform(test.inputs[1]) or 0) <= 1 else ():
            series = _upstream(choice.inputs[1], _ARITHMETIC) if choice.op == "Where" else []
            if quotient in series and {*readers_of(quotient)} <= {*series, choice}:
                return True
    return False


def _has_its_limit_at_zero(quotient: Value) -> bool:
    """f(x) / x or its inverse, in Where(abs(x) < tiny, 1, ...). Both sides must read one x."""
    choices = [*readers_of(quotient)]
    if len(choices) != 1 or choices[0].op != "Where" or uniform(choices[0].inputs[1]) != 1:
        return False
    test = choices[0].inputs[0]
    is_tiny = test.op == "Less" and uniform(test.inputs[1]) == smallest_normal(quotient.dtype)
    return is_tiny and test.inputs[0].op == "Abs" and test.inputs[0].inputs[0] in quotient.inputs


def _is_fitted_log1p(quotient: Value) -> bool:
    """e / (1 + e * r(e)), for e = exp(-abs(x)) and a rational r."""
    e, rest = quotient.inputs[0], _offset(quotient.inputs[1], 1)
    if not (e.op == "Exp" and rest and rest.op == "Mul" and e in rest.inputs):
        return False
    return facts(e).high <= 1 and any(each.op == "Div" for each in _upstream(rest, _ARITHMETIC))


def _feeds_fitted_atanh(gap: Value) -> bool:
    """s - g, read only by (s - g) / (2 + (s + g)), for two exponentials of at most 1."""
    if any(each.op != "Exp" or facts(each).high > 1 for each in gap.inputs):
        return False
    totals = [each.op == "Div" and _offset(each.inputs[1], 2) for each in readers_of(gap)]
    return bool(totals) and all(
        x and x.op == "Add" and {*x.inputs} == {*gap.inputs} for x in totals
    )


def _is_corrected_difference(value: Value) -> bool:
    """exp(x) - 1, with a series in its place near 0, or plus a Newton step from log(exp(x))."""
    power = _offset(value, -1)
    if power is None:
        return False
    steps = (x for other in _addends_beside(value) for x in _upstream(other, ("Mul",)))
    return gives_way_near_zero(value) or any(
        each.op == "Log" and power in _upstream(each.inputs[0], ("Clip", "Min", "Max", "Neg"))
        for step in steps
        if step.op == "Sub"
        for each in step.inputs
    )


# Ranges that are measured


def _is_log_of_magnitude(value: Value) -> bool:
    sizes = _upstream(value.inputs[0], _LIMITING) if value.op == "Log" else ()
    return any(each.op == "Abs" for each in sizes)


def _is_measured_size(value: Value) -> bool:
    """A maximum, or the logarithm of a magnitude."""
    return any(
        each.op in ("ReduceMax", "ReduceMin", "Max", "Min")
        or (each.op == "Where" and extreme_of(each))
        or _is_log_of_magnitude(each)
        for each in _upstream(value, _CARRYING | {"Add", "Sub", "If", "Slice", "ReduceSum"})
    )


def _is_rescaled(power: Value) -> bool:
    """Its exponent is shifted by the whole part of a size that the graph has measured."""
    parts = _upstream(power.inputs[0], _CARRYING | {"Add", "Sub", "Mul", "ReduceSum", "Gather"})

    def is_a_size(x: Value) -> bool:
        is_own = x in parts or any(offset_of(x, part) == 0.5 for part in parts)  # to the nearest
        return is_own or _is_measured_size(x)

    shifts = [each for each in parts if each.op == "Floor" and is_a_size(each.inputs[0])]
    return bool(shifts) and not any(_leaves_too_much(shift, power.dtype) for shift in shifts)


def _leaves_too_much(shift: Value, dtype: int) -> bool:
    """A shift that spares ordinary sizes may spare more than half precision holds."""
    tests = (each for size in readers_of(shift.inputs[0]) for each in readers_of(size))
    return dtype == FLOAT16 and any(found and found[1] > 8 for found in map(as_excess, tests))


def _is_applied_in_parts(power: Value) -> bool:
    """m * h * h for h = exp(s / 2) with s or h limited, or exp(clip(s)) beside the remainder."""
    x = power.inputs[0]
    if x.op in ("Clip", "Min", "Max"):
        remainders = (each for each in readers_of(x) if each.op == "Sub" and each.inputs[1] is x)
        return any(each.inputs[0] in _upstream(x, _CARRYING) for each in remainders)
    split = split_constant(x) if x.op == "Mul" else None
    if split is None or abs(split[0]) > 0.5:
        return False
    is_limited = any(
        each.op in ("Clip", "Min", "Max") for each in _upstream(split[1], ("Sub", "Neg"))
    )
    return any(
        again.op == "Mul" and part in again.inputs
        for part in [power] * is_limited + [r for r in readers_of(power) if r.op == "Clip"]
        for once in readers_of(part)
        if once.op == "Mul"
        for again in readers_of(once)
    )


def _rescales_running_sum(power: Value) -> bool:
    """exp(level - max(level, other)), for a level that a loop carries."""
    peak = shared_maximum(power.inputs[0])
    return peak is not None and any(each.node is None and each.address[0] for each in peak.inputs)


def _has_a_fallback(value: Value) -> bool:
    """A choice between it and the same operation on an operand of another size."""
    arms = [each.inputs[1:] for each in readers_of(value) if each.op == "Where"]
    return any(a.op == b.op and _is_rescaled_copy(a, b) for a, b in arms)


@memoized
def _fallbacks(graph: Context) -> set[Value]:
    """The values that stand behind another way to a result, and all that only they need."""
    if not {"Abs", "Where"} <= graph.operators:
        return set()
    found = {without_casts(each.inputs[1]) for each in graph.live if is_unless_nan(each)}
    needed = {value.same for value in graph.live} if found else set()
    for value in sorted(needed, key=lambda value: -value.serial):
        is_inner = value.scope and value not in value.scope.outputs
        readers = needed.intersection(readers_of(value)) if is_inner else set()
        if readers and readers <= found:
            found.add(value)
    return found


def _size_decides_a_branch(product: Value) -> bool:
    """An If passes the product on, and takes another way where it comes out too small."""
    sizes = [each for each in readers_of(product) if each.op == "Abs"]
    sizes += [product] if product.op == "CumSum" and product.inputs[0].op == "Exp" else []
    readers = (node for size in sizes for x in results_of(size, _DECIDING) for node in x.readers)
    bodies = (body for node in readers if node.op == "If" for body in node.bodies.values())
    return any(each.same is product.same for body in bodies for each in body.outputs)


def _is_rescaled_copy(small: Value, naive: Value) -> bool:
    return bool(naive.inputs) and naive.inputs[0] in small.inputs[0].inputs


def is_scaled_by_its_size(value: Value) -> bool:
    return value.op in ("Div", "Reciprocal") and _is_measured_size(value.inputs[-1])


def _has_safeguarded_factor(product: Value) -> bool:
    """The factor was chosen to bring the other into range."""
    factors = (each.inputs[0] if each.op == "Clip" else each for each in product.inputs)
    return any(each.op == "Exp" and is_safeguarded(each) for each in factors)


def _only_measures(logarithm: Value) -> bool:
    """It decides a shift or a branch and nothing else, for which its rough size is enough."""
    if not _is_log_of_magnitude(logarithm):
        return False
    found = results_of(logarithm, _MEASURING)
    ends = {node.op for value in found for node in value.readers} - _MEASURING
    is_kept = any(value.scope and value in value.scope.outputs for value in found)
    is_whole = len(found) < _MOST_VISITED and not is_kept
    return is_whole and "Floor" in ends and ends <= {"Floor", "Shape", *COMPARING}


_TESTS: dict[str, tuple[Callable[[Value], bool], ...]] = {
    **dict.fromkeys(MULTIPLYING, (_has_a_fallback,)),
    **dict.fromkeys(("MatMul", "Gemm", "CumSum"), (_size_decides_a_branch,)),
    "Div": (_only_serves_near_zero, _is_fitted_log1p, _has_its_limit_at_zero),
    "Mul": (_has_safeguarded_factor,),
    "Add": (
        _reads_back_rounding,
        _feeds_corrected_logs,
        _is_corrected_difference,
        _blends_a_series,
    ),
    "Sub": (_reads_back_rounding, _is_corrected_difference, _feeds_fitted_atanh),
    "Log": (_is_corrected_log, _only_measures),
    "Exp": (_is_applied_in_parts, _is_rescaled, _rescales_running_sum),
}
