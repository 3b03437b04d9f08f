"""Runs the rules over a model until none has anything left to do."""

from __future__ import annotations

import gc
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace

import onnx

from onnx_stable._build.builder import Builder
from onnx_stable._build.edit import Editor
from onnx_stable._build.inlining import Inliner
from onnx_stable._engine.choice import EVERY_SITE, Choice, Place, Refusal
from onnx_stable._engine.fusions import biased_logits, may_hold_a_norm, plan_barriers
from onnx_stable._engine.plan import Plan
from onnx_stable._engine.tiles import plan_tiles
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.operators import CONTROL_FLOW, DOMAIN
from onnx_stable._graph.protos import all_nodes
from onnx_stable._graph.values import TensorReader
from onnx_stable._records import Site, Skipped
from onnx_stable._target import Target
from onnx_stable.rewriters.rule import RuleSet

_FUNCTIONS_IR_VERSION = 8
_MOST_ROUNDS, _MOST_GROWTH = 6, 2
_RESTLESS = "its stable form would be taken for a naive one"
_OBJECTS_BETWEEN_COLLECTIONS = 5_000_000
_WORTH_A_SHORTCUT = 5000  # nodes; a smaller graph is simply read again


@dataclass
class Outcome:
    model: onnx.ModelProto
    sites: list[Site]
    skipped: list[Skipped]
    warnings: list[str]


def rewrite_model(
    model: onnx.ModelProto,
    rules: RuleSet,
    *,
    mode: str | None = None,
    control_flow: bool = True,
    choice: Choice = EVERY_SITE,
    read_tensor: TensorReader | None = None,
) -> Outcome:
    """The argument is never modified, and is itself the result if there is nothing to fix."""
    target = Target.of(model, mode, control_flow=control_flow)
    if choice.skip:  # or the naive parts of a site that is left would be taken up in its place
        every = _settled(model, rules, target, EVERY_SITE, read_tensor).sites
        choice = replace(choice, listed=frozenset((site.scope, site.output) for site in every))
    outcome = _settled(model, rules, target, choice, read_tensor)
    if target.custom and outcome.sites and _has_custom_ops_and_subgraphs(outcome.model):
        outcome = _settled(model, rules, replace(target, custom=False), choice, read_tensor)
        outcome.warnings.append(
            "onnxslim fails on a model with both local functions and an If, Loop or Scan, so "
            "standard operators were used"
        )
    if choice.only or choice.skip:
        records: list[Site | Skipped] = [*outcome.sites, *outcome.skipped]
        names = Graph(model, read_tensor).names
        outcome.warnings += choice.doubts([each.output for each in records], names)
    if target.refusal:
        outcome.warnings.append(f"{target.refusal}, so the model was left alone")
    if outcome.sites and mode == "custom" and not target.custom:
        outcome.warnings.append(
            f"custom ops need IR version 8, which would turn the initializers of this IR "
            f"version {model.ir_version} model into inputs, so standard operators were used"
        )
    return outcome


def _settled(
    model: onnx.ModelProto,
    rules: RuleSet,
    target: Target,
    choice: Choice,
    read_tensor: TensorReader | None,
) -> Outcome:
    while True:
        attempt = _Attempt(model, read_tensor)
        with _collecting_seldom():
            restless = attempt.run(rules, target, choice)
        if not restless:
            return attempt.finish()
        choice = choice.refusing(dict.fromkeys(restless, _RESTLESS))


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """A large graph is millions of objects that live to the end, and is slow to look through."""
    usual = gc.get_threshold()
    is_ours = 0 < usual[0] < _OBJECTS_BETWEEN_COLLECTIONS  # another thread may have raised it
    try:
        if is_ours:
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        yield
    finally:
        if is_ours:
            gc.set_threshold(*usual)


def _has_custom_ops_and_subgraphs(model: onnx.ModelProto) -> bool:
    """Besides onnxslim, onnxruntime's Scan fails on them: it cannot infer their shapes."""
    theirs = [each.node for each in model.functions if each.domain != DOMAIN]
    nodes = itertools.chain(model.graph.node, *theirs)
    return len(theirs) < len(model.functions) and any(n.op_type in CONTROL_FLOW for n in nodes)


class _Attempt:
    """Going on until no rule has more to do is what makes a second rewrite change nothing."""

    def __init__(self, model: onnx.ModelProto, read_tensor: TensorReader | None) -> None:
        self._model, self._read_tensor = model, read_tensor
        self._edited = deepcopy(model)
        self._inliner = Inliner(self._edited)
        self._functions: dict[str, onnx.FunctionProto] = {}
        self._sites: dict[Place, Site] = {}
        self._skipped: dict[Place, Skipped] = {}
        self._own_names: set[str] = set()
        self._has_bodies = False  # most models have none, and are spared the search

    def run(self, rules: RuleSet, target: Target, choice: Choice) -> set[Place]:
        """Returns the sites, if any, whose new form the rules never stop rewriting."""

        def refusal_of(place: Place) -> Refusal | None:
            is_inside_new_form = self._own_names and place[1] not in self._own_names
            return None if is_inside_new_form else choice.refusal_of(place)

        most, has_norms = 0, False
        biased: set[str] = set()
        for round_number in itertools.count():
            graph, builder = self._read(target)
            plan = Plan(graph, rules, refusal_of, self._inliner.function_of)
            self._own_names = self._own_names or graph.names
            self._has_bodies |= len(graph.scopes) > 1 or builder.has_branched
            has_norms |= may_hold_a_norm(graph)
            if round_number == 0 and plan.sites:
                biased = {each.name for each in biased_logits(graph)}
            # Forms that each hold several new sites would fill the memory before the last round.
            is_breeding = round_number > 1 and len(plan.sites) > _MOST_GROWTH * most
            most = max(most, len(plan.sites))
            if is_breeding or (round_number == _MOST_ROUNDS and plan.sites):
                origins = {self._origin(site.output) for site in plan.sites}
                return {place for place in self._sites if place[1] in origins} or {*self._sites}
            self._record(plan)
            if not plan.edit.replacements:
                break
            graph.memo.clear()  # the edit is where memory peaks
            Editor(graph, plan.edit).apply()
            self._functions |= builder.functions
            if len(plan.edit.live) > _WORTH_A_SHORTCUT and plan.is_final():
                graph.release()
                break
        if target.custom and self._sites:
            self._tile(rules, target)
        if self._sites and (has_norms or any(x.op_type == "Softmax" for x in self._nodes())):
            graph, _ = self._read(target)
            if (barriers := plan_barriers(graph, biased, has_norms=has_norms)).replacements:
                Editor(graph, barriers).apply()
        return set()

    def _nodes(self) -> Iterable[onnx.NodeProto]:
        nodes = self._edited.graph.node
        return all_nodes(nodes) if self._has_bodies else nodes

    def _read(self, target: Target) -> tuple[Graph, Builder]:
        graph = Graph(self._edited, self._read_tensor)
        graph.functions |= {f"{DOMAIN}::{name}": each for name, each in self._functions.items()}
        return graph, Builder(graph, target)

    def _tile(self, rules: RuleSet, target: Target) -> None:
        """It is undone if it hides from the rules what showed another node to be safe."""
        graph, builder = self._read(target)
        edit = plan_tiles(graph, self._own_names)
        if not edit.replacements:
            return
        main = self._edited.graph
        before = onnx.GraphProto(node=main.node, value_info=main.value_info)
        Editor(graph, edit).apply()
        self._functions |= builder.functions
        plan = Plan(self._read(target)[0], rules, lambda place: None, {})
        left = {each.output: each.rule for each in self._skipped.values()}
        is_new_site = any(left.get(site.output) != site.rule for site in plan.sites)
        if is_new_site or any(each.output not in left for each in plan.skipped):
            del main.node[:], main.value_info[:]
            main.MergeFrom(before)

    def _origin(self, name: str) -> str:
        """A new value is named after the root of the site that made it."""
        while name and name not in self._own_names:
            name = name.rpartition("/")[0]
        return name

    def _record(self, plan: Plan) -> None:
        """What a later round does inside a new form is part of that form's site."""
        for site in plan.sites:
            if site.output in self._own_names:
                self._sites.setdefault((site.scope, site.output), site)
        for each in plan.skipped:
            if each.output in self._own_names:
                self._skipped.setdefault((each.scope, each.output), each)

    def finish(self) -> Outcome:
        warnings = [
            f"the local function {name!r} is written for other opsets than the model, so its body "
            "was left alone"
            for name in self._inliner.closed
        ]
        if self._has_bodies and (harm := self._harm_of_new_ifs()):
            warnings.append(f"the model now has {harm}; --no-control-flow adds none")
        skipped = [each for place, each in self._skipped.items() if place not in self._sites]
        if not self._sites:
            return Outcome(self._model, [], skipped, warnings)
        self._inliner.close_untouched()
        _embed(self._edited, self._functions)
        return Outcome(self._edited, self._with_costs(), skipped, warnings)

    def _harm_of_new_ifs(self) -> str:
        ifs = [node.name for node in self._edited.graph.node if node.op_type == "If"]
        own = sum(name in self._own_names for name in ifs)
        if len(ifs) > 1 and own < 2:
            return "two If nodes in one graph, which tract does not load and OpenCV can get wrong"
        return "an If, around which OpenCV can give wrong values" if len(ifs) > own else ""

    def _with_costs(self) -> list[Site]:
        """Counted in the result, where sites share nodes and later rounds have had their say."""
        stems = Counter(
            name.rpartition("/")[0]
            for node in self._nodes()
            if (name := node.name) not in self._own_names and node.op_type != "Constant"
        )
        added: Counter[str] = Counter()
        for stem, count in stems.items():
            added[self._origin(stem)] += count
        namesakes = Counter(output for _, output in self._sites)  # as in the two arms of an If
        return [
            replace(site, nodes_added=added[site.output] // namesakes[site.output])
            for site in self._sites.values()
        ]


def _embed(model: onnx.ModelProto, functions: dict[str, onnx.FunctionProto]) -> None:
    """Give each of our ops its function, and drop those that nothing calls any more."""
    if not functions and all(each.domain != DOMAIN for each in model.opset_import):
        return
    nodes = itertools.chain(model.graph.node, *(each.node for each in model.functions))
    called = {node.op_type for node in all_nodes(nodes) if node.domain == DOMAIN}
    for unused in [f for f in model.functions if f.domain == DOMAIN and f.name not in called]:
        model.functions.remove(unused)
    missing = called - {each.name for each in model.functions if each.domain == DOMAIN}
    model.functions.extend(functions[name] for name in sorted(missing & functions.keys()))
    if called:
        model.ir_version = max(model.ir_version, _FUNCTIONS_IR_VERSION)
        if all(each.domain != DOMAIN for each in model.opset_import):
            model.opset_import.add(domain=DOMAIN, version=1)
    else:
        for imported in [each for each in model.opset_import if each.domain == DOMAIN]:
            model.opset_import.remove(imported)
