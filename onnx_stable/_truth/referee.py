"""The referee: a model's real-valued function. It shares no formula with the rules.

Each node is computed in float64 or, if it is `precise`, in ball arithmetic.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
from flint import ctx
from onnx import helper

from onnx_stable._graph.constants import numpy_type, stored_size
from onnx_stable._graph.definitions import definition
from onnx_stable._graph.formats import DOUBLE, FORMATS, SINGLE, Format, is_floating, retyped
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.operators import CASTING, MOVING, SELECTING, SHAPE_ONLY
from onnx_stable._graph.protos import is_random
from onnx_stable._graph.region import declare
from onnx_stable._graph.values import Array, Node, Scope, Tensor, Value
from onnx_stable._run.interpreter import Interpreter, Observer, RunError, Schedule, Values
from onnx_stable._run.runtime import Runtime, library_for
from onnx_stable._run.stepper import Stepper, opset_of
from onnx_stable._truth import reals
from onnx_stable._truth.balls import BALLS, Call, Doubt, Operator, is_foreign
from onnx_stable._truth.custom_ops import CUSTOM_OPS
from onnx_stable._truth.doubles import DOUBLES
from onnx_stable._truth.library import Library
from onnx_stable._truth.recurrent import RECURRENT
from onnx_stable._truth.routes import Routes
from onnx_stable._truth.tensors import MOST_VALUES, Exact, TooLarge, pooled

PRECISIONS = (192, 1280, 4096)  # bits
_SETTLED = 1 / 256  # of the tolerance
_IN_BALLS, _IN_DOUBLES = BALLS | CUSTOM_OPS, DOUBLES | RECURRENT
_ORDERINGS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
# For these, floating-point behaviour is the definition.
_AS_RUN = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Range", "OneHot")
_MOST_PATTERNS = 8
_LARGEST_KEPT = 4096  # elements of a constant


@dataclass(frozen=True)
class Truth:
    values: Any  # in float64 if they are floats; NaN where undefined or unsettled
    unsettled: Array
    nan_input: Array  # NaN because an input was
    precision: int


@dataclass(frozen=True)
class Way:
    """How one evaluation goes."""

    precise: Container[Node] | None = ()  # of the main graph; None for all
    weight: Callable[[Array], Array] = lambda array: array.astype(np.float64, copy=False)
    # Is given a node, its operands and its first result, and returns that result as it is held.
    disturb: Callable[[Node, list[Any], Any], Any] | None = None
    stand_in: tuple[Node, Callable[[list[Any]], Sequence[Any]]] | None = None


def lift(value: Any) -> Any:
    return Exact.of(value) if is_floating(value) else value


def lowered(value: Any) -> Any:
    """In float64; NaN for a ball that says nothing."""
    if not isinstance(value, Exact):
        return value
    ends = [reals.enclose(each) for each in value.table]
    return value.spread([np.nan if radius == np.inf else middle for middle, radius in ends], float)


class Referee(Interpreter):
    def __init__(self, graph: Graph, literals: Container[Value] = ()) -> None:
        """`literals` are the constants that are part of a formula, and no weights."""
        super().__init__(graph)
        self._literals = literals
        self.forms: set[Format] = set()  # every type in which a precise node stores a value
        self.spent = self._work = 0  # exact values computed: so far, and in this evaluation
        self._way, self._is_precise = Way(), False
        self._doubts: defaultdict[Node, Doubt] = defaultdict(Doubt)
        self._stepper = Stepper(graph, Runtime(library=library_for(graph)), is_lenient=True)
        self.library, self._routes = Library(self._stepper), Routes(self._stepper)
        self._constants: dict[tuple[Value, bool], Any] = {}
        self._bodies: dict[Node, Scope | None] = {}
        # atan(y / x) jumps by 2 pi where its quadrant is chosen by the sign of y, and IEEE 754
        # decides that by the sign of the zero.
        slopes = (step.inputs[0] for step in graph.steps() if step.op == "Atan")
        heights = {slope.inputs[0] for slope in slopes if slope.op == "Div"}
        orderings = (step for step in graph.steps() if step.op in _ORDERINGS)
        self.at_branch_cut = {step for step in orderings if heights.intersection(step.inputs)}

    @property
    def coarsest(self) -> Format:
        return max(self.forms, key=lambda form: form.tolerance, default=SINGLE)

    def settle(self, schedule: Schedule, given: Values, way: Way, *shown: Observer) -> list[Truth]:
        """At the least precision that settles every element, as far as that is affordable."""
        for precision in PRECISIONS:
            truths = self.evaluate(schedule, given, way, precision, *shown)
            if not any(each.unsettled.any() for each in truths) or self._work > MOST_VALUES // 16:
                break
        return truths

    def evaluate(
        self, schedule: Schedule, given: Values, way: Way, precision: int, *shown: Observer
    ) -> list[Truth]:
        self._way = way

        def enclosed(doubts: defaultdict[Node, Doubt]) -> list[tuple[Any, Any, Any]]:
            self._doubts, self._work = doubts, 0
            self._stepper.rewind()
            results = self.follow(schedule, given, *shown)
            self.spent += self._work
            return [_enclosed(self._widened(each)) for each in results]

        with ctx.workprec(precision), np.errstate(all="ignore"):
            first = enclosed(defaultdict(Doubt))
            # An open comparison matters only where deciding it otherwise changes the answer.
            others = [*map(enclosed, guesses(self._doubts))]
            return [self._settled(precision, *each) for each in zip(first, *others, strict=True)]

    def _settled(self, precision: int, first: tuple[Any, ...], *others: tuple[Any, ...]) -> Truth:
        values, radii, nan_input = first
        unsettled = np.zeros(values.shape if isinstance(values, np.ndarray) else (), bool)
        if not isinstance(values, np.ndarray) or values.dtype == object or not self._work:
            return Truth(values, unsettled, unsettled, precision)
        form = self.coarsest if self.forms else DOUBLE
        allowed = _SETTLED * (form.tolerance * np.abs(values.astype(float)) + form.smallest_normal)
        unsettled |= radii > allowed
        for other, radii, _ in others:
            if other.shape != values.shape:
                unsettled[...] = True
                break
            near = np.isfinite(values) & (np.abs(other.astype(float) - values) <= allowed)
            unsettled |= ~(np.isclose(other, values, 0, 0, True) | near) | (radii > allowed)
        values = np.where(unsettled, np.nan, values) if is_floating(values) else values
        return Truth(values, unsettled, nan_input & ~unsettled, precision)

    def constant(self, value: Value, tensor: Tensor) -> Any:
        """One that is narrower than float64 is widened only when arithmetic reads it."""
        key = value, self._way.precise is None
        if (array := self._constants.get(key)) is None:
            array = super().constant(value, tensor)
            array = lift(array) if key[1] else array
            if key[1] or stored_size(value) <= _LARGEST_KEPT:
                self._constants[key] = array
        if value in self._literals:
            return retyped(array, np.float64)
        return self._way.weight(array) if is_floating(array) and array.itemsize == 8 else array

    def stack(self, items: list[Any], axis: int) -> Any:
        if not any(isinstance(item, Exact) for item in items):
            return super().stack(list(map(self._widened, items)), axis)
        pool, places = pooled(list(map(lift, items)))
        return pool.moved(np.stack(places, axis))

    def unstack(self, value: Any, axis: int) -> list[Any]:
        if not isinstance(value, Exact):
            return super().unstack(value, axis)
        return [value.moved(places) for places in super().unstack(value.places, axis)]

    def apply(self, step: Node, arguments: list[Any]) -> Sequence[Any]:
        way = self._way
        if way.stand_in and step is way.stand_in[0]:
            given = [lowered(self._widened(each)) for each in arguments]
            return [retyped(each, np.float64) for each in way.stand_in[1](given)]
        if step.op == "Identity" or not step.outputs:
            return arguments
        if step.outputs[0].graph is self.graph:  # a function's nodes go as its call does
            self._is_precise = way.precise is None or outermost(step) in way.precise
        if step.op not in SELECTING | SHAPE_ONLY or self._is_precise:
            arguments = list(map(self._widened, arguments))
        if step.op in self.graph.functions and (body := self._body(step, arguments)):
            return self.run_scope(body, arguments, {})
        is_bare = step.op in CUSTOM_OPS and not self._stepper.runtime.library
        results = self._in_balls(step, arguments) if self._is_precise or is_bare else None
        results = results or self._in_doubles(step, arguments)
        if way.disturb and (step.op in _IN_BALLS or not self._bodies.get(step)):
            results[0] = way.disturb(step, arguments, results[0])
        return results

    def _widened(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._widened, value))
        return self._way.weight(value) if is_floating(value) and value.itemsize < 8 else value

    def _in_balls(self, step: Node, arguments: list[Any]) -> list[Any] | None:
        arguments[:] = map(lift, arguments)
        exact = [value for value in arguments if isinstance(value, Exact)]
        if self._way.precise is None and _draws(step, arguments):
            raise RunError(f"the {step.op} node {step.label} is random")
        if step.op in _IN_BALLS and (exact or step.op == "Cast"):
            results = self._compute(_IN_BALLS[step.op], step, arguments)
        elif step.op in MOVING and exact and not _draws(step, arguments):
            results = self._routes.move(step, arguments, exact)
        else:
            results = [None]
        if results[0] is None:
            return None
        self.forms.update(each.form for each in (*exact, *results) if isinstance(each, Exact))
        self._work += 1 + sum(len(each.table) for each in results if isinstance(each, Exact))
        if self._work > 4 * MOST_VALUES:
            raise TooLarge
        return results

    def _in_doubles(self, step: Node, arguments: list[Any]) -> list[Any]:
        given = list(map(lowered, arguments))
        if step.op in CASTING and (cast := _cast(step, given)) is not None:
            return [cast]
        if step.op in _AS_RUN or step.op in CASTING or _draws(step, given):
            results = list(self.library.as_run(step, given))
        elif step.op in _IN_DOUBLES and not any(map(is_foreign, given)):
            results = [np.asarray(r) for r in self._compute(_IN_DOUBLES[step.op], step, given)]
        elif body := self._body(step, arguments):
            return self.run_scope(body, arguments, {})
        else:
            results = list(self.library.apply(step, given))
        forms = [each.form for each in arguments if isinstance(each, Exact)]
        form = forms[0] if forms and step.op not in _AS_RUN else None
        is_exact = self._way.precise is None
        return [Exact.of(r, form) if is_exact and is_floating(r) else r for r in results]

    def _compute(self, operator: Operator, step: Node, arguments: list[Any]) -> list[Any]:
        call = Call(arguments, step.attributes, opset_of(step), self._doubts[step])
        call.signed_zero = step in self.at_branch_cut
        try:
            results = operator(call)
        except (ValueError, IndexError, KeyError, TypeError) as error:
            raise RunError(f"{step.op} node {step.label}: {error}") from None
        return results if isinstance(results, list) else [results]

    def _body(self, step: Node, arguments: list[Any]) -> Scope | None:
        if step not in self._bodies:
            function = definition(step, list(map(_type_proto, arguments)))
            body = self._bodies[step] = _as_scope(function, step, self.graph) if function else None
            is_guessed = step.message.domain == "ai.onnx.ml"
            if body and is_guessed:
                results = list(map(lowered, self.run_scope(body, arguments, {})))
                if not self.library.bears_out(step, list(map(lowered, arguments)), results):
                    self._bodies[step] = None
        return self._bodies[step]


def guesses(doubts: Mapping[Node, Doubt]) -> Iterator[defaultdict[Node, Doubt]]:
    """Ways to decide the open comparisons, in which any three of eight nodes meet in every way.

    One guess for all would not do: `low <= x < high` is false whichever it is.
    """
    steps = [step for step, doubt in doubts.items() if doubt.arose]
    patterns = min(1 << (len(steps) - 1).bit_length(), _MOST_PATTERNS) if steps else 0
    for pattern, guess in itertools.product(range(patterns), (-1, 1)):
        signs = ((-1) ** (at & pattern).bit_count() for at in itertools.count())
        own = {step: Doubt(guess * sign) for step, sign in zip(steps, signs, strict=False)}
        yield defaultdict(partial(Doubt, guess), own)


def outermost(step: Node) -> Node:
    """The node of the main graph that is or holds this one."""
    scope = step.outputs[0].scope
    while scope and scope.owner:
        step, scope = scope.owner, scope.parent
    return step


def _as_scope(function: onnx.FunctionProto, call: Node, whole: Graph) -> Scope:
    """An input that the call leaves out is absent inside too."""
    inputs, outputs = (
        [onnx.ValueInfoProto(name=n) for n in each] for each in (function.input, function.output)
    )
    graph = helper.make_graph(function.node, call.op, inputs, outputs)
    opsets = function.opset_import or whole.model.opset_import
    return Graph(helper.make_model(graph, opset_imports=opsets)).main


def _cast(step: Node, given: list[Any]) -> Any:
    """Between floating types it is the identity: rounding is no part of the real function."""
    to = numpy_type(step.attributes["to"]) if step.op == "Cast" else given[1].dtype
    if is_foreign(given[0]) or is_foreign(np.zeros(0, to)):
        return None
    return given[0].astype(np.float64 if to in FORMATS else to, copy=False)


def _draws(step: Node, arguments: list[Any]) -> bool:
    if step.op != "Dropout" or not is_random(step.message):
        return is_random(step.message)
    _, ratio, training = arguments
    return bool(training.item()) and (ratio is None or bool(lowered(ratio).any()))


def _enclosed(result: Any) -> tuple[Any, Any, Any]:
    """The values, their radii, and where an input's NaN has come through."""
    if not isinstance(result, Exact):
        return result, 0.0, np.False_
    middles, radii = (
        zip(*map(reals.enclose, result.table), strict=True) if result.table else ((), ())
    )
    is_given = [value is reals.NAN_INPUT for value in result.table]
    return result.spread(middles, float), result.spread(radii, float), result.spread(is_given, bool)


def _type_proto(value: Any) -> onnx.TypeProto:
    if isinstance(value, Exact):
        value = np.broadcast_to(np.zeros((), value.form.dtype), value.shape)
    is_tensor = isinstance(value, np.ndarray | list)
    return declare("", value, sized=True).type if is_tensor else onnx.TypeProto()
