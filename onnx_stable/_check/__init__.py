"""`onnx_stable.check`: finds numerical hazards, and changes nothing. See docs/check.md."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from onnx_stable import _engine, _files
from onnx_stable._check.damage import Damage
from onnx_stable._check.findings import Finding, Report
from onnx_stable._check.provenance import source_line
from onnx_stable._check.tracing import Event, Tracer
from onnx_stable._errors import InputError
from onnx_stable._records import Site, Skipped
from onnx_stable._verify import inputs as model_inputs
from onnx_stable._verify.describing import scope_name
from onnx_stable._verify.difference import Graph, ancestors
from onnx_stable._verify.interpreter import RunError
from onnx_stable._verify.program import Program
from onnx_stable._verify.runtime import Runtime, library_for

__all__ = ["Finding", "Report", "check"]

NON_FINITE = "non-finite"


def check(model: _files.ModelLike, *, inputs: model_inputs.Inputs | None = None) -> Report:
    """Find the subgraphs that `rewrite` would replace, and the hazards that it cannot repair.

    Args:
        model: An `onnx.ModelProto` or the path of a model file.
        inputs: Arrays by input name, or the path of an .npz file. If given, the model is also
            run, and the first node that makes NaN or infinity of finite values is a finding.

    Returns:
        A report with `passed`, `findings` and `notes`.

    Raises:
        InputError: The model or the inputs are unusable.
    """
    source = _files.open_model(model)
    outcome = _engine.rewrite_model(source.model, read_tensor=source.read_tensor)
    program = Program.opened(source.model, source.read_tensor)
    nodes = {step.label: step.node for step in program.block.all_steps()}
    unrepaired = [skipped for skipped in outcome.skipped if not skipped.by_choice]
    graph = Graph(program)
    damage = Damage(graph)
    damaged = damage.findings()
    explained = {finding.output for finding in damaged}
    findings = [
        *(_naive(site, nodes) for site in outcome.sites),
        *(_naive(skipped, nodes) for skipped in unrepaired if skipped.output not in explained),
        *damaged,
    ]
    if inputs is not None:
        feeds = model_inputs.checked(inputs, program)
        if event := _first_event(program, feeds):
            cure = _cure(event, source, graph, feeds)
            findings.insert(0, _non_finite(event, cure, damaged))
    return Report(tuple(findings), (*source.warnings, *outcome.warnings, *damage.notes()))


def _naive(site: Site | Skipped, nodes: Mapping[str, onnx.NodeProto]) -> Finding:
    breaks = next((rule.breaks for rule in _engine.rule_infos() if rule.name == site.rule), "")
    if isinstance(site, Site):
        action = "fixes it" if site.after == site.before else f"replaces it with {site.after}"
        remedy = f"`onnx-stable rewrite` {action}"
    else:
        remedy = f"`onnx-stable rewrite` leaves it alone: {site.reason}"
    source = source_line(nodes[name] for name in reversed(site.nodes) if name in nodes)
    fixable = isinstance(site, Site)
    return Finding(
        site.rule, site.output, site.nodes, site.before, breaks, fixable, remedy, site.scope, source
    )


def _first_event(program: Program, feeds: Mapping[str, Any]) -> Event | None:
    runtime = Runtime(library=library_for(program))
    runtime.require()
    try:
        return Tracer(program, runtime).first_event(feeds)
    except RunError as error:
        raise InputError(f"the model does not run on these inputs: {error}") from None


def _cure(
    event: Event, source: _files.Source, graph: Graph, feeds: Mapping[str, Any]
) -> str | None:
    """How `rewrite` cures the event. The rewritten model is run, to be sure that it does."""
    culprit = graph.values[event.scope, event.step.key]
    by_name = {value.name: value for value in graph.values.values()}
    defaults = {rule.name for rule in _engine.rule_infos() if rule.default}
    for enable in ((), ("all",)):
        outcome = _engine.rewrite_model(source.model, enable=enable, read_tensor=source.read_tensor)
        holding = (site for site in outcome.sites if event.step.label in site.nodes)
        following = (
            site
            for site in outcome.sites
            if site.output in by_name and culprit in ancestors([by_name[site.output]])
        )
        if site := next(holding, None) or next(following, None):
            left = _first_event(Program.opened(outcome.model, source.read_tensor), feeds)
            if left is None or not (left.step.rule or left.step.key == event.step.key):
                option = "" if site.rule in defaults else f" --enable {site.rule}"
                return f"`onnx-stable rewrite{option}` fixes it, by the rule {site.rule}"
    return None


def _non_finite(event: Event, cure: str | None, damaged: Sequence[Finding]) -> Finding:
    step = event.step
    remedies = (finding.remedy for finding in damaged if step.label in finding.nodes)
    return Finding(
        NON_FINITE,
        step.key,
        (step.label,),
        f"{step.op}({', '.join(step.inputs)})",
        event.account,
        fixable=cure is not None,
        remedy=cure
        or next(remedies, "no rule cures it; guard or rescale this value in the source"),
        scope=scope_name(event.scope),
        source=source_line([step.node]),
    )
