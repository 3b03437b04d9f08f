"""a - b, where the model holds it as a tensor and has rounded it away in a or b."""

from __future__ import annotations

import itertools

from onnx_stable._graph.memo import memoized
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.steps import step_between
from onnx_stable.rewriters.algebra.terms import Term
from onnx_stable.rewriters.spellings import Multiple, multiple, products, sums

_MOST_READINGS = 6


@memoized
def increment_of(first: Term, second: Term) -> Multiple | None:
    """d, for exp(x + d) and exp(x). If each has an addend of its own, neither is likely tiny."""
    if len(first.exponent) != 1 or len(second.exponent) != 1:
        return None
    a, b = (_scaled(multiple(x), weight) for x, weight in (*first.exponent, *second.exponent))
    for ours, theirs in itertools.product(sums(a)[:_MOST_READINGS], sums(b)[:_MOST_READINGS]):
        if ours.constant * a.scale != theirs.constant * b.scale:
            continue
        parts = [_scaled(part, weight * a.scale) for weight, part in ours.parts]
        parts += [_scaled(part, weight * -b.scale) for weight, part in theirs.parts]
        present = {(part.scale, part.identity) for part in parts}
        left = [part for part in parts if (-part.scale, part.identity) not in present]
        if len(left) == 1 < len(parts):
            return left[0]
        if len(left) == 2 and (step := _of_neighbours(*left)):
            return step
    return None


def roots_of(first: Term, second: Term) -> tuple[float, Value, Value] | None:
    """k, u and v, for exp(k u^2) and exp(k v^2), as two normal densities are."""
    found = [_as_square(x, weight) for x, weight in (*first.exponent, *second.exponent)]
    match found:
        case [(k, u), (other, v)] if k == other and len(first.exponent) == 1:
            return k, u, v
    return None


def _as_square(x: Value, weight: float) -> tuple[float, Value] | None:
    whole = multiple(x)
    for constant, parts, _ in products(whole):
        if len(parts) == 1 and parts[0][0] == 2 and not parts[0][1].moves:
            return weight * whole.scale * constant, parts[0][1].core
    return None


def _scaled(part: Multiple, weight: float) -> Multiple:
    return part._replace(scale=part.scale * weight)


def _of_neighbours(a: Multiple, b: Multiple) -> Multiple | None:
    """Two prefix sums, of which one has a term more."""
    if a.scale != -b.scale or a.identity != b._replace(core=a.core).identity:
        return None
    for later, earlier in ((a, b), (b, a)):
        if step := step_between(later.core, earlier.core):
            return Multiple(later.scale, step, later.moves)
    return None
