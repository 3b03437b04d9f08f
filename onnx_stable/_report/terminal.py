"""Printing. Results go to stdout; errors and progress to stderr."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from onnx_stable._errors import InputError
from onnx_stable._progress import listener
from onnx_stable._report.tree import Section, Table, tone

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

PROGRESS_DELAY = 0.3  # seconds; quick work shows no bar
_STYLES = {"good": "green", "warn": "yellow", "plain": "dim", "bad": "bold red"}


def escape(text: object) -> str:
    """Text from a model or a path, with newlines and terminal controls spelled out."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def console(*, stderr: bool = False) -> Console:
    """A console that reads no markup in strings. Style with `rich.text.Text` or `style=`."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 200  # so that a log's lines can be searched
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


@functools.lru_cache(2)
def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty()


def line(*parts: str | tuple[str, str], stderr: bool = False) -> None:
    """Print one unwrapped line of escaped parts, each a string or (string, rich style)."""
    stream = sys.stderr if stderr else sys.stdout
    if _is_terminal(stream):
        from rich.text import Text

        styled = [(escape(p), "") if isinstance(p, str) else (escape(p[0]), p[1]) for p in parts]
        console(stderr=stderr).print(Text.assemble(*styled), soft_wrap=True)
    else:
        stream.write(escape("".join([p if isinstance(p, str) else p[0] for p in parts])) + "\n")


def show(section: Section, indent: str = "") -> None:
    marks = ((f"{mark} ", _STYLES[tone(mark)]) for mark in section.marks)
    line(indent, *marks, (section.title, "bold" if section.facts or section.parts else ""))
    facts = [(label, text) for label, text in section.facts if text]
    width = max([6, *(len(label) for label, _ in facts)]) + 2
    for label, text in facts:
        line((f"{indent}  {label:<{width}}", "dim"), text)
    for part in section.parts:
        if isinstance(part, Section):
            show(part, indent + "  ")
        elif isinstance(part, Table):
            _show_table(part, indent + "  ")


def _show_table(table: Table, indent: str) -> None:
    rows = [list(map(escape, row)) for row in (table.header, *table.rows)]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for at, (name, *cells) in enumerate(rows):
        text = "  ".join([name.ljust(first), *map(str.rjust, cells, widths)])
        line(indent, (text, "" if at else "dim"))


def error(message: object) -> None:
    sys.stdout.flush()  # keeps the order where both streams go to one log
    line(("error: ", "bold red"), str(message), stderr=True)


def warning(message: object) -> None:
    sys.stdout.flush()
    line(("warning: ", "bold yellow"), str(message), stderr=True)


def describe(failure: Exception) -> str:
    """One line for any exception."""
    if isinstance(failure, InputError | OSError):
        return str(failure)
    if isinstance(failure, MemoryError):
        return "out of memory; close other programs or use a larger machine"
    return (
        f"internal error ({type(failure).__name__}: {failure}); please report it, with the "
        "traceback that the same call gives in Python"
    )


def failed(model: str, failure: Exception) -> str:
    """Print and return the error of one model among several."""
    message = describe(failure)
    if model not in message and str(Path(model)) not in message:
        message = f"{model}: {message}"
    error(message)
    return message


def version_of(distribution: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


@contextmanager
def progress(*, in_bytes: bool = False) -> Iterator[None]:
    """Show the stages of the work inside: on a terminal, once it has taken a while."""
    began = time.monotonic()
    bar: Progress | None = None

    def start(label: str, total: int) -> Callable[[int], None]:
        done = 0

        def advance(count: int) -> None:
            nonlocal bar, done
            done += count
            if bar is None:
                if time.monotonic() - began < PROGRESS_DELAY or not sys.stderr.isatty():
                    return
                bar = _bar(in_bytes)
                bar.add_task(escape(label), total=total, completed=done)
                stack.enter_context(bar)
            bar.update(bar.task_ids[0], description=escape(label), total=total, completed=done)

        return advance

    with ExitStack() as stack:
        stack.callback(listener.reset, listener.set(start))
        yield


def _bar(in_bytes: bool) -> Progress:
    from rich import progress as columns

    return columns.Progress(
        columns.TextColumn("{task.description}", markup=False),
        columns.BarColumn(),
        columns.DownloadColumn() if in_bytes else columns.MofNCompleteColumn(),
        columns.TimeRemainingColumn(),
        console=console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
