"""Gathers the elementwise nodes of new forms into ops that the library runs tile by tile.

Constants stay outside, as inputs, where a float16 converter adapts them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass

from onnx_stable._analysis.idioms import is_unless_nan
from onnx_stable._analysis.safeguards import is_a_fallback
from onnx_stable._build.edit import Edit, Replacement
from onnx_stable._build.forms.tile_steps import NAMED, Spelled
from onnx_stable._build.fused import fused
from onnx_stable._graph import programs
from onnx_stable._graph.dims import covers
from onnx_stable._graph.dtypes import FLOAT32, FLOAT64
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.operators import DOMAIN, MADE_BY, OP_PREFIX
from onnx_stable._graph.programs import CONDITIONS, INSTRUCTIONS, Program
from onnx_stable._graph.shapes import rank_of, shape_of
from onnx_stable._graph.values import Node, Value

_FEWEST_STEPS = 3  # fewer gain little, and read better as they are
_FIRST_OPSET = 12  # whose Clip takes its limits as inputs in every type
_INSTRUCTION_OF = {
    f"{DOMAIN}::{OP_PREFIX}{name}" if name in NAMED else name: name for name in INSTRUCTIONS
}


def _reads(value: Value) -> list[Value]:
    assert value.node is not None
    return [each.same if each.tensor is not None else each for each in value.node.reads]


def _is_step(value: Value) -> bool:
    """A condition counts as part of each step that reads it, so it must be a step too."""
    kinds = INSTRUCTIONS.get(_INSTRUCTION_OF.get(value.op, ""), "")
    if (
        not kinds
        or is_unless_nan(value)  # it shows that the naive nodes before it are only a fallback
        or (value.op == "Exp" and is_a_fallback(value))  # which has to round as the model did
        or len(kinds) != len(value.inputs)
        or (rank_of(value) or 0) > programs.HIGHEST_RANK
    ):
        return False
    return all(
        each.dtype in (FLOAT32, FLOAT64) if kind == "n" else _is_step(each)
        for kind, each in zip(kinds, _reads(value), strict=True)
    ) and all(each.dtype == value.dtype for each in _numbers(value) if value.op not in CONDITIONS)


def _with_conditions(value: Value) -> Iterator[Value]:
    yield value
    for each in _reads(value):
        if each.op in CONDITIONS:
            yield from _with_conditions(each)


def _numbers(value: Value) -> set[Value]:
    read = (each for step in _with_conditions(value) for each in _reads(step))
    return {each for each in read if each.op not in CONDITIONS}


def _is_scalar(value: Value) -> bool:
    return value.tensor is not None and not value.tensor.dims


def _is_as_large(part: Value, whole: Value) -> bool:
    """A value per row is better computed once than for each element."""
    shapes = shape_of(part), shape_of(whole)
    if isinstance(shapes[0], tuple) and isinstance(shapes[1], tuple):
        return len({sum(size != 1 for size in shape) for shape in shapes}) == 1
    return covers(*shapes)


@dataclass(eq=False)
class _Group:
    root: Value
    steps: set[Value]
    inputs: set[Value]

    def takes(self, value: Value) -> bool:
        steps = self.steps.union(_with_conditions(value))
        inputs = (self.inputs - {value}) | _numbers(value)
        scalars = sum(map(_is_scalar, inputs))
        fits = (
            len(steps) <= programs.MOST_STEPS
            and scalars <= programs.MOST_SCALARS
            and 0 < len(inputs) - scalars <= programs.MOST_TENSORS
        )
        if fits:
            self.steps, self.inputs = steps, inputs
        return fits

    @property
    def pays(self) -> bool:
        """An Exp counts twice, as onnxruntime's is slow on masks."""
        return len(self.steps) + any(step.op == "Exp" for step in self.steps) >= _FEWEST_STEPS

    def as_program(self) -> tuple[Program, list[Value]]:
        """In the order of a walk from the root, so that like sites have one program."""
        order: dict[Value, None] = {}

        def visit(value: Value) -> None:
            if value not in order:
                for each in _reads(value) if value in self.steps else ():
                    visit(each)
                order[value] = None

        visit(self.root)
        inputs = sorted((each for each in order if each not in self.steps), key=_is_scalar)
        steps = [each for each in order if each in self.steps]
        place = {value: index for index, value in enumerate(inputs + steps)}
        listed = tuple(
            (_INSTRUCTION_OF[step.op], tuple(place[each] for each in _reads(step)))
            for step in steps
        )
        scalars = sum(map(_is_scalar, inputs))
        return Program(len(inputs) - scalars, scalars, listed), inputs


def _is_new(node: Node, old_names: Container[str]) -> bool:
    return node.message.name not in old_names and bool(node.message.name)


def _groups(graph: Graph, old_names: Container[str]) -> list[_Group]:
    """Each has one result. The model's own names all stay."""
    varying = set(graph.main.inputs)  # the runtime folds the rest, which it cannot do for our ops
    for node in graph.main.nodes:
        if not varying.isdisjoint(node.reads):
            varying.update(node.outputs)
    groups = []
    read_by: dict[Value, set[_Group | None]] = defaultdict(set)
    for node in reversed(graph.main.nodes):
        owners: set[_Group | None] = {None}
        value = node.outputs[0] if len(node.outputs) == 1 else None
        if value and value in varying and _is_new(node, old_names) and _is_step(value):
            readers = owners if value.name in old_names else read_by[value]
            group = next(iter(readers)) if len(readers) == 1 else None
            if value.op in CONDITIONS or (
                group and _is_as_large(value, group.root) and group.takes(value)
            ):
                owners = readers
            elif (group := _Group(value, set(), set())).takes(value):
                groups.append(group)
                owners = {group}
        for each in node.reads:
            read_by[each] |= owners
    return [group for group in reversed(groups) if group.pays]


def plan_tiles(graph: Graph, old_names: Container[str]) -> Edit:
    edit = Edit()
    # onnxslim fails on a model with both local functions and control flow.
    if graph.opset < _FIRST_OPSET or len(graph.scopes) > 1:
        return edit
    taken = graph.operators | graph.functions.keys()
    free = [name for name, op in zip(programs.NAMES, programs.OPS, strict=True) if op not in taken]
    names: dict[tuple[Program, int], str] = {}
    for group in _groups(graph, old_names):
        program, inputs = group.as_program()
        key = program, group.root.dtype
        if key not in names and free:
            names[key] = free.pop(0)
        if key in names:
            (call,) = fused(names[key], Spelled(program), *inputs, given={"program": program.words})
            if call.op in programs.OPS:
                assert group.root.node is not None
                rule = group.root.node.message.doc_string.removeprefix(MADE_BY)
                edit.replacements[group.root] = Replacement(rule, call)
    edit.live = _still_needed(graph, edit, old_names)
    return edit


def _still_needed(graph: Graph, edit: Edit, old_names: Container[str]) -> set[Node]:
    live: set[Node] = set()
    read: set[Value] = set()
    for node in reversed(graph.main.nodes):
        if not _is_new(node, old_names) or any(
            v in read or v.name in old_names for v in node.outputs
        ):
            if node.outputs and node.outputs[0] in edit.replacements:
                read.update(edit.replacements[node.outputs[0]].value.inputs)
            else:
                live.add(node)
                read.update(node.reads)
    return live
