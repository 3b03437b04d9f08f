"""Naive powers and numerators that a site's result meets, and that fail where it now holds.

Left as they are, they would make a plausible number of what was NaN, or spoil a right 0 ^ 0.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnx_stable._analysis.safeguards import is_safeguarded, readers_of, results_of, results_that
from onnx_stable._build.builder import builder_of, exp, is_number, where
from onnx_stable._graph.constants import is_fixed, uniform
from onnx_stable._graph.dtypes import is_float
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import ADDITIONS, EXPONENTIAL, KEEPING_SMALL, MOVING, SCALING
from onnx_stable._graph.values import Value
from onnx_stable._graph.walks import upstream, walk
from onnx_stable.rewriters.algebra.doubts import doubt_in
from onnx_stable.rewriters.algebra.reach import Degree
from onnx_stable.rewriters.algebra.reading import (
    LOGARITHMS,
    follows_exponential,
    is_read_through,
    read,
    whole,
)
from onnx_stable.rewriters.algebra.rounding import (
    adds_up_groups,
    can_vanish,
    inexact_sources,
    is_coarse,
    is_epsilon_added,
    needs_its_digits_near_zero,
)
from onnx_stable.rewriters.algebra.sites import reach_at, stable_log, value_fix
from onnx_stable.rewriters.explog.logs import is_log_site
from onnx_stable.rewriters.explog.ratios import is_a_root, value_site
from onnx_stable.rewriters.half.large_results import Source, carried
from onnx_stable.rewriters.rule import Fix, Hold, finds
from onnx_stable.rewriters.spellings import multiple

_NEARBY = 12
POOLING = frozenset(["ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"])
_GATHERING = POOLING | MOVING | {"CumSum", "Exp", "ReduceProd", "TopK"}
_KEEPING_SIZE = SCALING | POOLING | KEEPING_SMALL | {"Clip", "Max", "Min"}
_POWERS = ("Pow", "Sqrt")
_ARITHMETIC = SCALING | {"Add", "Clip", "Max", "Min", "Pow", "Relu", "Sqrt", "Sub", "Sum"}
_WEIGHING = _ARITHMETIC | POOLING | MOVING


def is_site(value: Value) -> bool:
    return (is_log_site(value) or value_site(value) is not None) and not is_safeguarded(value)


@memoized
def sites_behind(value: Value) -> list[Value]:
    """Those of which the value is made, with no layer in between."""

    def operands(each: Value) -> list[Value]:
        is_passed = each.op in _ARITHMETIC or each.op in _GATHERING or adds_up_groups(each)
        return [*filter(follows_exponential, each.inputs)] if is_passed else []

    return [each for each in walk([value], operands, _NEARBY) if is_site(each)]


def _meets_a_site(value: Value) -> bool:
    return any(map(sites_behind, results_of(value, _ARITHMETIC, _NEARBY)))


def is_magnified_with_a_site(p: Value) -> bool:
    """Is it in a quotient with a site's result, or times one and then magnified, as by a root?"""

    def magnifies_it(product: Value) -> bool:
        if product.op == "Div" and can_vanish(product.inputs[1]):
            above, below = product.inputs
            return bool(sites_behind(below) or (below in found and sites_behind(above)))
        is_joined = product.op in ("Max", "Min", "Mul") and any(map(sites_behind, product.inputs))
        return is_joined and needs_its_digits_near_zero(product)

    found = results_that(p, lambda x: x.op in _KEEPING_SIZE or is_epsilon_added(x), _NEARBY)
    return any(magnifies_it(each) for each in found if not is_site(each))


def _is_of_a_log_site(value: Value) -> bool:
    def factors(each: Value) -> Iterable[Value]:
        is_of_logs = each.op in ADDITIONS and any(x.op in LOGARITHMS for x in each.inputs)
        return each.inputs if each.op in SCALING | POOLING | MOVING or is_of_logs else ()

    return any(x.op in LOGARITHMS and is_site(x) for x in walk([value], factors, _NEARBY))


def weights_a_log_site(p: Value) -> bool:
    """Then the logarithm multiplies its error. An activation, like x * sigmoid(x), stays."""

    def is_its_argument(x: Value) -> bool:
        return multiple(x).core in upstream([p], limit=2 * _NEARBY)

    def results(value: Value) -> Iterator[Value]:
        for each in readers_of(value):
            others = (x for x in each.inputs if is_float(x) and not is_fixed(x))
            plain = [x for x in others if not follows_exponential(x)]
            is_weighted = each.op in SCALING and not any(map(is_its_argument, plain))
            if (is_weighted or not plain) and each.op in _WEIGHING and not is_site(each):
                yield each

    return any(
        other is not weight and _is_of_a_log_site(other) and can_vanish(weight)
        for weight in walk([p], results, _NEARBY)
        for product in readers_of(weight)
        if product.op in ("Einsum", "MatMul", "Mul") and not is_site(product)
        for other in product.inputs
    )


def _is_power_by_a_tensor(root: Value) -> bool:
    return root.op == "Pow" and is_float(root.inputs[1]) and not is_fixed(root.inputs[1])


@finds(*_POWERS, if_model_has=EXPONENTIAL)
def _power_beside_a_site(root: Value) -> Fix | None:
    base = root.inputs[0]
    if not is_read_through(base) or not (term := read(base)).is_exponential:
        return None
    if _is_power_by_a_tensor(root):
        is_lost = reach_at(base).worst is Degree.BADLY and not doubt_in(term, True)
        is_open = is_lost and builder_of(root).has("Where") and _meets_a_site(root)
        return Fix(lambda: _raised(root), is_read_through) if is_open else None
    if not is_a_root(root) or reach_at(base).small is not Degree.BADLY:
        return None
    # The square root of what has underflowed is still nothing, but a higher root is not.
    is_shown = is_coarse(base) or (root.op == "Pow" and 0 < (uniform(root.inputs[1]) or 0) < 0.5)
    is_open = is_shown and is_read_through(root) and _meets_a_site(root)
    return value_fix(root, read(root)) if is_open else None


def _raised(root: Value) -> Value:
    """A base that is negative, or a product of 0 and infinity, is left to the operator."""
    base, builder = root.inputs[0], builder_of(root)
    size = stable_log(base, whole(base))
    power = builder.cast(root.inputs[1], size.dtype)
    own = builder.op("Pow", builder.cast(base, size.dtype), power)
    is_far = (abs(size) > 1) & is_number(power * size)  # OpenVINO's Exp of a NaN is infinite
    return where(is_far, exp(power * size), own)


def _exponent_of_a_lost_base(root: Value) -> list[Value]:
    if not _is_power_by_a_tensor(root) or not follows_exponential(base := root.inputs[0]):
        return []
    is_lost = any(inexact_sources(base)) and can_vanish(base)
    is_sharpened = reach_at(base).worst is Degree.UNDER_LOG and not can_vanish(root.inputs[1])
    is_held = is_lost and not is_sharpened and not _power_beside_a_site.find(root)
    if not is_held or not (held := sites_behind(root.inputs[1])):
        return []
    # Once mended by an opt-in rule, these would hide from a second rewrite that they underflow.
    tails = (x for x in upstream([base], limit=_NEARBY) if is_coarse(x) and not is_site(x))
    return [*held, *tails]


def _source_at(root: Value) -> Source | None:
    fix = _power_beside_a_site.find(root) if root.op in _POWERS and not is_site(root) else None
    return Source(fix, True) if isinstance(fix, Fix) else None


POWERS = (_power_beside_a_site, carried(_source_at))
LOST_BASE = Hold(
    _exponent_of_a_lost_base,
    frozenset(["Pow"]),
    "it is in a power whose base underflows, which is harmless only while the exponent does too",
)
