"""Whatever a command does, as one call."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from onnx_stable import _engine, _files, _report
from onnx_stable._engine.choice import Choice
from onnx_stable._errors import InputError
from onnx_stable._files.product import Product
from onnx_stable._files.saving import Saved
from onnx_stable._files.source import ModelLike, Source
from onnx_stable._report import sections
from onnx_stable.rewriters.catalog import CATALOG

if TYPE_CHECKING:  # the judges are imported on use: a plain rewrite needs neither
    from onnx_stable._check.findings import Report
    from onnx_stable._diff.difference import Difference
    from onnx_stable._repair.half.conversion import Conversion
    from onnx_stable._repair.repaired import Repaired
    from onnx_stable._run.bounds import Ranges
    from onnx_stable._run.inputs import Inputs
    from onnx_stable._verify.verification import Verification


class Result(Product):
    """What `rewrite` made of a model.

    Attributes:
        model: The rewritten model.
        sites: The subgraphs that were replaced.
        skipped: The naive subgraphs that were left alone, each with its reason.
        warnings: Doubts about the model as a whole.
        verification: With `verify=True`, what `verify` found; else None.
    """

    def __init__(
        self,
        source: Source,
        outcome: _engine.Outcome,
        verification: Verification | None = None,
        is_sifted: bool = False,
        sample_files: Iterable[str] = (),
        is_whole: bool = True,
    ) -> None:
        self.sites, self.skipped = outcome.sites, outcome.skipped
        self.warnings = [*source.warnings, *outcome.warnings]
        self.verification = verification
        self._source, self._samples, self._is_whole = source, sample_files, is_whole
        # What is left without the sites that fail need not be right, but it is no worse.
        self._is_writable = verification is None or verification.passed or is_sifted

    def __repr__(self) -> str:
        return f"<Result: {len(self.sites)} rewritten, {len(self.skipped)} left alone>"

    @property
    def _refusal(self) -> str | None:
        return None if self._is_writable else "the rewrite failed verification"


def rewrite(
    model: ModelLike,
    mode: str | None = None,
    enable: Iterable[str] = (),
    disable: Iterable[str] = (),
    *,
    verify: bool = False,
    inputs: Inputs | None = None,
    keep_verified: bool = False,
    only: Iterable[str] = (),
    skip: Iterable[str] = (),
    no_control_flow: bool = False,
) -> Result:
    """Replace a model's numerically naive subgraphs with stable ones.

    Args:
        model: An `onnx.ModelProto`, which is never modified, the path of a model file, or the
            `ONNXProgram` that `torch.onnx.export` returns.
        mode: "standard" emits standard operators at the model's own opset. "custom" emits fused
            operators, each with its standard form embedded, so the model also runs without the
            library. By default new sites get standard operators, and fused ones that the model
            already has stay; naming "standard" expands those too.
        enable: Opt-in rules to add; "all" adds every one.
        disable: Rules to leave out.
        verify: Judge the result as `verify` does. One that fails cannot be saved.
        inputs: Samples for the verification, as `verify` takes them.
        keep_verified: Verify, and leave alone the sites that do not pass; `skipped` says why.
        only: The sites to rewrite, by their outputs' names or by globs. By default, all.
        skip: The sites to leave alone, likewise.
        no_control_flow: Emit no If, as CUDA graphs and NPUs require. A site that has no form
            without one is reported.

    Raises:
        InputError: The model is unreadable or malformed, or a rule, a site or the mode is unknown.
    """
    choice, rules = Choice.of(only, skip), CATALOG.choose(enable, disable)
    if inputs is not None and not (verify or keep_verified):
        raise InputError("--inputs belongs to a verification; add --verify")
    original = _files.open_model(model)

    def attempt(choice: Choice) -> tuple[Source, _engine.Outcome]:
        try:
            outcome = _engine.rewrite_model(
                original.model,
                rules,
                mode=mode,
                control_flow=not no_control_flow,
                choice=choice,
                read_tensor=original.read_tensor,
            )
        except UnicodeDecodeError as error:  # protobuf reads such a name, but will not write it
            raise InputError(
                f"the name {error.object[:60]!r} is not UTF-8, which ONNX requires; export the "
                "model again, or rename that value"
            ) from None
        source = original.edited(outcome.model)
        if source.model is model:  # so that editing the result cannot edit the argument
            source = original.edited(copy.deepcopy(original.model))
        return source, outcome

    source, outcome = attempt(choice)
    if not (verify or keep_verified):
        return Result(source, outcome)
    from onnx_stable._verify.blame import blamed
    from onnx_stable._verify.verifier import Verifier, VerifyOptions

    verifier = Verifier(original, VerifyOptions(inputs))
    verification, wished = verifier.run(source), choice
    while keep_verified and (reasons := blamed(outcome.sites, verification, verifier.leading_to)):
        choice = choice.refusing(reasons)
        source, outcome = attempt(choice)
        verification = verifier.run(source)
    return Result(
        source, outcome, verification, keep_verified, verifier.sample_files, choice is wished
    )


def source_of(result: Product) -> Source:
    return result._source


def is_writable(result: Result) -> bool:
    return result._is_writable


def is_verified(result: Result) -> bool:
    """Whether a verification passed, and did so without a site being left out."""
    return bool(result.verification) and result._is_whole


def save(result: Result, path: str) -> Saved:
    """`Result.save`, which also tells what became of the data files."""
    return result._write(path)


def check(
    model: ModelLike,
    *,
    inputs: Inputs | None = None,
    expected: Inputs | None = None,
    search: bool = False,
    range: Ranges | None = None,
    save_inputs: str | os.PathLike[str] | None = None,
    fail_on: str = "info",
    on: str = "cpu",
    max_error: float | None = None,
) -> Report:
    """Find the subgraphs that `rewrite` would replace, and the hazards that it cannot repair.

    Args:
        model: An `onnx.ModelProto` or the path of a model file.
        inputs: Arrays by input name, the path of a file or folder of samples, or a list of
            those. The model is run on each, and a node that makes a value NaN, infinite or
            inaccurate is a finding.
        expected: The outputs that the source framework gave for each sample.
        search: Look for such an input.
        range: For the search, (lowest, highest) by input name.
        save_inputs: A folder in which to write the input that the search finds.
        fail_on: The least severity that counts against `passed`: "error", "warning" or "info".
        on: The runtime.
        max_error: The error that any element may have; by default 1e-4 in float32.

    Returns:
        A report with `passed`, `findings` and `notes`.

    Raises:
        InputError: The model, the inputs or an option is unusable.
    """
    from onnx_stable._check.checker import Checker, CheckOptions

    options = CheckOptions(inputs, expected, search, range, save_inputs, fail_on, on, max_error)
    return Checker(_files.open_model(model), options).run()


def verify(
    original: ModelLike,
    rewritten: ModelLike,
    *,
    inputs: Inputs | None = None,
    expected: Inputs | None = None,
    range: Ranges | None = None,
    provider: str = "cpu",
) -> Verification:
    """Judge each site at which two models differ against arbitrary precision, and run both.

    Args:
        original: An `onnx.ModelProto` or the path of a model file.
        rewritten: The same model after an edit, by `rewrite`, by hand or by another tool.
        inputs: Arrays by input name, the path of a file or folder of samples, or a list of
            those. On each, the rewritten model has to be finite and no further from the truth.
            Without them, inputs are generated from a fixed seed.
        expected: The outputs that the source framework gave for each sample.
        range: (lowest, highest) by the name of an input or of a computed value. Sites are driven
            only with what can follow from those.
        provider: "cpu" or "cuda".

    Returns:
        A result with `passed`, a verdict for each of its `sites`, and the `model` comparison.

    Raises:
        InputError: A model or the inputs are unusable, or onnxruntime is not installed.
    """
    from onnx_stable._verify.verifier import Verifier, VerifyOptions

    return Verifier(original, VerifyOptions(inputs, expected, range, provider)).run(rewritten)


def diff(
    model: ModelLike,
    other: ModelLike | None = None,
    inputs: Inputs | None = None,
    *,
    on: str = "cpu",
    against: str | None = None,
    max_error: float | None = None,
    save_case: str | os.PathLike[str] | None = None,
    report: _report.Page | None = None,
) -> Difference:
    """Find where two runs part, and which of them is wrong.

    Args:
        model: An `onnx.ModelProto` or the path of a model file.
        other: A second version of it, such as a quantised or an optimised one.
        inputs: Samples, as `check` takes them. Without them, inputs are generated.
        on: The runtime for `model`.
        against: The runtime for the second run: by default the referee, "exact", or for two
            models the same as `on`.
        max_error: The error that any element may have; by default 1e-4 in float32.
        save_case: A new or empty folder, for a reproducer of the first departure.
        report: An HTML file to write.

    Returns:
        A result with `passed`, `error` and `departures`.

    Raises:
        InputError: A model, the inputs, a runtime or an option is unusable.
    """
    from onnx_stable._diff.differ import Differ, DiffOptions

    options = DiffOptions(inputs, on, against, max_error, save_case, by_depth=report is not None)
    second = None if other is None else _files.open_model(other)
    with Differ(_files.open_model(model), second, options) as differ:
        _report.require_page(report, differ.files)
        result = differ.run()
    _report.write_page(report, "diff", [sections.differed(result)])
    return result


def repair(
    model: ModelLike,
    inputs: Inputs | None = None,
    *,
    on: str = "cpu",
    max_error: float | None = None,
    keep: Iterable[str] = (),
    report: _report.Page | None = None,
) -> Repaired:
    """Measure where a model goes wrong on a runtime, and cure that at the least cost.

    Args:
        model: An `onnx.ModelProto`, which is never modified, or the path of a model file.
        inputs: Samples, as `check` takes them. Without them, inputs are generated.
        on: The runtime on which it has to be right.
        max_error: The error that any element may have; by default 1e-4 in float32.
        keep: Nodes to leave as they are, by their names or by globs.
        report: An HTML file to write.

    Returns:
        A result with `passed`, `error`, `changes`, `departures`, `model` and `save(path)`.

    Raises:
        InputError: The model, the inputs, the runtime or an option is unusable.
    """
    from onnx_stable._check.damage import Damage
    from onnx_stable._repair.repairer import Repairer, RepairOptions

    source = _files.open_model(model)
    repairer = Repairer(source, RepairOptions(inputs, on, max_error, keep))
    _report.require_page(report, [*source.files, *repairer.sample_files])
    result = repairer.run()
    lost = () if result.passed else Damage(repairer.graph).findings()
    result.warnings += [f"{each.title}: {each.breaks}; {each.remedy}" for each in lost]
    _report.write_page(report, "repair", [sections.repaired(source.name, None, result)])
    return result


def half(
    model: ModelLike,
    inputs: Inputs | None = None,
    *,
    max_error: float | None = None,
    to: str = "float16",
    io: Iterable[str] = (),
    keep: Iterable[str] = (),
    on: str = "cpu",
) -> Conversion:
    """Convert what pays to half precision, repair the ranges, and judge the result.

    Args:
        model: An `onnx.ModelProto`, which is never modified, or the path of a model file.
        inputs: Samples, as `check` takes them. Without them, inputs are generated.
        max_error: The error that any element may have; by default 0.01 in float16.
        to: "float16" or "bfloat16".
        io: Inputs and outputs that become half precision too, by their names or by globs.
        keep: Nodes that stay float32, likewise.
        on: A runtime on which it has to be right as well.

    Returns:
        A result with `passed`, `error` and `changes`. One that passed has `model` and `save(path)`.

    Raises:
        InputError: The model, the inputs, the runtime or an option is unusable.
    """
    from onnx_stable._repair.half.converter import HalfOptions, converter

    options = HalfOptions(max_error, to, io, keep, on)
    with converter(_files.open_model(model), inputs, options) as course:
        return course.run()
