"""Options that several commands share."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from onnx_stable._errors import InputError
from onnx_stable._records import EXACT, RUNTIMES

_SAMPLE_OPTIONS = ("--inputs", "--expected")


def add_inputs(parser: argparse.ArgumentParser, purpose: str) -> None:
    forms = ".npz, .npy, .json, .jsonl or .pb files, or folders of them"
    parser.add_argument("--inputs", action="append", metavar="SAMPLES", help=f"{purpose}: {forms}")


def add_expected(parser: argparse.ArgumentParser) -> None:
    meaning = "the source framework's outputs for each of --inputs"
    parser.add_argument("--expected", action="append", metavar="OUTPUTS", help=meaning)


def add_list(parser: argparse.ArgumentParser, option: str, metavar: str, meaning: str) -> None:
    meaning += "; may be repeated"
    parser.add_argument(option, action="append", default=[], metavar=metavar, help=meaning)


def add_judging(parser: argparse.ArgumentParser, default: str = "1e-4 in float32") -> None:
    names = ", ".join(name for name in RUNTIMES if name != EXACT)
    parser.add_argument(
        "--on", metavar="RUNTIME", default="cpu", help=f"one of {names} (default: cpu)"
    )
    meaning = f"the error that any element may have (default: {default})"
    parser.add_argument("--max-error", metavar="E", type=float, help=meaning)


def add_reports(parser: argparse.ArgumentParser, page: str | None = None) -> None:
    if page:
        parser.add_argument(
            "--report", metavar="FILE.html", help=f"also write one page, with {page}"
        )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON document")


def add_outputs(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("-o", "--output", metavar="OUT", help="the file to write; may be MODEL")
    where.add_argument("--output-dir", metavar="DIR", help="write each model here, by its own name")


def chosen(args: argparse.Namespace, names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names.split()}


def spread(arguments: Sequence[str]) -> Iterator[str]:
    """`--inputs a b`, as a shell's glob gives it, becomes `--inputs a --inputs b`."""
    option = previous = ""
    for word in arguments:
        if option and previous not in _SAMPLE_OPTIONS and _is_sample(word):
            yield option
        elif previous not in _SAMPLE_OPTIONS:
            option = word if word in _SAMPLE_OPTIONS else ""
        yield (previous := word)


def _is_sample(word: str) -> bool:
    """A model may follow the samples, and may be JSON or protobuf too."""
    from onnx_stable._files import open_model

    path = Path(word)
    if word.startswith("-") or os.path.isdir(path):
        return not word.startswith("-") and not any(path.glob("*.onnx"))
    if path.suffix.lower() in (".json", ".pb"):
        try:
            open_model(path)
        except InputError:
            return True
    return path.suffix.lower() in (".npz", ".npy", ".jsonl")


def sample_files(args: argparse.Namespace) -> list[str]:
    from onnx_stable._files.samples import Listing

    given = [*(args.inputs or ()), *(getattr(args, "expected", None) or ())]
    return Listing(given).files if given else []


def targets(args: argparse.Namespace, models: Sequence[str]) -> list[tuple[str, str]]:
    """Each model once, with the file to write. None of those is a sample."""
    from onnx_stable._files.samples import require_apart

    if args.output is not None and len(models) > 1:
        raise InputError(f"-o takes one model, not {len(models)}; use --output-dir")
    if args.output is None and (not args.output_dir or os.path.isfile(args.output_dir)):
        raise InputError(f"--output-dir {args.output_dir!r} is not a folder; use -o for one file")
    found, claimed, samples = [], dict[str, str](), sample_files(args)
    for model in models:
        target = (
            os.path.join(args.output_dir, Path(model).name) if args.output is None else args.output
        )
        require_apart(target, samples, "the output")
        key = os.path.normcase(target)
        if key not in claimed or not os.path.exists(model):
            found.append((model, target))
        elif os.path.abspath(claimed[key]) != os.path.abspath(model):
            raise InputError(
                f"{claimed[key]} and {model} would both be written to {target}; "
                "give them in separate runs"
            )
        if os.path.exists(model):
            claimed[key] = model
    return found


def files_of(*models: str) -> list[str]:
    """With their data files. One that cannot be opened is reported when its turn comes."""
    from onnx_stable._files import open_model

    found = list(models)
    for model in filter(os.path.isfile, models):
        try:
            found += open_model(model).files
        except InputError:
            continue
    return found
