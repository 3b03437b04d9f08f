"""`onnx-stable diff`."""

from __future__ import annotations

import argparse

from onnx_stable._cli import options
from onnx_stable._report import documents, terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It sees only the faults that the inputs bring out. Exit status: 0 they agree, 1 they "
        "differ or could not be judged, 2 bad usage or bad input."
    )
    parser.add_argument("model", metavar="MODEL", help="an ONNX file, which runs on --on")
    parser.add_argument("other", metavar="OTHER", nargs="?", help="a second, to run on --against")
    options.add_inputs(parser, "compare on these, and not on generated ones")
    options.add_judging(parser, "1e-4 in float32, 0.01 in float16, 0.25 against a quantised file")
    meaning = "likewise, or the referee, `exact` (default: that, or --on if OTHER is given)"
    parser.add_argument("--against", metavar="RUNTIME", help=meaning)
    parser.add_argument("--save-case", metavar="DIR", help="write a reproducer of a few nodes")
    options.add_reports(parser, "error against depth")


def run(args: argparse.Namespace) -> int:
    from onnx_stable import _api
    from onnx_stable._report import sections

    with terminal.progress():
        result = _api.diff(
            **options.chosen(args, "model other inputs on against max_error save_case report")
        )
    if args.json:
        documents.print_json("diff", documents.record(result))
    else:
        terminal.show(sections.differed(result))
    return 0 if result.passed else 1
