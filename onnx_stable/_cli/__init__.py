"""The `onnx-stable` command.

Each subcommand is a module with `add_arguments(parser)` and `run(args) -> int`. None imports onnx
outside `run`, so `--help` answers at once.
"""

from __future__ import annotations

import argparse
import gc
import glob
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import NoReturn

from onnx_stable._cli import options
from onnx_stable._report import terminal

_COMMANDS = {
    "rewrite": "replace numerically naive subgraphs with stable ones",
    "check": "find naive subgraphs and other numerical hazards, and change nothing",
    "diff": "find where two runs part, and which of them is wrong",
    "repair": "measure where a model goes wrong on a runtime, and cure it",
    "verify": "judge a rewritten model and its original against arbitrary precision",
    "half": "convert a model to half precision, repair its ranges, and judge the result",
    "rules": "list the rules, and where each naive form breaks",
    "info": "show versions, the custom-op library and the runtimes",
}
_EXIT_STATUS = (
    "exit status: 0 fine, 1 findings or a result that did not pass, 2 bad usage or bad input"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        terminal.error(f"{message}; see `{self.prog} --help`")
        raise SystemExit(2)


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # names need not fit the terminal
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        with _terminate_as_interrupt():
            status = _dispatch(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt as interrupt:
        terminal.error("interrupted")
        return 128 + (signal.SIGTERM if interrupt.args else signal.SIGINT)
    except BrokenPipeError:  # as with `| head`; Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:  # a traceback would exit with 1, which means "findings"
        terminal.error(terminal.describe(error))
        return 2
    return status


def script() -> int:
    """`main`, for a process of its own.

    A large graph is millions of objects that live to the end. Looking through them for garbage,
    on the way and again at exit, would take a fifth of the run.
    """
    gc.set_threshold(5_000_000)
    status = main()
    gc.freeze()
    return status


def _dispatch(arguments: list[str]) -> int:
    parser = _Parser(
        prog="onnx-stable",
        description="Fix numerically naive subgraphs of ONNX models, such as Log(Sigmoid(x)).",
        epilog=_EXIT_STATUS,
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description)
        if name in arguments[:1]:
            module = import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            args = command.parse_intermixed_args([*options.spread(arguments[1:])])
            if os.name == "nt" and "models" in args:
                args.models = [path for pattern in args.models for path in _expanded(pattern)]
            return int(module.run(args))
    if parser.parse_args(arguments).version:
        print(f"onnx-stable {terminal.version_of('onnx-stable')}")
        return 0
    parser.print_help(sys.stderr)
    return 2


def _expanded(pattern: str) -> list[str]:
    """Windows' shells leave * and ? to the program. There a bracket is part of a name."""
    return sorted(glob.glob(pattern.replace("[", "[[]"))) or [pattern]


@contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    """Let a job runner's SIGTERM clean up as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(number: int, frame: object) -> NoReturn:
        raise KeyboardInterrupt(number)

    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
