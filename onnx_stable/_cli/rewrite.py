"""`onnx-stable rewrite`."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from onnx_stable._cli import options
from onnx_stable._errors import InputError
from onnx_stable._records import Site, Skipped, count, some_of
from onnx_stable._report import documents, terminal
from onnx_stable._report.terminal import line

if TYPE_CHECKING:
    from onnx_stable._verify.verification import Verification

_EXIT_STATUS = {"rewritten": 0, "unchanged": 0, "partial": 1, "unverified": 1, "error": 2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Output is written completely or not at all. What an exporter has already dropped, such "
        "as an epsilon, cannot be restored. Exit status: 0 fine, 1 a failed verification, 2 bad "
        "usage or bad input."
    )
    parser.add_argument("models", nargs="+", metavar="MODEL", help="an ONNX file, binary or text")
    options.add_outputs(parser)
    parser.add_argument(
        "--mode",
        choices=("standard", "custom"),
        help="standard operators (the default), or fused ones that are faster where the library "
        "is registered with onnxruntime; naming `standard` also expands fused ones in the model",
    )
    for option, meaning in {
        "--enable": "add an opt-in rule, or all of them with `all`; may be repeated",
        "--disable": "leave a rule out; `onnx-stable rules` lists them; may be repeated",
    }.items():
        parser.add_argument(
            option, action="extend", type=_rule_names, default=[], metavar="RULE", help=meaning
        )
    meaning = "rewrite only this site: its output's name, or a glob"
    options.add_list(parser, "--only", "SITE", meaning)
    options.add_list(parser, "--skip", "SITE", "leave this site alone, named likewise")
    parser.add_argument(
        "--no-control-flow",
        action="store_true",
        help="emit no If, for CUDA graphs and NPUs; a site that needs one is reported",
    )
    parser.add_argument(
        "--verify",
        action="store_true",
        help="judge each change against arbitrary precision, and write nothing if one fails; "
        "needs onnxruntime",
    )
    options.add_inputs(parser, "verify on these too")
    parser.add_argument(
        "--keep-verified",
        action="store_true",
        help="verify, write the sites that pass, and exit with 1 if any was left",
    )
    options.add_reports(parser)


def _rule_names(listed: str) -> list[str]:
    return [name.strip() for name in listed.split(",")]


@dataclass
class _Job:
    """One model, and what became of it."""

    model: str
    target: str
    status: str = "error"
    error: str | None = None
    sites: list[Site] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    data_written: list[Path] = field(default_factory=list)
    data_shared: list[Path] = field(default_factory=list)
    verification: Verification | None = None

    @property
    def is_written(self) -> bool:
        return self.status in ("rewritten", "unchanged", "partial")


def run(args: argparse.Namespace) -> int:
    jobs = [_Job(*each) for each in options.targets(args, args.models)]
    _require_usable(args)
    for job in jobs:
        try:
            _process(job, args)
        except Exception as failure:  # one bad model must not stop the rest
            job.error = terminal.failed(job.model, failure)
            continue
        if not args.json:
            _show(job)
        for warning in job.warnings:
            terminal.warning(f"{job.model}: {warning}")
        if job.status == "unverified":
            terminal.error(f"{job.model} failed verification, so {job.target} was not written")
        if job.status == "partial":
            terminal.error(f"{job.target} was written with the sites that pass, and is not cured")
    statuses = (status for status in _EXIT_STATUS if status != "partial" or args.keep_verified)
    totals = {status: sum(job.status == status for job in jobs) for status in statuses}
    if args.json:
        models = [_to_json(job) for job in jobs]
        mode = args.mode or "standard"
        documents.print_json("rewrite", {"mode": mode, "models": models, "summary": totals})
    elif len(jobs) > 1:
        _sum_up(jobs, totals)
    return max(_EXIT_STATUS[job.status] for job in jobs)


def _require_usable(args: argparse.Namespace) -> None:
    """Fail once, before any model, on what would fail for each."""
    from onnx import GraphProto, helper

    from onnx_stable import _api

    _api.rewrite(helper.make_model(GraphProto()), args.mode, args.enable, args.disable)
    if args.inputs and not (args.verify or args.keep_verified):
        raise InputError("--inputs belongs to a verification; add --verify")
    if args.verify or args.keep_verified:
        from onnx_stable import _native

        _native.import_onnxruntime()


def _process(job: _Job, args: argparse.Namespace) -> None:
    from onnx_stable import _api

    names = "mode enable disable verify inputs keep_verified only skip no_control_flow"
    with terminal.progress():
        result = _api.rewrite(job.model, **options.chosen(args, names))
    job.sites, job.skipped, job.warnings = result.sites, result.skipped, result.warnings
    job.verification = result.verification
    if not _api.is_writable(result):
        job.status = "unverified"
        return
    with terminal.progress(in_bytes=True):
        saved = _api.save(result, job.target)
    job.data_written, job.data_shared = saved.data_written, saved.data_shared
    job.status = "rewritten" if result.sites else "unchanged"
    if args.keep_verified and not _api.is_verified(result):
        job.status = "partial"


def _show(job: _Job) -> None:
    from onnx_stable._report import sections

    terminal.show(sections.rewritten(job.model, job.sites, job.skipped))
    if job.verification is not None:
        from onnx_stable._report import verdicts

        terminal.show(verdicts.verification(job.verification, job.target), "  ")
    if job.is_written:
        line("  output: ", (job.target, "bold"))
        for verb, files in {"copied": job.data_written, "shared": job.data_shared}.items():
            if files:
                line(f"  weights, {verb}: {some_of(files)}")


def _sum_up(jobs: list[_Job], totals: dict[str, int]) -> None:
    sites = sum(len(job.sites) for job in jobs if job.is_written)
    failed = [job.model for job in jobs if not job.is_written]
    partly = f"{totals['partial']} partly, " if totals.get("partial") else ""
    line(
        (f"{len(jobs)} models: ", "bold"),
        f"{totals['rewritten']} rewritten ({count(sites, 'site')}), {partly}"
        f"{totals['unchanged']} unchanged, {len(failed)} failed",
        (f" ({', '.join(failed)})" if failed else "", "red"),
    )


def _to_json(job: _Job) -> dict[str, object]:
    verification = None if job.verification is None else documents.verification(job.verification)
    return {
        "model": job.model,
        "output": job.target if job.is_written else None,
        "status": job.status,
        "error": job.error,
        "sites": job.sites,
        "skipped": job.skipped,
        "warnings": job.warnings,
        "data_written": job.data_written,
        "data_shared": job.data_shared,
        "verification": verification,
    }
