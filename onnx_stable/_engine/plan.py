"""Decides what to replace, working back from the outputs.

The outermost site therefore wins, and a naive value inside it gets a fix of its own only if
something still reads it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import replace
from functools import partial
from typing import TypeVar

from onnx_stable._analysis.safeguards import is_safeguarded
from onnx_stable._build.builder import builder_of
from onnx_stable._build.edit import Edit, Replacement, needs_of
from onnx_stable._build.fused import forms_in, is_lone_form
from onnx_stable._engine.choice import Place, Refusal
from onnx_stable._graph import dims
from onnx_stable._graph.constants import uniform
from onnx_stable._graph.describe import formula, naive_nodes
from onnx_stable._graph.dtypes import FLOAT16, FLOAT32, is_float
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.memo import Unsupported
from onnx_stable._graph.operators import DOMAIN
from onnx_stable._graph.protos import made_by
from onnx_stable._graph.shapes import has_shape_of, shape_of
from onnx_stable._graph.values import Node, Scope, Value
from onnx_stable._records import Site, Skipped
from onnx_stable.rewriters.rule import Finder, Fix, LeftAlone, Rule, RuleSet

_Record = TypeVar("_Record")


class _Disabled(Unsupported):
    pass


class _Finders:
    """Those for one operator, in order. Many share a quick test, which is asked once."""

    def __init__(self, pairs: list[tuple[Rule, Finder]]) -> None:
        self._pairs = pairs
        self._tests = [*dict.fromkeys(finder.only_if for _, finder in pairs if finder.only_if)]
        self._by_passed: dict[tuple[object, ...], list[tuple[Rule, Finder]]] = {}

    def worth_asking(self, root: Value) -> list[tuple[Rule, Finder]]:
        passed = (None, *[test for test in self._tests if test(root)])
        if passed not in self._by_passed:
            self._by_passed[passed] = [pair for pair in self._pairs if pair[1].only_if in passed]
        return self._by_passed[passed]


class Plan:
    def __init__(
        self,
        graph: Graph,
        rules: RuleSet,
        refusal_of: Callable[[Place], Refusal | None],
        function_of: Mapping[str, str],
    ) -> None:
        self.edit = Edit()
        self._rules, self._refusal_of, self._function_of = rules, refusal_of, function_of
        self._graph = graph
        self._builder = builder = builder_of(graph.absent)
        builder.is_site = self._is_site
        builder.is_own_site = partial(self._is_site, may_carry=False)
        unwritable = builder.target.refusal
        self._refusal = Refusal(unwritable) if unwritable else None
        self._sites: dict[Value, Site] = {}
        self._skipped: dict[Value, Skipped] = {}
        self._settled: dict[Scope, set[Value]] = defaultdict(set)
        self._waiting: list[Value] = []
        self._finders = _finders_by_root(rules, graph.operators | graph.dtypes)
        if held := _held_sites(rules, graph):
            builder.held = held
            self._graph.memo.forget(keeping=uniform)  # some answers counted on those being mended
        self._walk(graph)
        del self._read, self._settled  # large, and the edit is where memory peaks
        self.sites = _in_graph_order(self._sites)
        self.skipped = _in_graph_order(self._skipped)

    def is_final(self) -> bool:
        """Once applied, is it sure to leave the rules nothing to do? This uses the graph up.

        A lone named form is known to be recognised, so only what reads it is asked again.
        """
        replacements = self.edit.replacements
        if not all(is_lone_form(each.value) for each in replacements.values()):
            return False
        for root in replacements:
            root.hide()
            root.same.hide()
        self._graph.memo.forget(keeping=uniform)  # no constant has changed
        left = {node.op for node in self.edit.live}
        self._finders = _finders_by_root(self._rules, left | self._graph.dtypes)
        affected = list(replacements)
        seen = set(affected)
        for value in affected:
            for node in value.same.readers:
                if node in self.edit.live and seen.isdisjoint(node.outputs):
                    seen.update(node.outputs)
                    affected += node.outputs
        return not any(map(self._is_site, affected))

    def _is_site(self, value: Value, *, may_carry: bool = True) -> bool:
        is_open = value.op in self._finders and value.same not in self._builder.held
        return is_open and any(
            isinstance(found, Fix) and rule.name in self._rules.enabled
            for rule, found in self._findings(value, may_carry=may_carry)
        )

    def _findings(
        self, root: Value, *, may_carry: bool = True
    ) -> Iterator[tuple[Rule, Fix | LeftAlone]]:
        for rule, finder in self._finders[root.op].worth_asking(root):
            is_asked = may_carry or not finder.is_carrying
            if is_asked and (found := finder.find(root)) and not is_safeguarded(root):
                yield rule, found

    def _walk(self, graph: Graph) -> None:
        read = {value for scope in graph.scopes for value in scope.outputs}
        read.update(each for scope in graph.scopes for node in scope.nodes for each in node.reads)
        self._read = read
        self._unread: list[Node] = []
        self._enter(graph.main)
        seen: set[Value] = set()
        self._visit(seen)
        # What nothing read before is not ours to remove, and changes no output if it only loads.
        loading = replace(self._rules, rules=tuple(r for r in self._rules if r.mends_loading))
        present = graph.operators | graph.dtypes
        finders, self._finders = self._finders, _finders_by_root(loading, present)
        for node in self._unread:
            self._waiting += node.outputs[:1]
            if not node.outputs:
                self._keep(node)
            self._visit(seen)
        self._finders = finders

    def _visit(self, seen: set[Value]) -> None:
        while self._waiting:
            value = self._waiting.pop()
            if value.node is None or value in seen:
                continue
            seen.add(value)
            if value in self.edit.replacements:
                continue
            if not (value.op in self._finders and self._replace(value)):
                self._keep(value.node)

    def _enter(self, scope: Scope) -> None:
        self._waiting += scope.outputs
        self._unread += (node for node in scope.nodes if self._read.isdisjoint(node.outputs))

    def _keep(self, node: Node) -> None:
        if node not in self.edit.live:
            self.edit.live.add(node)
            self._waiting += node.reads
            for body in node.bodies.values():
                self._enter(body)

    def _replace(self, root: Value) -> bool:
        for rule, found in self._findings(root):
            if isinstance(found, LeftAlone):
                self._skip(root, rule, found, found.reason, by_choice=found.by_choice)
                continue
            if rule.name not in self._rules.enabled:
                how = "is disabled" if rule.default else "is opt-in"
                self._skip(root, rule, found, f"the rule {rule.name} {how}", by_choice=True)
                return False
            refused = self._refusal or self._refusal_of((self._place(root), root.name))
            held = self._builder.held.get(root.same)
            if refused := refused or (Refusal(held) if held else None):
                self._skip(root, rule, found, refused.reason, by_choice=refused.by_choice)
                return False
            try:
                self._accept(root, rule, found)
            except Unsupported as refusal:
                self._skip(
                    root, rule, found, str(refusal), by_choice=isinstance(refusal, _Disabled)
                )
            else:
                self._skipped.pop(root, None)
                return True
        return False

    def _accept(self, root: Value, own: Rule, fix: Fix) -> None:
        scope, rule = root.scope, own.name
        assert scope is not None
        built = {root: fix.build()}
        for meeting in self._rules.companions:
            built |= meeting(self._graph, root)
        planned = {
            x: _fitted(new, x, is_read_wide=self._is_read_wide(x))
            for x, new in built.items()
            if x not in self.edit.replacements
        }
        for value in planned.values():
            self._require_enabled_forms(value, own)
        all_needs = [
            needs_of(value, old.scope or scope, self._settled) for old, value in planned.items()
        ]
        if root in all_needs[0].values:
            raise Unsupported("its stable form would need the naive result")
        for needs in all_needs:
            for place, values in needs.planned.items():
                self._settled[place] |= values
            self._waiting += needs.values
            self.edit.hidden |= dict.fromkeys(needs.hidden, rule)
            self.edit.twins |= dict.fromkeys(needs.twins, rule)
        self.edit.replacements |= {old: Replacement(rule, value) for old, value in planned.items()}
        self.edit.live -= {old.node for old in planned if old.node and len(old.node.outputs) == 1}
        labels, before = self._describe(root, fix.inside)
        after, remark = formula(planned[root]), fix.remark or fix.caveat(built[root])
        # The workings of a long form, or of an earlier one, say less than what it computes.
        if "..." in after or any(map(_is_ours, all_needs[0].values)):
            after = before + (remark or ", rearranged to keep its range and its digits")
        else:
            after += remark
        self._sites[root] = Site(rule, root.name, labels, before, after, self._place(root))

    def _is_read_wide(self, root: Value) -> bool:
        """By a later site, which is then given the result before it is rounded to float16."""
        if root.dtype != FLOAT16 or root.scope is None:
            return False
        return self._builder.op("Cast", root, to=FLOAT32) in self._settled[root.scope]

    def _require_enabled_forms(self, planned: Value, own: Rule) -> None:
        owners = {
            form: rule.name
            for rule in (self._rules if self._rules.disabled else ())
            for form in rule.forms
            if rule.name in self._rules.disabled and form not in own.forms
        }
        for form in forms_in(planned) if owners else ():
            if form in owners:
                raise _Disabled(f"it needs the form of the rule {owners[form]}, which is disabled")

    def _skip(
        self, root: Value, rule: Rule, found: Fix | LeftAlone, reason: str, *, by_choice: bool
    ) -> None:
        labels, before = self._describe(root, found.inside)
        record = Skipped(rule.name, root.name, labels, before, reason, self._place(root), by_choice)
        self._skipped.setdefault(root, record)

    @staticmethod
    def _describe(root: Value, inside: Callable[[Value], bool]) -> tuple[tuple[str, ...], str]:
        nodes = naive_nodes(root, lambda value: inside(value) and not _is_ours(value))
        return tuple(node.label for node in nodes), formula(root, nodes)

    def _place(self, root: Value) -> str:
        assert root.scope is not None and root.node is not None
        function = self._function_of.get(root.node.label)
        return " ".join(filter(None, [root.scope.label, function and f"function {function}"]))


def _finders_by_root(rules: RuleSet, present: Set[str | int]) -> dict[str, _Finders]:
    """A default rule that is disabled is still asked, so that its sites are reported."""
    pairs = [(rule, finder) for rule in rules for finder in rule.finders]
    # A remark that names an opt-in rule says more than any other.
    pairs.sort(key=lambda pair: pair[1].is_remark * (1 + pair[0].default))
    found = defaultdict(list)
    for rule, finder in pairs:
        is_asked = rule.default or (rule.name in rules.enabled) != finder.is_remark
        if is_asked and (not finder.if_model_has or finder.if_model_has & present):
            for op in filter(present.__contains__, dict.fromkeys(finder.roots)):
                found[op].append((rule, finder))
    return {op: _Finders(each) for op, each in found.items()}


def _held_sites(rules: RuleSet, graph: Graph) -> dict[Value, str]:
    held: dict[Value, str] = {}
    for hold in rules.holds:
        for root in (each for node in graph.nodes_of(hold.roots) for each in node.outputs[:1]):
            if (found := [*hold.find(root)]) and root in graph.live:
                held |= dict.fromkeys(found, hold.reason)
    return held


def _is_ours(value: Value) -> bool:
    return value.node is not None and bool(made_by(value.node.message))


def _fitted(planned: Value, root: Value, *, is_read_wide: bool) -> Value:
    """The replacement in its root's type, if it cannot have another shape."""
    if planned.dtype and not is_float(planned) and planned.dtype != root.dtype:
        raise Unsupported("its stable form would not be a float")
    if not has_shape_of(planned, root) and dims.differ(shape_of(planned), shape_of(root)):
        raise Unsupported("its stable form would have another shape")
    fitted = builder_of(root).cast_like(planned, root)
    if is_read_wide and fitted.op.startswith(f"{DOMAIN}::") and planned.dtype == FLOAT32:
        return builder_of(root).op("Cast", planned, to=FLOAT16)
    return fitted


def _in_graph_order(records: dict[Value, _Record]) -> list[_Record]:
    return [records[value] for value in sorted(records, key=lambda value: value.serial)]
