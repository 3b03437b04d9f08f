"""`onnx_stable.check`: finds numerical hazards, and changes nothing. See docs/check.md."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx

from onnx_stable import _engine, _files
from onnx_stable._check.damage import Damage
from onnx_stable._check.findings import Finding, Report
from onnx_stable._check.provenance import source_line
from onnx_stable._check.tracing import Event, Tracer
from onnx_stable._errors import InputError
from onnx_stable._graph.functions import inline_all
from onnx_stable._records import Site, Skipped
from onnx_stable._verify import inputs as model_inputs
from onnx_stable._verify.describing import scope_name
from onnx_stable._verify.difference import Graph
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
    program = Program(inline_all(source.model), source.read_tensor)
    nodes = {step.label: step.node for step in program.block.all_steps()}
    unrepaired = [skipped for skipped in outcome.skipped if not skipped.by_choice]
    damage = Damage(Graph(program))
    damaged = damage.findings()
    explained = {finding.output for finding in damaged}
    findings = [
        *(_naive(site, nodes) for site in outcome.sites),
        *(_naive(skipped, nodes) for skipped in unrepaired if skipped.output not in explained),
        *damaged,
    ]
    if inputs is not None and (event := _first_event(program, inputs)):
        findings.insert(0, _non_finite(event, source, outcome.sites, damaged))
    return Report(tuple(findings), (*source.warnings, *outcome.warnings, *damage.notes()))


def _naive(site: Site | Skipped, nodes: Mapping[str, onnx.NodeProto]) -> Finding:
    breaks = next((rule.breaks for rule in _engine.rule_infos() if rule.name == site.rule), "")
    if isinstance(site, Site):
        remedy = f"`onnx-stable rewrite` replaces it with {site.after}"
    else:
        remedy = f"`onnx-stable rewrite` leaves it alone: {site.reason}"
    source = source_line(nodes[name] for name in reversed(site.nodes) if name in nodes)
    fixable = isinstance(site, Site)
    return Finding(
        site.rule, site.output, site.nodes, site.before, breaks, fixable, remedy, site.scope, source
    )


def _first_event(program: Program, inputs: model_inputs.Inputs) -> Event | None:
    feeds = model_inputs.checked(inputs, program)
    runtime = Runtime(library=library_for(program))
    runtime.require()
    try:
        return Tracer(program, runtime).first_event(feeds)
    except RunError as error:
        raise InputError(f"the model does not run on these inputs: {error}") from None


def _non_finite(
    event: Event, source: _files.Source, sites: Sequence[Site], damaged: Sequence[Finding]
) -> Finding:
    step = event.step
    rule = next((site.rule for site in sites if step.label in site.nodes), None)
    remedy = f"`onnx-stable rewrite` fixes it, by the rule {rule}"
    if not rule:
        every = _engine.rewrite_model(source.model, enable=["all"], read_tensor=source.read_tensor)
        rule = next((site.rule for site in every.sites if step.label in site.nodes), None)
        remedy = f"`onnx-stable rewrite --enable {rule}` fixes it"
    if not rule:
        remedies = (finding.remedy for finding in damaged if step.label in finding.nodes)
        remedy = next(remedies, "no rule applies; guard or rescale this value in the source")
    return Finding(
        NON_FINITE,
        step.key,
        (step.label,),
        f"{step.op}({', '.join(step.inputs)})",
        event.account,
        fixable=rule is not None,
        remedy=remedy,
        scope=scope_name(event.scope),
        source=source_line([step.node]),
    )
