"""What floating point may do to the values of a site that is computed soundly.

A value is held to one rounding error u, either as itself or, in float32 or wider, as its logarithm.
The second is an error of u * abs(log(v)) relative to v: far more for a huge value, and far less for
one near 1. A kernel may flush a subnormal value to zero.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from flint import arb

from onnx_stable._analysis.idioms import is_unshifted
from onnx_stable._graph.formats import SINGLE, Format
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.operators import ELUS, EXPONENTIAL, traits
from onnx_stable._graph.values import Array, Node
from onnx_stable._truth import reals
from onnx_stable._truth.custom_ops import LOGS_OF_SUMS
from onnx_stable._truth.reals import Real
from onnx_stable._truth.tensors import Exact, combine

# Is given a node, its first operand and its true result, and returns the result as it is held.
Disturbance = Callable[[Node, Any, Exact], Exact]
Holding = Callable[[float, int, Graph], Disturbance]  # from a share of the error, and a seed

_SMALL = 1  # the rounding error of an exponent below 2^24, in float32, is less than this
ENDING_IN_A_LOG = ("LogSoftmax", "ReduceLogSumExp", "ReduceLogSum", *LOGS_OF_SUMS)


def shaken(x: Exact, size: float | Array, random: np.random.Generator) -> Exact:
    """Each value times 1 + d, with d of either sign and between half the size and all of it."""
    draws = random.uniform(-0.5, 0.5, len(x.table))
    shifts = (size * (draws + np.copysign(0.5, draws))).tolist()
    table = [
        value + value * shift if isinstance(value, arb) else value
        for value, shift in zip(x.table, shifts, strict=True)
    ]
    return replace(x, table=table)


def off_by_one_rounding(x: Exact, roundoff: float, random: np.random.Generator) -> Exact:
    """For an input."""
    held = working(x.form)
    return shaken(x, np.maximum(roundoff, held.roundoff * _coarsening(x, held)), random)


def _coarsening(x: Exact, form: Format) -> Array:
    """By what factor each value rounds worse for being subnormal."""
    logs = np.array([_log_of_size(value) for value in x.table])
    return np.asarray(np.exp(np.clip(math.log(form.smallest_normal) - logs, 0, 700)))


def as_written(share: float, seed: int, graph: Graph) -> Disturbance:
    """This share of each node's rounding error, with every value held as itself."""
    random = np.random.default_rng(seed)

    def disturb(step: Node, first: Any, x: Exact) -> Exact:
        size = _rounding_error(step, first, x)
        if not size:
            return x
        if step.op in ENDING_IN_A_LOG and not is_unshifted(step.outputs[0]):  # its sum rounds
            x = shaken(x.map(reals.exp), share * size, random).map(reals.log)
        lost = _coarsening(x, x.form)  # a result that underflows altogether excuses nothing
        return shaken(x, share * size * np.where(lost * x.form.roundoff < 1 / 64, lost, 1), random)

    return disturb


def as_logarithms(share: float, seed: int, graph: Graph) -> Disturbance:
    """Likewise, with exponentials held as logarithms, and the rest in whichever way is better."""
    random, powers = np.random.default_rng(seed), _made_of_exponentials(graph)

    def disturb(step: Node, first: Any, x: Exact) -> Exact:
        if not (size := _rounding_error(step, first, x)):
            return x
        logs = np.abs([_log_of_size(value) for value in x.table])
        errors = size * np.minimum(logs, 1)
        if step in powers:
            errors = np.maximum(errors, working(x.form).roundoff * logs)
        return shaken(x, share * np.where(errors < _SMALL, errors, 0), random)

    return disturb


def _made_of_exponentials(graph: Graph) -> set[Node]:
    found: set[Node] = set()
    for value in graph.values.values():
        if (step := value.step) and step.op not in ("Log", *ENDING_IN_A_LOG):
            is_origin = step.op in EXPONENTIAL and step.op not in ELUS
            is_made = is_origin or any(each.step in found for each in step.operands)
            found |= {step} if is_made else set()
    return found


def huge_exponents(seed: int) -> Disturbance:
    """The rounding of the logarithms that are too large to have a fraction, or to fit at all."""
    random = np.random.default_rng(seed)

    def held(value: Real, form: Format) -> Real:
        log = _log_of_size(value)
        if abs(log) > form.largest:
            return reals.multiply(value, reals.INF) if log > 0 else reals.ZERO
        error = log * form.roundoff
        if abs(error) < _SMALL:
            return value
        return reals.multiply(value, arb(error * random.uniform(-1, 1)).exp())

    def unless_cancelled(value: Real, operand: Real, form: Format) -> Real:
        """What is left when two of them cancel is rounding error, and could be anything."""
        error = abs(_log_of_size(operand)) * form.roundoff
        is_left_over = error >= _SMALL and abs(_log_of_size(value)) < 4 * error
        return reals.UNKNOWN if is_left_over and reals.sign(value) else value

    def disturb(step: Node, first: Any, x: Exact) -> Exact:
        form = working(x.form)
        if step.op in ("Mul", "Div"):
            x = combine(functools.partial(unless_cancelled, form=form), x, first)
        return x.map(functools.partial(held, form=form))

    return disturb


def working(form: Format) -> Format:
    return SINGLE if form.is_half else form


def _log_of_size(value: Real) -> float:
    """It is 0 for what has no logarithm."""
    if not isinstance(value, arb) or not value.is_finite() or value.contains(0):
        return 0.0
    size = abs(value.mid())
    if 1e-300 < (near := float(size)) < 1e300:
        return math.log1p(float(size - 1)) if 0.5 < near < 2 else math.log(near)
    mantissa, exponent = size.man_exp()
    return (int(mantissa.bit_length()) + float(arb(exponent))) * math.log(2)


def _rounding_error(step: Node, first: Any, result: Exact) -> float:
    """The relative error with which a sound kernel would give this result."""
    if traits(step.op).is_exact:
        return 0.0
    if step.op in ("Cast", "CastLike"):
        narrows = isinstance(first, Exact) and first.form.roundoff < result.form.roundoff
        return result.form.roundoff if narrows else 0.0
    if traits(step.op).sums or step.op in LOGS_OF_SUMS:
        terms = max((*first.shape, first.places.size // max(result.places.size, 1)))
        return result.form.roundoff + math.sqrt(terms) * working(result.form).roundoff
    return result.form.roundoff
