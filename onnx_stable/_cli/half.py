"""`onnx-stable half`."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from onnx_stable import _report
from onnx_stable._cli import options
from onnx_stable._errors import InputError
from onnx_stable._report import documents, terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The result is judged on the samples alone, so give typical and extreme ones. Needs "
        "onnxruntime. Exit status: 0 written, 1 too inaccurate and nothing written, 2 bad usage or "
        "bad input."
    )
    meaning = "float32, or float16 that overflows; or a folder of those"
    parser.add_argument("models", nargs="+", metavar="MODEL", help=meaning)
    options.add_outputs(parser)
    options.add_inputs(parser, "judge on these, and not on generated ones")
    parser.add_argument("--to", choices=("float16", "bfloat16"), default="float16", help="the type")
    options.add_list(parser, "--io", "NAME", "an input or output, or a glob, that gets it too")
    options.add_list(parser, "--keep", "NODE", "a node, or a glob, that stays float32")
    options.add_judging(parser, "0.01 of its column's spread in float16")
    options.add_reports(parser, "range against depth")


def run(args: argparse.Namespace) -> int:
    from onnx_stable import _api
    from onnx_stable._report import sections

    if args.output is not None and os.path.isdir(args.output):
        raise InputError(f"{args.output} is a folder; name the output file, or use --output-dir")
    models = [path for each in args.models for path in _inside(each, args)]
    jobs, status, pages = options.targets(args, models), 0, []
    listed: list[dict[str, object]] = []
    if args.report is not None:
        keep = [*options.files_of(*models), *options.sample_files(args), *(job[1] for job in jobs)]
        _report.require_page(args.report, keep)
    for model, target in jobs:
        try:
            with terminal.progress():
                result = _api.half(model, **options.chosen(args, "inputs max_error to io keep on"))
            if result.passed:
                with terminal.progress(in_bytes=True):
                    result.save(target)
        except Exception as failure:  # one bad model must not stop the rest
            if args.output is not None:
                raise
            message, status = terminal.failed(model, failure), 2
            listed.append({"model": model, "output": None, "passed": False, "failure": message})
            continue
        output, status = target if result.passed else None, max(status, int(not result.passed))
        ends = {"model": model, "output": output, "passed": result.passed}
        listed.append(
            ends | documents.record(result) | {"least_headroom": result.least_headroom(10)}
        )
        if args.report is not None:
            pages.append(sections.converted(model, output, result, is_brief=False))
        if not args.json:
            terminal.show(sections.converted(model, output, result, is_brief=True))
        for warning in result.warnings:
            terminal.warning(f"{model}: {warning}")
        if not result.passed:
            terminal.error(f"{result.failure}; {target} was not written")
    if args.json:
        documents.print_json("half", {"models": listed} if args.output is None else listed[0])
    _report.write_page(args.report, "half", pages)
    return status


def _inside(model: str, args: argparse.Namespace) -> list[str]:
    is_folder = os.path.isdir(model) and args.output is None
    return sorted(map(str, Path(model).glob("*.onnx") if is_folder else ())) or [model]
