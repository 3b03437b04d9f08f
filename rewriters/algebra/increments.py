"""a - b, where the model holds it as a tensor and has rounded it away in a or b."""

from __future__ import annotations

import itertools

from onnx_stable._graph.memo import memoized
from onnx_stable.rewriters.algebra.steps import step_between
from onnx_stable.rewriters.algebra.terms import Term
from onnx_stable.rewriters.spellings import Multiple, multiple, sums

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
