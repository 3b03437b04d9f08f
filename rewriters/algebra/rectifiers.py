"""Terms that a test of their own sign switches on or off, as in where(d < 0, 0, d).

The test has the model's own d, which may have underflowed or cancelled to 0. Beside it, an exact d
would come through with the wrong sign.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx_stable._analysis.safeguards import readers_of
from onnx_stable._graph.constants import split_constant, uniform
from onnx_stable._graph.operators import CASTING, COMPARING
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.cancelling import may_lose_digits
from onnx_stable.rewriters.algebra.terms import Term, is_nonnegative

_NEARLY_ZERO = 1e-3
_Read = Callable[[Value], Term]


def decision_behind(switch: Value) -> Value:
    while True:
        split = split_constant(switch) if switch.op == "Sub" else None
        if not (split or switch.op in CASTING or switch.op == "Not"):
            return switch
        switch = split[1] if split else switch.inputs[0]


def _tested(decision: Value) -> list[Value]:
    """What it tells the sign of."""
    if decision.op not in COMPARING and decision.op != "Sign":
        return []
    numbers = {x: uniform(x) for x in decision.inputs}
    sides = [x for x, number in numbers.items() if number is None or abs(number) >= _NEARLY_ZERO]
    gaps = (x for x in readers_of(sides[0]) if x.op == "Sub") if len(sides) == 2 else ()
    return sides if len(sides) == 1 else [x for x in gaps if {*x.inputs} == {*sides}]


def rectified(value: Value, read: _Read) -> Term | None:
    """For a choice or a product: d, if it switches a multiple of d by the sign of d."""
    is_choice = value.op == "Where"
    for switch in value.inputs[:1] if is_choice else value.inputs:
        arms = [x for x in value.inputs if x is not switch]
        for gap in map(read, _tested(decision_behind(switch))):
            signed = [atom for atom, _ in gap.factors if not is_nonnegative(atom)]
            if gap.is_exponential and any(read(x).power_of(a) % 2 for x in arms for a in signed):
                return gap
    return None


def hides_a_lost_sign(value: Value, read: _Read) -> bool:
    """Not even a mended test would know it, so the value is taken as it is, like relu(d)."""
    gap = rectified(value, read)
    return gap is not None and may_lose_digits(gap, True)
