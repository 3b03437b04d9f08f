"""Nodes in which what two sites share cancels. Those sites are mended together or not at all."""

from __future__ import annotations

import functools
import itertools

from onnx_stable._analysis.idioms import as_log_of_increment, without_casts
from onnx_stable._analysis.safeguards import readers_of, results_of
from onnx_stable._build.builder import builder_of, may_give_up, nans_of, where
from onnx_stable._build.forms.elementwise import log1p
from onnx_stable._build.forms.exponents import unless_cancelled
from onnx_stable._build.forms.scaled import without_rounding_of_one
from onnx_stable._graph import ports
from onnx_stable._graph.dtypes import FLOAT16, is_float
from onnx_stable._graph.formats import largest
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import (
    ADDITIONS,
    COMPARING,
    EXPONENTIAL,
    MOVING,
    NORMALISING,
    NORMS,
    PRODUCTS,
    REDUCING,
    SCALING,
)
from onnx_stable._graph.shapes import softmax_axes
from onnx_stable._graph.values import Value
from onnx_stable._graph.walks import downstream, upstream, walk
from onnx_stable.rewriters.algebra.cancelling import has_an_inner_pole
from onnx_stable.rewriters.algebra.doubts import doubt_in
from onnx_stable.rewriters.algebra.evaluation import evaluator_for
from onnx_stable.rewriters.algebra.fallbacks import or_as_written
from onnx_stable.rewriters.algebra.masking import (
    are_opposed,
    follows_logarithm,
    mask_of,
    masks_of_operands,
)
from onnx_stable.rewriters.algebra.reach import reach
from onnx_stable.rewriters.algebra.reading import (
    LOGARITHMS,
    follows_exponential,
    is_mirrored,
    is_read_through,
    log_argument,
    read,
)
from onnx_stable.rewriters.algebra.rounding import (
    divides_out_its_own_error,
    is_coarse,
    is_magnified,
)
from onnx_stable.rewriters.algebra.sites import lost_mask, stable_value
from onnx_stable.rewriters.algebra.terms import (
    Atom,
    Cumulative,
    Reduced,
    Softmax,
    Term,
    chooses,
    is_carried,
    plain,
    power_of_e,
)
from onnx_stable.rewriters.algebra.unmasking import below_peak, unmasked_value
from onnx_stable.rewriters.half.large_results import Source, carried
from onnx_stable.rewriters.rule import Fix, Hold, finds
from onnx_stable.rewriters.spellings import multiple

_SUMMING = ("CumSum", "MatMul", "ReduceMean", "ReduceSum")
CANCELLING = (*ADDITIONS, *sorted(NORMALISING), *_SUMMING)
_FACTORS = SCALING | {"MatMul", "Pow"}
_REGROUPING = MOVING | REDUCING | {*_SUMMING}
_MOST_HELD, _NEARBY = 64, 12


@memoized
def _masked_log_in(value: Value) -> Value | None:
    """A site whose fix makes a finite logarithm of a mask, if that can be part of the value."""
    if not follows_logarithm(value) or not mask_of(value).is_logged:
        return None
    if value.op in LOGARITHMS:
        return value if builder_of(value).is_site(value) else None
    operands = [source for _, source in ports.sources(value)] or value.inputs
    return next(filter(None, map(_masked_log_in, operands)), None)


@memoized
def cancelled_log(root: Value) -> Value | None:
    """Such a site, if the root cancels its mask. Fixed alone, it would round the rest away."""
    if not any(map(follows_logarithm, root.inputs)):
        return None
    if len(root.inputs) < 3 and not any(mask_of(each).sums for each in root.inputs):
        return None  # nothing has been rounded away yet
    if root.op in NORMALISING:
        found = _masked_log_in(x := root.inputs[0])
        return _likely_log_in(x) if found and _has_no_masked_row(root, found) else found
    if root.op in _SUMMING:
        return _likely_log_in(root) if len(mask_of(root).signs) > 1 else None
    if len(root.inputs) == 2 and not (mask_of(root.inputs[1]) and mask_of(root.inputs[0])):
        return None  # most sums, told at a glance
    if (
        not are_opposed(masks_of_operands(root))
        or _is_divergence(root)
        or as_log_of_increment(root)
    ):
        return None
    return _masked_log_in(root)


def _has_no_masked_row(root: Value, logarithm: Value) -> bool:
    """A softmax gives each of its own rows a winner, and promises nothing of its columns."""
    term, x = log_argument(logarithm), root.inputs[0]
    shares = term and term.sole
    if not isinstance(shares, Softmax) or shares.axes != softmax_axes(root) or x.op == "Log":
        return False
    steps = [each.op for each in upstream([x], _masked_log_in, _MOST_HELD)]
    is_alone = sum(op in LOGARITHMS for op in steps) == 1 and mask_of(x).signs == {-1}
    return is_alone and not _REGROUPING & {*steps}


def _likely_log_in(value: Value) -> Value | None:
    return _masked_log_in(value) if mask_of(value).is_likely else None


def _is_divergence(root: Value) -> bool:
    """log(p) - log(q), read only by products with p, which is 0 wherever the two masks cancel."""
    given = [*filter(None, map(log_argument, root.inputs))]
    products = (
        n.op == "Mul" and any(read(x) in given for x in n.inputs) for n in root.same.readers
    )
    return root.scope is not None and root not in root.scope.outputs and all(products)


def _can_equal(whole: Atom, part: Term) -> bool:
    """As max(p, q) does p, and a sum its last prefix sum."""
    if isinstance(whole, Reduced) and isinstance(part.sole, Cumulative):
        return whole.operands == part.sole.operands
    return chooses(whole) and part in whole.operands


def _is_exactly_zero_somewhere(root: Value) -> bool:
    given = [*filter(None, map(log_argument, root.inputs))] if root.op == "Sub" else []
    return any(a.sole and _can_equal(a.sole, b) for a, b in itertools.permutations(given, 2))


def _can_lose_its_value(root: Value) -> bool:
    """A weight can take a mask out of range, and a logarithm's argument can cancel to 0."""
    given = filter(None, map(log_argument, root.inputs))
    return root.op in _SUMMING or any(doubt_in(t, True) or has_an_inner_pole(t) for t in given)


def _unless_it_cancels(root: Value) -> Value:
    """The state of a loop hides the masks of earlier steps, so they cannot be kept apart."""
    builder = builder_of(root)
    operands = [builder.widened(each) for each in root.inputs]
    return unless_cancelled(builder.repeat(root, operands), operands)


def without_rounded_masks(root: Value) -> Fix:
    x = root.inputs[0] if root.op in NORMALISING else root
    power = power_of_e(x)

    def build() -> Value:
        given = filter(None, map(log_argument, root.inputs))
        if root.op in ADDITIONS and any(map(is_carried, given)):
            return _unless_it_cancels(root)
        evaluator = evaluator_for(root, power)
        if x is root:
            result = unmasked_value(evaluator, root)
            result = without_rounding_of_one(result) if _is_exactly_zero_somewhere(root) else result
        else:
            logits = evaluator.exponent(below_peak(evaluator, power, softmax_axes(root)))
            result = evaluator.builder.repeat(root, [logits])
        falls_back = may_give_up(result) or (x is root and _can_lose_its_value(root))
        return or_as_written(root, result) if falls_back else result

    def inside(value: Value) -> bool:
        return bool(_masked_log_in(value)) or is_read_through(value)

    return Fix(build, inside, caveat=functools.partial(lost_mask, power))


def _is_beside_a_site(difference: Value) -> bool:
    """One that would round its two logarithms anew, or take the logarithm of their rounding."""
    parts = (x for each in difference.inputs for x in walk([each], _formula_behind, _NEARBY))
    logged = (read(x) for x in results_of(difference, _FACTORS, _NEARBY) if _is_logged(x))
    return any(map(builder_of(difference).is_site, parts)) or any(reach(x).worst for x in logged)


def _formula_behind(value: Value) -> list[Value]:
    return [*filter(follows_exponential, value.inputs)]


def _is_logged(value: Value) -> bool:
    return any(node.op in LOGARITHMS for node in value.readers)


@finds("Sub", if_model_has=["Log"])
def log_of_increment(root: Value) -> Fix | None:
    builder = builder_of(root)
    if not (found := as_log_of_increment(root)) or not _is_beside_a_site(root):
        return None
    part, increment, sign = found

    def build() -> Value:
        quotient = read(increment) / read(part.inputs[0])
        if divides_out_its_own_error(quotient):  # then the model's own two are the best there is
            quotient = plain(increment) / plain(part.inputs[0])
        falls_back = bool(doubt_in(quotient, False))
        ratio = stable_value(root, quotient, falls_back=falls_back)
        first, second, domain = (builder.cast(x, ratio.dtype) for x in (*root.inputs, part))
        apart = without_rounded_masks(root).build() if _masked_log_in(root) else first - second
        near = log1p(ratio) * sign + nans_of(domain)  # NaN for a negative a
        is_near = (ratio > -0.5) & (ratio < largest(ratio.dtype))
        result = where(is_near, near, builder.cast(apart, ratio.dtype))
        return or_as_written(root, result + nans_of(ratio)) if falls_back else result

    return Fix(build, lambda value: value in root.inputs or is_read_through(value))


def _increment_at(root: Value) -> Source | None:
    fix = log_of_increment.find(root) if root.op == "Sub" else None
    return Source(fix, is_magnified(root)) if isinstance(fix, Fix) else None


# Its result is often below float16's range, and a root or a logarithm would show that.
LOGS_OF_INCREMENTS = (log_of_increment, carried(_increment_at))


def _masked_logs_before(root: Value) -> list[Value]:
    return upstream((x for x in root.inputs if x.op and _likely_log_in(x)), _masked_log_in)


HIDDEN_MASK = Hold(
    _masked_logs_before,
    (NORMS | PRODUCTS) - {"MatMul"},
    "its mask may cancel in a norm or a layer further on, where NaN is better than a wrong number",
)


def differences_from(logarithm: Value) -> list[Value]:
    """Where it is taken from another logarithm, or another from it."""
    gaps = (each for each in readers_of(logarithm) if each.op == "Sub")
    return [x for x in gaps if all(without_casts(y).op in LOGARITHMS for y in x.inputs)]


def _divides_out_a_difference(product: Value) -> bool:
    """d @ transpose(b / d) is right whatever is left of d, unless that is exactly 0."""
    d, moved = product.inputs
    quotient = multiple(moved).core if d.op in ("Add", "Sub") and moved.op == "Transpose" else None
    is_divisor = quotient is not None and quotient.op == "Div" and quotient.inputs[1] is d
    return is_divisor and not read(d).unit.is_nonnegative


def _mirrored_formula(root: Value) -> list[Value]:
    cancels = _divides_out_a_difference if root.op == "MatMul" else is_mirrored
    starts = [root] if cancels(root) else []
    starts += [x for start in starts for each in readers_of(start) for x in differences_from(each)]
    parts = walk(starts, lambda value: () if value.op in EXPONENTIAL else value.inputs, _MOST_HELD)
    # A site after it would round to float16 what the CPU provider had kept in float32, or make
    # a plausible number of a difference that is still wrong.
    is_inexact = root.dtype == FLOAT16 or (
        is_float(root) and any(is_coarse(x) or reach(read(x)).worst for x in starts and root.inputs)
    )
    parts += downstream(starts, lambda v: v.dtype == FLOAT16 or is_inexact, _MOST_HELD)
    # Nor may the exact form of a probability meet the one that is held.
    rough = (x for x in parts if is_coarse(x) or (x.op == "Log" and read(x).is_exponential))
    return parts + downstream(rough, is_read_through, _MOST_HELD)


MIRRORED = Hold(
    _mirrored_formula,
    COMPARING | {"Sub", "MatMul"},
    "it meets a rearranged copy of itself, which it cancels exactly only as it is written",
)
