"""Results as text, JSON and HTML. What a page needs is imported only when one is written."""

from __future__ import annotations

import os
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from onnx_stable._errors import InputError
from onnx_stable._report.tree import Section

Page = str | os.PathLike[str]


def require_page(path: Page | None, keep: Iterable[str]) -> None:
    """Fail before the work on what would fail after it."""
    from onnx_stable._files.samples import require_apart

    if path is None:
        return
    if Path(path).is_dir() or not Path(path).absolute().parent.is_dir():
        raise InputError(f"--report {str(path)!r} must name a file in a folder that exists")
    require_apart(path, keep, "--report")
    if not find_spec("matplotlib"):
        raise InputError('--report needs matplotlib: install the extra with pip install ".[plot]"')


def write_page(path: Page | None, command: str, sections: Iterable[Section]) -> None:
    if path is None:
        return
    from onnx_stable._report.html_page import page

    content = page(f"onnx-stable {command}", sections)
    try:
        Path(path).write_text(content, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
